"""TCR-DIS: disentangle the concept from the task, then erase it (Pont and Garth)."""

from typing import Any

import optax
from jaxtyping import PRNGKeyArray

from tcrjax.concepts import BCE, MSE, Interference, JointScore
from tcrjax.core import as_settings, check_count, require_key
from tcrjax.editing import disentangle, preserve

from ._catalogue import catalogued, table
from ._eraser import Eraser, concept_and_task
from ._leace import leace
from ._network import EraserFunction, Training, all_classes, fit_network, positions, rows_per_step


@catalogued(
    "tcr-dis",
    guarantee="That of the eraser which follows, on the network's output. The network itself is "
    "trained to keep the concept.",
    needs_task=True,
    needs_key=True,
    precedes=True,
    grid=lambda width, rank: table(
        ["learning_rate", "noise"], (1e-2, 0.28), (1e-2, 0.35), (3e-3, 0.6), (1e-2, 1.0)
    ),
    compared=4,
)
def tcr_dis(
    features: Any,
    concept: Any,
    *,
    task: Any = None,
    weights: Any = None,
    key: PRNGKeyArray | None = None,
    validation: Any = None,
    steps: int = 200,
    batch_size: int | None = None,
    learning_rate: Any = 1e-2,
    noise: Any = 0.35,
    hidden: int = 256,
    score: JointScore | None = None,
    optimizer: optax.GradientTransformation | None = None,
    then: EraserFunction | None = leace,
) -> Eraser:
    """Train a network to separate the concept from the task, then erase the concept.

    The network keeps both scores and lowers their interference, so that the eraser that follows
    takes less of the task with it. The output has the input's width, in new coordinates. Only
    `then` removes anything: after LEACE the concept is usually still there for a nonlinear probe.

    Args:
        features, concept, weights: as for `leace`. Weights that balance the groups remove the
            correlation that the method learns from, and undo its effect.
        task: the labels to keep, of any kind. Required.
        key: the source of randomness. Required.
        validation: `(features, concept)` or `(features, concept, task)`, passed on to `then`.
        steps: the number of updates.
        batch_size: the rows of each update. By default all, or 4,096 if there are over 16,384.
        learning_rate: the peak of Adam's cosine decay.
        noise: the spread of noise on the network's inputs, relative to theirs, against
            memorising. This is the setting most worth choosing on validation rows.
        hidden: the width of the network's hidden layer.
        score: `BCE()` by default, or `MSE()` if any label is continuous.
        optimizer: an optax optimiser, in place of Adam and `learning_rate`.
        then: the eraser fitted on the network's output, or `None` for the network alone. It is
            passed `task`, `weights`, `key` and `validation`.

    >>> eraser = tcr.erasers.tcr_dis(features, concept, task=task, key=jax.random.key(0), steps=20)
    >>> eraser.method, eraser(features).shape
    ('tcr-dis+leace', (200, 4))
    """
    sample, tasks = concept_and_task(features, concept, task, weights, "tcr_dis")
    assert tasks is not None
    concepts, kept = positions(sample, tasks)
    options = {
        "target": disentangle(concepts, kept) + preserve(concepts, kept),
        "score": score or (BCE() if all_classes(sample, tasks) else MSE()),
        "interaction": Interference(),
        "steps": check_count(steps, "steps"),
        "batch_size": rows_per_step(sample, batch_size),
        "optimizer": optimizer,
    }
    hidden = check_count(hidden, "hidden")
    settings = as_settings(learning_rate=learning_rate, noise=noise)
    training = Training("tcr-dis", options, hidden, settings, {}, own_score=score is not None)
    passed = {"concept": concept, "task": task, "weights": weights, "validation": validation}
    key = require_key(key, "tcr_dis")
    return fit_network(sample, tasks, training, key, then, features, **passed)
