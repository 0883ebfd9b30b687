"""TCR-DIS and TCR-ERA (Pont and Garth): two targets for `edit` on one network."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax
from jaxtyping import Array, PRNGKeyArray

from tcrjax.concepts import BCE, MSE, Interaction, Interference, JointScore, Overlap
from tcrjax.editing import Rowwise, Target, disentangle, edit, erase, input_scale, mlp, preserve
from tcrjax.numerics import (
    Concepts,
    Sample,
    as_features,
    as_setting,
    check_count,
    compiled,
    is_traced,
    require_key,
)

from ._eraser import Eraser, concept_and_task, make_eraser
from ._leace import leace

Method = Callable[..., Eraser]


def tcr_dis(
    features: Any,
    concept: Any,
    *,
    task: Any = None,
    weights: Any = None,
    key: PRNGKeyArray | None = None,
    validation: Any = None,
    steps: int = 200,
    learning_rate: Any = 1e-2,
    noise: Any = 0.35,
    hidden: int = 256,
    score: JointScore | None = None,
    optimizer: optax.GradientTransformation | None = None,
    then: Method | None = leace,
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
    rows = _Rows(features, concept, task, weights, validation)
    sample, tasks = rows.checked("tcr_dis")
    concepts, kept = _positions(sample, tasks)
    recipe = _Recipe(
        "tcr-dis",
        disentangle(concepts, kept) + preserve(concepts, kept),
        score or (BCE() if _all_classes(sample, tasks) else MSE()),
        Interference(),
        2,
        check_count(steps, "steps"),
        check_count(hidden, "hidden"),
        optimizer,
        {
            "learning_rate": as_setting(learning_rate, "learning_rate"),
            "noise": as_setting(noise, "noise"),
        },
    )
    return _fit(rows, sample, tasks, recipe, require_key(key, "tcr_dis"), then)


def tcr_era(
    features: Any,
    concept: Any,
    *,
    task: Any = None,
    weights: Any = None,
    key: PRNGKeyArray | None = None,
    validation: Any = None,
    steps: int = 200,
    learning_rate: Any = 1e-2,
    noise: Any = 0.35,
    task_weight: Any = 1.0,
    hidden: int = 256,
    score: JointScore | None = None,
    optimizer: optax.GradientTransformation | None = None,
    then: Method | None = None,
    q: float = 1,
) -> Eraser:
    """Train a network whose output has lost the concept's score and kept the task's.

    >>> eraser = tcr.erasers.tcr_era(features, concept, task=task, key=jax.random.key(0), steps=20)
    >>> eraser.method, eraser(features).shape
    ('tcr-era', (200, 4))
    """
    rows = _Rows(features, concept, task, weights, validation)
    sample, tasks = rows.checked("tcr_era")
    concepts, kept = _positions(sample, tasks)
    task_weight = as_setting(task_weight, "task_weight")
    recipe = _Recipe(
        "tcr-era",
        erase(concepts) + preserve(kept) * task_weight,
        score or MSE(),
        Overlap(),
        q,
        check_count(steps, "steps"),
        check_count(hidden, "hidden"),
        optimizer,
        {
            "learning_rate": as_setting(learning_rate, "learning_rate"),
            "noise": as_setting(noise, "noise"),
            "task_weight": task_weight,
        },
    )
    return _fit(rows, sample, tasks, recipe, require_key(key, "tcr_era"), then)


class _Rows(NamedTuple):
    """An eraser's data as the caller gave it, which is how `then` receives it."""

    features: Any
    concept: Any
    task: Any
    weights: Any
    validation: Any

    def checked(self, caller: str) -> tuple[Sample, Concepts]:
        sample, tasks = concept_and_task(*self[:4], required_by=caller)
        assert tasks is not None
        return sample, tasks


class _Recipe(NamedTuple):
    method: str
    target: Target
    score: JointScore
    interaction: Interaction
    q: float
    steps: int
    hidden: int
    optimizer: optax.GradientTransformation | None
    settings: dict[str, Array]


def _positions(sample: Sample, tasks: Concepts) -> tuple[range, range]:
    count = len(sample.layout)
    return range(count), range(count, count + len(tasks.layout))


def _all_classes(sample: Sample, tasks: Concepts) -> bool:
    return all(concept.classes is not None for concept in sample.layout + tasks.layout)


def _fit(
    rows: _Rows,
    sample: Sample,
    tasks: Concepts,
    recipe: _Recipe,
    key: PRNGKeyArray,
    then: Method | None,
) -> Eraser:
    recipe.score.check(sample.with_concepts(sample.concepts, tasks))
    if is_traced(sample, tasks, recipe, key) and rows.validation is None:
        # Under `vmap` this makes the whole method one program. Eagerly, `then` may be host code.
        encoded = _Rows(sample.features, sample.concepts, tasks, sample.weights, None)
        return compiled(_train_and_follow)(encoded, sample, tasks, recipe, key, then)
    return _train_and_follow(rows, sample, tasks, recipe, key, then)


def _train_and_follow(
    rows: _Rows,
    sample: Sample,
    tasks: Concepts,
    recipe: _Recipe,
    key: PRNGKeyArray,
    then: Method | None,
) -> Eraser:
    network, edited, key = _train(sample, tasks, recipe, key)
    if then is None:
        return network
    if not is_traced(network) and network.status != 0:
        raise ValueError("Training diverged to NaN. Lower `learning_rate`.")
    validation = rows.validation and (network(rows.validation[0]), *rows.validation[1:])
    edited = edited.reshape(*as_features(rows.features).shape[:-1], -1)
    following = then(
        edited, rows.concept, task=rows.task, weights=rows.weights, key=key, validation=validation
    )
    if not isinstance(following, Eraser):
        following = make_eraser("custom", [Rowwise(following, edited.shape[-1])])
    return network.followed_by(following)


@compiled
def _train(
    sample: Sample, tasks: Concepts, recipe: _Recipe, key: PRNGKeyArray
) -> tuple[Eraser, Array, PRNGKeyArray]:
    """The network, its output on the fitting rows, and a key left over."""
    sample = sample.with_concepts(sample.concepts, tasks).clean()
    start_key, edit_key, spare_key = jax.random.split(key, 3)
    scale = input_scale(sample)
    inputs = scale.apply(sample.features)
    network = mlp(inputs.shape[1], hidden=recipe.hidden, key=start_key)
    fit = edit(
        inputs,
        sample.concepts,
        recipe.target,
        key=edit_key,
        steps=recipe.steps,
        learning_rate=recipe.settings["learning_rate"],
        optimizer=recipe.optimizer,
        transform=jax.tree.map(lambda leaf: leaf.astype(inputs.dtype), network),
        score=recipe.score,
        interaction=recipe.interaction,
        weights=sample.weights,
        q=recipe.q,
        noise=recipe.settings["noise"],
    )
    settings = recipe.settings | {"steps": recipe.steps, "hidden": recipe.hidden}
    if recipe.optimizer is not None:
        del settings["learning_rate"]
    eraser = make_eraser(recipe.method, [scale, fit.transform], fit.history, **settings)
    return eraser, fit.transform.apply(inputs), spare_key
