"""Bands that tell the structure in a TCR from sampling noise."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from tcrjax.core import (
    Grid,
    Sample,
    Shown,
    Status,
    as_features,
    as_setting,
    check_count,
    closely_padded,
    compiled,
    require_key,
    status_of,
    worst,
)
from tcrjax.frames import takes_frames
from tcrjax.numerics import random_order, warn_if_imprecise
from tcrjax.topology import bottleneck

from ._arguments import check_method, check_score, padded_for, scored_sample
from ._describe import describe_sample, resolved_for
from ._interactions import Interaction, Overlap
from ._mse import MSE
from ._record import TCR
from ._score import JointScore


class Bands(Shown):
    """The result of `bootstrap`.

    Attributes:
        described: the TCR of the rows themselves.
        lower, upper: a band for each score. Scores on the fitting rows are biased upward, so
            `lower` is corrected for that, and is 0 unless the score is above `chance`.
        chance: what each score stays under when features and labels are unrelated.
        radius: the bottleneck distance from the diagram within which resampled diagrams stay.
        clear: which points of the diagram lie further than `radius` from the diagonal, with a
            score above `chance`. The others may be noise, or copies of a stronger concept.
        status: a `Status` code, over all resamples.

    >>> bands = tcr.bootstrap(features, {"concept": concept, "task": task}, key=jax.random.key(0))
    >>> bool((bands.lower < bands.described.scores).all())
    True
    """

    described: TCR
    lower: Float[Array, "k"]
    upper: Float[Array, "k"]
    chance: Float[Array, "k"]
    radius: Float[Array, ""]
    clear: Bool[Array, "k"]
    status: Int[Array, ""]

    def _text(self) -> list[str | Grid]:
        columns = {"Score": self.described.scores, "Lower": self.lower, "Upper": self.upper}
        verdicts = {"Chance": self.chance, "Clear": ["yes" if own else "no" for own in self.clear]}
        return [self.described._table({**columns, **verdicts}), f"Radius: {self.radius:.4f}"]


@takes_frames
def bootstrap(
    features: Any,
    concepts: Any,
    *,
    key: PRNGKeyArray,
    score: JointScore = MSE(),
    interaction: Interaction = Overlap(),
    weights: Any = None,
    given: Any = None,
    resamples: int = 200,
    level: Any = 0.95,
) -> Bands:
    """Describe resampled and shuffled rows, to see how much of a TCR is noise.

    Whole entries of the first axis are drawn, each with its weight, so the tokens of a sequence
    stay together. It costs `2 * resamples` calls of `describe`, in the memory of one.

    Args:
        features, concepts, score, interaction, weights, given: as for `describe`.
        key: the source of randomness.
        resamples: the number of resamples, and of shuffles.
        level: the share of them that each band, `chance` and `radius` cover.

    >>> pair = {"concept": concept, "noise": np.arange(200) % 2}
    >>> tcr.bootstrap(features, pair, key=jax.random.key(0)).clear.tolist()
    [True, False]
    """
    features = as_features(features)
    check_method(score, interaction)
    sample, score = scored_sample(features, concepts, weights, score, given)
    check_score(sample, score)
    tokens = len(sample.weights) // len(features)
    bands = _bootstrap(
        padded_for(score, resolved_for(score, sample), lambda rows: closely_padded(rows, tokens)),
        tokens,
        score,
        interaction,
        check_count(resamples, "resamples", 2),
        as_setting(level, "level", 0, 1, strict=True),
        require_key(key, "bootstrap"),
    )
    return warn_if_imprecise(bands)


@compiled
def _bootstrap(
    sample: Sample,
    tokens: int,
    score: JointScore,
    interaction: Interaction,
    resamples: int,
    level: Float[Array, ""],
    key: PRNGKeyArray,
) -> Bands:
    sample = sample.clean()
    weights = sample.weights.reshape(-1, tokens)
    features = sample.features.reshape(*weights.shape, -1)
    used = (weights != 0).any(axis=1)

    def describe_variant(index: Array) -> TCR:
        """The rows themselves at 0, then the resamples, then the shuffles: one program for all."""
        own_key = jax.random.fold_in(key, index)
        counts = jnp.where((index == 0) | (index > resamples), 1, _resampled(used, own_key))
        source = jnp.where(index > resamples, _shuffled(used, own_key), jnp.arange(len(used)))
        kept = jnp.where(weights[source] == 0, 0, weights * counts[:, None].astype(weights.dtype))
        variant = Sample(
            features[source].reshape(sample.features.shape), sample.concepts, kept.ravel()
        )
        return describe_sample(variant.clean(), score, interaction)[0]

    variants = jax.lax.map(describe_variant, jnp.arange(2 * resamples + 1))
    described = jax.tree.map(lambda leaf: leaf[0], variants)
    scores, (_, drawn, shuffled) = described.scores, jnp.split(variants.scores, [1, resamples + 1])
    level = level.astype(scores.dtype)

    # A resample that misses every label of a sparse concept has no score for it.
    chance = jnp.nanquantile(shuffled, level, axis=0, method="higher")
    low, high = jnp.nanquantile(drawn, jnp.stack([1 - level, 1 + level]) / 2, axis=0)
    # Resamples exceed the score as the score exceeds the truth, so reflecting them removes the
    # bias. They overstate it for a score that is already unbiased, so `upper` keeps it.
    lower = jnp.where(scores <= chance, 0, jnp.clip(2 * scores - high, 0, scores))
    upper = scores + jnp.maximum(jnp.nanmean(drawn, axis=0), scores) - low

    diagrams = jax.tree.map(lambda leaf: leaf[: resamples + 1], variants).diagram
    distances = jax.lax.map(lambda diagram: bottleneck(diagram, diagrams[0]), diagrams[1:])
    radius = jnp.nanquantile(distances, level, method="higher")
    clear = (diagrams[0, :, 1] - diagrams[0, :, 0] > 2 * radius) & (scores > chance)
    inner = variants.status
    if sample.concepts.known is not None:  # for then a variant may have no labels to score
        inner = jnp.where(inner == Status.NON_FINITE.value, described.status, inner)
    status = worst(jnp.append(inner, status_of((lower, upper, chance, radius))))
    return Bands(described, lower, upper, chance, radius, clear, status)


def _resampled(used: Bool[Array, "u"], key: PRNGKeyArray) -> Int[Array, "u"]:
    """How often each unit is drawn, in as many draws as there are unmasked units."""
    drawn = jax.random.choice(key, len(used), used.shape, p=used.astype(float))
    return jnp.zeros(len(used), int).at[drawn].add(used.astype(int))


def _shuffled(used: Bool[Array, "u"], key: PRNGKeyArray) -> Int[Array, "u"]:
    """A permutation that mixes the unmasked units among themselves."""
    order = random_order(used, key)
    return order.at[jnp.argsort(~used)].set(order)
