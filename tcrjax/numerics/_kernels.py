"""Gaussian kernels, and the measures of dependence that scores and erasers build on them."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from tcrjax.core import centre, safe_divide, safe_sqrt, shares

BANDWIDTHS = 5  # in LEOPARD's kernel: from 4 times the mean squared distance, halving each time


def unit_rows(rows: Float[Array, "n d"]) -> Float[Array, "n d"]:
    """Each row at length 1. A zero row stays zero."""
    return safe_divide(rows, safe_sqrt((rows**2).sum(axis=1, keepdims=True)))


def squared_distances(rows: Float[Array, "n d"]) -> Float[Array, "n n"]:
    """Between all pairs of rows, which must be centred or of unit length to keep their digits."""
    squares = (rows**2).sum(axis=1)
    return squares[:, None] + squares[None] - 2 * rows @ rows.T


def gaussian_kernel(
    rows: Float[Array, "n d"], weights: Float[Array, "n"], bandwidth: ArrayLike | None = None
) -> Float[Array, "n n"]:
    """`exp(-‖u - v‖² / 2σ²)`. By default σ² is the total variance of the rows."""
    centred, _ = centre(rows, weights)
    if bandwidth is None:
        variance = shares(weights) @ (centred**2).sum(axis=1)
    else:
        variance = jnp.asarray(bandwidth, rows.dtype) ** 2
    return jnp.exp(-squared_distances(centred * safe_divide(1, safe_sqrt(2 * variance))))


def fourier_features(
    rows: Float[Array, "n d"], frequencies: Float[Array, "d f"]
) -> Float[Array, "n 2*f"]:
    """Rows whose products approach `gaussian_kernel`, if frequencies are drawn from N(0, 1/σ²)."""
    angles = rows @ frequencies
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=1) / angles.shape[1] ** 0.5


def pair_bandwidths(rows: Float[Array, "n d"], members: Float[Array, "n k"]) -> Float[Array, "k k"]:
    """The mean squared distance between distinct rows in the union of each two classes.

    `rows` are centred, and `members` holds each row's weight in the column of its class.
    """
    counts, sums, squares = (
        part[:, None] + part[None]
        for part in (members.sum(axis=0), members.T @ rows, (rows**2).sum(axis=1) @ members)
    )
    return safe_divide(2 * (squares - safe_divide((sums**2).sum(axis=2), counts)), counts - 1)


def summed_mmd(
    rows: Float[Array, "n d"], members: Float[Array, "n k"], bandwidths: Float[Array, "k k"]
) -> Float[Array, ""]:
    """The unbiased MMD² summed over pairs of classes, for `pair_bandwidths` and its arguments.

    A class of fewer than two rows is left out.
    """
    classes, weights, counts = members.argmax(axis=1), members.sum(axis=1), members.sum(axis=0)
    distances = jnp.maximum(squared_distances(rows), 0)
    class_count = len(counts)

    # Every row meets its own class and one rival per pass, so k - 1 passes cover all the pairs.
    def against(shift: ArrayLike) -> Float[Array, ""]:
        rivals = (classes + shift) % class_count
        bandwidth = bandwidths[classes, rivals]
        term = jnp.exp(-distances * safe_divide(0.25, bandwidth)[:, None])
        kernel = term
        for _ in range(BANDWIDTHS - 1):
            term = term * term
            kernel = kernel + term
        totals, row = kernel @ members, jnp.arange(len(rows))
        within = safe_divide(totals[row, classes] - BANDWIDTHS, counts[classes] - 1)
        between = safe_divide(totals[row, rivals], counts[rivals])
        skipped = (counts[classes] < 2) | (counts[rivals] < 2) | (bandwidth <= 0)
        return safe_divide(weights, counts[classes]) @ jnp.where(skipped, 0, within - between)

    if class_count == 2:
        return against(1)
    return jax.lax.map(jax.checkpoint(against), jnp.arange(1, class_count)).sum()
