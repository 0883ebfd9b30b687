"""The audit's attacker: a fresh L2 logistic probe, and its AUROC."""

from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from tcrjax.attackers import Labelled
from tcrjax.core import compiled, lightly_compiled, status_of
from tcrjax.evaluation import linear_scores

from ._roles import Roles, Rows

PAPER_C = 0.01
T = TypeVar("T")


class Audit(NamedTuple):
    """The rows and their roles, the attacker's settings, and the status of each fit so far."""

    rows: Rows
    roles: Roles
    C: Any
    standardize: bool
    statuses: list[int]

    def note(self, result: T) -> T:
        """The result, once its status is kept. A user's eraser may have none."""
        if eqx.is_array(status := getattr(result, "status", 0)):
            self.statuses.append(int(status))
        return result

    def attack(self, edited: Any, keys: PRNGKeyArray) -> Float[np.ndarray, "1+resamples"]:
        """The AUROC on the evaluation rows, then in one resample of their sources for each key."""
        rows, roles = self.rows, self.roles
        edited = edited - edited[roles.attacker[0]]  # an offset would use up float32's digits
        parts: Any = (np.asarray(part, np.float32) for part in (edited, rows.targets, rows.weights))
        known, judged = map(Labelled(*parts).take, roles[1:])  # type: ignore[arg-type]
        guesses, status = _guess(known, judged.features, self.C, self.standardize)
        self.statuses.append(int(status))
        names, sources = np.unique(rows.sources[roles.evaluation], return_inverse=True)
        aurocs = _bootstrap_auroc(guesses, judged, jnp.asarray(sources), len(names), keys)
        return np.append(*aurocs).astype(np.float64)


@lightly_compiled
def _guess(known: Labelled, features: Array, C: Array, standardize: bool) -> tuple[Array, Array]:
    """The logits of each column against the rest, and their status."""
    guesses, converged = jax.lax.map(
        lambda own: linear_scores(
            known._replace(columns=own[:, None]), features, C, False, standardize
        ),
        known.columns.T,
    )
    return guesses[..., 0].T, status_of(guesses, converged.all())


def auroc(
    scores: Float[Array, "n m"], targets: Float[Array, "n m"], weights: Float[Array, "n"]
) -> Float[Array, ""]:
    """The mean AUROC of the 0/1 target columns that hold both values. Ties count a half."""

    def of_column(score: Float[Array, "n"], target: Float[Array, "n"]) -> Float[Array, ""]:
        order = jnp.argsort(score)
        positive, negative = weights * target, weights * (1 - target)
        below = jnp.cumulative_sum(negative[order], include_initial=True)
        first, last = (jnp.searchsorted(score[order], score, side) for side in ("left", "right"))
        return positive @ (below[first] + below[last]) / (2 * positive.sum() * negative.sum())

    return jnp.nanmean(jax.vmap(of_column, 1)(scores, targets)) + 0 * scores.sum()


@compiled
def _bootstrap_auroc(
    scores: Float[Array, "n m"], judged: Labelled, sources: Array, count: int, keys: PRNGKeyArray
) -> tuple[Float[Array, ""], Float[Array, "resamples"]]:
    """The AUROC, and its value in a resample of the sources per key. Equal keys pair two calls."""

    def resampled(key: PRNGKeyArray) -> Float[Array, ""]:
        drawn = jnp.bincount(jax.random.randint(key, (count,), 0, count), length=count)
        return auroc(scores, judged.columns, judged.weights * drawn[sources])

    return auroc(scores, *judged[1:]), jax.lax.map(resampled, keys, batch_size=100)


def interval(resampled: Float[np.ndarray, "... resamples"]) -> Float[np.ndarray, "... 2"]:
    """The 95% percentile interval. A resample that lacks a class has no AUROC, and is skipped."""
    return np.moveaxis(np.nanquantile(resampled, [0.025, 0.975], axis=-1), 0, -1)
