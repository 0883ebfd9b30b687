"""What BLUR, CELLS and CLUSTERS start from: rows after LEACE, white within task classes."""

import copy
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from tcrjax.core import (
    Concepts,
    Sample,
    as_concepts,
    gram_rows,
    hosted,
    require_concrete,
    safe_divide,
    to_jax,
    widen,
)
from tcrjax.editing import Affine, Cells, Scale, Transform, common_units
from tcrjax.numerics import pca_whitening, predicted, principal_axes

from ._eraser import Eraser, concept_and_task, make_eraser
from ._leace import leace

BETWEEN = 0.01  # of the variance between classes is whitened too, for a task that has no noise
NEGLIGIBLE = 1e-7  # of the largest variance of standardised columns; what LEACE removed is below it
NARROW = 16  # columns for each further class of the label
TASK_WEIGHT = 0.5  # of its best direction, where all the variance counts 1
MOST_TASK_CLASSES, MOST_CONCEPT_CLASSES = 9, 17

Matrix = Float[np.ndarray, "a b"]


class Whitened(NamedTuple):
    """The fitting rows of positive weight.

    Attributes:
        linear: LEACE, given the label if there is one, or the identity if that is left out.
        scale, read, write: its output is `scale`, then `@ read`, to be `rows`, and `write` undoes
            `read`.
        sizes: the size to which each column's rounding is relative, in the units of `scale`.
        sample: the concepts and weights, with what the label leaves of `rows` as features.
        given, task: the label within which they are white, and the one to keep.
        importance: a quadratic form, for a direction's share of the variance and of the task.
        task_axes: orthonormal directions of the task, the clearest first.
    """

    linear: Eraser
    sizes: Float[np.ndarray, "d"]
    scale: Scale
    read: Matrix
    write: Matrix
    rows: Matrix
    sample: Any
    given: Any
    task: Any
    importance: Matrix
    task_axes: Matrix

    @property
    def centred(self) -> Matrix:
        """The rows as `scale` gives them."""
        return self.rows @ self.write

    @property
    def task_classes(self) -> Int[np.ndarray, "n"]:
        """The `class_numbers` of the given label, or one class for all rows if it has none."""
        if self.given is None or self.given.layout[0].classes is None:
            return np.zeros(len(self.rows), int)
        return class_numbers(self.given, MOST_TASK_CLASSES)

    def concept_classes(self, index: int) -> Int[np.ndarray, "n"]:
        return class_numbers(self.sample.concepts.select([index]), MOST_CONCEPT_CLASSES)

    def settings(self, customised: bool) -> dict[str, Any]:
        """What `Eraser.options` and `Eraser.conditional` need to know of these rows."""
        flags = {"customised": customised, "unconditional": self.given is None}
        return {name: True for name, raised in flags.items() if raised}

    def cell_stages(self, axes: Matrix, points: Matrix, outputs: Matrix) -> list[Transform]:
        """Stages that replace a row by the output of the point nearest to `rows @ axes`."""
        scores = Affine(*self.cast(self.read @ (axes @ points.T), -(points**2).sum(axis=1) / 2))
        centres, origin = map(np.asarray, self.restoring(outputs))
        cells = Cells(scores, *self.cast(centres + origin))
        return [*self.linear.stages, *self.cast(self.scale), cells]

    def restoring(self, matrix: Matrix) -> tuple[Any, Any]:
        """A matrix and bias that take `x` to `x @ matrix`, in the coordinates of the input."""
        return self.cast(matrix @ self.write / self.scale.factor, self.scale.origin)

    def cast(self, *trees: Any) -> Any:
        dtype = jax.tree.leaves(self.linear.stages)[0].dtype
        return to_jax(jax.tree.map(lambda leaf: np.asarray(leaf, dtype), trees))


def host_eraser(method: str, *parts: Any, **settings: Any) -> Eraser:
    """`make_eraser`, without compiling."""
    return to_jax(hosted(make_eraser)(method, *parts, **settings))


def whitened(
    caller: str,
    features: Any,
    concept: Any,
    task: Any,
    given: Any,
    weights: Any,
    units: Any,
    after_leace: bool = True,
) -> Whitened:
    """`given` is the task by default. `units` is what counts as 1 in each column."""
    require_concrete(caller, features, concept, task, given, weights)
    sample: Any
    sample, tasks = concept_and_task(features, concept, task, weights)
    shape = np.shape(features)[:-1]
    used = np.asarray(sample.weights) != 0
    label = tasks if given is None else as_concepts(given, shape, "given", used.reshape(shape))
    if units is not None and (np.shape(units) != sample.features.shape[1:] or min(units) <= 0):
        raise ValueError("`units` must hold one positive number for each column of the features.")
    sample, label, tasks = jax.tree.map(lambda leaf: np.asarray(leaf)[used], (sample, label, tasks))
    # With a task beside `given`, LEACE spares directions that may be noise. In narrow features each
    # is a large and random part of the whole, so there the label stands in for such a task.
    classes = len(label.layout[0].classes or "-") if label else 0
    other = None if given is None or given is task else tasks
    other = copy.copy(label) if sample.features.shape[1] < NARROW * (classes - 1) else other
    if after_leace:
        how: Any = {"weights": sample.weights, "task": other, "given": label}
        linear = leace(sample.features, sample.concepts, **how)
    else:
        zeros = 0 * widen(sample.features[0])
        linear = host_eraser("identity", [Scale(zeros, zeros + 1)])
    erased = np.asarray(linear(widen(sample.features)), float)
    spread = np.linalg.norm(
        hosted(gram_rows)(sample.features.astype(float), sample.weights), axis=0
    )
    scale, *rest = _coordinates(sample.with_features(erased), spread, label, tasks, units)
    sizes = np.hypot(spread, np.average(sample.features, 0, sample.weights))
    # LEACE carries each column's rounding into the others.
    sizes = np.maximum(sizes, np.sqrt(sizes**2 @ np.asarray(linear.matrix, float) ** 2))
    return Whitened(linear, sizes * scale.factor, scale, *rest)


@hosted
def _coordinates(sample: Any, spread: Any, given: Any, task: Any, units: Any) -> tuple[Any, ...]:
    """`spread` is the columns' before LEACE, beside which its rounding is seen to be nothing."""
    sample = sample.clean()
    shares = sample.weights / sample.weights.sum()
    mean = shares @ sample.features
    rows = sample.features - mean
    scale = Scale(mean, 1 / np.asarray(common_units(spread) if units is None else units, float))
    rows, spread = rows * scale.factor, spread * scale.factor

    left = rows - _explained(rows, given, shares)
    within, whole = ((own.T * shares) @ own for own in (left, rows))
    inverse = safe_divide(1, spread)
    covariance = (within + BETWEEN * (whole - within)) * np.outer(inverse, inverse)
    white: Any = pca_whitening(covariance, NEGLIGIBLE, NEGLIGIBLE)
    kept = white.variances > 0
    read, write = inverse[:, None] * white.read[:, kept], white.write[kept] * spread
    rows = rows @ read

    between = _explained(rows, task, shares)
    ratios, task_axes = leading((between.T * shares) @ between)
    clarity = (ratios / (1 + ratios))[ratios > NEGLIGIBLE]
    task_axes = task_axes[:, : len(clarity)]
    importance = write @ write.T / (np.trace(whole) or 1)
    importance += (
        TASK_WEIGHT * (task_axes * clarity / clarity.max(initial=NEGLIGIBLE)) @ task_axes.T
    )
    sample = Sample(left @ read, sample.concepts, sample.weights)
    return scale, read, write, rows, sample, given, task, importance, task_axes


def _explained(rows: Any, label: Concepts | None, shares: Any) -> Any:
    """The centred rows' regression on a label, and 0 where that is unknown."""
    if label is None:
        return np.zeros_like(rows)
    sample = Sample(rows, label, shares).clean().pooled()
    return predicted(sample.concepts.columns, rows, shares)


def leading(matrix: Matrix, most: int | None = None) -> tuple[Any, Any]:
    """The largest eigenvalues and their vectors."""
    values, vectors = hosted(principal_axes)(matrix)  # type: ignore[arg-type]
    return values[:most], vectors[:, :most]


def class_numbers(label: Any, most: int) -> np.ndarray:
    """For one label, each row's class or -1. The smallest are merged, and values are binned."""
    known = np.ones(len(label.columns), bool) if label.known is None else label.known.all(axis=1)
    if label.layout[0].classes is None:
        values = label.columns[:, 0]
        codes = np.searchsorted(np.quantile(values[known], [0.25, 0.5, 0.75]), values)
    else:
        codes = hosted(Concepts.one_hot)(label).argmax(axis=1)
    places = np.argsort(np.argsort(-np.bincount(codes, known), kind="stable"))
    return np.where(known, np.minimum(places[codes], most - 1), -1)


def class_means(
    values: Matrix, codes: Int[np.ndarray, "n"], weights: Float[np.ndarray, "n"]
) -> Matrix:
    members = [codes == code for code in np.unique(codes[codes >= 0])]
    return np.array([np.average(values[own], 0, weights[own]) for own in members])
