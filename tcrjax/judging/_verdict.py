"""From what the panel reads before and after an edit, to one of four verdicts."""

import bisect
import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from tcrjax.attackers import FOLDS, MOST_ROWS, Leakage, Trial, clustering, independent_rows, margin
from tcrjax.core import rounded_up

REMOVED, REDUCED, NOT_REMOVED, NOT_MEASURABLE = (
    "removed",
    "reduced",
    "not removed",
    "not measurable",
)
VERDICTS = REMOVED, REDUCED, NOT_MEASURABLE, NOT_REMOVED  # from the best to the worst

# Shares of the limit: the widest margin that allows "removed", and one that usually achieves it.
WIDEST_MARGIN, EASY_MARGIN = 0.5, 0.35
PLANTED, MOST_PLANTED = 3, 0.95  # a leak of this many times the limit must be read at the limit


class Finding(NamedTuple):
    """The verdict on one concept, and its grounds.

    Attributes:
        verdict: "removed", "reduced", "not removed" or "not measurable".
        obstacle: what stands in the way of "removed", or `None`:
            "leak", an attacker reads more than the limit;
            "hotspot", one does in some class;
            "rows", there are too few to tell;
            "width", the features are too wide to tell, with even the most rows that are used;
            "seen", the eraser saw the held-out rows;
            "classes", the concept has more classes than are attacked;
            "faint", the unedited features were within the limit already;
            "constant", the concept never varies within a task class.
        before, after: what the panel reads of the unedited and of the edited features.
        rows: the labelled held-out rows that were scored.
        more_rows: about how many more such rows would settle it, if they are the obstacle.
        scarcest: the concept's class with the fewest of them, and their number, if it is rare.
        attacker_rows: the labelled rows that attackers learnt from, the held-out ones included.
        confirmed: the smallest limit, in whole percent, at which these rows would say "removed".
        task_reveals: with a task, the leakage of an attacker who knows only each row's task class.

    >>> tcr.scorecard(features, features, concept, split=split).findings["concept"].obstacle
    'leak'
    """

    verdict: str
    obstacle: str | None
    before: Leakage
    after: Leakage
    rows: int
    more_rows: int
    scarcest: tuple[object, int] | None = None
    attacker_rows: int = 0
    confirmed: float | None = None
    task_reveals: float | None = None


def decide(
    before: Leakage, after: Leakage, trial: Trial, limit: float, unseen: float, whole: bool = True
) -> Finding:
    """The finding on the held-out rows of `trial`, which has the `whole` concept or some classes.

    `unseen` is how much may leak on new rows beyond what these show, if the eraser saw them.
    """
    held_out = trial.held_out

    def at(limit: float) -> Finding:
        return _finding(before, after, held_out, limit, unseen, whole)

    limits = [percent / 100 for percent in range(1, 100)]
    first = bisect.bisect_left(limits, True, key=lambda own: at(own).verdict == REMOVED)
    confirmed = limits[first] if first < len(limits) else None
    return at(limit)._replace(attacker_rows=len(trial.rows), confirmed=confirmed)


def _finding(
    before: Leakage, after: Leakage, trial: Trial, limit: float, unseen: float, whole: bool
) -> Finding:
    counts = trial.totals(np.ones(len(trial.rows)))
    power = _shortfall(trial, counts, after.directions, limit)
    at_best = (counts > 0) * MOST_ROWS / (counts > 0).sum()
    short = max(margin(trial) / (WIDEST_MARGIN * limit + 1e-12), power) > 1
    lower = after.high < before.low
    # On few rows a fluke is large, so more must be shown.
    readable = after.low > (limit / 2 if short else 0)
    obstacle = None
    if readable and after.value >= limit:
        obstacle = "leak"
    elif any(spot.leakage.low > limit for spot in after.hotspots):
        obstacle = "hotspot"
    elif unseen and after.high + unseen >= limit:
        obstacle = "seen"
    elif not whole:
        obstacle = "classes"
    elif min(power, _shortfall(trial, at_best, after.directions, limit)) > 1:
        obstacle = "width"
    elif short or after.high >= limit:
        obstacle = "rows"
    elif not lower:
        obstacle = "faint"

    if obstacle is None:
        verdict = REMOVED
    elif lower:
        verdict = REDUCED
    else:
        verdict = NOT_REMOVED if readable or obstacle == "hotspot" else NOT_MEASURABLE
    rows, more = len(trial.rows), 0
    if obstacle == "rows":
        # What is read now is trusted only if it stands out from chance.
        room = min(EASY_MARGIN * limit, max(limit - after.value * readable, limit / 10))
        more = rounded_up(rows * (max(_narrowing(trial, room), power, 1.5) - 1))
    return Finding(verdict, obstacle, before, after, rows, more)


def rows_for(limit: float) -> int:
    """The independent rows, in two equal classes, that usually settle a verdict."""
    return rounded_up((NormalDist().inv_cdf(0.95) / (EASY_MARGIN * limit + 1e-12)) ** 2)


def _narrowing(trial: Trial, room: float) -> float:
    """The factor of more such rows at which the margin shrinks to `room`."""
    many = 1e6  # rows at which the margin has its limiting form
    ratio = margin(trial, many) / (room + 1e-12)
    return many * (ratio if trial.continuous else ratio**2) / max(independent_rows(trial), 0.5)


def _shortfall(trial: Trial, counts: np.ndarray, rank: int, limit: float) -> float:
    """The factor of more rows than `counts` that it takes to find a planted leak, and at least 1.

    The leak shifts each task class's mean in a direction of its own, which an attacker must pick
    out of `rank` from that class's rows alone. That is the hardest of the linear ones.
    """
    planted = min(PLANTED * limit, MOST_PLANTED)
    used = counts.any(axis=1)
    shares = (trial.totals(trial.weights).sum(axis=1) / trial.weights.sum())[used]
    counts = counts[used] * (1 - 1 / FOLDS)
    counts /= clustering(trial.sources, trial.beyond_task(trial.targets, np.ones(len(trial.rows))))
    inverse = np.divide(1, counts, out=np.zeros_like(counts), where=counts > 0)
    noise = rank * inverse.sum(axis=1) / (counts > 0).sum(axis=1)
    for factor in 1.1 ** np.arange(200):
        if trial.continuous:
            found = planted**2 / (planted + (1 - planted) * noise / factor)
        else:
            gap = 2 * NormalDist().inv_cdf((1 + planted) / 2)
            learnt = gap**2 / np.sqrt(gap**2 + 2 * noise / factor)
            found = np.array([math.erf(own / 8**0.5) for own in learnt])
        if shares @ found >= planted / PLANTED:
            break
    return factor
