"""The least-squares score."""

import warnings
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tcrjax.core import Layout, Sample, is_traced, safe_divide
from tcrjax.numerics import Moments, above_rounding, explained_covariance, numerical_rank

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

    def check(self, sample: Sample) -> None:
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
        groups = sample.map_concepts(lambda one, _: self._measure_rows(one).scores[0])
        return Measurement(sample.layout.ungroup(groups))

    def measure_moments(self, moments: Moments) -> Measurement:
        explained = moments.cross.T @ moments.regression().coefficients
        return self._score(
            (explained + explained.T) / 2,
            moments.concept_variance,
            moments.layout,
            moments.count,
            lambda: moments.covariance,
        )

    def _measure_rows(self, sample: Sample) -> Measurement:
        features, columns = sample.gram_pair()
        return self._score(
            explained_covariance(features, columns),
            (columns**2).sum(axis=0),
            sample.layout,
            sample.weights.sum(),
            lambda: features.T @ features,
        )

    def _score(
        self,
        explained: Float[Array, "m m"],
        variance: Float[Array, "m"],
        layout: Layout,
        count: Float[Array, ""],
        covariance: Callable[[], Float[Array, "d d"]],
    ) -> Measurement:
        gained, total = layout.total(jnp.diag(explained)), layout.total(variance)
        gained = jnp.where(gained > total, total, gained)
        if self.adjusted:
            freedom = count - 1 - numerical_rank(covariance())
            unbiased = total - (total - gained) * (count - 1) / jnp.maximum(freedom, 1)
            gained = unbiased * (freedom >= 1).astype(total.dtype)
        gained = jnp.where(above_rounding(gained, total), gained, 0)
        return Measurement(
            safe_divide(gained, total) if self.normalize else gained, explained=explained
        )
