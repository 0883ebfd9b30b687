"""Wasserstein and bottleneck distances between diagrams, with the L^q ground metric."""

import math
import numbers
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from tcrjax.core import as_numbers, as_setting, check_finite, compiled, safe_power, widen

from ._assignment import entropic_cost, norm, optimal_pairs

Pairs = Iterable[tuple[int, int]]


def wasserstein(
    a: Any,
    b: Any,
    q: float = 2,
    *,
    pairs: Pairs = (),
    signatures: tuple[Any, Any] | None = None,
    epsilon: Any = None,
) -> Float[Array, ""]:
    """The q-Wasserstein distance: the `q`-th root of `transport_cost`, with the same arguments.

    >>> round(float(tcr.topology.wasserstein([(1, 4)], [(1, 4), (1, 4)])), 4)
    2.1213
    """
    problem = _check(a, b, q, pairs, signatures)
    if epsilon is None:
        return _distance(problem)
    return safe_power(_smooth_cost(problem, _check_epsilon(epsilon, q)), 1 / q)


def bottleneck(a: Any, b: Any, *, pairs: Pairs = ()) -> Float[Array, ""]:
    """The longest move, in the sup norm, of the matching that makes it least.

    >>> float(tcr.topology.bottleneck([(1, 4)], [(1, 4), (1, 4)]))
    1.5
    """
    return wasserstein(a, b, math.inf, pairs=pairs)


def transport_cost(
    a: Any,
    b: Any,
    q: float = 2,
    *,
    pairs: Pairs = (),
    signatures: tuple[Any, Any] | None = None,
    epsilon: Any = None,
) -> Float[Array, ""]:
    """The least sum of `|Δdeath|^q + |Δbirth|^q` over matchings. Use this one as a loss.

    A point may instead go to the diagonal, for `2 (|birth - death| / 2)^q`. This is GUDHI's
    `order=q, internal_p=q`. Points must be finite.

    Args:
        a: a diagram of shape (k, 2), which may be empty.
        b: a diagram of shape (l, 2).
        q: the order, a plain number of at least 1.
        pairs: rows `(i, j)` of `a` and `b` known to correspond. Only the rest are assigned.
        signatures: arrays (k, r) and (l, r). Their Euclidean distance, to the power `q`, is added
            between two points, and nothing against the diagonal. Scale them to weigh it.
        epsilon: if given, the smooth Sinkhorn divergence with this regularisation, in the units
            of the cost. It tends to the exact cost as `epsilon` falls, and is NaN if `epsilon`
            is too small to converge.

    >>> a, b = [(0, 2), (0, 5)], [(0, 5), (0, 2)]
    >>> float(tcr.topology.transport_cost(a, b, pairs=[(0, 0), (1, 1)]))
    18.0
    """
    problem = _check(a, b, q, pairs, signatures)
    if epsilon is not None:
        return _smooth_cost(problem, _check_epsilon(epsilon, q))
    if math.isinf(q):
        raise ValueError("`q` must be finite for a cost. Use `bottleneck` for q = inf.")
    return _exact_cost(problem)


def matching(
    a: Any, b: Any, q: float = 2, *, pairs: Pairs = (), signatures: tuple[Any, Any] | None = None
) -> Int[Array, "k"]:
    """For each row of `a`, its partner in `b` under `wasserstein`, or -1 for the diagonal.

    In traced code, a point that is not finite makes every entry -2.

    >>> tcr.topology.matching([(0, 5), (3, 3.1)], [(0, 0.1), (0, 4)]).tolist()
    [1, -1]
    """
    return _partners(_check(a, b, q, pairs, signatures))


class _Problem(NamedTuple):
    """Two diagrams; columns after the first two are the signature."""

    a: Float[Array, "k 2+r"]
    b: Float[Array, "l 2+r"]
    q: float
    pairs: tuple[tuple[int, int], ...]

    def rows(self, side: int) -> tuple[np.ndarray, np.ndarray]:
        """The paired rows of one diagram, and the others."""
        paired = np.array([pair[side] for pair in self.pairs], int)
        return paired, np.setdiff1d(np.arange(len((self.a, self.b)[side])), paired)

    def split(self) -> tuple[Array, Array, Array]:
        """The lengths of the known pairs, and the unpaired points of each diagram."""
        (paired_a, free_a), (paired_b, free_b) = self.rows(0), self.rows(1)
        dtype = jnp.promote_types(widen(self.a).dtype, widen(self.b).dtype)
        a, b = self.a.astype(dtype), self.b.astype(dtype)
        return _length(a[paired_a] - b[paired_b], self.q), a[free_a], b[free_b]

    def nan_unless_finite(self) -> Array:
        """A factor of 1, or NaN if any point is not finite."""
        return jnp.where(jnp.isfinite(self.a).all() & jnp.isfinite(self.b).all(), 1, jnp.nan)


def _check(a: Any, b: Any, q: float, pairs: Pairs, signatures: Any) -> _Problem:
    if not isinstance(q, numbers.Real) or not q >= 1:
        raise ValueError(f"`q` must be a plain number of at least 1, but is {q}.")
    diagrams = [_as_diagram(a, "a"), _as_diagram(b, "b")]
    if signatures is not None:
        extras = [as_numbers(signature, "signatures") for signature in signatures]
        shapes = [extra.shape for extra in extras]
        if shapes != [(len(diagram), shapes[0][-1]) for diagram in diagrams]:
            raise ValueError(f"`signatures` must have shapes (k, r) and (l, r), but have {shapes}.")
        for extra in extras:
            check_finite(extra, "signatures")
        diagrams = [jnp.hstack(parts) for parts in zip(diagrams, extras, strict=True)]
    known = tuple((int(i), int(j)) for i, j in pairs)
    for side, diagram in enumerate(diagrams):
        if len({pair[side] for pair in known} & set(range(len(diagram)))) != len(known):
            raise ValueError(
                f"`pairs` must name each row of `{'ab'[side]}` at most once, from 0 to "
                f"{len(diagram) - 1}."
            )
    return _Problem(diagrams[0], diagrams[1], float(q), known)


def _as_diagram(points: Any, name: str) -> Any:
    diagram = as_numbers(points, name)
    if diagram.shape == (0,):
        diagram = diagram.reshape(0, 2)
    if diagram.shape[1:] != (2,):
        raise ValueError(f"`{name}` must have shape (points, 2), but has {diagram.shape}.")
    check_finite(diagram, name)
    return diagram


def _check_epsilon(epsilon: Any, q: float) -> Any:
    if math.isinf(q):
        raise ValueError("`epsilon` needs a finite `q`. Drop it for the bottleneck distance.")
    return as_setting(epsilon, "epsilon", strict=True)


def _length(moves: Float[Array, "... 2+r"], q: float) -> Float[Array, "..."]:
    if moves.shape[-1] > 2:
        moves = jnp.concatenate([moves[..., :2], norm(moves[..., 2:], 2)[..., None]], axis=-1)
    return norm(moves, q)


def _length_table(a: Array, b: Array, q: float) -> Float[Array, "k+1 l+1"]:
    to_a, to_b = (safe_power(p[:, 1] - p[:, 0], 1) * 2 ** (1 / q - 1) for p in (a, b))
    between = _length(a[:, None] - b[None], q)
    return jnp.block([[between, to_a[:, None]], [to_b[None], jnp.zeros((1, 1), a.dtype)]])


def _matched_lengths(problem: _Problem) -> Float[Array, "moves"]:
    known, a, b = problem.split()
    table = _length_table(a, b, problem.q)
    return jnp.concatenate([known, table[optimal_pairs(table, problem.q)]])


@compiled
def _distance(problem: _Problem) -> Float[Array, ""]:
    return norm(_matched_lengths(problem), problem.q) * problem.nan_unless_finite()


@compiled
def _exact_cost(problem: _Problem) -> Float[Array, ""]:
    return safe_power(_matched_lengths(problem), problem.q).sum() * problem.nan_unless_finite()


@compiled
def _smooth_cost(problem: _Problem, epsilon: Array) -> Float[Array, ""]:
    known, a, b = problem.split()
    if not len(a) or not len(b):
        return _exact_cost(problem)

    def cost(first: Array, second: Array) -> Array:
        table = safe_power(_length_table(first, second, problem.q), problem.q)
        return entropic_cost(table, len(a) + len(b), epsilon.astype(a.dtype))

    divergence = jnp.maximum(cost(a, b) - (cost(a, a) + cost(b, b)) / 2, 0)
    return (divergence + safe_power(known, problem.q).sum()) * problem.nan_unless_finite()


@compiled
def _partners(problem: _Problem) -> Int[Array, "k"]:
    _, a, b = problem.split()
    (paired_a, free_a), (paired_b, free_b) = problem.rows(0), problem.rows(1)
    rows, columns = optimal_pairs(_length_table(a, b, problem.q), problem.q)
    sources, partners = jnp.append(free_a, len(problem.a))[rows], jnp.append(free_b, -1)[columns]
    result = jnp.full(len(problem.a), -1).at[paired_a].set(paired_b)
    return jnp.where(
        problem.nan_unless_finite() == 1, result.at[sources].set(partners, mode="drop"), -2
    )
