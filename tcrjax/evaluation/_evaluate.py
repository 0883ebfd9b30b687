"""Task utility and linear leakage, as the TCR paper measures them."""

import dataclasses
import itertools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from tcrjax.core import (
    Grid,
    Layout,
    Sample,
    Shown,
    closed_form,
    lightly_compiled,
    percent,
    plain,
    status_of,
    xp,
)
from tcrjax.datasets import Splits, as_splits
from tcrjax.frames import takes_frames
from tcrjax.judging import as_stack, concept_columns, gathered, originals, retained
from tcrjax.numerics import resolved_alike
from tcrjax.wording import negative_note

from ._probes import (
    Tally,
    labelled,
    labelled_splits,
    least_squares_probe,
    logistic_probe,
    standardised,
    tally,
)

MOST_GROUPS = 100_000


class Metrics(eqx.Module):
    """The figures of one split, as fractions. Intervals are (low, high) at 95%.

    Attributes:
        accuracy: of the task probe. NaN without a task, like every figure of the task.
        wga: the least task accuracy over the groups that have rows.
        tpr_gap: for each task class the range of its accuracy over the concept's classes, and
            then the root mean square over task classes.
        leakages: for each concept, its probe's balanced accuracy scaled so that chance is 0 and
            perfect is 1. For a continuous concept, R² clipped at 0, with no interval.
        group_accuracy: by task class and concept group; NaN where a group is empty.
        group_counts: the weight of the rows in each group.

    >>> result = tcr.evaluation.evaluate(features, concept, task=task, split=split)
    >>> result.val.group_counts.shape, result.val.wga_interval.shape
    ((2, 2), (2,))
    """

    accuracy: Float[Array, ""]
    accuracy_interval: Float[Array, "2"]
    wga: Float[Array, ""]
    wga_interval: Float[Array, "2"]
    tpr_gap: Float[Array, ""]
    leakages: Float[Array, "k"]
    leakage_intervals: Float[Array, "k 2"]
    group_accuracy: Float[Array, "classes groups"]
    group_intervals: Float[Array, "classes groups 2"]
    group_counts: Float[Array, "classes groups"]

    @property
    def leakage(self) -> Float[Array, ""]:
        """The leakage furthest from 0 among the concepts."""
        return _of_leakiest(self.leakages, self.leakages)

    @property
    def leakage_interval(self) -> Float[Array, "2"]:
        return _of_leakiest(self.leakage_intervals, self.leakages)


@closed_form
def _of_leakiest(figures: Array, leakages: Float[Array, "k"]) -> Array:
    axis = leakages.ndim - 1
    leakiest = (
        xp.abs(leakages).argmax(axis).reshape(leakages.shape[:-1] + (1,) * (figures.ndim - axis))
    )
    return xp.take_along_axis(figures, leakiest, axis).squeeze(axis)


class Evaluation(Shown):
    """The result of `evaluate`: `Metrics` for each split, with the test split's at hand.

    Attributes:
        concepts: the name of each entry of `leakages`.
        task_classes: the name of each row of the group tables.
        concept_groups: the name of each column: one class of every concept that has classes.
        retained: the share of `original` that the features still hold, if it was passed.

    >>> result = tcr.evaluation.evaluate(features, concept, task=task, split=split)
    >>> bool(result.wga == result.test.wga), result.concept_groups
    (True, ((0,), (1,)))
    """

    train: Metrics
    val: Metrics
    test: Metrics
    status: Int[Array, ""]
    concepts: tuple[str, ...] = eqx.field(static=True)
    task_classes: tuple[Any, ...] = eqx.field(static=True)
    concept_groups: tuple[tuple[Any, ...], ...] = eqx.field(static=True)
    retained: Float[Array, ""] | None = None

    @property
    def wga(self) -> Float[Array, ""]:
        return self.test.wga

    @property
    def accuracy(self) -> Float[Array, ""]:
        return self.test.accuracy

    @property
    def leakage(self) -> Float[Array, ""]:
        return self.test.leakage

    @property
    def tpr_gap(self) -> Float[Array, ""]:
        return self.test.tpr_gap

    def _text(self) -> list[str | Grid]:
        splits = self.train, self.val, self.test
        titles = {"accuracy": "Accuracy", "wga": "Worst-group accuracy", "tpr_gap": "TPR gap"}
        figures = {title: [getattr(own, name) for own in splits] for name, title in titles.items()}
        for index, name in enumerate(self.concepts):
            title = f"Linear leakage of {name}" if self.concepts[1:] else "Linear leakage"
            figures[title] = [own.leakages[index] for own in splits]
        figures = plain(figures | {"Retained": [None, None, self.retained]})
        rows = [[title, *map(percent, own)] for title, own in figures.items() if set(own) != {None}]
        header = ["", "Train", "Validation", "Test"]
        leakages = Grid(header, [row for row in rows if "leakage" in row[0]])
        return [Grid(header, rows), *negative_note(leakages)]


@takes_frames
def evaluate(
    features: Any,
    concept: Any,
    *,
    task: Any = None,
    split: Any,
    weights: Any = None,
    original: Any = None,
    stack: Any = None,
) -> Any:
    """Fit fresh probes for the task and the concept, and measure them on every split.

    Probes are logistic, on standardised train rows, with C from 0.01 to 100 chosen by validation
    accuracy. They are not balanced by class or group unless `weights` does it. This is the TCR
    paper's protocol, for comparing with its tables. Its leakage is 0 for a rare concept, and after
    LEACE whatever remains, so ask `tcr.scorecard` whether a concept is gone.

    Args:
        features: the representation to judge, edited or not, of shape (..., d).
        concept: one concept or several, as for `describe`.
        task: class labels. Without them only leakage is measured.
        split: "train", "val" or "test" for each row, or 0, 1 or 2, which may be traced.
        weights: one per row.
        original: the unedited features, to measure how much of them is `retained`.
        stack: names the leading axes of `features` that hold many runs, as for `scorecard`. The
            result is then a `Stack` of evaluations, and the call runs on the host.

    >>> erased = tcr.erasers.leace(features[:100], concept[:100])(features)
    >>> float(tcr.evaluation.evaluate(erased, concept, task=task, split=split).train.leakage)
    0.0
    """
    if stack is not None:
        features, axes = as_stack(features, stack, "features")
        distinct, which = originals(original, features, axes)
        how = {"task": task, "split": split, "weights": weights}
        members = [
            evaluate(features[at], concept, original=distinct[index], **how)
            for at, index in np.ndenumerate(which)
        ]
        return gathered(axes, members, _figures)
    splits = as_splits(features, concept, task, split, weights)
    count = math.prod(len(c.classes or "-") for c in splits.train.layout)
    if count > MOST_GROUPS:
        raise ValueError(
            f"The task and concepts make {count} groups, over the limit of {MOST_GROUPS}. "
            "Evaluate fewer concepts at a time."
        )
    has_task = task is not None
    found = _resolving_values(_evaluate(splits.padded(), has_task), splits, has_task)
    if original is None:
        return found
    share = retained(features, original, split=split, weights=weights)
    return dataclasses.replace(found, retained=share)


def _figures(one: Evaluation) -> dict[str, Any]:
    leakages = concept_columns(
        "leakage", dict(zip(one.concepts, one.test.leakages.tolist(), strict=True))
    )
    names = "accuracy", "wga", "tpr_gap", "retained"
    return leakages | {name: getattr(one, name) for name in names}


def _resolving_values(found: Evaluation, splits: Splits, has_task: bool) -> Evaluation:
    """With the R² of continuous concepts from whitened rows, if float32 cannot resolve these."""
    values = np.array([own.classes is None for own in splits.train.layout[: len(found.concepts)]])
    if not values.any() or (white := resolved_alike(splits)) is splits:
        return found

    def leakages(one: Evaluation) -> list[Array]:
        return [own.leakages for own in (one.train, one.val, one.test)]

    again = leakages(_evaluate(Splits(*white).padded(), has_task))
    mixed = [jnp.where(values, new, old) for new, old in zip(again, leakages(found), strict=True)]
    return eqx.tree_at(leakages, found, mixed)


@lightly_compiled
def _evaluate(splits: Splits, has_task: bool) -> Evaluation:
    splits = jax.lax.stop_gradient(splits.clean())
    layout = splits.train.layout
    concepts = Layout(layout[:-1] if has_task else layout)
    leakages, intervals, converged = zip(
        *(_linear_leakage(splits, index) for index in range(len(concepts))), strict=True
    )
    right = [jnp.full_like(part.weights, jnp.nan) for part in splits]
    if has_task:
        right, task_converged = logistic_probe(standardised(labelled_splits(splits, len(concepts))))
        converged = (*converged, task_converged)

    task_classes = _at_least_two(layout[-1].classes) if has_task else (None,)
    groups = tuple(itertools.product(*(_at_least_two(c.classes) for c in concepts if c.classes)))
    train, val, test = [
        _metrics(
            *_task_tallies(part, right[index], len(concepts), (len(task_classes), len(groups))),
            jnp.stack(leakages)[:, index],
            jnp.stack(intervals)[:, index],
        )
        for index, part in enumerate(splits)
    ]
    status = status_of(splits, jnp.stack(converged).all())
    return Evaluation(train, val, test, status, concepts.names, task_classes, groups)


def largest_leakage(train: Sample, val: Sample) -> Float[Array, ""]:
    """The linear leakage that `select` limits, of clean rows."""
    splits = Splits(train, val, val)
    leakages = [_linear_leakage(splits, index)[0] for index in range(len(train.layout))]
    return jnp.abs(jnp.stack(leakages)).max()


def _at_least_two(classes: Any) -> tuple[Any, ...]:
    """A constant label is encoded as the second of two classes."""
    return classes if len(classes) > 1 else (None, *classes)


def _linear_leakage(
    splits: Splits, index: int
) -> tuple[Float[Array, "3"], Float[Array, "3 2"], Array]:
    parts = labelled_splits(splits, index)
    if splits.train.layout[index].classes is None:
        values = jnp.maximum(jnp.stack(least_squares_probe(parts)), 0)
        return values, jnp.full((3, 2), jnp.nan, values.dtype), jnp.array(True)
    right, converged = logistic_probe(standardised(parts))
    results = [part.recalls(own).leakage() for part, own in zip(parts, right, strict=True)]
    values, intervals = map(jnp.stack, zip(*results, strict=True))
    return values, intervals, converged


def _task_tallies(
    sample: Sample, right: Float[Array, "n"], concept_count: int, shape: tuple[int, int]
) -> tuple[Tally, Tally]:
    """The task probe's tally over all rows, and by group over the rows that have every label."""
    groups, weights = jnp.zeros(len(right), int), sample.weights
    if len(sample.layout) > concept_count:
        task = labelled(sample, concept_count)
        groups, weights = task.classes, task.weights
    overall = tally(right, groups, shape[0], weights).pooled()
    for index in range(concept_count):
        if sample.layout[index].classes is not None:
            concept = labelled(sample, index)
            groups = groups * concept.class_count + concept.classes
            weights = jnp.minimum(weights, concept.weights)
    by_group = tally(right, groups, math.prod(shape), weights)
    return overall, Tally(*(part.reshape(shape) for part in by_group))


def _metrics(overall: Tally, groups: Tally, leakages: Array, intervals: Array) -> Metrics:
    rates, group_intervals = groups.rate, groups.interval()
    gaps = jnp.nanmax(rates, axis=1) - jnp.nanmin(rates, axis=1)
    comparable = (groups.total > 0).sum(axis=1) > 1
    poison = 0 * overall.rate  # `nanmin` must skip empty groups, but not a failed probe
    return Metrics(
        overall.rate,
        overall.interval(),
        jnp.nanmin(rates) + poison,
        jnp.nanmin(group_intervals, axis=(0, 1)) + poison,
        jnp.sqrt(jnp.mean(gaps**2, where=comparable)) + poison,
        leakages,
        intervals,
        rates,
        group_intervals,
        groups.total,
    )
