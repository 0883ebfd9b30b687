"""The logistic score."""

from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import entr
from jaxtyping import Array, ArrayLike, Float

from tcrjax.core import (
    Sample,
    as_setting,
    check_weights_count,
    column_means,
    is_traced,
    safe_divide,
    safe_sqrt,
    shares,
)
from tcrjax.numerics import (
    Probe,
    Removal,
    cold_start,
    in_basis,
    log_losses,
    logits,
    refit_logistic,
    whitener,
)

from ._score import JointScore, Measurement


class BCE(JointScore):
    """The log-loss, in nats, that an L2 logistic probe saves over the best constant.

    The probe is scikit-learn's `LogisticRegression` on standardised columns, with a softmax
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
    masks: ClassVar[bool] = True

    def __check_init__(self) -> None:
        as_setting(self.C, "C", strict=True)

    def check(self, sample: Sample) -> None:
        check_weights_count(sample.weights, "The penalty of `BCE`")
        for index, concept in enumerate(sample.layout):
            if concept.classes is not None:
                continue
            one = sample.concepts.select([index])
            outside: Any = False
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
        return self.measure_after(None, sample, state)

    def measure_after(self, removal: Removal | None, sample: Sample, state: Any) -> Measurement:
        shared = None if sample.concepts.known is not None else self._basis(sample, removal)

        def measure_one(one: Sample, start: Probe | None) -> tuple[Array, Array, Probe]:
            one = one.with_centred()
            inputs = one.centred_features()
            basis = self._basis(one, removal) if shared is None else shared
            targets, share = one.concepts.columns, shares(one.weights)
            probe, converged = refit_logistic(
                inputs,
                targets,
                one.weights,
                self.C,
                start or cold_start(inputs, targets),
                basis=basis,
                whiten=self.whiten,
                # Exact softmax probes would take most of each step of an edit.
                tracking=start is not None and targets.shape[1] > 1,
            )
            prior = column_means(one.concepts.one_hot(), one.weights)
            entropy = entr(jnp.where(prior <= 0, 1, prior)).sum()
            gain = entropy - share @ log_losses(
                logits(in_basis(probe.coefficients, basis), inputs), targets.T
            )
            gain = jnp.where(gain <= 8 * jnp.finfo(gain.dtype).eps * entropy, 0, gain)
            gain = gain * jnp.where(((targets < 0) | (targets > 1)).any(), jnp.nan, 1)
            return safe_divide(gain, entropy) if self.normalize else gain, converged, probe

        scores, converged, probes = zip(*sample.map_concepts(measure_one, state), strict=True)
        return Measurement(
            sample.layout.ungroup(scores),
            converged=jnp.concatenate(converged).all(),
            state=list(probes),
        )

    def _basis(self, sample: Sample, removal: Removal | None) -> Float[Array, "d d"]:
        """The matrix that takes centred rows to the probe's inputs.

        Folding it into the coefficients saves several passes over the rows at each step.
        """
        rows, share = sample.centred_features(), shares(sample.weights)
        basis = jnp.eye(rows.shape[1], dtype=rows.dtype)
        if self.whiten:
            # The score is the same in any basis of what is left, so this one needs no gradient.
            left = rows if removal is None else removal(rows)
            whitening = whitener((left * share[:, None]).T @ left)
            return whitening if removal is None else removal(basis) @ whitening
        variance = column_means(rows**2, sample.weights)
        if removal is not None:
            basis, taken = removal(basis), rows @ removal.read
            weighted = (taken * share[:, None]).T
            change = removal.write * (weighted @ taken @ removal.write - 2 * weighted @ rows)
            # Below this the subtraction leaves only rounding.
            floor = 4 * jnp.finfo(rows.dtype).eps * variance
            variance = jnp.maximum(variance + change.sum(axis=0), floor)
        return safe_divide(basis, safe_sqrt(variance)[None]) if self.standardize else basis
