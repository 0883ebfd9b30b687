"""Invertible maps of the features, and the matrices that are transported through them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from tcrjax.core import (
    as_array,
    as_numbers,
    as_scalar,
    as_setting,
    check_count,
    check_finite,
    is_traced,
    require_key,
)

from ._float64 import in_float64

# A covariance takes the square of this, which is all that float64 can then resolve.
WORST_CONDITION = 1e6


def shear(strength: Any, width: int) -> Float[Array, "... d d"]:
    """The map that adds `strength` times the second half of the columns to the first half.

    It takes rows `(s, n)` to `(s + strength * n, n)`. An odd last column is left alone.

    >>> (jnp.array([1.0, 10.0]) @ tcr.audit.shear(0.5, 2)).tolist()
    [6.0, 10.0]
    """
    half = check_count(width, "width", 2) // 2
    strength = jnp.asarray(as_setting(strength, "strength", -np.inf))
    mixed = np.eye(width, k=-half) * (np.arange(width) < half)
    identity, pattern = (
        jnp.asarray(part, strength.dtype)[(None,) * strength.ndim]
        for part in (np.eye(width), mixed)
    )
    return identity + strength[..., None, None] * pattern


def random_map(width: int, condition: Any = 1.0, *, key: PRNGKeyArray) -> Float[Array, "d d"]:
    """A random map with the given condition number. At 1 it is a Haar orthogonal matrix.

    Its singular values are spaced geometrically around 1, between two independent rotations.

    >>> round(float(jnp.linalg.cond(tcr.audit.random_map(4, 100, key=jax.random.key(0)))))
    100
    """
    condition = as_scalar(condition, "condition", 1, WORST_CONDITION)
    return _random_map(check_count(width, "width"), condition, require_key(key, "random_map"))


def draw_map(width: int, condition: Float[Array, ""], key: PRNGKeyArray) -> Float[Array, "d d"]:
    left, right = jax.random.orthogonal(key, width, (2,))
    return left * (condition ** jnp.linspace(-0.5, 0.5, width))[None] @ right


_random_map = in_float64(draw_map)


def transport(form: Float[Array, "d d"], mapping: Float[Array, "d d"]) -> Float[Array, "d d"]:
    """A covariance, metric or penalty of `X`, as it reads for `X @ mapping`."""
    return mapping.T @ form @ mapping


def as_exact(values: Any, name: str) -> Any:
    """Numbers that keep their float64 digits even when x64 is off. Concrete ones must be finite."""
    array = as_array(values)
    if is_traced(array):
        return as_numbers(array, name)
    with jax.enable_x64(True):
        array = as_numbers(np.asarray(array), name)
    check_finite(array.reshape(*array.shape[:1], -1) if array.size else array, name)
    return array


def as_maps(values: Any, width: int, name: str, batch: int = 0) -> Any:
    """Invertible `(width, width)` matrices, after `batch` leading axes."""
    maps = as_exact(values, name)
    if maps.shape[batch:] != (width, width):
        raise ValueError(
            f"`{name}` has shape {maps.shape}, but features of width {width} need maps of shape "
            f"{(width, width)}."
        )
    for index, matrix in enumerate([] if is_traced(maps) else maps.reshape(-1, width, width)):
        if not np.linalg.cond(matrix.astype(np.float64), 1) <= WORST_CONDITION * width:
            raise ValueError(
                f"`{name}{[index] if batch else ''}` is singular, or its condition number is over "
                f"{WORST_CONDITION:g}, so it loses information. Pass an invertible map."
            )
    return maps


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
