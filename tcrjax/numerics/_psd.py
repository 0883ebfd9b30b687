"""Solve with positive semi-definite matrices, without differentiating a decomposition."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Array, Float

from tcrjax.core import check_width, in_turn, precise, replace_if, safe_divide, safe_sqrt

# Column spreads further apart than this are treated as this far apart when choosing among the
# solutions of a singular system; otherwise rounding in the null space reaches the predictions.
WIDEST_UNITS = 100.0

# On larger blocks OpenBLAS wakes its threads, which then spin for far longer than the work took,
# on the cores that XLA needs. In a training loop that was a third of each step.
BLOCK = 16
WIDEST_ELIMINATION = 200  # halving takes fewer operations, but longer to compile

WIDE, STRIPS = 512, 4
# On a CPU, a product with two columns takes five times as long as two with one.
FEW_COLUMNS = 3


def gram(rows: Float[Array, "n d"]) -> Float[Array, "d d"]:
    """`rowsᵀ rows`. XLA has no symmetric product, so a CPU skips blocks below the diagonal."""

    def by_blocks(rows: Array) -> Array:
        strips = jnp.array_split(rows, STRIPS, axis=1)
        upper = [[a.T @ b for b in strips[i:]] for i, a in enumerate(strips)]
        lower = [[upper[j][i - j].T for j in range(i)] for i in range(STRIPS)]
        return jnp.block([left + right for left, right in zip(lower, upper, strict=True)])

    check_width(rows.shape[1])
    if rows.shape[1] < WIDE:
        return rows.T @ rows
    return jax.lax.platform_dependent(rows, cpu=by_blocks, default=lambda rows: rows.T @ rows)


def cross_product(rows: Float[Array, "n d"], targets: Float[Array, "n m"]) -> Float[Array, "d m"]:
    """`rowsᵀ targets`."""
    if not 0 < targets.shape[1] <= FEW_COLUMNS:
        return rows.T @ targets
    return jnp.stack([column @ rows for column in targets.T], axis=1)


def predictions(rows: Float[Array, "n d"], slopes: Float[Array, "d m"]) -> Float[Array, "n m"]:
    """`rows @ slopes`."""
    if not 0 < slopes.shape[1] <= FEW_COLUMNS:
        return rows @ slopes
    return jnp.stack([rows @ column for column in slopes.T], axis=1)


def inverse_root(matrix: Float[Array, "d d"]) -> Float[Array, "d d"]:
    """`W` with `W Wᵀ = matrix⁻¹`, by Cholesky; NaN unless the matrix is positive definite."""
    if len(matrix) < 2 * BLOCK:
        return _by_cholesky(matrix)
    return jax.lax.platform_dependent(matrix, cpu=_by_halves, default=_by_cholesky)


@in_turn
def _by_cholesky(matrix: Float[Array, "d d"]) -> Float[Array, "d d"]:
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    # LAPACK reads by columns, so handing it the transpose of a symmetric matrix saves a copy.
    lower = jax.lax.linalg.cholesky(matrix.T, symmetrize_input=False)
    return solve_triangular(lower, identity, lower=True).T


@jax.jit
@precise
def _by_halves(matrix: Float[Array, "d d"]) -> Float[Array, "d d"]:
    """The same result from the roots of one corner and of its Schur complement."""
    if len(matrix) <= WIDEST_ELIMINATION:
        return _by_blocks(matrix)
    half = len(matrix) // 2
    first = _by_halves(matrix[:half, :half])
    edge = first.T @ matrix[:half, half:]
    second = _by_halves(matrix[half:, half:] - gram(edge))
    return jnp.block([[first, -first @ edge @ second], [jnp.zeros_like(edge.T), second]])


def _by_blocks(matrix: Float[Array, "d d"]) -> Float[Array, "d d"]:
    """The same result by block elimination, which turns `[matrix | I]` into `[Lᵀ | L⁻¹]`."""
    width = len(matrix)
    size = width + -width % BLOCK
    identity = jnp.eye(size, dtype=matrix.dtype)
    augmented = jnp.hstack([identity.at[:width, :width].set(matrix), identity])
    strip = functools.partial(jax.lax.dynamic_slice_in_dim, slice_size=BLOCK)

    def eliminate(done: Array, start: Array) -> tuple[Array, None]:
        rows = strip(augmented, start) - strip(done, start, axis=1).T @ done
        rows = _by_cholesky(strip(rows, start, axis=1)).T @ rows
        return jax.lax.dynamic_update_slice_in_dim(done, rows, start, axis=0), None

    done, _ = jax.lax.scan(eliminate, jnp.zeros_like(augmented), jnp.arange(0, size, BLOCK))
    return done[:width, size : size + width].T


def whitener(covariance: Float[Array, "d d"], least: float = 0.0) -> Float[Array, "d d"]:
    """`W` with `W Wᵀ` the pseudoinverse, and a zero column for each null direction. No gradient.

    Rank is decided on the correlation matrix, so it does not depend on the columns' units.
    Its eigenvalues below `least` count as null, as do those at the level of rounding.
    """
    covariance = jax.lax.stop_gradient(covariance)
    spread = safe_sqrt(jnp.diag(covariance))
    factor = safe_divide(1, spread)
    if len(covariance) == 1:  # common, and the general case takes long to compile
        return factor[None]
    diagonal = jnp.eye(len(covariance), dtype=bool)
    correlation = jnp.where(diagonal, 1, covariance * factor[:, None] * factor[None])
    # What rounding in the entries adds to an eigenvalue.
    noise = 4 * jnp.finfo(covariance.dtype).eps * jnp.sqrt((correlation**2).sum() / len(spread))
    noise = jnp.maximum(noise, least)

    root = inverse_root(correlation)
    weakest = root[:, (root**2).sum(axis=0).argmax()]
    least_eigenvalue = (weakest**2).sum() / ((weakest @ root) ** 2).sum()
    singular = ~(least_eigenvalue > noise) & jnp.isfinite(noise)
    root = replace_if(singular, lambda: _singular_root(correlation, spread, noise), root)
    return factor[:, None] * root


@in_turn
@precise
def _singular_root(
    correlation: Float[Array, "d d"], spread: Float[Array, "d"], noise: Float[Array, ""]
) -> Float[Array, "d d"]:
    values, vectors = jnp.linalg.eigh(correlation)
    # The decomposition adds rounding of its own, and a negative eigenvalue can be nothing else.
    noise = noise + 4 * jnp.finfo(values.dtype).eps * values[-1]
    kept = values > jnp.maximum(noise, -2 * values[0])
    root = vectors * safe_divide(1, safe_sqrt(jnp.where(kept, values, 0)))[None]
    # Make the result orthogonal to the null space in the original units, as Moore–Penrose is.
    stretch = jnp.minimum(spread.max() / spread, WIDEST_UNITS)[:, None]
    null = jnp.where(kept[None], 0, vectors)
    gram = (stretch * null).T @ (stretch * null) + jnp.diag(kept.astype(root.dtype))
    return root - null @ cho_solve((jnp.linalg.cholesky(gram), True), (stretch**2 * null).T @ root)


def solve_psd(
    matrix: Float[Array, "d d"],
    right: Float[Array, "d m"],
    multiply: Callable[[Float[Array, "d m"]], Float[Array, "d m"]] | None = None,
) -> Float[Array, "d m"]:
    """`matrix⁺ right`, differentiated implicitly at constant rank.

    `multiply` is a cheaper way to apply the matrix, through which gradients then flow.
    """
    root = whitener(matrix)
    return jax.lax.custom_linear_solve(
        precise(multiply or (lambda block: matrix @ block)),
        right,
        precise(lambda _, block: root @ (root.T @ block)),
        symmetric=True,
    )


def principal_axes(matrix: Float[Array, "d d"]) -> tuple[Float[Array, "d"], Float[Array, "d d"]]:
    """Eigenvalues from the largest down, and eigenvectors with the same signs on any device."""
    values, vectors = (part[..., ::-1] for part in jnp.linalg.eigh(matrix))
    largest = jnp.take_along_axis(vectors, jnp.abs(vectors).argmax(axis=0)[None], axis=0)
    return values, vectors * jnp.sign(largest)


def numerical_rank(covariance: Float[Array, "d d"]) -> Float[Array, ""]:
    """The number of directions that `whitener` keeps."""
    root = whitener(covariance)
    return jnp.round(jnp.vdot(root, jax.lax.stop_gradient(covariance) @ root))
