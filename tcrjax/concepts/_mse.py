"""The least-squares score."""

import warnings
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from tcrjax.core import Layout, Sample, is_traced, safe_divide, warn_of_light_weights, xp
from tcrjax.numerics import Moments, above_rounding, doubt_of, explained_covariance, numerical_rank

from ._score import JointScore, Measurement

# In-sample R² is inflated by about width / rows; warn from this much, at a real width.
NOTICEABLE_INFLATION, REAL_WIDTH = 0.2, 16


class MSE(JointScore):
    """The variance of a concept that a least-squares probe explains.

    It is unchanged by any invertible affine map of the features.

    Args:
        normalize: divide by the concept's variance, which gives R².
        adjusted: subtract what a probe of this rank would explain by chance (adjusted R²).

    >>> x, c = [(0, 0), (1, 1), (2, 0), (3, 3), (1, 2), (5, 0)], [0, 0, 0, 1, 1, 1]
    >>> round(float(tcr.describe(x, c, score=tcr.MSE()).scores[0]), 4)
    0.7083
    """

    normalize: bool = eqx.field(default=True, static=True)
    adjusted: bool = eqx.field(default=False, static=True)
    linear: ClassVar[bool] = True
    masks: ClassVar[bool] = True

    def check(self, sample: Sample) -> None:
        if self.adjusted:
            warn_of_light_weights(sample.weights, "The adjusted R²")
        if self.adjusted or is_traced(sample.weights):
            return
        rows, width = np.count_nonzero(np.asarray(sample.weights)), sample.features.shape[1]
        if width >= REAL_WIDTH and width > NOTICEABLE_INFLATION * rows:
            warnings.warn(
                f"With {width} columns and {rows} rows, pure noise scores an R² of about "
                f"{min(width / rows, 1):.2f}. Use more rows, or the adjusted score: "
                "`MSE(adjusted=True)`, or `--score adjusted`.",
                stacklevel=4,
            )

    def measure(self, sample: Sample, state: Any) -> Measurement:
        if sample.concepts.known is None:
            return self._measure_rows(sample)
        groups = sample.map_concepts(lambda one, _: self._measure_rows(one))
        scores = sample.layout.ungroup([group.scores[:, 0] for group in groups])
        return Measurement(scores, doubt=xp.hstack([group.doubt for group in groups]).max())

    def measure_moments(self, moments: Moments) -> Measurement:
        fit = moments.regression()
        # This form is stationary in the coefficients, so their rounding error enters only squared.
        half = fit.coefficients.T @ (moments.cross - moments.covariance @ fit.coefficients / 2)
        return self._score(
            half + half.T,
            moments.concept_variance,
            fit.doubt,
            moments.layout,
            moments.count,
            lambda: numerical_rank(moments.covariance, moments.noise()),
        )

    def _measure_rows(self, sample: Sample) -> Measurement:
        features, columns = sample.gram_pair()
        explained, doubted = explained_covariance(features, columns)
        variance = (columns**2).sum(axis=0)
        return self._score(
            explained,
            variance,
            doubt_of(doubted, variance),
            sample.layout,
            sample.weights.sum(),
            lambda: numerical_rank(features.T @ features),
        )

    def _score(
        self,
        explained: Float[Array, "m m"],
        variance: Float[Array, "m"],
        doubt: Float[Array, ""] | float,
        layout: Layout,
        count: Float[Array, ""],
        rank: Callable[[], Float[Array, ""]],
    ) -> Measurement:
        gained, total = layout.total(xp.diag(explained)), layout.total(variance)
        gained = xp.where(gained > total, total, gained)
        if self.adjusted:
            freedom = count - 1 - rank()
            unbiased = total - (total - gained) * (count - 1) / xp.maximum(freedom, 1)
            gained = unbiased * (freedom >= 1).astype(total.dtype)
        gained = xp.where(above_rounding(gained, total), gained, 0)
        return Measurement(
            safe_divide(gained, total) if self.normalize else gained,
            explained=explained,
            doubt=doubt,
        )
