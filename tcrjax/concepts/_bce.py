"""The logistic score."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import entr
from jaxtyping import Array, ArrayLike

from tcrjax.numerics import (
    Sample,
    as_setting,
    centre,
    fit_logistic,
    is_traced,
    log_losses,
    logits,
    safe_divide,
    shares,
    standardise,
    whitener,
)

from ._score import JointScore, Measurement


class BCE(JointScore):
    """The log-loss, in nats, that an L2 logistic probe saves over the best constant.

    The probe is scikit-learn's `LogisticRegression(C=C)` on standardised columns, with a softmax
    for more than two classes. Floats between 0 and 1 are read as probabilities.

    Args:
        C: the inverse strength of the penalty, which weighs against the summed loss.
        normalize: divide by the concept's entropy.
        whiten: penalise the variance of the logits instead of the coefficients. The score is
            then affine-invariant, so an edit cannot lower it by hiding the concept in a
            direction of small variance.
        standardize: scale the columns to unit variance. Without it `C` depends on their units.

    >>> x, c = [(0, 0), (1, 1), (2, 0), (3, 3), (1, 2), (5, 0)], [0, 0, 0, 1, 1, 1]
    >>> described = tcr.describe(x, c, score=tcr.BCE(C=1), weights=[2, 1, 0, 1, 3, 1])
    >>> round(float(described.scores[0]), 3)
    0.359
    """

    C: ArrayLike = 0.01
    normalize: bool = eqx.field(default=False, static=True)
    whiten: bool = eqx.field(default=False, static=True)
    standardize: bool = eqx.field(default=True, static=True)

    def __check_init__(self) -> None:
        as_setting(self.C, "C", strict=True)

    def check(self, sample: Sample) -> None:
        for index, concept in enumerate(sample.layout):
            if concept.classes is not None:
                continue
            one = sample.concepts.select([index])
            outside = False
            if not is_traced(one, sample.weights):
                used = np.asarray(sample.weights)[:, None] != 0
                values = np.asarray(one.columns)
                used = used if one.known is None else used & one.known
                outside = ((values < 0) | (values > 1)).any(where=used)
            if concept.width > 1 or outside:
                raise ValueError(
                    f"`score=BCE()` needs classes, but concept {concept.name!r} is continuous. "
                    "Use `MSE()`, or encode it with `tcr.labels(values, kind='classes')`."
                )

    def measure(self, sample: Sample, state: Any) -> Measurement:
        shared = None if sample.concepts.known is not None else self._inputs(sample)

        def measure_one(one: Sample, start: Array | None) -> tuple[Array, Array, Array]:
            inputs = self._inputs(one) if shared is None else shared
            targets, share = one.concepts.columns, shares(one.weights)
            probe, converged = fit_logistic(
                inputs, targets, one.weights, self.C, start, whiten=self.whiten
            )
            prior = share @ one.concepts.one_hot()
            entropy = entr(jnp.where(prior <= 0, 1, prior)).sum()
            gain = entropy - share @ log_losses(logits(probe, inputs), targets.T)
            gain = jnp.where(gain <= 8 * jnp.finfo(gain.dtype).eps * entropy, 0, gain)
            gain = gain * jnp.where(((targets < 0) | (targets > 1)).any(), jnp.nan, 1)
            return safe_divide(gain, entropy) if self.normalize else gain, converged, probe

        scores, converged, probes = zip(*sample.map_concepts(measure_one, state), strict=True)
        return Measurement(
            sample.layout.ungroup(scores),
            converged=jnp.concatenate(converged).all(),
            state=list(probes),
        )

    def _inputs(self, sample: Sample) -> Array:
        if not self.whiten:
            return (standardise if self.standardize else centre)(sample.features, sample.weights)[0]
        # The score is the same in any basis, so the basis needs no gradient.
        centred, _ = centre(sample.features, sample.weights)
        return centred @ whitener((centred * shares(sample.weights)[:, None]).T @ centred)
