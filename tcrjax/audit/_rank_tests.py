"""Tests of "the cross-covariance has rank at most k". Each maps k to a p-value."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from tcrjax.attackers import Labelled
from tcrjax.core import gram_rows, safe_sqrt, shares, standardise
from tcrjax.numerics import whitener

from ._float64 import NEGLIGIBLE

DRAWS_AT_ONCE = 37  # divides the default number of draws, so that no remainder is compiled
Test = Callable[[Int[Array, ""]], Float[Array, ""]]


class Pairs(NamedTuple):
    """Canonical correlations, their directions, and the ranks of the features and the concept."""

    correlations: Float[Array, "r"]
    of_features: Float[Array, "d r"]
    of_targets: Float[Array, "q r"]
    ranks: Int[Array, "2"]


def canonical_pairs(rows: Labelled) -> Pairs:
    sides = [gram_rows(side, rows.weights) for side in (rows.features, rows.columns)]
    roots = [whitener(side.T @ side, NEGLIGIBLE) for side in sides]
    cross = jnp.nan_to_num(roots[0].T @ (sides[0].T @ sides[1]) @ roots[1])
    left, values, right = jnp.linalg.svd(cross, full_matrices=False)
    ranks = jnp.array([root.any(axis=0).sum() for root in roots])
    return Pairs(values, roots[0] @ left, roots[1] @ right.T, ranks)


def _p_value(null: Callable[[PRNGKeyArray], Array], seen: Array, draws: int, key: Array) -> Array:
    drawn = jax.lax.map(null, jax.random.split(key, draws), batch_size=DRAWS_AT_ONCE)
    return (1.0 + (~(drawn < seen)).sum()) / (draws + 1)


def split_test(
    rows: Labelled,
    sources: Int[Array, "n"],
    grouped: bool,
    tested: int,
    draws: int,
    key: PRNGKeyArray,
) -> Test:
    """Find k + 1 pairs on half of the sources, and ask if they have full rank on the other half.

    By Weyl's inequality, the least singular value there is otherwise no more than the sampling
    error, which a multiplier bootstrap measures. This tolerates unequal class covariances.
    """
    half_key, draw_key = jax.random.split(key)
    count = len(sources)
    present = jnp.zeros(count, bool).at[sources].max(rows.weights != 0)
    lots = jnp.where(present, jax.random.uniform(half_key, (count,)), jnp.inf)
    first = (lots < jnp.sort(lots)[present.sum() // 2])[sources]
    pairs = canonical_pairs(rows._replace(weights=jnp.where(first, rows.weights, 0)))
    weights = jnp.where(first, 0, rows.weights)
    left, right = (
        standardise(side @ directions[:, :tested], weights)[0]
        for side, directions in zip(rows[:2], (pairs.of_features, pairs.of_targets), strict=True)
    )
    cross = (left.T * shares(weights)[None]) @ right
    # Without sources, a weight of 2 is two independent rows.
    reach = (weights if grouped else safe_sqrt(weights)) / weights.sum()

    def p_value(rank: Array) -> Array:
        used = jnp.arange(tested) <= rank

        def singular_values(matrix: Array) -> Array:
            return jnp.linalg.svdvals(jnp.nan_to_num(matrix) * jnp.outer(used, used))

        def error(key: PRNGKeyArray) -> Array:
            multipliers = reach * jax.random.normal(key, (count,), jnp.float32)[sources]
            return singular_values(
                (left.T * multipliers[None]) @ right - multipliers.sum() * cross
            )[0]

        return _p_value(error, singular_values(cross)[rank], draws, draw_key)

    return p_value


def largest_root_test(pairs: Pairs, count: Float[Array, ""], draws: int, key: PRNGKeyArray) -> Test:
    """Compare the next squared canonical correlation with the largest root of two Wisharts."""
    size = len(pairs.correlations)

    def p_value(rank: Array) -> Array:
        fewer, more = jnp.sort(pairs.ranks) - rank
        used = jnp.arange(size) < fewer

        def root(key: PRNGKeyArray) -> Array:
            # Bartlett's triangular factors, of the hypothesis and of the error.
            normal_key, chi_key = jax.random.split(key)
            freedom = jnp.array([more, count - 1 - rank - more])[:, None] - jnp.arange(size)[None]
            diagonal = jnp.sqrt(jax.random.chisquare(chi_key, jnp.maximum(freedom, 1)))
            below = jnp.tril(jax.random.normal(normal_key, (2, size, size)), -1)
            hypothesis, error = below + diagonal[:, None] * jnp.eye(size)[None]
            ratio = jax.scipy.linalg.solve_triangular(error, hypothesis, lower=True)
            return jnp.linalg.svdvals(jnp.nan_to_num(ratio) * jnp.outer(used, used))[0] ** 2

        squared = pairs.correlations[rank] ** 2
        return _p_value(root, squared / jnp.maximum(1 - squared, 0), draws, key)

    return p_value
