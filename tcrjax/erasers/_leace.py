"""LEACE: least-squares concept erasure (Belrose et al., 2023)."""

from typing import Any

from jaxtyping import Array, Float

from tcrjax.editing import Projection
from tcrjax.numerics import (
    Moments,
    Regression,
    Sample,
    as_sample,
    centre,
    compiled,
    leace_removal,
    regress,
)

from ._eraser import Eraser, make_eraser


def leace(
    features: Any,
    concept: Any = None,
    *,
    task: Any = None,
    weights: Any = None,
    key: Any = None,
    validation: Any = None,
) -> Eraser:
    """The affine edit that moves rows least while leaving no covariance with the concept.

    On the fitting rows, no linear probe with a convex loss then beats a constant. It says
    nothing about other rows or nonlinear probes. The fit is closed-form and differentiable.

    Args:
        features: an array of shape (..., d), or `Moments` in place of both features and concept.
        concept: classes, continuous values, or several concepts as for `describe`.
        weights: one per row.
        task, key, validation: not used.

    >>> eraser = tcr.erasers.leace(features, concept)
    >>> float(tcr.describe(eraser(features), concept).scores[0])
    0.0
    """
    if not isinstance(features, Moments):
        return _from_rows(as_sample(features, concept, weights, "concept"))
    if concept is not None or weights is not None:
        raise ValueError("`Moments` already hold their concept and weights. Pass them alone.")
    return _from_moments(features)


@compiled
def _from_rows(sample: Sample) -> Eraser:
    sample = sample.clean().pooled()
    return _eraser(centre(sample.features, sample.weights)[1], regress(*sample.gram_pair()))


@compiled
def _from_moments(moments: Moments) -> Eraser:
    return _eraser(moments.mean, moments.regression())


def _eraser(mean: Float[Array, "d"], fit: Regression) -> Eraser:
    read, write, survives = leace_removal(fit)
    return make_eraser("leace", [Projection(mean, read, write, survives.astype(mean.dtype))])
