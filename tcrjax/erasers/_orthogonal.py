"""The orthogonal projection that INLP, RLACE and LEOPARD return."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from tcrjax.editing import Projection
from tcrjax.numerics import surviving_columns


def project_out(basis: Float[Array, "d r"]) -> Projection:
    """`x - x B Bᵀ`, for columns that are orthonormal or zero."""
    ones = jnp.ones(len(basis), basis.dtype)
    survives = surviving_columns(basis, basis.T, ones).astype(basis.dtype)
    return Projection(0 * ones, basis, basis.T, survives)
