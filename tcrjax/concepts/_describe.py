"""From features and concepts to a TCR."""

import functools
from typing import Any

from tcrjax.core import (
    Sample,
    as_features,
    as_sample,
    closed_form,
    closely_padded,
    compiled,
    is_traced,
    lightly_compiled,
    padded,
    source_codes,
    xp,
)
from tcrjax.frames import takes_frames
from tcrjax.numerics import (
    LARGE_ROUNDING_ERROR,
    Moments,
    check_alone,
    from_rows,
    moments,
    on_disk,
    resolved,
    warn_if_imprecise,
)

from ._arguments import check_method, check_score, padded_for, scored_sample
from ._bce import BCE
from ._conditional import measure_given
from ._held_out import describe_held_out, source_folds
from ._interactions import Interaction, Interference, Overlap, overlap
from ._mse import MSE
from ._record import TCR, assemble
from ._score import JointScore, Measurement, PairwiseScore


@takes_frames
def describe(
    features: Any,
    concepts: Any = None,
    score: JointScore = MSE(),
    interaction: Interaction = Overlap(),
    weights: Any = None,
    *,
    given: Any = None,
    held_out: bool = False,
    source: Any = None,
) -> TCR:
    """Measure how strongly `features` encode each concept, and how much each pair shares.

    Args:
        features: an array of shape (..., d), or `Moments` in place of both features and concepts.
            With `MSE` and no `given`, a memory-mapped array is read once, in chunks.
        concepts: labels of shape (...) for one concept or (..., k) for k of them, or a mapping
            from names to labels, which is ordered by name.
        score: `MSE()`, `BCE()` or any other `Score`.
        interaction: `Overlap()` or `Interference()`.
        weights: one per row. 2 counts a row twice, and 0 masks it even if it holds NaN.
        given: labels, usually the task's. Concepts are then scored by what the features say of
            them beyond those. It may also name one of `concepts`, which itself is scored plainly.
            `MSE` is then the R² within its classes.
        held_out: score each row by a ridge probe that was fitted on other sources. Use it for
            tokens, or whenever rows are not independent. It needs `MSE()` and `Overlap()`.
        source: each row's text, person or video, which implies `held_out`. By default the first
            axis, so that the tokens of a sequence are one source.

    >>> described = tcr.describe(features, {"concept": concept, "task": task})
    >>> described.scores.shape, described.saddles.shape, described.diagram.shape
    ((2,), (2, 2), (2, 2))
    """
    check_method(score, interaction)
    if held_out or source is not None:
        plain = isinstance(score, MSE) and not score.adjusted and isinstance(interaction, Overlap)
        if not plain or isinstance(features, Moments) or not given is score.given is None:
            raise ValueError(
                "Held-out scores need the rows, the plain R² of `MSE()` with `Overlap()`, and no "
                "`given`. For other probes, or beyond a task, use the scorecard (`tcrjax check`)."
            )
        assert isinstance(score, MSE)
        features = as_features(features)
        sample = as_sample(features, concepts, weights)
        folds = source_folds(source_codes(source, features.shape[:-1], "source"), sample.weights)
        # The least penalty hides about as much as a large rounding error does.
        return describe_held_out(resolved(sample, LARGE_ROUNDING_ERROR), folds, score)
    from_moments = (
        isinstance(score, MSE)
        and isinstance(interaction, Overlap | Interference)
        and given is score.given is None
    )
    solve = functools.partial(_describe_moments, score, interaction)
    if isinstance(features, Moments):
        check_alone(concepts=concepts, weights=weights)
        if not from_moments:
            raise ValueError(
                "`Moments` support only `score=MSE()`, without `given`. The rest needs the rows."
            )
        return warn_if_imprecise(solve(features.select(None, "concepts"))[0])
    if from_moments and on_disk(features) and concepts is not None:
        return warn_if_imprecise(solve(moments(features, concepts, weights=weights))[0])
    sample, score = scored_sample(features, concepts, weights, score, given)
    check_score(sample, score)
    one_covariance = sample.concepts.known is None or len(sample.layout) == 1
    if from_moments and one_covariance and not is_traced(sample):  # rows have the cheaper gradient
        return warn_if_imprecise(from_rows(solve, sample.features, sample))
    pad = closely_padded if isinstance(score, PairwiseScore) else padded
    sample = padded_for(score, resolved_for(score, sample), pad)
    return warn_if_imprecise(describe_rows(sample, score, interaction))


def resolved_for(score: JointScore, sample: Sample) -> Sample:
    """The sample `resolved`, if no affine map changes the score."""
    invariant = isinstance(score, MSE) or (isinstance(score, BCE) and score.whiten)
    return resolved(sample) if invariant else sample


def describe_sample(
    sample: Sample, score: JointScore, interaction: Interaction, state: Any = (None, None)
) -> tuple[TCR, Any]:
    """The TCR of a clean sample, and the state from which the next one can start."""

    def measure(score: JointScore, sample: Sample, state: Any) -> tuple[Measurement, Measurement]:
        sample = sample.with_centred()
        scores = score.measure(sample, state[0])
        if len(sample.layout) == 1:
            return scores, Measurement(xp.ones_like(scores.scores)[None])
        return scores, interaction.measure(sample, score, scores, state[1])

    if score.given is None:
        (scores, pairs), layout = measure(score, sample, state), sample.layout
    else:
        scores, pairs, layout = measure_given(measure, sample, score, state)
    return assemble(scores, pairs, layout, score, interaction), (scores.state, pairs.state)


def describe_rows(sample: Sample, score: JointScore, interaction: Interaction) -> TCR:
    """`describe`, once its arguments are checked."""
    program = _describe_lightly if isinstance(score, MSE | BCE) else _describe_optimised
    return program(sample, score, interaction)


def _describe_rows(sample: Sample, score: JointScore, interaction: Interaction) -> TCR:
    return describe_sample(sample.clean(), score, interaction)[0]


_describe_lightly, _describe_optimised = lightly_compiled(_describe_rows), compiled(_describe_rows)


@closed_form
def _describe_moments(score: Any, interaction: Interaction, summary: Moments) -> tuple[TCR, Any]:
    scores = score.measure_moments(summary)
    assert scores.explained is not None
    pairs = Measurement(overlap(scores.explained, summary.layout))
    return assemble(scores, pairs, summary.layout, score, interaction), scores.rounding_error
