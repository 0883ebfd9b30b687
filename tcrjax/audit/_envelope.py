"""The residual AUROC that estimation error alone leaves, in closed form.

A linear eraser that is fitted on a sample removes a slightly wrong direction, so some of a
rank-one concept survives. The formulas take the features to be isotropic and fairly wide.
"""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr
from jaxtyping import Array, Bool, Float

from tcrjax.attackers import Z
from tcrjax.core import Grid, Shown, as_setting, compiled

from ._attacker import PAPER_C

SIGN_VARIANCE = 2 / np.pi  # the share of sign(x)'s variance that a normal x explains


class Envelope(Shown):
    """The AUROC to expect from estimation error alone, and the range that holds 95% of runs.

    >>> tcr.audit.residual_envelope(1024, 2000, 2000, 2000).verdict(0.68)
    'inside'
    """

    expected: Float[Array, "..."]
    low: Float[Array, "..."]
    high: Float[Array, "..."]
    _unstacked: ClassVar[tuple[str, int]] = ("low", 0)

    def contains(self, auroc: Any) -> Bool[Array, "..."]:
        return (self.low <= auroc) & (auroc <= self.high)

    def verdict(self, auroc: Any) -> str:
        """Where one AUROC lies. Only "above" is evidence that the eraser missed something."""
        auroc = as_setting(auroc, "auroc", 0, 1)
        return "inside" if self.contains(auroc) else "above" if auroc > self.high else "below"

    def _text(self) -> list[str | Grid]:
        usual = f"{self.low:.3f} to {self.high:.3f} in 95% of runs"
        return [f"Estimation error alone leaves an AUROC of {self.expected:.3f}, or {usual}."]


def expected_residual_auroc(
    dim: Any, eraser_rows: Any, attacker_rows: Any, *, C: Any = PAPER_C, separation: Any = None
) -> Float[Array, "..."]:
    """The AUROC of a fresh attacker after a correct linear eraser was fitted on too few rows.

    The features are standard normal and the balanced label is the sign of one of them, so an
    exact eraser would leave 0.5. For other features, `fresh_attacker` simulates this figure.

    Args:
        dim: the width of the features.
        eraser_rows, attacker_rows: the rows that each is fitted on. Either may be infinite.
        C: the inverse penalty of the attacker, a logistic regression.
        separation: in place of that label, two normal classes whose means are this many standard
            deviations apart, and an attacker that uses their difference.

    >>> round(float(tcr.audit.expected_residual_auroc(1024, 2000, 2000)), 2)
    0.68
    """
    return residual_envelope(dim, eraser_rows, attacker_rows, C=C, separation=separation).expected


def residual_envelope(
    dim: Any,
    eraser_rows: Any,
    attacker_rows: Any,
    evaluation_rows: Any = np.inf,
    *,
    C: Any = PAPER_C,
    separation: Any = None,
) -> Envelope:
    """`expected_residual_auroc` with its spread from run to run, to judge a reported AUROC by.

    >>> envelope = tcr.audit.residual_envelope(1024, 2000, 2000, evaluation_rows=2000)
    >>> round(float(envelope.low), 2), round(float(envelope.high), 2)
    (0.65, 0.71)
    """
    return _envelope(
        as_setting(dim, "dim", 1),
        _as_rows(eraser_rows, "eraser_rows"),
        _as_rows(attacker_rows, "attacker_rows"),
        _as_rows(evaluation_rows, "evaluation_rows"),
        as_setting(C, "C", strict=True),
        None if separation is None else as_setting(separation, "separation"),
    )


def _as_rows(count: Any, name: str) -> Any:
    """A row count, with infinity as a number so large that it changes no digit."""
    minimum: Any = jnp.minimum if isinstance(count, jax.Array) else np.minimum
    return as_setting(minimum(count, 1e18), name, 2)


@compiled
def _envelope(
    dim: Array, erasing: Array, attacking: Array, judging: Array, C: Array, separation: Array | None
) -> Envelope:
    def auroc(eraser_luck: Array, attacker_luck: Array) -> Array:
        # The eraser's squared error is a chi-square, and the attacker's error along the signal
        # is normal. Each luck is one of those, standardised.
        error = dim - 1 + eraser_luck * jnp.sqrt(2 * (dim - 1))
        if separation is not None:
            gap = separation * jnp.sqrt(4 * error / (erasing * separation**2 + 4 * error + 1e-30))
            learnt = gap + attacker_luck * jnp.sqrt(4 / attacking)
            return ndtr(gap * learnt / jnp.sqrt(2 * (learnt**2 + 4 * dim / attacking)))
        surviving = error / (erasing * SIGN_VARIANCE + error)
        signal, ratio, ridge = SIGN_VARIANCE * surviving, dim / attacking, 4 / (C * attacking)
        excess = ridge + ratio - 1
        kappa = (excess + jnp.sqrt(excess**2 + 4 * ridge)) / 2
        noise = ratio * (1 - signal + signal * (kappa / (1 + kappa)) ** 2)
        noise = noise / (1 - ratio / (1 + kappa) ** 2)
        learnt = jnp.sqrt(signal) + attacker_luck * jnp.sqrt(noise / dim)
        correlation = jnp.sqrt(surviving) * learnt / jnp.sqrt(learnt**2 + noise)
        return 0.5 + 2 / jnp.pi * jnp.arcsin(correlation / jnp.sqrt(2))

    zero = jnp.zeros_like(dim)
    expected, slope = jax.linearize(auroc, zero, zero)
    fitting = jnp.where(dim == 1, 0, slope(zero + 1, zero) ** 2 + slope(zero, zero + 1) ** 2)
    # Hanley and McNeil's variance of an AUROC, for two classes of equal size.
    pairs = expected / (2 - expected) + 2 * expected**2 / (1 + expected) - 2 * expected**2
    margin = Z * jnp.sqrt(fitting + 2 * pairs / judging)
    return Envelope(expected, jnp.maximum(expected - margin, 0), jnp.minimum(expected + margin, 1))
