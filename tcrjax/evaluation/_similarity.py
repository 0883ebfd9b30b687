"""How alike two representations of the same rows are."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from tcrjax.numerics import (
    as_features,
    as_weights,
    check_finite,
    compiled,
    gram_rows,
    safe_divide,
    safe_sqrt,
    widen,
)


def linear_cka(first: Any, second: Any, *, weights: Any = None) -> Float[Array, ""]:
    """Linear centred kernel alignment, from 0 to 1. Rotating or rescaling either leaves it at 1.

    >>> round(float(tcr.evaluation.linear_cka(features, 3 * features[:, ::-1])), 4)
    1.0
    """
    first, second = as_features(first, "first"), as_features(second, "second")
    if first.shape[:-1] != second.shape[:-1]:
        raise ValueError(
            f"`first` and `second` must hold the same rows, but have shapes {first.shape} and "
            f"{second.shape}."
        )
    weights = as_weights(weights, first.shape[:-1])
    check_finite(first, "first", weights != 0)
    check_finite(second, "second", weights != 0)
    return _alignment(first, second, weights.ravel())


@compiled
def _alignment(first: Array, second: Array, weights: Float[Array, "n"]) -> Float[Array, ""]:
    def normalised(features: Array) -> Array:
        rows = jnp.where(weights[:, None] == 0, 0, widen(features).reshape(len(weights), -1))
        rows = gram_rows(rows, weights.astype(rows.dtype))
        return safe_divide(rows, safe_sqrt((rows**2).sum()))

    a, b = normalised(first), normalised(second)
    own = safe_sqrt(((a.T @ a) ** 2).sum() * ((b.T @ b) ** 2).sum())
    return safe_divide(((a.T @ b) ** 2).sum(), own)
