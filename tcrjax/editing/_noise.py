"""Fresh Gaussian noise on a network's inputs at each step of training."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

OFFSETS = 2**16


def noise_source(
    shape: tuple[int, int], dtype: Any, spread: Array | None, key: PRNGKeyArray
) -> Callable[[Float[Array, "n d"], PRNGKeyArray, ArrayLike], Float[Array, "n d"]]:
    """`add(rows, key, wanted)`, whose noise is a window into one long draw.

    On a CPU, drawing it anew costs about as much as a pass through the network.
    """
    if spread is None:
        return _rows_for_each_key
    size = shape[0] * shape[1]
    pool = jax.random.normal(key, (size + OFFSETS,), dtype)

    def add(rows: Float[Array, "n d"], key: PRNGKeyArray, wanted: ArrayLike) -> Float[Array, "n d"]:
        offset = jax.random.randint(key, (), 0, OFFSETS)
        window = jax.lax.dynamic_slice(pool, (offset,), (size,)).reshape(shape)
        return rows + jnp.where(wanted, spread, 0).astype(dtype).reshape(1, -1) * window

    return add


def _rows_for_each_key(rows: Float[Array, "n d"], key: PRNGKeyArray, _: ArrayLike) -> Array:
    """The rows unchanged. Under `vmap`, shared rows would make XLA transpose every activation."""
    return jnp.where(jax.random.key_data(key)[0] > 0, rows, rows)
