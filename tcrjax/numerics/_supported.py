"""Which of a concept's directions, one for each class of a given label, the rows support."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float

from tcrjax.core import (
    Concept,
    Concepts,
    Layout,
    Sample,
    epsilon,
    gram_rows,
    safe_divide,
    shares,
    stop_gradient,
    xp,
)

from ._psd import principal_axes, solve_psd, whitener
from ._regression import Regression

# Noise exceeds `√d + √m` by this much in under 1 draw of 20 (Davidson and Szarek, 2001).
MARGIN = 2.5
# An exact guard is worth this share of what is explained of `given` if it takes one more
# direction, and 1/m of it if it takes m.
AFFORDABLE = 0.25


class Blocks(NamedTuple):
    """Of the columns that `beyond` gives: their covariance, their rows' weight, and the classes."""

    covariance: Float[Array, "m m"]
    weight: Float[Array, ""]
    classes: int


class Support(NamedTuple):
    """What to erase, and the share of directions that is `spared`."""

    fit: Regression
    spared: Float[Array, ""]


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


def supported(fit: Regression, blocks: Blocks, cheap_too: bool = True) -> Support:
    """From the regression of `with_members`, that of the columns which should be erased.

    They are the sums over classes, and then each mixture of blocks whose canonical correlation
    with what those leave of the features is more than noise reaches. With `cheap_too`, so are the
    others if they hold little of the given label.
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
    roomy = cheap_too and spare < len(fit.cross) / 2
    kept = (values > edge) | (roomy & (spare * costs @ (values <= edge) <= AFFORDABLE * whole))
    mix = xp.where(kept.all(), xp.eye(size, dtype=dtype), xp.hstack([sums, mixtures * kept]))
    chosen = Regression(
        fit.cross[:, :size] @ mix,
        fit.coefficients[:, :size] @ mix,
        fit.feature_variance,
        (mix * (blocks.covariance @ mix)).sum(axis=0),
    )
    spared = ((~kept).sum() / max(spare, 1)).astype(dtype)
    return Support(chosen, spared)


def _leading(matrix: Float[Array, "m m"], edge: Float[Array, ""]) -> tuple[Array, Array]:
    """Eigenvalues from the largest down, and vectors whose span above `edge` has its derivative."""
    fixed = stop_gradient(matrix)
    values, vectors = principal_axes(fixed)
    across = (values[:, None] <= edge) & (values[None] > edge)
    rates = safe_divide(1, xp.where(across, values[None] - values[:, None], 0))
    return values, vectors + vectors @ (rates * (vectors.T @ (matrix - fixed) @ vectors))
