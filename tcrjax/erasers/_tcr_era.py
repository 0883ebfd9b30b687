"""TCR-ERA: erase the concept's score and keep the task's (Pont and Garth)."""

from typing import Any

import optax
from jaxtyping import PRNGKeyArray

from tcrjax.concepts import BCE, MSE, JointScore, Overlap
from tcrjax.core import as_setting, as_settings, check_count, require_key, widen
from tcrjax.editing import erase, preserve

from ._catalogue import catalogued, table
from ._eraser import Eraser, concept_and_task
from ._network import EraserFunction, Training, all_classes, fit_network, positions, rows_per_step

SEARCHED = "task_weight", "clean_task_weight", "noise", "clean_share"
PAPER_PROBES = {"whiten": False, "task_weight": 0.3, "noise": 0.6, "clean_share": 0.25}


@catalogued(
    "tcr-era",
    needs_task=True,
    needs_key=True,
    precedes=True,
    # A trace of a rare concept escapes an unweighted probe, and of a balanced one does not.
    grid=lambda width, rank: [
        *table(SEARCHED, (1.0, 0.9, 0.28, 0.25), (0.3, 0.0, 0.7, 0.25)),
        *table(
            [*SEARCHED, "logit_penalty"], (1.0, 0.6, 0.33, 0.25, 0.15), (0.85, 0.7, 0.33, 0.3, 0.15)
        ),
        PAPER_PROBES | {"learning_rate": 1e-2},
    ],
    fallback=[
        *table(SEARCHED, (0.3, 0.0, 0.7, 0.5), (0.1, 0.0, 0.7, 0.5), (0.03, 0.0, 0.5, 0.6)),
        PAPER_PROBES | {"learning_rate": 1e-2, "steps": 400},
        PAPER_PROBES | {"learning_rate": 0.1, "sgd": True},
    ],
    compared=5,
)
def tcr_era(
    features: Any,
    concept: Any,
    *,
    task: Any = None,
    weights: Any = None,
    key: PRNGKeyArray | None = None,
    validation: Any = None,
    steps: int = 200,
    batch_size: int | None = None,
    learning_rate: Any = 3e-2,
    noise: Any = 0.7,
    clean_share: Any = 0.4,
    task_weight: Any = 0.3,
    clean_task_weight: Any = 0.0,
    hidden: int = 256,
    whiten: bool = True,
    logit_penalty: Any = 0.07,
    sgd: bool = False,
    score: JointScore | None = None,
    optimizer: optax.GradientTransformation | None = None,
    then: EraserFunction | None = None,
) -> Eraser:
    """Train a network whose output has lost the concept's score and kept the task's.

    There is no guarantee, so check the leakage with `evaluate`. The output has the input's width,
    but may hold little that is linearly readable besides the task.

    Args:
        features, concept, task, weights, key, validation, steps, batch_size, learning_rate, noise,
            hidden, optimizer: as for `tcr_dis`.
        clean_share: the share of the steps, at the end, that have no noise.
        task_weight: the weight of keeping the task. Less leaks less, and keeps less.
        clean_task_weight: that weight during the steps without noise. Any weight leaves a trace of
            the concept, which a probe can read if the concept's classes are of equal size.
        whiten: penalise the probes' logits, which a network cannot evade by changing coordinates.
            Otherwise they are the paper's, `BCE(C=0.01)`, which let it keep more of the task, and
            leave more of the concept to nonlinear probes.
        logit_penalty: what a whitened probe pays for half its logits' variance, whatever the
            number of rows.
        sgd: train by SGD with momentum, which needs a larger `learning_rate`, in place of Adam.
        score: in place of those probes. If any label is continuous, the default is `MSE()`.
        then: an eraser to finish with, as for `tcr_dis`. `leace` makes the linear guard exact,
            but takes most of the task too unless `task_weight` is small.

    >>> eraser = tcr.erasers.tcr_era(features, concept, task=task, key=jax.random.key(0), steps=20)
    >>> eraser.method, eraser(features).shape
    ('tcr-era', (200, 4))
    """
    sample, tasks = concept_and_task(features, concept, task, weights, "tcr_era")
    assert tasks is not None
    concepts, kept = positions(sample, tasks)
    settings = as_settings(learning_rate=learning_rate, noise=noise)
    keeping = as_settings(task_weight=task_weight, clean_task_weight=clean_task_weight)
    batch_size = rows_per_step(sample, batch_size)
    count = batch_size or widen(sample.weights).sum()
    penalty = as_setting(logit_penalty, "logit_penalty", strict=True)
    probes = BCE(widen(1 / (penalty * count)), whiten=True) if whiten else BCE()
    options = {
        "target": erase(concepts) + preserve(kept) * keeping["task_weight"],
        "clean_target": erase(concepts) + preserve(kept) * keeping["clean_task_weight"],
        "score": score or (probes if all_classes(sample, tasks) else MSE()),
        "interaction": Overlap(),
        "q": 1,  # at 2 the push on a small score fades, and training stalls while it still leaks
        "steps": check_count(steps, "steps"),
        "batch_size": batch_size,
        "optimizer": optimizer or ("sgd" if sgd else None),
    }
    hidden = check_count(hidden, "hidden")
    settings["clean_share"] = as_setting(clean_share, "clean_share", 0, 1)
    recorded = keeping | {"whiten": bool(whiten), "logit_penalty": penalty}
    training = Training("tcr-era", options, hidden, settings, recorded, own_score=score is not None)
    passed = {"concept": concept, "task": task, "weights": weights, "validation": validation}
    key = require_key(key, "tcr_era")
    return fit_network(sample, tasks, training, key, then, features, **passed)
