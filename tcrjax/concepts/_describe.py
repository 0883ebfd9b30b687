"""From features and concepts to a TCR."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from tcrjax.numerics import Layout, Moments, Sample, as_sample, compiled, status_of

from ._interactions import Interaction, Interference, Overlap, overlap
from ._mse import MSE
from ._record import TCR
from ._score import JointScore, Measurement


def describe(
    features: Any,
    concepts: Any = None,
    score: JointScore = MSE(),
    interaction: Interaction = Overlap(),
    weights: Any = None,
) -> TCR:
    """Measure how strongly `features` encode each concept, and how much each pair shares.

    Args:
        features: an array of shape (..., d), or `Moments` in place of both features and concepts.
        concepts: labels of shape (...) for one concept or (..., k) for k of them, or a mapping
            from names to labels, which is ordered by name.
        score: `MSE()`, `BCE()` or any other `Score`.
        interaction: `Overlap()` or `Interference()`.
        weights: one per row. 2 counts a row twice, and 0 masks it even if it holds NaN.

    >>> described = tcr.describe(features, {"concept": concept, "task": task})
    >>> described.scores.shape, described.saddles.shape, described.diagram.shape
    ((2,), (2, 2), (2, 2))
    """
    if isinstance(features, Moments):
        if concepts is not None or weights is not None:
            raise ValueError("`Moments` already hold their concepts and weights. Pass them alone.")
        if not isinstance(score, MSE) or not isinstance(interaction, Overlap | Interference):
            raise ValueError("`Moments` support only `score=MSE()`. Other scores need the rows.")
        return _describe_moments(features, score, interaction)
    sample = as_sample(features, concepts, weights)
    check_method(sample, score, interaction)
    return describe_rows(sample, score, interaction)


def check_method(sample: Sample, score: JointScore, interaction: Interaction) -> None:
    """Refuse a score or interaction that does not suit the sample."""
    if not isinstance(score, JointScore):
        raise ValueError(f"`score` must be an instance such as `tcr.MSE()`, but is {score!r}.")
    if not isinstance(interaction, Interaction):
        raise ValueError(
            f"`interaction` must be an instance such as `tcr.Overlap()`, but is {interaction!r}."
        )
    score.check(sample)


def describe_sample(
    sample: Sample, score: JointScore, interaction: Interaction, state: Any = (None, None)
) -> tuple[TCR, Any]:
    """The TCR of a clean sample, and the state from which the next one can start."""
    sample = sample.with_centred()
    scores = score.measure(sample, state[0])
    if len(sample.layout) == 1:
        pairs = Measurement(jnp.ones_like(scores.scores)[None])
    else:
        pairs = interaction.measure(sample, score, scores, state[1])
    return _assemble(scores, pairs, sample.layout, score, interaction), (scores.state, pairs.state)


@compiled
def describe_rows(sample: Sample, score: JointScore, interaction: Interaction) -> TCR:
    """`describe`, once its arguments are checked."""
    return describe_sample(sample.clean(), score, interaction)[0]


@compiled
def _describe_moments(moments: Moments, score: MSE, interaction: Interaction) -> TCR:
    scores = score.measure_moments(moments)
    assert scores.explained is not None
    pairs = Measurement(overlap(scores.explained, moments.layout))
    return _assemble(scores, pairs, moments.layout, score, interaction)


def _assemble(
    measured: Measurement,
    pairs: Measurement,
    layout: Layout,
    score: JointScore,
    interaction: Interaction,
) -> TCR:
    scores = measured.scores
    directed = jnp.where(jnp.eye(len(scores), dtype=bool), 1, jnp.clip(pairs.scores, 0, 1))
    lower = jax.lax.stop_gradient(jnp.minimum(scores[:, None], scores[None]))
    interactions = jnp.where(lower <= 0, 0, (directed + directed.T) / 2 + 0 * lower)
    return TCR(
        scores,
        interactions,
        lower * interactions,
        measured.signatures,
        status_of((scores, interactions), measured.converged & pairs.converged),
        layout.names,
        *eqx.filter((score, interaction), eqx.is_array, inverse=True),
    )
