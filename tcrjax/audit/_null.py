"""Simulate what estimation error alone would leave on features like the caller's.

In the simulated rows the concept is purely linear: Gaussian classes with one covariance. So an
exact eraser would leave nothing, and what LEACE leaves is due to its finite sample.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray

from tcrjax.attackers import Z
from tcrjax.core import hosted
from tcrjax.erasers import leace

from ._attacker import Audit
from ._envelope import Envelope
from ._metrics import oas
from ._roles import Rows, seed_of


class _Model(NamedTuple):
    """`targets @ shifts + noise @ root`, where a source shares `kinship` of the variance."""

    shifts: Float[np.ndarray, "m d"]
    root: Float[np.ndarray, "d d"]
    kinship: float

    def draw(
        self, targets: Float[np.ndarray, "n m"], sources: Int[np.ndarray, "n"], random: Any
    ) -> Float[np.ndarray, "n d"]:
        noise = random.standard_normal((len(sources), len(self.root)), np.float32)
        if self.kinship:
            common = random.standard_normal((sources.max() + 1, len(self.root)), np.float32)
            noise = (1 - self.kinship) ** 0.5 * noise + self.kinship**0.5 * common[sources]
        return (targets @ self.shifts).astype(np.float32) + noise @ self.root


def _fit_model(rows: Rows) -> _Model:
    used = rows.weights != 0
    features, targets = (
        part[used] - part[used].mean(axis=0)
        for part in (rows.features.astype(np.float64), rows.targets)
    )
    sources, count = rows.sources[used], len(features)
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

    sums, sizes = _by_source(residuals, sources), np.bincount(sources)
    pairs, energy = (sizes * (sizes - 1)).sum(), (residuals**2).sum()
    kinship = ((sums**2).sum() / energy - 1) * count / pairs if pairs and energy else 0
    kinship = float(np.clip(kinship, 0, 1))

    # Sampling error lengthens the estimated shifts, so they are shortened by as much.
    pooled = _by_source(targets, sources) @ precision
    error = (1 - kinship) * np.diag(precision) + kinship * (pooled**2).sum(axis=0)
    inverse = np.linalg.inv(shrunk)
    length = (shifts @ inverse * shifts).sum(axis=1)
    true_length = np.maximum(length - error * np.vdot(inverse, covariance), 0)
    shifts *= np.sqrt(true_length / np.maximum(length, 1e-30))[:, None]
    return _Model(shifts, (np.linalg.cholesky(shrunk).T * live).astype(np.float32), kinship)


def _by_source(values: Float[np.ndarray, "n k"], sources: Int[np.ndarray, "n"]) -> np.ndarray:
    sums = np.zeros((sources.max() + 1, values.shape[1]))
    np.add.at(sums, sources, values)
    return sums


def simulated_envelope(audit: Audit, eraser_rows: int, draws: int, key: PRNGKeyArray) -> Envelope:
    """Repeat the audit on `draws` simulated sets, with the real labels, sources and roles."""
    rows, fitting = audit.rows, audit.roles.eraser
    model, random = _fit_model(rows), np.random.default_rng(seed_of(key))
    sources = rows.sources[fitting]
    if len(fitting) != eraser_rows:
        # The eraser was fitted on other rows, for which copies of the sources here stand in.
        pool = np.flatnonzero(rows.weights)
        pool = pool[np.argsort(random.permutation(rows.sources.max() + 1)[rows.sources[pool]])]
        laps, places = np.divmod(np.arange(eraser_rows), len(pool))
        fitting = pool[places]
        sources = rows.sources[fitting] + laps * (rows.sources.max() + 1)
    targets, no_resamples = rows.targets[fitting], jax.random.split(key, 0)

    def repeat() -> float:
        own = model.draw(targets, sources, random)
        eraser = audit.note(leace(own, targets.astype(np.float32), weights=rows.weights[fitting]))
        edited = np.asarray(eraser(model.draw(rows.targets, rows.sources, random)))
        return audit.attack(edited, no_resamples)[0]

    aurocs = np.array([repeat() for _ in range(draws)])
    # A prediction interval, with the first correction from the normal quantile to Student's.
    quantile = Z + (Z**3 + Z) / (4 * (draws - 1))
    margin = quantile * aurocs.std(ddof=1) * np.sqrt(1 + 1 / draws)
    return Envelope(*jnp.asarray(np.clip(aurocs.mean() + np.array([0, -margin, margin]), 0, 1)))
