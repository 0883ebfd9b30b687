"""Bring features of any units to the scale at which a network trains."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tcrjax.core import Sample, centre, safe_divide, safe_sqrt, shares, standardise, xp
from tcrjax.numerics import gram, inverse_root

from ._transforms import Scale

OUTLYING = 30.0  # times the median spread, beyond which a column is taken to be in other units
PROBE_NOISE = 0.5


def input_scale(sample: Sample) -> Scale:
    """Centre, and divide either by one number or by each column's spread.

    In principal components the spread of a column says how much it matters, and must be kept.
    In a table of mixed units it says nothing. The scaling chosen is the one under which the
    concepts better survive equal noise on every column.
    """
    sample = jax.lax.stop_gradient(sample.pooled())
    share = shares(sample.weights)
    centred, mean = centre(sample.features, sample.weights)
    covariance = gram(centred * safe_sqrt(share)[:, None])
    targets = standardise(sample.concepts.columns, sample.weights)[0]
    cross = centred.T @ (targets * share[:, None])

    spread = safe_sqrt(jnp.diag(covariance))
    together, apart = common_units(spread), jnp.where(spread > 0, spread, _median(spread))

    def held_out_error(divisor: Float[Array, "d"]) -> Float[Array, ""]:
        """Generalised cross-validation of the ridge probe that the noise amounts to."""
        scaled = covariance / divisor[:, None] / divisor[None]
        root = inverse_root(scaled + PROBE_NOISE**2 * jnp.eye(len(scaled), dtype=scaled.dtype))
        explained = ((root.T @ (cross / divisor[:, None])) ** 2).sum() / cross.shape[1]
        freedom = len(scaled) - PROBE_NOISE**2 * (root**2).sum()
        return (1 - explained) / (1 - freedom / jnp.count_nonzero(share).astype(share.dtype)) ** 2

    divisor = jnp.where(held_out_error(apart) < held_out_error(together), apart, together)
    return Scale(mean, safe_divide(1, divisor))


def common_units(spread: Float[Array, "d"]) -> Float[Array, "d"]:
    """One unit for all columns, but for those whose spread shows that they have their own."""
    median = _median(spread)
    outlying = spread > OUTLYING * median
    common = safe_sqrt((xp.where(outlying, median, spread) ** 2).mean())
    return xp.where(outlying, spread / median, 1) * xp.where(common > 0, common, 1)


def _median(spread: Float[Array, "d"]) -> Float[Array, ""]:
    """Of the columns that vary, or 1 if none does."""
    return xp.nanmedian(xp.where(spread > 0, spread, xp.where((spread > 0).any(), xp.nan, 1)))
