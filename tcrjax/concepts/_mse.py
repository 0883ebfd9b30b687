"""The least-squares score."""

import dataclasses
from typing import Any, ClassVar

import equinox as eqx
from jaxtyping import Array, Float

from tcrjax.core import Layout, Sample, check_weights_count, safe_divide, stop_gradient, xp
from tcrjax.numerics import Moments, above_rounding, explained_covariance, rounding_error_of

from ._score import JointScore, Measurement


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
            check_weights_count(sample.weights, "The adjusted R²")

    def measure(self, sample: Sample, state: Any) -> Measurement:
        if sample.concepts.known is None:
            return self._measure_rows(sample)
        groups = sample.map_concepts(lambda one, _: self._measure_rows(one))
        scores, variance, chance = (
            sample.layout.ungroup([getattr(group, name)[:, 0] for group in groups])
            for name in ("scores", "variance", "chance")
        )
        error = xp.hstack([group.rounding_error for group in groups]).max()
        return Measurement(scores, rounding_error=error, variance=variance, chance=chance)

    def measure_moments(self, moments: Moments) -> Measurement:
        fit = moments.regression()
        # This form is stationary in the coefficients, so their rounding error enters only squared.
        half = fit.coefficients.T @ (moments.cross - moments.covariance @ fit.coefficients / 2)
        return self._score(
            half + half.T,
            moments.concept_variance,
            fit.rounding_error,
            moments.layout,
            moments.count,
            fit.rank,
        )

    def _measure_rows(self, sample: Sample) -> Measurement:
        features, columns = sample.gram_pair()
        explained, (uncertain, rank) = explained_covariance(features, columns)
        variance = (columns**2).sum(axis=0)
        return self._score(
            explained,
            variance,
            rounding_error_of(uncertain, variance),
            sample.layout,
            sample.weights.sum(),
            rank,
        )

    def _score(
        self,
        explained: Float[Array, "m m"],
        variance: Float[Array, "m"],
        error: Float[Array, ""] | float,
        layout: Layout,
        count: Float[Array, ""],
        rank: Any,
    ) -> Measurement:
        gained, total = layout.total(xp.diag(explained)), layout.total(variance)
        gained = xp.where(gained > total, total, gained)
        chance = xp.minimum(rank / xp.maximum(count - 1, 1), 1) * xp.ones_like(total)
        plain = Measurement(
            gained,
            explained=explained,
            rounding_error=error,
            variance=total,
            chance=stop_gradient(chance),
        )
        return self.rescaled(plain)

    def rescaled(self, plain: Measurement) -> Measurement:
        """A measurement of explained variance, adjusted and normalised as this score asks."""
        gained, total, chance = plain.scores, plain.variance, plain.chance
        assert total is not None and chance is not None
        if self.adjusted:
            gained = safe_divide(gained - chance * total, 1 - chance) + 0 * gained
        gained = xp.where(above_rounding(gained, total), gained, 0)
        scores = safe_divide(gained, total) if self.normalize else gained
        return dataclasses.replace(plain, scores=scores)
