"""Oracle LEACE and quadratic LEACE (Belrose, 2023), which take each row's label when applied."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from tcrjax.core import (
    Sample,
    as_sample,
    as_scalar,
    centre,
    closed_form,
    gram_rows,
    is_traced,
    map_rows,
    needed,
    repeat_while,
    safe_divide,
    safe_sqrt,
    shares,
    widest_float,
    xp,
)
from tcrjax.numerics import gram, pca_whitening, solve_psd

from ._catalogue import catalogued
from ._eraser import Eraser, make_eraser
from ._labelled import MOST_ENTRIES, Oracle
from ._rows import require_classes, require_one_label

NEGLIGIBLE = 1e-9  # a variance, where that of all classes together is 1
MOST_STEPS, SETTLED = 100, 1e-7
FAULTS = (
    "`concept` has no row of class {!r}. Add some, or drop the class.",
    "Class {!r} does not vary in a direction in which another does, so no map gives it their "
    "covariance. Add rows, or set the option shrinkage=0.1.",
)


@catalogued(
    "oracle-leace",
    guarantee="LEACE's linear guard, and no edit at all that has it moves rows less.",
    needs_label=True,
)
def oracle_leace(
    features: Any,
    concept: Any,
    *,
    task: Any = None,
    weights: Any = None,
    key: Any = None,
    validation: Any = None,
) -> Eraser:
    """Subtract from each row what its own label predicts of it. Call it with those labels.

    The edit depends on the label, so it can put the concept into rows that did not show it. The
    fit is closed-form and differentiable.

    Args:
        features, concept, weights: as for `leace`.
        task, key, validation: not used.

    >>> eraser = tcr.erasers.oracle_leace(features, concept)
    >>> float(tcr.describe(eraser(features, concept), concept).scores[0])
    0.0
    """
    return _linear(as_sample(features, concept, weights, "concept", batch=True))


@catalogued(
    "qleace",
    guarantee="The classes have equal means and covariances, so no quadratic probe with a convex "
    "loss beats a constant. `shrinkage` makes the covariances only close.",
    needs_label=True,
    needs_classes=True,
)
def qleace(
    features: Any,
    concept: Any,
    *,
    task: Any = None,
    weights: Any = None,
    key: Any = None,
    validation: Any = None,
    shrinkage: float = 0.0,
) -> Eraser:
    """Carry each class to one mean and covariance, moving rows least. Call it with their labels.

    The edit depends on the label, so it can put the concept into higher moments that did not show
    it.

    Args:
        features, weights: as for `leace`.
        concept: one label with classes.
        task, key, validation: not used.
        shrinkage: the share of each class's covariance that is taken from all classes. It is
            needed if a class has fewer rows than columns.

    >>> edited = tcr.erasers.qleace(features, concept)(features, concept)
    >>> np.allclose(*(np.cov(edited[concept == own].T, ddof=0) for own in (0, 1)), atol=1e-4)
    True
    """
    sample = as_sample(features, concept, weights, "concept")
    require_classes(sample.layout, "qleace")
    require_one_label(sample.concepts, "concept", "qleace")
    count, width = len(sample.layout[0].classes or ()), sample.features.shape[1]
    if count * width**2 > MOST_ENTRIES:
        raise ValueError(
            f"`qleace` would keep {count} matrices of {width} × {width}, which is over 1 GiB. "
            "Narrow the features by PCA, or merge classes."
        )
    eraser, fit = _quadratic(sample, as_scalar(shrinkage, "shrinkage", 0, 1))
    for fault, index in [] if is_traced(fit) else np.argwhere(~np.asarray(fit)):
        raise ValueError(FAULTS[fault].format((sample.layout[0].classes or ())[index]))
    return eraser


def _stage(sample: Sample, maps: Any = None) -> Oracle:
    rows, labels = sample.gram_pair()
    means = (centre(own, sample.weights)[1] for own in (sample.features, sample.concepts.columns))
    slopes = solve_psd(labels.T @ labels, labels.T @ rows)
    concepts = tuple(map(tuple, sample.layout))
    return Oracle(mean=next(means), usual=next(means), slopes=slopes, maps=maps, concepts=concepts)


@closed_form
def _linear(sample: Sample) -> Eraser:
    return make_eraser("oracle-leace", [_stage(sample.clean().pooled())])


@closed_form
def _quadratic(sample: Sample, shrinkage: Any) -> tuple[Eraser, Bool[Array, "2 classes"]]:
    """The eraser, and whether each class has rows, and varies wherever another does."""
    sample, wide = sample.clean().pooled(), widest_float()
    members = sample.concepts.one_hot().T * shares(sample.weights.astype(wide))[None]
    rows, sizes = sample.features.astype(wide), members.sum(axis=1)

    def covariance(own: Float[Array, "n"]) -> Float[Array, "d d"]:
        used = needed((own > 0) | ~own.any())
        return gram(gram_rows(rows[used], own[used]))

    covariances = map_rows(covariance, members)
    pooled = xp.where(sizes[:, None, None] > 0, sizes[:, None, None] * covariances, 0).sum(axis=0)
    spread, least = safe_sqrt(xp.diag(pooled)), max(NEGLIGIBLE, 30 * float(np.finfo(wide).eps))
    white = pca_whitening(safe_divide(pooled, xp.outer(spread, spread)), least)
    covariances = covariances + shrinkage * (pooled[None] - covariances)
    # Directions that do not vary are given a variance, which is equal in all classes.
    varies = white.variances > 0
    filler, read = xp.diag(~varies).astype(wide), safe_divide(white.read, spread[:, None])
    weakest = xp.linalg.eigvalsh(xp.nan_to_num(read.T @ covariances @ read) + filler[None])[:, 0]
    span = xp.linalg.qr(spread[:, None] * white.axes)[0] * varies[None]
    fit = xp.stack([sizes > 0, weakest > least])
    inside = span.T @ covariances @ span + filler[None] * (xp.trace(pooled) + ~varies.any())
    identity = xp.eye(len(span), dtype=wide)
    roots = xp.linalg.cholesky(xp.where(fit.all(), inside, identity[None]))
    moves = xp.where(fit.all(), _to_barycentre(roots, sizes) - identity[None], xp.nan)
    stage = _stage(sample, identity[None] + span @ moves @ span.T)
    stage = jax.tree.map(lambda leaf: leaf.astype(sample.features.dtype), stage)
    return make_eraser("qleace", [stage], shrinkage=shrinkage), fit


def _to_barycentre(
    roots: Float[Array, "classes d d"], sizes: Float[Array, "classes"]
) -> Float[Array, "classes d d"]:
    """Each class's optimal transport to the Wasserstein barycentre, from roots of its covariance.

    Aligning the roots keeps the condition number unsquared, and any step's maps agree exactly.
    """

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        left, _, right = xp.linalg.svd(roots.mT @ state[0][None])
        turns = left @ right
        return xp.tensordot(sizes, roots @ turns, 1), state[0], turns, state[3] + 1

    def going(state: tuple[Any, ...]) -> Array:
        centre, earlier, _, count = state
        moved = xp.linalg.norm(centre - earlier) > SETTLED * xp.linalg.norm(centre)
        return moved & (count < MOST_STEPS)

    first = step((xp.tensordot(sizes, roots, 1), None, None, xp.asarray(0)))
    centre, _, turns, _ = repeat_while(going, step, first)
    return xp.linalg.solve(roots.mT, turns @ centre.T)
