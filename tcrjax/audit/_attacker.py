"""The audit's attacker: a fresh L2 logistic probe."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from tcrjax.evaluation import Labelled, linear_scores
from tcrjax.numerics import compiled

from ._auroc import bootstrap_auroc
from ._problem import Part
from ._roles import Roles, Rows

PAPER_C = 0.01


class Attacker(NamedTuple):
    """Its inverse penalty, and whether it rescales the edited columns to unit variance."""

    C: Any
    standardise: bool = True


@compiled
def _guess(known: Part, features: Float[Array, "n d"], attacker: Attacker) -> Float[Array, "n m"]:
    def against_rest(column: Array) -> Array:
        rows = Labelled(known.features, column[:, None], known.weights)
        return linear_scores(rows, features, attacker.C, rescale=attacker.standardise)[:, 0]

    return jax.lax.map(against_rest, known.targets.T).T


def attack(
    rows: Rows, roles: Roles, edited: Any, attacker: Attacker, keys: PRNGKeyArray
) -> Float[np.ndarray, "1+resamples"]:
    """The AUROC on the evaluation rows, and then in one resample of their sources for each key."""
    edited = edited - edited[roles.attacker[0]]  # an offset would use up float32's digits
    judged = rows.part(edited, roles.evaluation)
    guesses = _guess(rows.part(edited, roles.attacker), judged.features, attacker)
    names, sources = np.unique(rows.sources[roles.evaluation], return_inverse=True)
    aurocs = bootstrap_auroc(
        guesses, judged.targets, judged.weights, jnp.asarray(sources), len(names), keys
    )
    return np.append(*aurocs).astype(np.float64)


def interval(resampled: Float[np.ndarray, "... resamples"]) -> Float[np.ndarray, "... 2"]:
    """The 95% percentile interval. A resample that lacks a class has no AUROC, and is skipped."""
    return np.moveaxis(np.nanquantile(resampled, [0.025, 0.975], axis=-1), 0, -1)
