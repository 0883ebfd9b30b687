"""What is left of concepts once another label is known, and how much of that the rows support."""

import functools
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float

from tcrjax.core import (
    Concept,
    Concepts,
    Layout,
    Sample,
    as_concepts,
    centre,
    epsilon,
    gram_rows,
    map_rows,
    safe_divide,
    shares,
    stop_gradient,
    xp,
)

from ._psd import principal_axes, solve_psd, whitener
from ._regression import Regression, predicted

GIVEN = "(given)"  # the name of a label that is in a sample only to be conditioned on
# With more classes than this, of fewer rows on average than this, a block each would fit noise.
MANY_CLASSES, SMALL_CLASS = 20, 50
# Noise exceeds `√d + √m` by this much in under 1 draw of 20 (Davidson and Szarek, 2001).
MARGIN = 2.5
# An exact guard is worth this share of what is explained of `given` if it takes one more
# direction, and 1/m of it if it takes m.
AFFORDABLE = 0.25


def with_given(sample: Sample, given: Any, rows: tuple[int, ...]) -> Sample:
    """The sample with the argument `given` as its last concept, named `GIVEN`."""
    label = as_concepts(given, rows, "given", sample.weights.reshape(rows) != 0)
    if len(label.layout) > 1 and any(part.classes for part in label.layout):
        raise ValueError(
            f"`given` holds {len(label.layout)} labels. Pass one, or combine their classes with "
            "`tcr.evaluation.intersect`."
        )
    known = None if label.known is None else label.known.all(axis=1, keepdims=True)
    one = Concept(GIVEN, label.columns.shape[1], label.layout[0].classes)
    return sample.with_concepts(sample.concepts, Concepts(label.columns, known, Layout([one])))


def separate(sample: Sample, index: int) -> tuple[Sample, Concepts]:
    """A clean sample's other concepts, on the rows that have concept `index`, and that concept."""
    given = sample.concepts.select([index])
    others = sample.concepts.select([i for i in range(len(sample.layout)) if i != index])
    if given.known is None:
        return Sample(sample.features, others, sample.weights), given
    return Sample(sample.features, others, xp.where(given.known[:, 0], sample.weights, 0)), given


def pools_by_default(given: Concept, rows: int) -> bool:
    return given.classes is None or len(given.classes) > max(MANY_CLASSES, rows / SMALL_CLASS)


def beyond(sample: Sample, given: Concepts, pooled: bool | None = None) -> Sample:
    """A clean sample with each concept column c replaced by `c - E[c | given]`.

    Unless `pooled`, that is split into one column per class of `given`, which is 0 outside it.
    """
    columns, known = sample.concepts.columns, sample.concepts.known
    labelled = xp.ones(columns.shape, bool) if known is None else known[:, sample.layout.owners]
    weights = xp.where(labelled, sample.weights[:, None], 0)
    if given.layout[0].classes is None:
        left = map_rows(functools.partial(_residual, given.columns), columns.T, weights.T).T
    else:
        members = given.one_hot()
        means = safe_divide(members.T @ (weights * columns), members.T @ weights)
        left = xp.where(weights == 0, 0, columns - members @ means)
        if not (pools_by_default(given.layout[0], len(left)) if pooled is None else pooled):
            left = (left[:, :, None] * members[:, None]).reshape(len(left), -1)
    # A concept that `given` determines leaves only rounding, which must not be scored or erased.
    blocks = left.shape[1] // columns.shape[1]
    rounding = xp.repeat(100 * xp.finfo(left.dtype).eps * xp.abs(columns).max(axis=0), blocks)
    left = xp.where((xp.abs(left).max(axis=0) <= rounding)[None], 0, left)
    layout = Layout(Concept(name, width * blocks, None) for name, width, _ in sample.layout)
    return Sample(sample.features, Concepts(left, known, layout), sample.weights)


def partialled(sample: Sample, given: Concepts) -> Sample:
    """A clean sample in which both features and concepts are less what `given` predicts of them.

    Its weights are scaled down by the degrees of freedom that this takes.
    """
    weights, centred = sample.weights, sample.centred_features()
    used: Any
    if given.layout[0].classes is None:
        left, used = centred - predicted(given.columns, centred, weights), given.columns.shape[1]
    else:
        members = given.one_hot()
        sizes = weights @ members
        means = safe_divide(members.T @ (weights[:, None] * centred), sizes[:, None])
        left, used = centred - members @ means, (sizes > 0).sum().astype(weights.dtype) - 1
    rounding = 100 * xp.finfo(left.dtype).eps * xp.abs(centred).max(axis=0)
    left = xp.where(weights[:, None] == 0, 0, left)
    left = xp.where((xp.abs(left).max(axis=0) <= rounding)[None], 0, left)
    freedom = xp.maximum(1 - used / weights.sum(), 1 / len(weights))
    return Sample(left, beyond(sample, given, True).concepts, weights * freedom)


def _residual(
    given: Float[Array, "n g"], column: Float[Array, "n"], weights: Float[Array, "n"]
) -> Float[Array, "n"]:
    return (centre(column[:, None], weights)[0] - predicted(given, column[:, None], weights))[:, 0]


class Blocks(NamedTuple):
    """Of the columns that `beyond` gives: their covariance, their rows' weight, and the classes."""

    covariance: Float[Array, "m m"]
    weight: Float[Array, ""]
    classes: int


def with_members(blocks: Sample, given: Concepts) -> tuple[Sample, Blocks]:
    """The unmasked result of `beyond`, followed by a column for each class of `given`."""
    members = given.one_hot()
    columns = gram_rows(blocks.concepts.columns, blocks.weights)
    last = Concepts(members, None, Layout([Concept(given.layout[0].name, members.shape[1], None)]))
    # Weights that add up to 1 still stand for many rows.
    total = blocks.weights.sum()
    rows = xp.maximum(total, safe_divide(1, (shares(blocks.weights) ** 2).sum()))
    described = Blocks(columns.T @ columns, rows, members.shape[1])
    return blocks.with_concepts(blocks.concepts, last), described


def supported(
    fit: Regression, blocks: Blocks, also_harmless: bool = True
) -> tuple[Regression, Float[Array, ""]]:
    """From the regression of `with_members`, that of the columns which should be erased.

    They are the sums over classes, and then each mixture of blocks whose canonical correlation
    with what those leave of the features is more than noise reaches. With `also_harmless`, so are
    the others if they hold little of the given label. The share that is spared comes second.
    """
    size, dtype = len(blocks.covariance), fit.cross.dtype
    sums = np.kron(np.eye(size // blocks.classes), np.ones((blocks.classes, 1))).astype(dtype)
    spare = size - sums.shape[1]
    explained = fit.cross.T @ fit.coefficients
    shared = explained[:, :size] @ sums
    left = explained - shared @ solve_psd(sums.T @ shared[:size], shared.T)
    root = whitener(blocks.covariance)
    edge = (len(fit.cross) ** 0.5 + spare**0.5 + MARGIN) ** 2 / blocks.weight
    values, vectors = _leading(root.T @ left[:size, :size] @ root, edge)
    values, mixtures = values[:spare], root @ vectors[:, :spare]

    each = safe_divide(1, fit.concept_variance[size:])
    whole = xp.diag(explained)[size:] @ each
    real = values > 100 * epsilon(dtype) * xp.trace(root.T @ explained[:size, :size] @ root)
    costs = safe_divide((mixtures.T @ left[:size, size:]) ** 2 @ each, xp.where(real, values, 0))
    # As many directions as the features have would leave nothing, whatever they say of `given`.
    harmless_allowed = also_harmless and spare < len(fit.cross) / 2
    kept = (values > edge) | (
        harmless_allowed & (spare * costs @ (values <= edge) <= AFFORDABLE * whole)
    )
    mix = xp.where(kept.all(), xp.eye(size, dtype=dtype), xp.hstack([sums, mixtures * kept]))
    chosen = Regression(
        fit.cross[:, :size] @ mix,
        fit.coefficients[:, :size] @ mix,
        fit.feature_variance,
        (mix * (blocks.covariance @ mix)).sum(axis=0),
    )
    return chosen, ((~kept).sum() / max(spare, 1)).astype(dtype)


def _leading(matrix: Float[Array, "m m"], edge: Float[Array, ""]) -> tuple[Array, Array]:
    """Eigenvalues from the largest down, and vectors whose span above `edge` has its derivative."""
    fixed = stop_gradient(matrix)
    values, vectors = principal_axes(fixed)
    across = (values[:, None] <= edge) & (values[None] > edge)
    rates = safe_divide(1, xp.where(across, values[None] - values[:, None], 0))
    return values, vectors + vectors @ (rates * (vectors.T @ (matrix - fixed) @ vectors))
