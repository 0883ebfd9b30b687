"""The criterion of Obliviator as a score."""

from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from tcrjax.core import Sample, as_setting, centre, shares
from tcrjax.numerics import gaussian_kernel

from ._score import PairwiseScore


class HSIC(PairwiseScore):
    """The Hilbert-Schmidt independence criterion, `tr(KHLH) / n²`, which sees any dependence.

    K is a Gaussian kernel of the features. L is 1 within a class and 0 between classes, or a
    Gaussian kernel of a continuous concept. Independent data scores of the order of 1 / n.

    Args:
        bandwidth: the σ of K, in the features' units. By default σ² is their total variance, as
            it is for L, and the score is unchanged by shifting, scaling or rotating them.
        max_rows: the most rows accepted, since memory grows with their square.

    >>> noise, square = features[:, 2:3], features[:, 2] ** 2
    >>> scores = tcr.describe(noise, {"a": square, "b": features[:, 3]}, score=tcr.HSIC()).scores
    >>> bool(scores[0] > 10 * scores[1])
    True
    """

    bandwidth: ArrayLike | None = None
    masks: ClassVar[bool] = True

    def __check_init__(self) -> None:
        if self.bandwidth is not None:
            as_setting(self.bandwidth, "bandwidth", strict=True)

    def measure_one(self, one: Sample) -> Float[Array, ""]:
        share = shares(one.weights)
        # Centring removes any constant, and without the 1 a constant input gives exactly 0.
        kernel = gaussian_kernel(one.features, one.weights, self.bandwidth) - 1
        if one.layout[0].classes is not None:
            contrasts = centre(one.concepts.one_hot(), one.weights)[0] * share[:, None]
            dependence = jnp.vdot(contrasts, kernel @ contrasts)
        else:
            labels = gaussian_kernel(one.concepts.columns, one.weights) - 1
            means = labels @ share
            centred = labels - means[:, None] - means[None] + share @ means
            dependence = share @ (kernel * centred) @ share
        return jnp.where(dependence <= 0, 0, dependence)
