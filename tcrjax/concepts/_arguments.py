"""Check what `describe`, `edit` and `bootstrap` are given."""

import numbers
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np

from tcrjax.core import Sample, as_features, as_sample, closely_padded
from tcrjax.numerics import GIVEN, pools_by_default, with_given

from ._interactions import Interaction
from ._score import JointScore, PairwiseScore


def check_method(score: JointScore, interaction: Interaction) -> None:
    if not isinstance(score, JointScore):
        raise ValueError(f"`score` must be an instance such as `tcr.MSE()`, but is {score!r}.")
    if not isinstance(interaction, Interaction):
        raise ValueError(
            f"`interaction` must be an instance such as `tcr.Overlap()`, but is {interaction!r}."
        )


def scored_sample(
    features: Any,
    concepts: Any,
    weights: Any,
    score: JointScore,
    given: Any,
    features_name: str = "features",
    **how: Any,
) -> tuple[Sample, JointScore]:
    """The checked rows, and the score with its `given` as the name of a concept in them."""
    features = as_features(features, features_name)
    sample = as_sample(features, concepts, weights, features_name=features_name, **how)
    if given is not None and score.given is not None:
        raise ValueError("Both the call and its `score` have a `given`. Keep one.")
    given = score.given if given is None else given
    if given is None:
        return sample, score
    names = sample.layout.names
    if not isinstance(given, str | numbers.Integral):
        sample, given = with_given(sample, given, features.shape[:-1]), GIVEN
    elif len(names) == 1 or given not in (*names, *range(len(names))):
        raise ValueError(
            f"`given` is {given!r}, but the concepts are {list(names)}. Name one of several "
            "concepts, or pass the labels themselves."
        )
    name = given if isinstance(given, str) else names[int(given)]
    return sample, eqx.tree_at(lambda s: (s.given,), score, (name,), is_leaf=lambda x: x is None)


def check_score(sample: Sample, score: JointScore, batch_size: int | None = None) -> None:
    """Refuse a score that does not suit the sample, or its batches."""
    for concept in sample.layout:
        if concept.name == score.given and concept.classes is None and not score.linear:
            raise ValueError(
                f"`{type(score).__name__}` is scored within each class of `given`, but that is "
                "continuous. Bin it, or use `MSE()`."
            )
    if batch_size is not None:
        features, concepts, _ = jax.tree.map(
            lambda leaf: leaf[:batch_size], (sample.features, sample.concepts, sample.weights)
        )
        ones: Any = np.ones(batch_size, np.float32)
        sample = Sample(features, concepts, ones)
    score.check(sample)


def padded_for(
    score: JointScore, sample: Sample, pad: Callable[[Sample], Sample] = closely_padded
) -> Sample:
    """The sample after `pad`, unless its new length would matter to this score."""
    if not score.masks:
        return sample

    def regime(rows: Sample) -> list[bool]:
        count = len(rows.weights)
        pooled = [pools_by_default(own, count) for own in rows.layout if own.name == score.given]
        return [*pooled, isinstance(score, PairwiseScore) and count > score.max_rows]

    longer = pad(sample)
    return longer if regime(longer) == regime(sample) else sample
