"""The criterion of LEOPARD as a score."""

from typing import ClassVar

import numpy as np
from jaxtyping import Array, Float

from tcrjax.core import Sample, centre, is_traced, safe_sqrt
from tcrjax.numerics import pair_bandwidths, summed_mmd

from ._score import PairwiseScore


class MMD(PairwiseScore):
    """How far apart the classes are distributed: the root of MMD², summed over pairs of classes.

    The kernel is a sum of five Gaussians around the mean squared distance, so the score is
    unchanged by shifting, scaling or rotating the features. MMD² is estimated without bias, with
    weights as counts of rows, and a negative estimate scores 0.

    Args:
        max_rows: the most rows accepted, since memory grows with their square.

    >>> spread = np.where(concept[:, None] == 1, 3, 1) * features[:, 2:]
    >>> bool(tcr.describe(spread, concept, score=tcr.MMD()).scores[0] > 0.5)
    True
    """

    masks: ClassVar[bool] = True

    def check(self, sample: Sample) -> None:
        super().check(sample)
        for concept in sample.layout:
            if concept.classes is None:
                raise ValueError(
                    f"`score=MMD()` needs classes, but concept {concept.name!r} is continuous. "
                    "Use `HSIC()`, or encode it with `tcr.labels(values, kind='classes')`."
                )
        if not is_traced(sample.weights):
            weights = np.asarray(sample.weights)
            if weights.sum() < 4 <= np.count_nonzero(weights):
                raise ValueError(
                    f"`MMD` counts rows by `weights`, which add up to only {weights.sum():.3g}. "
                    "Scale them to a mean of 1."
                )

    def measure_one(self, one: Sample) -> Float[Array, ""]:
        rows, _ = centre(one.features, one.weights)
        members = one.concepts.one_hot() * one.weights[:, None]
        return safe_sqrt(summed_mmd(rows, members, pair_bandwidths(rows, members)))
