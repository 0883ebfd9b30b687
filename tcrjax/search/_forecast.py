"""What new rows should read of a concept, from what validation rows read of the candidates."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tcrjax.attackers import Leakage

Z = 1.645  # standard errors in a margin
LOWEST_GOAL, HIGHEST_GOAL = 0.35, 0.6  # of the budget
DRIFT = 0.2  # of a leak: how far the next may be from falling as the directions do
RESIDUAL_READ = 0.65  # of the linear residual, by attackers with the usual share of held-out rows


class Reading(NamedTuple):
    """A candidate's leakage on validation rows, the directions that it lets through, and its
    `linear_residual`."""

    leakage: Leakage
    directions: float
    residual: float


def goal(limit: float, test_margin: float) -> float:
    """The leakage to aim for.

    One margin is room for the test rows' interval, and another for their luck. However many those
    rows are, some room is left for attackers who have more.
    """
    return float(np.clip(limit - 2 * test_margin, LOWEST_GOAL * limit, HIGHEST_GOAL * limit))


def linear_residual(directions: float, rows: float, continuous: bool) -> float:
    """What the best linear attacker reads after a linear guard was estimated from so many rows."""
    error = directions / max(rows, 1)
    return min(error if continuous else np.sqrt(2 / np.pi * error), 1.0)


def growth(directions: float, leakage: float, margin: float, more: float) -> float:
    """How much more of this leak an attacker reads, with `more` times rows of this `margin`.

    Of a gap g between normal classes it finds `g² / √(g² + 4 parameters / rows)`, so with few
    parameters it has little to gain. Since it also has the fitting rows, it gains less than √more.
    """
    error = 2 * directions * (directions + 3) * (margin / Z) ** 2
    gap = 2 * np.pi * leakage**2 + 1e-12
    return float(min(np.sqrt((gap + error) / (gap + error / more)), more**0.25, 2))


def forecasts(readings: Sequence[Reading], goal: float, margin: float, more: float) -> list[float]:
    """The expected leakage of ever harsher candidates, by a Kalman filter.

    A small leak is lost in the noise of one reading. A milder candidate's large leak is not, and
    leakage falls about as the number of directions does. `margin` is the validation rows', and
    the last attackers will have `more` times as many rows that the eraser never saw.
    """
    estimate, variance, directions, found = 0.0, 1e6, 0.0, []
    for reading in readings:
        factor = growth(reading.directions, goal, margin, more)
        noise = (factor * margin / Z) ** 2
        kept = reading.directions / directions if directions else 1.0
        estimate, variance = kept * estimate, kept**2 * variance + (DRIFT * estimate) ** 2
        # The strongest of several attackers reads about one standard error by luck alone.
        read = np.sqrt(max((factor * _strongest(reading.leakage)) ** 2 - noise, 0))
        gain = variance / (variance + noise)
        estimate, variance = estimate + gain * (read - estimate), (1 - gain) * variance
        directions = reading.directions
        found.append(float(np.clip(estimate, RESIDUAL_READ * reading.residual, 1)))
    return found


def _strongest(found: Leakage) -> float:
    if found.attacker is None:
        return 0.0
    return max(found.value, found.quarters or 0, *(spot.leakage.low for spot in found.hotspots))
