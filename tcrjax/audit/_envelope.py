"""The AUROC that estimation error alone leaves: in closed form, and by simulation.

A linear eraser that is fitted on a sample removes a slightly wrong direction, so some of a
rank-one concept survives. The closed form takes the features to be isotropic and fairly wide.
The simulation draws Gaussian classes with the caller's covariance, of which an exact eraser would
leave nothing.
"""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from tcrjax.attackers import Z, sum_by
from tcrjax.core import Grid, Shown, as_setting, compiled, hosted, seed_of
from tcrjax.erasers import leace

from ._attacker import PAPER_C, Audit
from ._problem import oas

SIGN_VARIANCE = 2 / np.pi  # the share of sign(x)'s variance that a normal x explains


class Envelope(Shown):
    """The AUROC to expect from estimation error alone, and the range that holds 95% of runs.

    >>> key = jax.random.key(0)
    >>> tcr.audit.fresh_attacker(tcr.erasers.leace, features, concept, key=key).envelope.verdict(1)
    'above'
    """

    expected: Float[Array, "..."]
    low: Float[Array, "..."]
    high: Float[Array, "..."]
    _unstacked: ClassVar[tuple[str, int]] = ("low", 0)

    def verdict(self, auroc: Any) -> str:
        """Where one AUROC lies. Only "above" is evidence that the eraser missed something."""
        auroc = as_setting(auroc, "auroc", 0, 1)
        return "above" if auroc > self.high else "inside" if auroc >= self.low else "below"

    def _text(self) -> list[str | Grid]:
        usual = f"{self.low:.3f} to {self.high:.3f} in 95% of runs"
        return [f"Estimation error alone leaves an AUROC of {self.expected:.3f}, or {usual}."]


def expected_residual_auroc(
    dim: Any, eraser_rows: Any, attacker_rows: Any, *, C: Any = PAPER_C
) -> Float[Array, "..."]:
    """The AUROC of a fresh attacker after a correct linear eraser was fitted on too few rows.

    The features are standard normal and the balanced label is the sign of one of them, so an
    exact eraser would leave 0.5. For other features, `fresh_attacker` simulates this figure.

    Args:
        dim: the width of the features.
        eraser_rows, attacker_rows: the rows that each is fitted on. Either may be infinite.
        C: the inverse penalty of the attacker, a logistic regression.

    >>> round(float(tcr.audit.expected_residual_auroc(1024, 2000, 2000)), 2)
    0.68
    """
    return _expected_auroc(
        as_setting(dim, "dim", 1),
        _row_count(eraser_rows, "eraser_rows"),
        _row_count(attacker_rows, "attacker_rows"),
        as_setting(C, "C", strict=True),
    )


def _row_count(count: Any, name: str) -> Any:
    """A row count, with infinity as a number so large that it changes no digit."""
    minimum: Any = jnp.minimum if isinstance(count, jax.Array) else np.minimum
    return as_setting(minimum(count, 1e18), name, 2)


@compiled
def _expected_auroc(dim: Array, erasing: Array, attacking: Array, C: Array) -> Array:
    surviving = (dim - 1) / (erasing * SIGN_VARIANCE + (dim - 1))
    # The attacker is taken to be a ridge regression, whose noise follows from random matrix theory.
    signal, ratio, ridge = SIGN_VARIANCE * surviving, dim / attacking, 4 / (C * attacking)
    excess = ridge + ratio - 1
    kappa = (excess + jnp.sqrt(excess**2 + 4 * ridge)) / 2
    noise = ratio * (1 - signal + signal * (kappa / (1 + kappa)) ** 2)
    noise = noise / (1 - ratio / (1 + kappa) ** 2)
    correlation = jnp.sqrt(surviving) * jnp.sqrt(signal / (signal + noise))
    return 0.5 + 2 / jnp.pi * jnp.arcsin(correlation / jnp.sqrt(2))


class _Model(NamedTuple):
    """`targets @ shifts + noise @ root`, with this intraclass `correlation` within a source."""

    shifts: Float[np.ndarray, "m d"]
    root: Float[np.ndarray, "d d"]
    correlation: float

    def draw(
        self, targets: Float[np.ndarray, "n m"], sources: Int[np.ndarray, "n"], random: Any
    ) -> Float[np.ndarray, "n d"]:
        noise = random.standard_normal((len(sources), len(self.root)), np.float32)
        if self.correlation:
            common = random.standard_normal((sources.max() + 1, len(self.root)), np.float32)
            noise = (1 - self.correlation) ** 0.5 * noise + self.correlation**0.5 * common[sources]
        return (targets @ self.shifts).astype(np.float32) + noise @ self.root


def _fit_model(audit: Audit) -> _Model:
    features, targets = (
        part - part.mean(axis=0, dtype=np.float64) for part in (audit.data.features, audit.targets)
    )
    sources, count = audit.sources, len(features)
    precision = np.linalg.pinv(targets.T @ targets, rtol=1e-9, hermitian=True)
    shifts = precision @ targets.T @ features
    residuals = features - targets @ shifts
    # A column that the labels determine keeps a little noise, so that its shift stays finite.
    spread = np.maximum(residuals.std(axis=0), 1e-3 * features.std(axis=0))
    live = np.ptp(features, axis=0) > 0
    scale = np.divide(1, spread, out=np.zeros_like(spread), where=live)
    shifts, residuals = shifts * scale, residuals * scale
    covariance = residuals.T @ residuals / count
    shrunk = np.array(hosted(oas)(covariance, count))  # type: ignore[arg-type]
    shrunk += 1e-6 * np.eye(len(shrunk))

    sums, sizes = sum_by(sources, residuals), np.bincount(sources)
    pairs, energy = (sizes * (sizes - 1)).sum(), (residuals**2).sum()
    correlation = ((sums**2).sum() / energy - 1) * count / pairs if pairs and energy else 0
    correlation = float(np.clip(correlation, 0, 1))

    # Sampling error lengthens the estimated shifts, so they are shortened by as much.
    pooled = sum_by(sources, targets) @ precision
    error = (1 - correlation) * np.diag(precision) + correlation * (pooled**2).sum(axis=0)
    inverse = np.linalg.inv(shrunk)
    length = (shifts @ inverse * shifts).sum(axis=1)
    true_length = np.maximum(length - error * np.vdot(inverse, covariance), 0)
    shifts *= np.sqrt(true_length / np.maximum(length, 1e-30))[:, None]
    return _Model(shifts, (np.linalg.cholesky(shrunk).T * live).astype(np.float32), correlation)


def simulated_envelope(audit: Audit, eraser_rows: int, draws: int, key: PRNGKeyArray) -> Envelope:
    """Repeat the audit on `draws` simulated sets, with the real labels, sources and roles."""
    model, random = _fit_model(audit), np.random.default_rng(seed_of(key, "fresh_attacker"))
    fitting, source_count = audit.roles[0], audit.sources.max() + 1
    sources = audit.sources[fitting]
    if len(fitting) != eraser_rows:
        # The eraser was fitted on other rows, for which copies of the sources here stand in.
        pool = np.argsort(random.permutation(source_count)[audit.sources])
        copy, places = np.divmod(np.arange(eraser_rows), len(pool))
        fitting = pool[places]
        sources = audit.sources[fitting] + copy * source_count
    targets, no_resamples = audit.targets[fitting], jax.random.split(key, 0)

    def repeat() -> float:
        eraser = leace(
            model.draw(targets, sources, random), targets, weights=audit.weights[fitting]
        )
        edited = audit.record_status(eraser)(model.draw(audit.targets, audit.sources, random))
        return audit.attack(np.asarray(edited), no_resamples)[0]

    aurocs = np.array([repeat() for _ in range(draws)])
    # A prediction interval, with the first correction from the normal quantile to Student's.
    quantile = Z + (Z**3 + Z) / (4 * (draws - 1))
    margin = quantile * aurocs.std(ddof=1) * np.sqrt(1 + 1 / draws)
    return Envelope(*jnp.asarray(np.clip(aurocs.mean() + np.array([0, -margin, margin]), 0, 1)))
