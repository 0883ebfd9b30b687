"""The four things that "the dimension of a concept" can mean, and what a sample says of each."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from tcrjax.core import (
    Grid,
    Sample,
    Shown,
    alias,
    as_features,
    as_setting,
    check_count,
    check_width,
    is_traced,
    renamed,
    require_key,
    status_of,
)
from tcrjax.frames import takes_frames

from ._float64 import in_float64
from ._problem import as_labelled, sourced_sample
from ._procedure import one_of
from ._rank_tests import canonical_pairs, largest_root_test, split_test

MOST_TESTED = 32  # the work grows with the fourth power of the ranks tested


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
    level: Float[Array, ""]
    status: Int[Array, ""]
    test: str = eqx.field(static=True)
    few_rows: bool = eqx.field(static=True)
    significance = alias("level")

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


@renamed(level="significance")
@takes_frames
def dimensions(
    features: Any,
    concept: Any,
    *,
    key: PRNGKeyArray | None = None,
    test: str = "split",
    significance: Any = 0.05,
    generating: int | None = None,
    gaussian: bool = False,
    groups: Any = None,
    weights: Any = None,
    draws: int = 999,
) -> Dimensions:
    """Bound the cross-covariance and guarding ranks, and say what no sample can bound.

    Args:
        features, concept, weights: as for `describe`.
        key: the source of randomness. Required.
        test: "split" finds directions on half of the rows and tests them on the rest.
            "largest-root" is more powerful, but holds only for independent rows whose classes
            share one covariance.
        significance: the chance of overstating the rank.
        generating: the number of latents that the label uses, if you know it.
        gaussian: declares the features Gaussian, overall or in each class with one covariance.
        groups: the source of each row. The split test keeps sources whole.
        draws: from the null distribution, for each p-value.

    >>> found = tcr.audit.dimensions(features, concept, key=jax.random.key(0))
    >>> int(found.cross_covariance_rank), int(found.largest_possible_rank)
    (1, 1)
    """
    features = as_features(features)
    check_width(features.shape[-1])
    sample, sources = sourced_sample(features, concept, weights, groups)
    significance = as_setting(significance, "significance", 0, 0.5, strict=True)
    draws = check_count(draws, "draws")
    if not is_traced(significance) and significance * (draws + 1) < 0.999:
        raise ValueError(f"{draws} `draws` can never reject at {significance:g}. Use more.")
    count = len(sources) if is_traced(sample.weights) else int((sample.weights != 0).sum())
    needed = features.shape[-1] + sample.concepts.columns.shape[1] + 1
    if one_of(test, "test", ("split", "largest-root")) == "largest-root":
        if groups is not None or count <= needed:
            raise ValueError(
                f"This `test` needs over {needed} rows and no `groups`. Use `test='split'`."
            )
    elif not is_traced(sources) and sources.max() < 9:
        raise ValueError("The split test needs at least 10 rows or sources. Pass more of them.")
    declared = None if generating is None else jnp.asarray(check_count(generating, "generating", 0))
    key = require_key(key, "dimensions")
    grouped = groups is not None or features.ndim > 2
    rank, *figures, status = _bound(sample, sources, grouped, test, significance, draws, key)
    sufficient, few_rows = rank if gaussian else None, test == "split" and count <= 2 * needed
    arrays: Any = declared, sufficient, rank, *figures, significance, status
    return Dimensions(*arrays, test, few_rows)  # type: ignore[call-arg]


@in_float64
def _bound(
    sample: Sample,
    sources: Array,
    grouped: bool,
    test: str,
    significance: Array,
    draws: int,
    key: PRNGKeyArray,
) -> tuple[Array, ...]:
    rows = as_labelled(sample)
    pairs = canonical_pairs(rows)
    tested = min(len(pairs.correlations), MOST_TESTED)
    if test == "split":
        p_value = split_test(rows, sources, grouped, tested, draws, key)
    else:
        p_value = largest_root_test(pairs, rows.weights.sum(), draws, key)

    def try_next(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        rank, p_values, _ = state
        chance = p_value(rank)
        rejected = chance <= significance
        return rank + rejected, p_values.at[rank].set(chance), rejected

    possible = pairs.ranks.min()
    rank, p_values, _ = jax.lax.while_loop(
        lambda state: state[2] & (state[0] < jnp.minimum(possible, tested)),
        try_next,
        (jnp.array(0), jnp.full(tested, jnp.nan), jnp.array(True)),
    )
    status = status_of((rows, significance))
    poison = jnp.where(status == 0, 0, jnp.nan)
    rank, possible = jnp.where(status == 0, jnp.array([rank, possible]), -1)
    return rank, possible, p_values + poison, pairs.correlations + poison, status
