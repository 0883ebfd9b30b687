"""Entropic transport between diagrams, through OTT."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float
from ott.geometry.geometry import Geometry
from ott.solvers.linear import solve

ITERATIONS = 20_000


def entropic_cost(costs: Float[Array, "k+1 l+1"], total: int, epsilon: Any) -> Float[Array, ""]:
    """The regularised cost, NaN if the iterations do not converge.

    Every point has mass 1, and the diagonal, last on both axes, brings each side up to `total`.
    """
    source, sink = (
        jnp.ones(size, costs.dtype).at[-1].set(total - size + 1) / total for size in costs.shape
    )
    geometry = Geometry(cost_matrix=jax.lax.stop_gradient(costs), epsilon=epsilon)
    solved: Any = solve(geometry, source, sink, threshold=1e-4, max_iterations=ITERATIONS)
    value, plan = jax.lax.stop_gradient((solved.reg_ot_cost, solved.matrix))
    # The gradient of the optimum in the costs is the plan, so the iterations need none.
    value = value + (plan * (costs - jax.lax.stop_gradient(costs))).sum()
    return total * value * jnp.where(solved.converged, 1, jnp.nan)
