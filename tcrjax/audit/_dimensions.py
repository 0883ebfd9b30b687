"""The four things that "the dimension of a concept" can mean, and what a sample says of each."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from tcrjax.core import (
    Grid,
    Sample,
    Shown,
    as_setting,
    check_count,
    gram_rows,
    is_traced,
    require_key,
    safe_sqrt,
    shares,
    standardise,
    status_of,
)
from tcrjax.frames import takes_frames
from tcrjax.numerics import source_places, whitener

from ._float64 import NEGLIGIBLE, in_float64
from ._problem import sourced_sample

MOST_TESTED = 32  # the work grows with the fourth power of the ranks tested
DRAWS_AT_ONCE = 37  # divides the default number of draws, so that no remainder is compiled


class Dimensions(Shown):
    """The result of `dimensions`. No erasure count estimates any of these.

    Attributes:
        generating_dimension: how many latents the label uses, if declared; else `None`.
        sufficient_dimension: a lower bound on the fewest linear features that hold all there is
            about the concept, if the features were declared Gaussian; else `None`.
        cross_covariance_rank: a lower confidence bound on the rank of Cov(features, concept).
        largest_possible_rank: the only upper bound there is, from the number of columns.
        p_values: entry k tests "the rank is at most k". NaN after the first that is not rejected.
        correlations: the sample's canonical correlations, which are biased upwards.
        censored: whether the tests stopped at their limit of 32.
        significance: the chance that a lower bound is too high.
        status: a `Status` code.

    >>> found = tcr.audit.dimensions(features, concept, key=jax.random.key(0))
    >>> int(found.guarding_rank), found.sufficient_dimension
    (1, None)
    """

    generating_dimension: Int[Array, ""] | None
    sufficient_dimension: Int[Array, ""] | None
    cross_covariance_rank: Int[Array, ""]
    largest_possible_rank: Int[Array, ""]
    p_values: Float[Array, "ranks"]
    correlations: Float[Array, "pairs"]
    significance: Float[Array, ""]
    status: Int[Array, ""]
    few_rows: bool = eqx.field(static=True)

    @property
    def guarding_rank(self) -> Int[Array, ""]:
        """A lower bound on the directions that must go to stop every linear least-squares probe."""
        return self.cross_covariance_rank

    @property
    def censored(self) -> Array:
        return (self.cross_covariance_rank == MOST_TESTED) & (
            self.largest_possible_rank > MOST_TESTED
        )

    @property
    def statements(self) -> dict[str, str]:
        """What the sample can and cannot tell about each of the four, in words."""
        bounds = (
            f"At least {self.cross_covariance_rank} with {1 - float(self.significance):.0%} "
            f"confidence, and at most {self.largest_possible_rank} by construction."
        )
        rank = f"{bounds} No sample can rule out a further, weak direction below that limit."
        if self.cross_covariance_rank == self.largest_possible_rank:
            rank = bounds
        if self.few_rows:
            rank += " The rows are few for this width, so the test has little power."
        if self.censored:
            rank += f" Ranks above {MOST_TESTED} were not tested."
        return {
            "generating dimension": "Unknown: no sample reveals how many latents made the label."
            if self.generating_dimension is None
            else f"{self.generating_dimension}, as declared. No sample can confirm it.",
            "sufficient linear dimension": "Unknown without a model of the features. If they are "
            "Gaussian, it is at least the cross-covariance rank."
            if self.sufficient_dimension is None
            else f"At least {self.sufficient_dimension}, given that the features are Gaussian.",
            "cross-covariance rank": rank,
            "guarding rank": f"{bounds} That is for linear least-squares attackers, against which "
            "LEACE attains it. Nonlinear attackers may need more directions removed.",
        }

    def _text(self) -> list[str | Grid]:
        return [f"{name}: {text}" for name, text in self.statements.items()]


@takes_frames
def dimensions(
    features: Any,
    concept: Any,
    *,
    key: PRNGKeyArray | None = None,
    significance: Any = 0.05,
    generating: int | None = None,
    gaussian: bool = False,
    groups: Any = None,
    weights: Any = None,
    draws: int = 999,
) -> Dimensions:
    """Bound the cross-covariance and guarding ranks, and say what no sample can bound.

    Directions are found on half of the rows and tested on the other half.

    Args:
        features, concept, weights: as for `describe`.
        key: the source of randomness. Required.
        significance: the chance of overstating the rank.
        generating: the number of latents that the label uses, if you know it.
        gaussian: declares the features Gaussian, overall or in each class with one covariance.
        groups: the source of each row. No source is in both halves.
        draws: from the null distribution, for each p-value.

    >>> found = tcr.audit.dimensions(features, concept, key=jax.random.key(0))
    >>> int(found.cross_covariance_rank), int(found.largest_possible_rank)
    (1, 1)
    """
    sample, sources = sourced_sample(features, concept, weights, groups)
    significance = as_setting(significance, "significance", 0, 0.5, strict=True)
    draws = check_count(draws, "draws")
    if not is_traced(significance) and significance * (draws + 1) < 0.999:
        raise ValueError(f"{draws} `draws` can never reject at {significance:g}. Use more.")
    count = len(sources) if is_traced(sample.weights) else int((sample.weights != 0).sum())
    few_rows = count <= 2 * (sample.features.shape[1] + sample.concepts.columns.shape[1] + 1)
    if not is_traced(sources) and sources.max() < 9:
        raise ValueError("The rank test needs at least 10 rows or sources. Pass more of them.")
    declared = None if generating is None else jnp.asarray(check_count(generating, "generating", 0))
    key = require_key(key, "dimensions")
    grouped = groups is not None or np.ndim(features) > 2
    rank, *figures, status = _bound(sample, sources, grouped, significance, draws, key)
    arrays: Any = declared, rank if gaussian else None, rank, *figures, significance, status
    return Dimensions(*arrays, few_rows)  # type: ignore[call-arg]


@in_float64
def _bound(
    sample: Sample, sources: Array, grouped: bool, significance: Array, draws: int, key: Array
) -> tuple[Array, ...]:
    """Test the ranks from 0 up, until one is not rejected."""
    rows = sample.clean().pooled()
    correlations, _, possible = _canonical_pairs(rows)
    tested = min(len(correlations), MOST_TESTED)
    p_value = _split_test(rows, sources, grouped, tested, draws, key)

    def try_next(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        rank, p_values, _ = state
        chance = p_value(rank)
        rejected = chance <= significance
        return rank + rejected, p_values.at[rank].set(chance), rejected

    rank, p_values, _ = jax.lax.while_loop(
        lambda state: state[2] & (state[0] < jnp.minimum(possible, tested)),
        try_next,
        (jnp.array(0), jnp.full(tested, jnp.nan), jnp.array(True)),
    )
    status = status_of((rows, significance))
    poison = jnp.where(status == 0, 0, jnp.nan)
    rank, possible = jnp.where(status == 0, jnp.array([rank, possible]), -1)
    return rank, possible, p_values + poison, correlations + poison, status


def _canonical_pairs(rows: Sample) -> tuple[Float[Array, "r"], list[Array], Int[Array, ""]]:
    """The canonical correlations, their directions on both sides, and the lesser side's rank."""
    sides = [gram_rows(side, rows.weights) for side in (rows.features, rows.concepts.columns)]
    roots = [whitener(side.T @ side, NEGLIGIBLE) for side in sides]
    cross = jnp.nan_to_num(roots[0].T @ (sides[0].T @ sides[1]) @ roots[1])
    left, values, right = jnp.linalg.svd(cross, full_matrices=False)
    rank = jnp.minimum(*(root.any(axis=0).sum() for root in roots))
    return values, [roots[0] @ left, roots[1] @ right.T], rank


def _split_test(
    rows: Sample, sources: Int[Array, "n"], grouped: bool, tested: int, draws: int, key: Array
) -> Callable[[Int[Array, ""]], Float[Array, ""]]:
    """A function from k to the p-value of "the cross-covariance has rank at most k".

    It finds k + 1 pairs on half of the sources, and asks if they have full rank on the other half.
    By Weyl's inequality, the least singular value there is otherwise no more than the sampling
    error, which a multiplier bootstrap measures. This tolerates unequal class covariances.
    """
    half_key, draw_key = jax.random.split(key)
    places, count = source_places(sources, rows.weights, half_key)
    fitting = dataclasses.replace(rows, weights=jnp.where(places < count // 2, rows.weights, 0))
    sides, weights = (rows.features, rows.concepts.columns), rows.weights - fitting.weights
    left, right = (
        standardise(side @ directions[:, :tested], weights)[0]
        for side, directions in zip(sides, _canonical_pairs(fitting)[1], strict=True)
    )
    cross = (left.T * shares(weights)[None]) @ right
    # Without sources, a weight of 2 is two independent rows.
    scale = (weights if grouped else safe_sqrt(weights)) / weights.sum()

    def p_value(rank: Array) -> Array:
        used = jnp.arange(tested) <= rank

        def singular_values(matrix: Array) -> Array:
            return jnp.linalg.svdvals(jnp.nan_to_num(matrix) * jnp.outer(used, used))

        def error(key: PRNGKeyArray) -> Array:
            multipliers = scale * jax.random.normal(key, sources.shape, jnp.float32)[sources]
            return singular_values(
                (left.T * multipliers[None]) @ right - multipliers.sum() * cross
            )[0]

        errors = jax.lax.map(error, jax.random.split(draw_key, draws), batch_size=DRAWS_AT_ONCE)
        return (1.0 + (~(errors < singular_values(cross)[rank])).sum()) / (draws + 1)

    return p_value
