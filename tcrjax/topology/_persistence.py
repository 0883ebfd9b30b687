"""Zero-dimensional persistence of peaks joined by saddles, swept from high to low."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tcrjax.core import as_numbers, check_finite, compiled, is_traced, status_of, widen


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
    result = unchecked_persistence(scores, saddles)
    if is_traced(result) or int(result.status):  # looking first would take as long as the work
        check_finite(scores[:, None], "scores")
        check_finite(saddles, "saddles")
    return result


@compiled
def unchecked_persistence(scores: Float[Array, "k"], saddles: Float[Array, "k k"]) -> Persistence:
    """`persistence` without its checks."""
    scores = widen(scores)
    saddles = saddles.astype(scores.dtype)
    status = status_of((scores, (0 * saddles).sum()))
    # The barrier keeps the transposition whole, which is several times faster than fused.
    levels = (saddles + jax.lax.optimization_barrier(saddles.T)) / 2
    ceiling = jnp.minimum(scores[:, None], scores[None])
    levels = jnp.where(levels > ceiling, ceiling, levels)

    seniority = jnp.argsort(jax.lax.stop_gradient(scores), descending=True, stable=True)
    order, edges, heights = _prim(jax.lax.stop_gradient(levels), seniority[0])
    rank = jnp.argsort(seniority)[order]
    both_ways = jnp.stack([heights[::-1], heights]), jnp.stack([rank[::-1], rank])
    ends, eldest = jax.vmap(_reach)(*both_ways, jnp.array([True, False]))  # ties merge left first
    starts, stops, left, right = len(order) - ends[0, ::-1], ends[1], eldest[0, ::-1], eldest[1]
    dying, surviving = seniority[jnp.maximum(left, right)], seniority[jnp.minimum(left, right)]
    elders = jnp.full_like(order, -1).at[dying].set(surviving)
    connectors = jnp.full((len(order), 2), -1, order.dtype).at[dying].set(edges)

    diagram = _read_diagram(scores, levels, connectors) * jnp.where(status == 0, 1, jnp.nan)
    tree = MergeTree(order, starts, stops, edges, diagram[dying, 0])
    return Persistence(diagram, elders, connectors, tree, status)


def _prim(levels: Float[Array, "k k"], first: Array) -> tuple[Array, Array, Array]:
    """The maximum spanning tree, which holds every merge: visiting order, edges and levels."""

    count = len(levels)
    peaks = jnp.arange(count, dtype=levels.dtype)

    def visit(state: tuple, _: None) -> tuple[tuple, tuple[Array, Array, Array]]:
        newest, best, source = state
        # A peak that is reached is marked by -inf, and takes no more edges.
        best = jnp.where(peaks == newest.astype(peaks.dtype), -jnp.inf, best)
        better = (levels[newest] > best) & (best > -jnp.inf)
        best, source = jnp.where(better, levels[newest], best), jnp.where(better, newest, source)
        # Two plain reductions are vectorised, and `argmax` is not.
        height = best.max()
        chosen = jnp.where(best == height, peaks, count - 1).min().astype(first.dtype)
        return (chosen, best, source), (chosen, source[chosen], height)

    start = first, jnp.full_like(levels[0], jnp.finfo(levels.dtype).min), jnp.full(count, first)
    _, (visited, sources, heights) = jax.lax.scan(visit, start, length=count - 1)
    edges = jnp.stack([jnp.minimum(visited, sources), jnp.maximum(visited, sources)], axis=1)
    return jnp.concatenate([first[None], visited]), edges, heights


def _reach(
    heights: Float[Array, "k-1"], ranks: Int[Array, "k"], crosses_ties: Bool[Array, ""]
) -> tuple[Int[Array, "k-1"], Int[Array, "k-1"]]:
    """Where the component to the right of each merge ends, and the least rank in it.

    It reaches to the next lower merge, which is found in strides of each power of two.
    """
    count = len(heights)
    strides, gaps = 2 ** jnp.arange(count.bit_length()), jnp.arange(count + 1)

    def double(least: tuple, stride: Array) -> tuple[tuple, tuple]:
        ahead = jnp.minimum(gaps + stride, count)
        return tuple(jnp.minimum(part, part[ahead]) for part in least), least

    def advance(state: tuple, level: tuple) -> tuple[tuple, None]:
        (gap, eldest), (stride, (lowest, least_rank)) = state, level
        joined = (lowest[gap] > heights) | (crosses_ties & (lowest[gap] == heights))
        eldest = jnp.where(joined, jnp.minimum(eldest, least_rank[gap]), eldest)
        return (jnp.where(joined, gap + stride, gap), eldest), None

    _, table = jax.lax.scan(double, (jnp.append(heights, -jnp.inf), jnp.roll(ranks, -1)), strides)
    (gap, eldest), _ = jax.lax.scan(advance, (gaps[1:], ranks[1:]), (strides, table), reverse=True)
    return gap + 1, eldest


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
