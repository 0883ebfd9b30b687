"""What TRIM, BLUR, CELLS and CLUSTERS start from: rows after LEACE, white within task classes."""

import copy
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from tcrjax.attackers import at_most
from tcrjax.core import (
    Concepts,
    Sample,
    as_concepts,
    closed_step,
    gram_rows,
    hosted,
    is_traced,
    masked,
    needed,
    safe_divide,
    safe_sqrt,
    shares,
    widen,
    widest_float,
    xp,
)
from tcrjax.editing import Affine, Cells, Scale, Transform, common_units
from tcrjax.numerics import gram, pca_whitening, predicted, principal_axes

from ._eraser import Eraser, concept_and_task, make_eraser
from ._leace import leace

BETWEEN = 0.01  # of the variance between classes is whitened too, for a task that has no noise
NEGLIGIBLE = 1e-7  # of the largest variance of standardised columns; what LEACE removed is below it
NARROW = 16  # columns for each further class of the label
TASK_WEIGHT = 0.5  # of its best direction, where all the variance counts 1
MOST_TASK_CLASSES, MOST_CONCEPT_CLASSES = 9, 17
MOST_ENTRIES, FEWEST_ROWS = 2**24, 20_000  # of the rows that are kept once LEACE has seen all
ABSENT = -1e30  # the score of a cell that only fills a static shape

Matrix = Float[Array, "a b"]


class Whitened(NamedTuple):
    """The fitting rows. In compiled code, directions that do not vary stay as columns of zeros.

    Attributes:
        linear: LEACE, given the label if there is one, or the identity if that is left out.
        scale, read, write: its output is `scale`, then `@ read`, to be `rows`, and `write` undoes
            `read`.
        sizes: the size to which each column's rounding is relative, in the units of `scale`.
        sample: the concepts and weights, with what the label leaves of `rows` as features.
        given, task: the label within which they are white, and the one to keep.
        importance: a quadratic form, for a direction's share of the variance and of the task.
        task_axes: orthonormal directions of the task, the clearest first.
        settings: what `Eraser.options` and `Eraser.conditional` need to know of these rows.
    """

    linear: Eraser
    sizes: Float[Array, "d"]
    scale: Scale
    read: Matrix
    write: Matrix
    rows: Matrix
    sample: Sample
    given: Any
    task: Any
    importance: Matrix
    task_axes: Matrix
    settings: dict[str, Any]

    def task_classes(self) -> tuple[Int[Array, "n"], int]:
        """The `class_numbers` of the given label, or one class for all rows if it has none."""
        if self.given is None or self.given.layout[0].classes is None:
            return xp.zeros(len(self.rows), int), 1
        return class_numbers(self.given, self.sample.weights, MOST_TASK_CLASSES)

    def concept_classes(self, index: int) -> tuple[Int[Array, "n"], int]:
        one = self.sample.concepts.select([index])
        return class_numbers(one, self.sample.weights, MOST_CONCEPT_CLASSES)

    def white_stages(self, axes: Matrix) -> list[Transform]:
        """Stages that take new rows to `rows @ axes`."""
        matrix = self.read @ axes
        return [*self.linear.stages, self.scale, Affine(matrix, xp.zeros_like(matrix[0]))]

    def cell_stages(
        self, axes: Matrix, points: Matrix, outputs: Matrix, present: Bool[Array, "cells"]
    ) -> list[Transform]:
        """Stages that replace a row by the output of the point nearest to `rows @ axes`."""
        kept = needed(present)
        offsets = xp.where(present, -(points**2).sum(axis=1) / 2, ABSENT)[kept]
        scores = Affine(self.read @ (axes @ points[kept].T), offsets)
        back = self.restoring(outputs[kept])
        return [*self.linear.stages, self.scale, Cells(scores, back.matrix + back.bias[None])]

    def restoring(self, matrix: Matrix) -> Affine:
        """`x @ matrix`, in the coordinates of the input."""
        return Affine(matrix @ self.write / self.scale.factor[None], self.scale.origin)

    def eraser(self, method: str, *parts: Any, **settings: Any) -> Eraser:
        """`make_eraser`, in the features' own float type."""
        dtype = jax.tree.leaves(self.linear.stages)[0].dtype
        parts = jax.tree.map(lambda leaf: leaf.astype(dtype), parts)
        return make_eraser(method, *parts, **settings)


def whitened(
    features: Any,
    concept: Any,
    task: Any,
    given: Any,
    weights: Any,
    units: Any,
    after_leace: bool = True,
    first: Eraser | None = None,
) -> Whitened:
    """`given` is the task by default. `units` and `first` are as for `blur`."""
    sample, tasks = concept_and_task(features, concept, task, weights)
    shape, used = np.shape(features)[:-1], sample.weights != 0
    label = tasks if given is None else as_concepts(given, shape, "given", used.reshape(shape))
    if units is not None:
        units = units if is_traced(units) else np.asarray(units, float)
        if units.shape != sample.features.shape[1:] or not (is_traced(units) or units.min() > 0):
            raise ValueError(
                "`units` must hold one positive number for each column of the features."
            )
    if first is None and after_leace:
        own = None if given is None or given is task else label
        first = first_stage(sample.features, sample.concepts, tasks, own, sample.weights)
    elif first is not None and not _is_leace(first, sample.features.shape[1]):
        raise ValueError(
            "`first` must be the result of `leace` on rows like these. If a column lies far from "
            "0, subtract its offset before both fits."
        )
    if not is_traced(sample, label, tasks):
        sample, label, tasks = _thinned(sample, label, tasks)
    return _coordinates(first, sample, label, tasks, units)


def first_stage(features: Any, concept: Any, task: Any, given: Any, weights: Any) -> Eraser:
    """The LEACE of `whitened`, for a matrix that may be on disk. `given` is not the task."""
    label, other = (task, None) if given is None else (given, task)
    label = None if label is None else as_concepts(label, features.shape[:1], "given")
    # With a task beside `given`, LEACE spares directions that may be noise. In narrow features each
    # is a large and random part of the whole, so there the label stands in for such a task.
    classes = len(label.layout[0].classes or "-") if label else 0
    other = copy.copy(label) if features.shape[1] < NARROW * (classes - 1) else other
    return leace(features, concept, weights=weights, task=other, given=label)


def _is_leace(first: Any, width: int) -> bool:
    alone = isinstance(first, Eraser) and first.method == "leace" and len(first.stages) == 1
    return alone and first.widths[-1] == width


@hosted
def _thinned(sample: Any, given: Any, task: Any) -> Any:
    """The rows of positive weight, or if they are very many, a choice that keeps rare groups."""
    rows, weights = np.flatnonzero(sample.weights), sample.weights.copy()
    if len(rows) > (most := max(MOST_ENTRIES // max(sample.features.shape[1], 256), FEWEST_ROWS)):
        labels = [sample.concepts.select([index]) for index in range(len(sample.layout))]
        codes = [
            class_numbers(own, weights, MOST_TASK_CLASSES)[0] for own in [*labels, given] if own
        ]
        groups = np.unique(np.array(codes)[:, rows], axis=1, return_inverse=True)[1]
        fewer, stands_for = at_most(groups, most, 0)
        rows = rows[fewer]
        weights[rows] *= stands_for
    whole = Sample(sample.features, sample.concepts, weights), given, task
    return whole if len(rows) == len(weights) else jax.tree.map(lambda leaf: leaf[rows], whole)


@closed_step
def _coordinates(linear: Any, sample: Any, given: Any, task: Any, units: Any) -> Whitened:
    sample, wide = sample.clean(), widest_float()
    if linear is None:
        zeros = xp.zeros_like(sample.features[0])
        linear = make_eraser("identity", [Scale(zeros, zeros + 1)])
    weights = sample.weights.astype(wide)
    share = shares(weights)
    # Beside the columns' spread before LEACE, its rounding is seen to be nothing.
    spread = safe_sqrt((gram_rows(sample.features, sample.weights).astype(wide) ** 2).sum(axis=0))
    sizes = xp.hypot(spread, xp.einsum("n,nd->d", share, sample.features))
    # LEACE carries each column's rounding into the others.
    sizes = xp.maximum(sizes, xp.sqrt(sizes**2 @ linear.as_affine().matrix.astype(wide) ** 2))
    rows = linear.apply(widen(sample.features)).astype(wide)
    scale = Scale(share @ rows, 1 / (common_units(spread) if units is None else units))
    rows, spread = masked(scale.apply(rows), share != 0), spread * scale.factor

    roots = safe_sqrt(share)[:, None]
    whole, explained = gram(rows * roots), _explained(rows, given, share)
    within = whole if given is None else gram((rows - explained) * roots)
    inverse = safe_divide(1, spread)
    covariance = (within + BETWEEN * (whole - within)) * xp.outer(inverse, inverse)
    least = max(NEGLIGIBLE, 30 * float(np.finfo(wide).eps))
    white = pca_whitening(covariance, least, least)
    kept = needed(or_first(white.variances > 0))
    read, write = inverse[:, None] * white.read[:, kept], white.write[kept] * spread[None]
    rows = rows @ read

    importance = safe_divide(write @ write.T, xp.trace(whole))
    task_axes = xp.zeros_like(importance[:, :0])
    if task is not None:
        ratios, task_axes = leading(
            gram(_explained(rows, task, share) * roots), task.columns.shape[1]
        )
        real = needed(ratios > least)
        clarity = xp.where(ratios > least, ratios / (1 + ratios), 0)[real]
        task_axes = task_axes[:, real] * (clarity > 0)[None]
        weight = TASK_WEIGHT * clarity / clarity.max(initial=least)
        importance = importance + (task_axes * weight[None]) @ task_axes.T
    left = rows if given is None else rows - _explained(rows, given, share)
    flags = {"customised": units is not None, "unconditional": given is None}
    return Whitened(
        linear,
        sizes * scale.factor,
        scale,
        read,
        write,
        rows,
        Sample(left, sample.concepts, weights),
        given,
        task,
        importance,
        task_axes,
        {name: True for name, raised in flags.items() if raised},
    )


def _explained(rows: Matrix, label: Concepts | None, share: Float[Array, "n"]) -> Any:
    """The centred rows' regression on a label, and 0 where that is unknown."""
    if label is None:
        return 0
    columns = Sample(rows[:, :0], label, share).clean().pooled().concepts.columns
    return predicted(columns, rows, share)


def or_first(kept: Bool[Array, "k"]) -> Bool[Array, "k"]:
    """An eraser that keeps nothing still needs a column."""
    return kept | (xp.arange(len(kept)) == 0)


def leading(matrix: Matrix, most: int | None = None) -> tuple[Float[Array, "b"], Matrix]:
    """The largest eigenvalues and their vectors."""
    values, vectors = principal_axes(matrix)
    return values[:most], vectors[:, :most]


def class_numbers(label: Concepts, weights: Any, most: int) -> tuple[Int[Array, "n"], int]:
    """Each row's class or -1, and the classes' number. The smallest merge; values are binned."""
    known = (weights != 0) & (True if label.known is None else label.known.all(axis=1))
    if label.layout[0].classes is None:
        codes, count = quantile_bins(label.columns[:, 0], known, 4), 4
    else:
        members = label.one_hot()
        codes, count = members.argmax(axis=1), members.shape[1]
    sizes = (known[:, None] & (codes[:, None] == xp.arange(count)[None])).sum(axis=0)
    places = xp.argsort(xp.argsort(-sizes, stable=True))
    return xp.where(known, xp.minimum(places[codes], most - 1), -1), min(count, most)


def quantile_bins(values: Float[Array, "n"], used: Bool[Array, "n"], count: int) -> Int[Array, "n"]:
    """For each value, which of `count` equal parts of the used values it lies in."""
    ordered = xp.sort(xp.where(used, values, xp.inf))
    edges = ordered[(xp.arange(1, count) * xp.maximum(used.sum() - 1, 0)) // count]
    return (values[:, None] > edges[None]).sum(axis=1)


def members_of(codes: Int[Array, "n"], count: int, weights: Float[Array, "n"]) -> Matrix:
    """For each class, the weights of its rows and 0 for the others."""
    return xp.where(xp.arange(count)[:, None] == codes[None], weights[None], 0)


def class_means(values: Matrix, members: Matrix) -> Matrix:
    """0 for a class that has no rows."""
    return safe_divide(members @ values, members.sum(axis=1, keepdims=True))
