"""Optimal matchings between two diagrams, in which any point may go to the diagonal instead.

A table of lengths has a row per point of one diagram and a column per point of the other, and a
last row and column for the diagonal.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from optax.assignment import hungarian_algorithm

from tcrjax.core import safe_divide, safe_power

SINKHORN_STEPS = 20_000


def optimal_pairs(lengths: Float[Array, "k+1 l+1"], q: float) -> tuple[Array, Array]:
    """The rows and columns of the entries with the least `q`-norm that move every point.

    Points that go to the diagonal can be paired off at will. So it is enough to assign max(k, l)
    points, where a pair costs the less of one direct move and two moves to the diagonal.
    """
    rows, columns = lengths.shape[0] - 1, lengths.shape[1] - 1
    row_of, column_of = (jnp.minimum(jnp.arange(max(rows, columns)), n) for n in (rows, columns))
    if not rows or not columns:
        return row_of, column_of
    lengths = jnp.nan_to_num(jax.lax.stop_gradient(lengths))
    direct = lengths[row_of][:, column_of]
    two_moves = jnp.broadcast_arrays(lengths[row_of, -1:], lengths[-1:, column_of])
    apart = norm(jnp.stack(two_moves, axis=-1), q)
    square = jnp.minimum(direct, apart)
    row, column = _least_maximum(square) if math.isinf(q) else _least_sum(square, q)
    split = (apart < direct)[row, column]
    return (
        jnp.concatenate([row_of[row], jnp.full_like(row_of, rows)]),
        jnp.concatenate(
            [
                jnp.where(split, columns, column_of[column]),
                jnp.where(split, column_of[column], columns),
            ]
        ),
    )


def norm(vectors: Float[Array, "... r"], q: float) -> Float[Array, "..."]:
    """The q-norm, free of overflow, with gradient 0 at 0."""
    largest = safe_power(vectors, 1).max(axis=-1, initial=0)
    if math.isinf(q):
        return largest
    largest = jax.lax.stop_gradient(largest)
    total = safe_power(safe_divide(vectors, largest[..., None]), q).sum(axis=-1)
    return largest * safe_power(total, 1 / q)


def _least_sum(lengths: Float[Array, "n n"], q: float) -> tuple[Int[Array, "n"], Int[Array, "n"]]:
    # The unit is a length that a matching must reach, so the powers that decide it neither
    # vanish nor overflow, even beside one huge point.
    unavoidable = jnp.maximum(lengths.min(axis=0).max(), lengths.min(axis=1).max())
    unit = jnp.maximum(unavoidable, jnp.where(lengths > 0, lengths, jnp.inf).min())
    return hungarian_algorithm(jnp.minimum((lengths / unit) ** q, 1e30))


def _least_maximum(lengths: Float[Array, "n n"]) -> tuple[Int[Array, "n"], Int[Array, "n"]]:
    """Bisect for the least length under which a perfect matching exists."""
    candidates = jnp.sort(lengths.ravel())

    def halve(state: tuple) -> tuple:
        low, high, best = state
        middle = (low + high) // 2
        too_long = lengths > candidates[middle]
        pairs = jnp.stack(hungarian_algorithm(too_long.astype(lengths.dtype))).astype(best.dtype)
        fails = too_long[pairs[0], pairs[1]].any()
        return (
            jnp.where(fails, middle + 1, low),
            jnp.where(fails, high, middle),
            jnp.where(fails, best, pairs),
        )

    anyhow = jnp.asarray(np.tile(np.arange(len(lengths)), (2, 1)))
    start = jnp.array(0), jnp.array(len(candidates) - 1), anyhow
    *_, best = jax.lax.while_loop(lambda state: state[0] < state[1], halve, start)
    return best[0], best[1]


def entropic_cost(costs: Float[Array, "k+1 l+1"], total: int, epsilon: Any) -> Float[Array, ""]:
    """The Sinkhorn cost, NaN if the iterations do not converge.

    Every point has mass 1, and the diagonal, last on both axes, brings each side up to `total`.
    """
    from ott.geometry.geometry import Geometry  # OTT takes seconds to import
    from ott.solvers.linear import solve

    source, sink = (
        jnp.ones(size, costs.dtype).at[-1].set(total - size + 1) / total for size in costs.shape
    )
    geometry = Geometry(cost_matrix=jax.lax.stop_gradient(costs), epsilon=epsilon)
    solved: Any = solve(geometry, source, sink, threshold=1e-4, max_iterations=SINKHORN_STEPS)
    value, plan = jax.lax.stop_gradient((solved.reg_ot_cost, solved.matrix))
    # The gradient of the optimum in the costs is the plan, so the iterations need none.
    value = value + (plan * (costs - jax.lax.stop_gradient(costs))).sum()
    return total * value * jnp.where(solved.converged, 1, jnp.nan)
