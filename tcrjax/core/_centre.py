"""Safe elementwise operations, and weighted centring that survives offsets and constant columns.

Where a plain operation is singular, the safe one gives 0 with a zero gradient. NaN passes through.
"""

import numpy as np
from jaxtyping import Array, ArrayLike, Float

from ._host import on_host, stop_gradient, xp

# A product has the cheaper derivative, but adds its rows one by one. By that the mean of 200,000
# labels would be 1e-3 off.
LONGEST_PRODUCT = 8192


def safe_divide(numerator: ArrayLike, denominator: Float[Array, "..."]) -> Float[Array, "..."]:
    zero = denominator == 0
    return xp.where(zero, 0, 1 / xp.where(zero, 1, denominator)) * numerator


def safe_power(base: Float[Array, "..."], exponent: ArrayLike) -> Float[Array, "..."]:
    """`|base| ** exponent`. JAX's own `abs` has slope 1 at 0, which would push on a met target."""
    zero = base == 0
    return xp.where(zero, 0, xp.abs(xp.where(zero, 1, base)) ** exponent)


def safe_sqrt(value: Float[Array, "..."]) -> Float[Array, "..."]:
    zero = value <= 0
    return xp.where(zero, 0, xp.sqrt(xp.where(zero, 1, value)))


def shares(weights: Float[Array, "n"]) -> Float[Array, "n"]:
    return weights / weights.sum()


def column_means(rows: Float[Array, "n d"], weights: Float[Array, "n"]) -> Float[Array, "d"]:
    if on_host():  # NumPy's sums along this axis add one by one too
        return np.einsum("n,nd->d", shares(weights.astype(float)), rows).astype(rows.dtype)
    if len(rows) <= LONGEST_PRODUCT:
        return shares(weights) @ rows
    # Equal weights become a power of two, so that labels add up exactly and nothing overflows.
    scaled = weights / stop_gradient(weights.max()) / 2.0 ** len(rows).bit_length()
    return (scaled[:, None] * rows).sum(axis=0) / scaled.sum()


def split_mean(
    rows: Float[Array, "n d"], weights: Float[Array, "n"]
) -> tuple[Float[Array, "d"], Float[Array, "d"]]:
    """The mean as a sum of two parts: one of the rows, and a small shift.

    Subtracting a real row first is exact for a constant column and for a large common offset.
    """
    heaviest = (xp.arange(len(weights)) == weights.argmax()).astype(rows.dtype)
    origin = stop_gradient(heaviest @ rows)
    return origin, column_means(rows - origin[None], weights)


def centre(
    rows: Float[Array, "n d"], weights: Float[Array, "n"]
) -> tuple[Float[Array, "n d"], Float[Array, "d"]]:
    """The rows less their mean, with masked rows at 0, and that mean."""
    origin, shift = split_mean(rows, weights)
    return xp.where(weights[:, None] == 0, 0, rows - origin[None] - shift[None]), origin + shift


def gram_rows(rows: Float[Array, "n d"], weights: Float[Array, "n"]) -> Float[Array, "n d"]:
    """Centred rows, scaled so that plain products of such matrices are weighted covariances."""
    return centre(rows, weights)[0] * safe_sqrt(shares(weights))[:, None]


def standardise(
    rows: Float[Array, "n d"], weights: Float[Array, "n"]
) -> tuple[Float[Array, "n d"], Float[Array, "d"], Float[Array, "d"]]:
    """`(rows - mean) * factor` with unit variance, then `mean` and `factor` (0 if constant)."""
    centred, mean = centre(rows, weights)
    factor = safe_divide(1, safe_sqrt(column_means(centred**2, weights)))
    return centred * factor[None], mean, factor
