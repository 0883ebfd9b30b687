"""The inner products in which probe directions are orthogonalised and penalised."""

from typing import Any

import numpy as np
from jaxtyping import Array, Float

from tcrjax.core import is_traced, shares
from tcrjax.numerics import shrinkage_share, shrunk

from ._maps import as_exact

EXACT_METRICS = ("euclidean", "covariance")
METRICS = (*EXACT_METRICS, "ledoit-wolf", "oas")


def ledoit_wolf(
    covariance: Float[Array, "d d"], centred: Float[Array, "n d"], weights: Float[Array, "n"]
) -> Float[Array, "d d"]:
    """Ledoit and Wolf's shrinkage towards a multiple of the identity, as in scikit-learn."""
    fourth = shares(weights) @ (centred**2).sum(axis=1) ** 2
    return _shrink(covariance, (fourth - (covariance**2).sum()) / weights.sum())


def oas(covariance: Float[Array, "d d"], count: Float[Array, ""]) -> Float[Array, "d d"]:
    """Oracle approximating shrinkage, as in scikit-learn."""
    return _shrink(covariance, ((covariance**2).sum() + covariance.trace() ** 2) / (count + 1))


def _shrink(covariance: Float[Array, "d d"], error: Float[Array, ""]) -> Float[Array, "d d"]:
    return shrunk(covariance, shrinkage_share(covariance, error))


def as_form(values: Any, name: str, *, definite: bool = True) -> Any:
    """A symmetric matrix that is positive definite, or at least semi-definite."""
    matrix = as_exact(values, name)
    if matrix.ndim != 2 or len(set(matrix.shape)) != 1 or not matrix.size:
        raise ValueError(f"`{name}` must be a square matrix, but has shape {matrix.shape}.")
    if is_traced(matrix):
        return matrix
    # Judged as a correlation matrix, so that the columns' units do not matter.
    spread = np.sqrt(np.abs(np.diag(matrix)).astype(np.float64))
    spread[spread == 0] = 1
    unitless, slack = matrix / np.outer(spread, spread), 1e-5 * len(matrix)
    if np.abs(unitless - unitless.T).max() > slack:
        raise ValueError(f"`{name}` must be symmetric. Pass `(matrix + matrix.T) / 2`.")
    if np.linalg.eigvalsh(unitless)[0] <= (0 if definite else -slack):
        raise ValueError(
            f"`{name}` must be positive {'definite' if definite else 'semi-definite'}, but has an "
            "eigenvalue that is too low. Add a multiple of the identity."
        )
    return matrix
