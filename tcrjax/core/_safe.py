"""Elementwise operations that give 0, with a zero gradient, where the plain one is singular.

NaN passes through all of them.
"""

from jaxtyping import Array, ArrayLike, Float

from ._host import xp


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
