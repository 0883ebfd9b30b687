"""Gaussian kernels, and the measures of dependence that scores and erasers build on them."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from tcrjax.core import centre, safe_divide, safe_sqrt, shares

BANDWIDTHS = 5  # in LEOPARD's kernel: from 4 times the mean squared distance, halving each time
MOST_PAIRS = 2**20  # that `grouped_mmd` holds at once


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


def _five_gaussians(distances: Float[Array, "n m"], bandwidth: Array) -> Float[Array, "n m"]:
    """LEOPARD's kernel of squared distances, with scales from 4 times `bandwidth` down."""
    kernel = term = jnp.exp(-distances * safe_divide(0.25, bandwidth))
    for _ in range(BANDWIDTHS - 1):
        term = term * term
        kernel = kernel + term
    return kernel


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
        kernel = _five_gaussians(distances, bandwidth[:, None])
        totals, row = kernel @ members, jnp.arange(len(rows))
        within = safe_divide(totals[row, classes] - BANDWIDTHS, counts[classes] - 1)
        between = safe_divide(totals[row, rivals], counts[rivals])
        skipped = (counts[classes] < 2) | (counts[rivals] < 2) | (bandwidth <= 0)
        return safe_divide(weights, counts[classes]) @ jnp.where(skipped, 0, within - between)

    if class_count == 2:
        return against(1)
    return jax.lax.map(jax.checkpoint(against), jnp.arange(1, class_count)).sum()


def grouped_mmd(
    rows: Float[Array, "n d"], members: Float[Array, "n m k"], groups: Int[Array, "n"], count: int
) -> tuple[Float[Array, "count m"], Bool[Array, "count m"]]:
    """Within each group, the unbiased MMD² of m labels, and whether two classes had two rows.

    It is the mean over the pairs of such classes. The rows are centred, with a total variance of 1.
    All pairs of classes share that bandwidth, so one pass over the pairs of rows serves them all.
    """

    def by_group(values: Array) -> Array:
        return jax.ops.segment_sum(values, groups, count)

    # A row of weight w stands for w rows, and is left out of its own pairs once.
    sizes = by_group(members)
    alone = safe_divide(by_group(members * jnp.minimum(members, 1)), sizes**2)
    present = (sizes > 0) & (alone < 1 - 1e-5)
    parts = members * safe_divide(present.astype(rows.dtype), sizes)[groups]
    totals = _kernel_product(rows, groups, parts.reshape(len(rows), -1)).reshape(parts.shape)

    own = by_group(parts * totals)
    within = safe_divide(own - BANDWIDTHS * alone, jnp.where(present, 1 - alone, 0)).sum(axis=2)
    between = by_group(parts.sum(axis=2) * totals.sum(axis=2)) - own.sum(axis=2)
    classes = present.sum(axis=2).astype(rows.dtype)
    gaps = safe_divide((classes - 1) * within - between, classes * (classes - 1))
    return 2 * gaps, classes > 1


def _kernel_product(
    rows: Float[Array, "n d"], groups: Int[Array, "n"], columns: Float[Array, "n k"]
) -> Float[Array, "n k"]:
    """The kernel within groups times `columns`. Neither it nor its gradient holds all pairs."""
    squares = (rows**2).sum(axis=1)

    def product(own: tuple[Array, Array, Array]) -> Float[Array, "k"]:
        row, square, group = own
        kernel = _five_gaussians(square + squares - 2 * (rows @ row), jnp.ones((), rows.dtype))
        return (kernel * (groups == group).astype(rows.dtype)) @ columns

    if len(rows) ** 2 <= MOST_PAIRS:
        return jax.vmap(product)((rows, squares, groups))
    block = max(MOST_PAIRS // len(rows), 16)
    return jax.lax.map(jax.checkpoint(product), (rows, squares, groups), batch_size=block)
