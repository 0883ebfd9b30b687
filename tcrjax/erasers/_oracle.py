"""Oracle LEACE and quadratic LEACE (Belrose, 2023), which take each row's label when applied."""

from typing import Any

import jax
import numpy as np
import scipy
from jaxtyping import Float

from tcrjax.core import (
    Sample,
    as_sample,
    as_scalar,
    centre,
    closed_form,
    hosted,
    require_concrete,
    to_jax,
)
from tcrjax.numerics import pca_whitening, solve_psd

from ._catalogue import catalogued
from ._eraser import Eraser, make_eraser
from ._labelled import MOST_ENTRIES, Oracle
from ._rows import require_classes, require_one_label

NEGLIGIBLE = 1e-9  # a variance, where that of all classes together is 1
MOST_STEPS, SETTLED = 100, 1e-7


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
    traceable=False,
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
    it. It is fitted on the host.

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
    require_concrete("qleace", sample, shrinkage)
    require_classes(sample.layout, "qleace")
    require_one_label(sample.concepts, "concept", "qleace")
    count, width = len(sample.layout[0].classes or ()), sample.features.shape[1]
    if count * width**2 > MOST_ENTRIES:
        raise ValueError(
            f"`qleace` would keep {count} matrices of {width} × {width}, which is over 1 GiB. "
            "Narrow the features by PCA, or merge classes."
        )
    return to_jax(hosted(_quadratic)(sample, float(as_scalar(shrinkage, "shrinkage", 0, 1))))


def _stage(sample: Sample, maps: Any = None) -> Oracle:
    rows, labels = sample.gram_pair()
    means = (centre(own, sample.weights)[1] for own in (sample.features, sample.concepts.columns))
    slopes = solve_psd(labels.T @ labels, labels.T @ rows)
    return Oracle(next(means), next(means), slopes, maps, tuple(map(tuple, sample.layout)))


@closed_form
def _linear(sample: Sample) -> Eraser:
    return make_eraser("oracle-leace", [_stage(sample.clean().pooled())])


def _quadratic(sample: Any, shrinkage: float) -> Eraser:
    sample = sample.clean().pooled()
    dtype = jax.dtypes.canonicalize_dtype(sample.features.dtype)
    classes, shares = sample.layout[0].classes, sample.weights / sample.weights.sum(dtype=float)
    members = (sample.concepts.one_hot().T == 1) & (shares > 0)
    if not members.any(axis=1).all():
        absent = classes[members.any(axis=1).argmin()]
        raise ValueError(f"`concept` has no row of class {absent!r}. Add some, or drop the class.")
    sizes = members @ shares
    covariances = np.array(
        [np.atleast_2d(np.cov(sample.features[o].T, aweights=shares[o], ddof=0)) for o in members]
    )
    pooled = np.tensordot(sizes, covariances, 1)
    spread = np.sqrt(np.diag(pooled))
    white = pca_whitening(pooled / np.outer(*[np.where(spread, spread, 1)] * 2), NEGLIGIBLE)
    span = np.linalg.qr(spread[:, None] * white.axes[:, white.variances > 0])[0]
    covariances = span.T @ (covariances + shrinkage * (pooled - covariances)) @ span
    for name, own in zip(classes, covariances, strict=True):
        if (scipy.linalg.eigvalsh(own, span.T @ pooled @ span) < NEGLIGIBLE).any():
            raise ValueError(
                f"Class {name!r} does not vary in a direction in which another does, so no map "
                "gives it their covariance. Add rows, or set the option shrinkage=0.1."
            )
    moves = _to_barycentre(np.linalg.cholesky(covariances), sizes) - np.eye(span.shape[1])
    maps = np.eye(len(span)) + span @ moves @ span.T
    stage = jax.tree.map(lambda leaf: leaf.astype(dtype), _stage(sample, maps))
    return make_eraser("qleace", [stage], shrinkage=shrinkage)


def _to_barycentre(
    roots: Float[np.ndarray, "classes d d"], sizes: Float[np.ndarray, "classes"]
) -> Float[np.ndarray, "classes d d"]:
    """Each class's optimal transport to the Wasserstein barycentre, from roots of its covariance.

    Aligning the roots keeps the condition number unsquared, and any step's maps agree exactly.
    """
    centre = np.tensordot(sizes, roots, 1)
    for _ in range(MOST_STEPS):
        left, _, right = np.linalg.svd(roots.mT @ centre)
        turns = left @ right
        earlier, centre = centre, np.tensordot(sizes, roots @ turns, 1)
        if np.linalg.norm(centre - earlier) <= SETTLED * np.linalg.norm(centre):
            break
    return np.linalg.solve(roots.mT, turns @ centre.T)
