"""The cheapest attacker: how far apart the classes' means and covariances are, after any channel.

It fits nothing and draws no noise, so one call judges a whole batch of candidates.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float

from tcrjax.core import closed_step, map_rows, needed, xp

from ._attackers import outputs_of
from ._trial import FOLDS, Trial

MOST_APART = 8  # task classes in which the concept may have directions of its own


class Contrasts(NamedTuple):
    """Weights whose sums over the rows are differences between a concept's classes.

    `pairs` is the total weight of the pairs of rows from one task class and different folds.
    """

    pulls: Float[Any, "tasks m folds n"]
    pairs: Float[Any, ""]


def contrasts_of(trial: Trial) -> Contrasts:
    """Of rows that are all held out."""
    places = np.argsort(np.argsort(-np.bincount(trial.task), kind="stable"))
    tasks = np.minimum(places[trial.task], MOST_APART - 1)
    members = tasks == np.arange(tasks.max() + 1)[:, None]
    weights = np.array([trial.balanced(trial.folds == index) for index in range(FOLDS)])
    outputs, classes = outputs_of(trial), trial.targets.shape[1]
    pulls = np.array([own * trial.beyond_task(outputs, own).T for own in weights]).swapaxes(0, 1)
    sizes = members @ weights.T
    pairs = (sizes.sum(axis=1) ** 2).sum() - (sizes**2).sum()
    # So that the squared gaps are a χ² divergence between classes, or else an R².
    pairs *= classes if trial.continuous else outputs.shape[1] / classes**2
    return Contrasts(members[:, None, None] * pulls.astype(np.float32), np.float32(pairs))


@closed_step
def squared_gaps(
    white: Float[Any, "n k"], channels: Float[Any, "candidates k r"], contrasts: Contrasts
) -> Float[Any, "candidates 2"]:
    """For each `white @ channel`, the squared gaps of means and of covariances, times `pairs`.

    Noise that restores the variance changes neither. Only products between folds count, which makes
    the sums unbiased: these are the U-statistics of MMD², with a linear and a quadratic kernel.
    """

    def gaps(channel: Float[Array, "k r"]) -> Float[Array, "2"]:
        rows = white @ channel[:, needed(channel.any(axis=0))]
        wider = xp.hstack([xp.ones_like(white[:, :1]), rows])

        def moments(pull: Float[Array, "n"]) -> Float[Array, "r+1 r"]:
            used = needed(pull != 0)
            return (wider[used].T * pull[used][None]) @ rows[used]

        def between_folds(pulls: Float[Array, "folds n"]) -> Float[Array, "2"]:
            sums = map_rows(moments, pulls)
            products = sums.sum(axis=0) ** 2 - (sums**2).sum(axis=0)
            return xp.stack([products[0].sum(), products[1:].sum() / 2])

        return map_rows(between_folds, contrasts.pulls.reshape(-1, FOLDS, len(rows))).sum(axis=0)

    return map_rows(gaps, channels)
