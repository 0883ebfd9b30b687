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
    widen,
)

from ._eraser import Eraser, concept_and_task, make_eraser
from ._leace import leace

Method = Callable[..., Eraser]

# TCR-ERA's probes pay this times half their logits' variance, whatever the number of rows.
LOGIT_PENALTY = 0.07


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
        _settings(learning_rate=learning_rate, noise=noise),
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
    learning_rate: Any = 3e-2,
    noise: Any = 0.7,
    clean_share: Any = 0.4,
    task_weight: Any = 0.3,
    clean_task_weight: Any = 0.0,
    hidden: int = 256,
    score: JointScore | None = None,
    optimizer: optax.GradientTransformation | None = None,
    then: Method | None = None,
) -> Eraser:
    """Train a network whose output has lost the concept's score and kept the task's.

    There is no guarantee, so check the leakage with `evaluate`. The output has the input's width,
    but may hold little that is linearly readable besides the task.

    Args:
        features, concept, task, weights, key, validation, steps, learning_rate, noise, hidden,
            optimizer: as for `tcr_dis`.
        clean_share: the share of the steps, at the end, that have no noise.
        task_weight: the weight of keeping the task. Less leaks less, and keeps less.
        clean_task_weight: that weight during the steps without noise. Any weight leaves a trace of
            the concept, which a probe can read if the concept's classes are of equal size.
        score: by default `BCE` with the whitened penalty, which a network cannot evade by
            changing coordinates, or `MSE()` if any label is continuous.
        then: an eraser to finish with, as for `tcr_dis`. `leace` makes the linear guard exact,
            but takes most of the task too unless `task_weight` is small.

    >>> eraser = tcr.erasers.tcr_era(features, concept, task=task, key=jax.random.key(0), steps=20)
    >>> eraser.method, eraser(features).shape
    ('tcr-era', (200, 4))
    """
    rows = _Rows(features, concept, task, weights, validation)
    sample, tasks = rows.checked("tcr_era")
    concepts, kept = _positions(sample, tasks)
    settings = _settings(
        learning_rate=learning_rate,
        noise=noise,
        task_weight=task_weight,
        clean_task_weight=clean_task_weight,
    )
    whitened = BCE(1 / (LOGIT_PENALTY * widen(sample.weights).sum()), whiten=True)
    recipe = _Recipe(
        "tcr-era",
        erase(concepts) + preserve(kept) * settings["task_weight"],
        score or (whitened if _all_classes(sample, tasks) else MSE()),
        Overlap(),
        1,  # at q = 2 the push on a small score fades, and training stalls while it still leaks
        check_count(steps, "steps"),
        check_count(hidden, "hidden"),
        optimizer,
        settings | {"clean_share": as_setting(clean_share, "clean_share", 0, 1)},
        erase(concepts) + preserve(kept) * settings["clean_task_weight"],
    )
    return _fit(rows, sample, tasks, recipe, require_key(key, "tcr_era"), then)


def _settings(**values: Any) -> dict[str, Array]:
    return {name: as_setting(value, name) for name, value in values.items()}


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
    clean_target: Target | None = None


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
        clean_share=recipe.settings.get("clean_share", 0),
        clean_target=recipe.clean_target,
    )
    settings = recipe.settings | {"steps": recipe.steps, "hidden": recipe.hidden}
    if recipe.optimizer is not None:
        del settings["learning_rate"]
    eraser = make_eraser(recipe.method, [scale, fit.transform], fit.history, **settings)
    return eraser, fit.transform.apply(inputs), spare_key
