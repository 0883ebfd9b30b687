"""Solve with positive semi-definite matrices, without differentiating a decomposition."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, ArrayLike, Float

from tcrjax.core import (
    by_backend,
    check_width,
    epsilon,
    in_turn,
    on_host,
    precise,
    replace_if,
    safe_divide,
    safe_sqrt,
    stop_gradient,
    xp,
)

# Column spreads further apart than this are treated as this far apart when choosing among the
# solutions of a singular system; otherwise rounding in the null space reaches the predictions.
WIDEST_UNITS = 100.0

# On larger blocks OpenBLAS wakes its threads, which then spin for far longer than the work took,
# on the cores that XLA needs. In a training loop that was a third of each step.
BLOCK = 16
WIDEST_LAPACK = 64  # in NumPy
WIDEST_ELIMINATION = 200  # halving takes fewer operations, but longer to compile

WIDE, STRIPS = 512, 4
# On a CPU, a product with two columns takes five times as long as two with one.
FEW_COLUMNS = 3
TALL = 4  # rows for each column

# A dropped direction may have this many times less variance than the most that counts as none.
UNSEEN_MARGIN = 100


def gram(rows: Float[Array, "n d"]) -> Float[Array, "d d"]:
    """`rowsᵀ rows`. XLA lacks NumPy's symmetric product, so a CPU skips the lower blocks."""

    def whole(rows: Array) -> Array:
        return rows.T @ rows

    def by_blocks(rows: Array) -> Array:
        strips = xp.array_split(rows, STRIPS, axis=1)
        upper = [[a.T @ b for b in strips[i:]] for i, a in enumerate(strips)]
        lower = [[upper[j][i - j].T for j in range(i)] for i in range(STRIPS)]
        return xp.block([left + right for left, right in zip(lower, upper, strict=True)])

    check_width(rows.shape[1])
    on_cpu = by_blocks if rows.shape[1] >= WIDE else None
    return by_backend(rows, numpy=whole, default=whole, cpu=on_cpu)


def cross_product(rows: Float[Array, "n d"], targets: Float[Array, "n m"]) -> Float[Array, "d m"]:
    """`rowsᵀ targets`."""
    if not 0 < targets.shape[1] <= FEW_COLUMNS:
        return made_wide(rows.T @ targets)
    return xp.stack([column @ rows for column in targets.T], axis=1)


def made_wide(product: Array) -> Array:
    """Has XLA compute a tall product as its transpose, which a CPU does up to 7 times as fast."""
    if on_host() or product.ndim != 2 or len(product) < TALL * product.shape[1]:
        return product
    return jax.lax.optimization_barrier(product.T).T


def predictions(rows: Float[Array, "n d"], slopes: Float[Array, "d m"]) -> Float[Array, "n m"]:
    """`rows @ slopes`."""
    if not 0 < slopes.shape[1] <= FEW_COLUMNS:
        return rows @ slopes
    return xp.stack([rows @ column for column in slopes.T], axis=1)


def inverse_root(matrix: Float[Array, "d d"]) -> Float[Array, "d d"]:
    """`W` with `W Wᵀ = matrix⁻¹`, by Cholesky; NaN unless the matrix is positive definite."""
    in_numpy = functools.partial(_by_halves, root=_by_numpy, widest=WIDEST_LAPACK)
    halves = functools.partial(_by_halves, root=_by_blocks, widest=WIDEST_ELIMINATION)
    on_cpu = precise(halves) if len(matrix) >= 2 * BLOCK else None
    return by_backend(matrix, numpy=in_numpy, default=_by_cholesky, cpu=on_cpu)


def _by_numpy(matrix: Any) -> Any:
    try:
        return np.linalg.inv(np.linalg.cholesky(matrix).T)
    except np.linalg.LinAlgError:
        return np.full_like(matrix, np.nan)


@in_turn
def _by_cholesky(matrix: Float[Array, "d d"]) -> Float[Array, "d d"]:
    # LAPACK reads by columns, so handing it the transpose of a symmetric matrix saves a copy.
    lower = jax.lax.linalg.cholesky(matrix.T, symmetrize_input=False)
    return solve_triangular(lower, xp.eye(len(matrix), dtype=matrix.dtype), lower=True).T


def _by_halves(matrix: Float[Array, "d d"], root: Callable[[Array], Array], widest: int) -> Array:
    """`root(matrix)`, from the roots of one corner and of its Schur complement if it is wide."""
    if len(matrix) <= widest:
        return root(matrix)
    half = len(matrix) // 2
    first = _by_halves(matrix[:half, :half], root, widest)
    edge = first.T @ matrix[:half, half:]
    second = _by_halves(matrix[half:, half:] - gram(edge), root, widest)
    return xp.block([[first, -first @ edge @ second], [xp.zeros_like(edge.T), second]])


@jax.jit  # so that equal halves are traced once
def _by_blocks(matrix: Float[Array, "d d"]) -> Float[Array, "d d"]:
    """The same result by block elimination, which turns `[matrix | I]` into `[Lᵀ | L⁻¹]`."""
    width = len(matrix)
    size = width + -width % BLOCK
    identity = xp.eye(size, dtype=matrix.dtype)
    augmented = xp.hstack([identity.at[:width, :width].set(matrix), identity])
    strip = functools.partial(jax.lax.dynamic_slice_in_dim, slice_size=BLOCK)

    def eliminate(done: Array, start: Array) -> tuple[Array, None]:
        rows = strip(augmented, start) - strip(done, start, axis=1).T @ done
        rows = _by_cholesky(strip(rows, start, axis=1)).T @ rows
        return jax.lax.dynamic_update_slice_in_dim(done, rows, start, axis=0), None

    done, _ = jax.lax.scan(eliminate, xp.zeros_like(augmented), xp.arange(0, size, BLOCK))
    return done[:width, size : size + width].T


def variances(covariance: Float[Array, "d d"]) -> Float[Array, "d"]:
    """The diagonal, with 0 for what has underflowed and so lost its digits."""
    diagonal = xp.diag(covariance)
    return xp.where(diagonal < xp.finfo(diagonal.dtype).tiny, 0, diagonal)


def whitener(covariance: Float[Array, "d d"], least: ArrayLike = 0.0) -> Float[Array, "d d"]:
    """`W` with `W Wᵀ` the pseudoinverse, and a zero column for each null direction. No gradient.

    Rank is decided on the correlation matrix, so it does not depend on the columns' units.
    Its eigenvalues below `least` count as null, as do those at the level of rounding. `least`
    may differ by column.
    """
    covariance = stop_gradient(covariance)
    spread = safe_sqrt(variances(covariance))
    factor = safe_divide(1, spread)
    if len(covariance) == 1:  # common, and the general case takes long to compile
        return factor[None]
    scaled = covariance * factor[:, None] * factor[None]
    correlation = xp.where(xp.eye(len(covariance), dtype=bool), 1, scaled)
    noise = xp.maximum(_noise(xp.vecdot(correlation, correlation)), least) * xp.ones_like(spread)

    root = inverse_root(correlation)
    weakest = root[:, (root**2).sum(axis=0).argmax()]
    least_eigenvalue = (weakest**2).sum() / ((weakest @ root) ** 2).sum()
    singular = ~(least_eigenvalue > noise.max()) & xp.isfinite(noise.sum())
    root = replace_if(singular, lambda: _singular_root(correlation, spread, noise), root)
    return factor[:, None] * root


def _noise(squares: Float[Array, "d"]) -> Float[Array, ""]:
    """What rounding adds to an eigenvalue, from each row's sum of squared correlations."""
    return 4 * xp.finfo(squares.dtype).eps * xp.sqrt(xp.maximum(squares.mean(), 1))


@in_turn
@precise
def _singular_root(
    correlation: Float[Array, "d d"], spread: Float[Array, "d"], noise: Float[Array, "d"]
) -> Float[Array, "d d"]:
    values, vectors = xp.linalg.eigh(correlation)
    # The decomposition adds rounding of its own, and a negative eigenvalue can be nothing else.
    noise = noise @ vectors**2 + 4 * xp.finfo(values.dtype).eps * values[-1]
    kept = values > xp.maximum(noise, -2 * values[0])
    root = vectors * safe_divide(1, safe_sqrt(xp.where(kept, values, 0)))[None]
    # Make the result orthogonal to the null space in the original units, as Moore–Penrose is.
    stretch = xp.minimum(spread.max() / spread, WIDEST_UNITS)[:, None]
    # NumPy's shapes may depend on values, which saves a sixth of a singular fit.
    among: Any = by_backend(kept, numpy=np.logical_not, default=lambda _: slice(None))
    null, kept = xp.where(kept[None], 0, vectors)[:, among], kept[among]
    overlaps = gram(stretch * null) + xp.diag(kept.astype(root.dtype))
    return root - null @ xp.linalg.solve(overlaps, (stretch**2 * null).T @ root)


def value_noise(covariance: Float[Array, "d d"], mean: Float[Array, "d"]) -> ArrayLike:
    """`whitener`'s `least` for float64 sums of float32 values, whose own rounding is no data."""
    eps = epsilon(covariance.dtype)
    if eps == xp.finfo(covariance.dtype).eps:
        return 0.0
    magnitudes = 1 + safe_divide(mean**2, xp.diag(covariance))
    return xp.minimum((100 * eps) ** 2 * magnitudes, 4 * eps)


def solve_psd(
    matrix: Float[Array, "d d"],
    right: Float[Array, "d m"],
    multiply: Callable[[Float[Array, "d m"]], Float[Array, "d m"]] | None = None,
    root: Float[Array, "d d"] | None = None,
) -> Float[Array, "d m"]:
    """`matrix⁺ right`, differentiated implicitly at constant rank.

    `multiply` is a cheaper way to apply the matrix, through which gradients then flow. `root` is
    its `whitener`, which by default resolves as much as JAX's float type would.
    """
    root = whitener(matrix, 4 * epsilon(matrix.dtype)) if root is None else root

    def solve(_: Any, block: Array) -> Array:
        return root @ made_wide(root.T @ block)

    def differentiably(block: Array) -> Array:
        apply = precise(multiply or (lambda own: matrix @ own))
        return jax.lax.custom_linear_solve(apply, block, precise(solve), symmetric=True)

    return by_backend(right, numpy=functools.partial(solve, None), default=differentiably)


def rounding_variance(
    covariance: Float[Array, "d d"],
    root: Float[Array, "d d"],
    cross: Float[Array, "d m"],
    least: ArrayLike = 0.0,
) -> Float[Array, "m"]:
    """About how much explained variance rounding may have cost, given `whitener(..., least)`.

    It is lost in two ways: directions just above the noise are measured badly, and those below it
    are dropped although they have covariance with the targets.
    """
    covariance, cross = stop_gradient((covariance, cross))
    variance = variances(covariance)
    inverse = safe_divide(1, variance)
    noise = _noise(xp.vecdot(covariance * inverse[:, None], covariance * inverse[None]))
    coefficients = root @ (root.T @ cross)
    dropped = cross - covariance @ coefficients
    dropped = dropped - covariance @ (root @ (root.T @ dropped))  # less the solve's own error
    floor = xp.maximum(noise / UNSEEN_MARGIN, least) * variance
    return noise * (variance @ coefficients**2) + safe_divide(1, floor) @ dropped**2


def principal_axes(matrix: Float[Array, "d d"]) -> tuple[Float[Array, "d"], Float[Array, "d d"]]:
    """Eigenvalues from the largest down, and eigenvectors with the same signs on any device."""
    if not len(matrix):
        return xp.diag(matrix), matrix
    values, vectors = (part[..., ::-1] for part in in_turn(xp.linalg.eigh)(matrix))
    largest = xp.take_along_axis(vectors, xp.abs(vectors).argmax(axis=0)[None], axis=0)
    return values, vectors * xp.sign(largest)


class Whitening(NamedTuple):
    """Principal components, the widest first. The variance of one that is dropped is 0.

    `rows @ read` is white, with zeros for dropped components, and `@ write` takes it back.
    """

    variances: Float[Array, "d"]
    axes: Float[Array, "d d"]
    read: Float[Array, "d d"]
    write: Float[Array, "d d"]


def pca_whitening(
    covariance: Float[Array, "d d"], least: float = 0.0, least_share: float = 0.0
) -> Whitening:
    """Drop components whose variance is at most `least`, or `least_share` of the largest.

    Use the faster `whitener` where the order of the directions does not matter. No gradient.
    """
    values, axes = principal_axes(stop_gradient(covariance))
    floor = xp.maximum(least, least_share * values.max(initial=0))
    values = xp.where(values <= floor, 0, values)
    spread = safe_sqrt(values)[None]
    return Whitening(values, axes, safe_divide(axes, spread), (axes * spread).T)


def rank_of(root: Float[Array, "d d"], variance: Float[Array, "d"]) -> Float[Array, ""]:
    """How many directions a `whitener` keeps, from the variance of each column."""
    # Standardised, a kept column's squared length is one over an eigenvalue, which is at most d.
    lengths = ((safe_sqrt(stop_gradient(variance))[:, None] * root) ** 2).sum(axis=0)
    return (lengths > 0.5 / len(root)).sum().astype(root.dtype)
