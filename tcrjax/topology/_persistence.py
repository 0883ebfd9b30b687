"""Zero-dimensional persistence of peaks joined by saddles, swept from high to low."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tcrjax.numerics import as_numbers, check_finite, compiled, status_of, widen


class MergeTree(eqx.Module):
    """How components join. In `order` every component is a run of neighbours.

    Merge `i` joins `order[starts[i] : i + 1]` and `order[i + 1 : stops[i]]` at `heights[i]`,
    across the saddle between the two peaks in `connectors[i]`.

    >>> saddles = jnp.array([[0, 0.1, 0.5], [0.1, 0, 0.2], [0.5, 0.2, 0]])
    >>> tree = tcr.topology.persistence(jnp.array([0.9, 0.8, 0.7]), saddles).tree
    >>> tree.order.tolist(), tree.connectors.tolist()
    ([0, 2, 1], [[0, 2], [1, 2]])
    """

    order: Int[Array, "k"]
    starts: Int[Array, "k-1"]
    stops: Int[Array, "k-1"]
    connectors: Int[Array, "k-1 2"]
    heights: Float[Array, "k-1"]

    def joins(self, first: Bool[Array, "k"], second: Bool[Array, "k"]) -> Bool[Array, "k-1"]:
        """The merges of a component holding one of `first` with one holding one of `second`."""

        def sides(members: Array) -> tuple[Array, Array]:
            seen = jnp.cumulative_sum(jnp.asarray(members)[self.order], include_initial=True)
            return seen[1:-1] > seen[self.starts], seen[self.stops] > seen[1:-1]

        (first_left, first_right), (second_left, second_right) = sides(first), sides(second)
        return (first_left & second_right) | (second_left & first_right)


class Persistence(eqx.Module):
    """The result of `persistence`.

    Attributes:
        diagram: row `i` is (death, birth) of peak `i`. The highest peak dies at 0.
        elders: the peak that survives the merge at which `i` dies; -1 for the highest.
        connectors: the saddle `(a, b)`, `a < b`, at which `i` dies; (-1, -1) for the highest.
        tree: the merge tree.
        status: a `Status` code.

    >>> tcr.topology.persistence(jnp.array([1.0, 2.0]), jnp.full((2, 2), 0.5)).elders.tolist()
    [1, -1]
    """

    diagram: Float[Array, "k 2"]
    elders: Int[Array, "k"]
    connectors: Int[Array, "k 2"]
    tree: MergeTree
    status: Int[Array, ""]


def persistence(scores: Any, saddles: Any) -> Persistence:
    """Pair each peak with the saddle at which it merges into a higher one.

    Of two equal peaks the one with the lower index survives. The diagonal of `saddles` is
    ignored, its two triangles are averaged, and a saddle above one of its peaks is lowered to it.
    Gradients are reverse-mode; for forward mode, gather `saddles` at `.connectors`.

    >>> result = tcr.topology.persistence(jnp.array([1.0, 2.0]), jnp.full((2, 2), 0.5))
    >>> result.diagram.tolist()
    [[0.5, 1.0], [0.0, 2.0]]
    """
    scores, saddles = as_numbers(scores, "scores"), as_numbers(saddles, "saddles")
    if scores.ndim != 1 or not scores.size or saddles.shape != 2 * scores.shape:
        raise ValueError(
            f"`scores` must have shape (k,) and `saddles` (k, k), with k at least 1, but they have "
            f"{scores.shape} and {saddles.shape}. Use `jax.vmap` for a batch."
        )
    check_finite(scores[:, None], "scores")
    check_finite(saddles, "saddles")
    return unchecked_persistence(scores, saddles)


@compiled
def unchecked_persistence(scores: Float[Array, "k"], saddles: Float[Array, "k k"]) -> Persistence:
    """`persistence` without its checks."""
    scores = widen(scores)
    saddles = saddles.astype(scores.dtype)
    status = status_of((scores, saddles))
    levels = (saddles + saddles.T) / 2
    ceiling = jnp.minimum(scores[:, None], scores[None])
    levels = jnp.where(levels > ceiling, ceiling, levels)

    seniority = jnp.argsort(jax.lax.stop_gradient(scores), descending=True, stable=True)
    order, edges, heights = _prim(jax.lax.stop_gradient(levels), seniority[0])
    starts, stops = _component_bounds(heights)

    gap, position = jnp.arange(len(heights))[:, None], jnp.arange(len(order))[None]
    rank = jnp.argsort(seniority)[order][None]
    left = jnp.where((starts[:, None] <= position) & (position <= gap), rank, len(order)).min(1)
    right = jnp.where((gap < position) & (position < stops[:, None]), rank, len(order)).min(1)
    dying, surviving = seniority[jnp.maximum(left, right)], seniority[jnp.minimum(left, right)]
    elders = jnp.full_like(order, -1).at[dying].set(surviving)
    connectors = jnp.full((len(order), 2), -1, order.dtype).at[dying].set(edges)

    diagram = _read_diagram(scores, levels, connectors) * jnp.where(status == 0, 1, jnp.nan)
    tree = MergeTree(order, starts, stops, edges, diagram[dying, 0])
    return Persistence(diagram, elders, connectors, tree, status)


def _prim(levels: Float[Array, "k k"], first: Array) -> tuple[Array, Array, Array]:
    """The maximum spanning tree, which holds every merge: visiting order, edges and levels."""

    def visit(state: tuple, _: None) -> tuple[tuple, tuple[Array, Array, Array]]:
        newest, reached, best, source = state
        reached = reached.at[newest].set(True)
        better = levels[newest] > best
        best, source = jnp.where(better, levels[newest], best), jnp.where(better, newest, source)
        chosen = jnp.where(reached, -jnp.inf, best).argmax().astype(first.dtype)
        return (chosen, reached, best, source), (chosen, source[chosen], best[chosen])

    count = len(levels)
    start = (
        first,
        jnp.zeros(count, bool),
        jnp.full_like(levels[0], -jnp.inf),
        jnp.full(count, first),
    )
    _, (visited, sources, heights) = jax.lax.scan(visit, start, length=count - 1)
    edges = jnp.stack([jnp.minimum(visited, sources), jnp.maximum(visited, sources)], axis=1)
    return jnp.concatenate([first[None], visited]), edges, heights


def _component_bounds(heights: Float[Array, "k-1"]) -> tuple[Array, Array]:
    """Each merge reaches to the nearest later merge on either side. Ties merge left first."""
    count = len(heights)
    own, other = jnp.arange(count)[:, None], jnp.arange(count)[None]
    later_left = (other < own) & (heights[None] < heights[:, None])
    later_right = (other > own) & (heights[None] <= heights[:, None])
    starts = jnp.where(later_left, other, -1).max(axis=1, initial=-1) + 1
    return starts, jnp.where(later_right, other, count).min(axis=1, initial=count) + 1


def _gather(scores: Array, levels: Array, connectors: Array) -> Float[Array, "k 2"]:
    deaths = jnp.where(connectors[:, 0] < 0, 0, levels[connectors[:, 0], connectors[:, 1]])
    return jnp.stack([deaths, scores], axis=1)


def _scatter(connectors: Array, cotangent: Float[Array, "k 2"]) -> tuple[Array, Array, None]:
    deaths = jnp.where(connectors[:, 0] < 0, 0, cotangent[:, 0])
    levels = jnp.zeros((len(deaths), len(deaths)), deaths.dtype)
    return cotangent[:, 1], levels.at[connectors[:, 0], connectors[:, 1]].add(deaths), None


_read_diagram = jax.custom_vjp(_gather)
# The forward rule calls the undecorated function, which keeps second derivatives working.
_read_diagram.defvjp(lambda *inputs: (_gather(*inputs), inputs[2]), _scatter)
