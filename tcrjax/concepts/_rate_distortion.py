"""The criterion of KRaM as a score."""

import math
from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from tcrjax.core import Sample, as_setting, centre
from tcrjax.numerics import Removal, check_normalisable, kernel_rate, layer_norm, rate_needs_pairs

from ._score import Measurement, PairwiseScore


class RateDistortion(PairwiseScore):
    """`U - R(Z|K)`, in bits: how far rows of similar concept are from being mutually orthogonal.

    Rows are first given mean 0 and length 1, and U is the largest rate that such rows can have.
    With more rows than columns the score stays above 0, so compare it only at one shape.

    A constant concept has `R(Z|K) = R(Z)`. Preserving its score therefore preserves the overall
    coding rate, which is the second term of KRaM.

    Args:
        distortion: ε², the squared error to which rows are coded.
        bandwidth: for a continuous concept, the distance over which the similarity of labels
            falls by a factor e, as a share of their mean distance. Vectors use cosine distance.
        max_rows: the most rows accepted, where memory grows with their square: for a continuous
            concept, or classes with fewer rows on average than there are columns.

    >>> concepts = {"concept": concept, "rate": np.zeros(len(features), int)}
    >>> described = tcr.describe(features, concepts, score=tcr.RateDistortion())
    >>> kram = tcr.erase("concept") + 0.7 * tcr.preserve("rate")
    >>> bool(tcr.loss(described, kram, reference=described, q=1) == described.scores[0])
    True
    """

    distortion: ArrayLike = 0.5
    bandwidth: ArrayLike = 0.25
    masks: ClassVar[bool] = True

    def __check_init__(self) -> None:
        as_setting(self.distortion, "distortion", strict=True)
        as_setting(self.bandwidth, "bandwidth", strict=True)

    def check(self, sample: Sample) -> None:
        check_normalisable(sample.features.shape[1], "RateDistortion")
        if any(rate_needs_pairs(concept, *sample.features.shape) for concept in sample.layout):
            super().check(sample)

    def measure_after(self, removal: Removal, sample: Sample, state: Any) -> Measurement:
        # The score depends on the origin, so the mean must be put back.
        centred, mean = centre(sample.features, sample.weights)
        return self.measure(sample.with_features(removal(centred) + mean[None]), state)

    def measure_one(self, one: Sample) -> Float[Array, ""]:
        rows, weights = layer_norm(one.features), one.weights
        gain = 1 / (weights.sum() * jnp.asarray(self.distortion, rows.dtype))
        # Hadamard's bound. A row of weight w counts w times, or once at that weight if w < 1.
        alone = gain * rows.shape[1]
        bound = jnp.where(weights < 1, jnp.log1p(alone * weights), weights * jnp.log1p(alone))
        gap = bound.sum() / 2 - kernel_rate(rows, one.concepts, weights, gain, self.bandwidth)
        return jnp.where(gap <= 0, 0, gap) / math.log(2)
