"""What new rows should read of a concept, from what held-out rows showed of the candidates."""

from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from tcrjax.attackers import Leakage

Z = 1.645  # standard errors in a margin
LOWEST_GOAL, HIGHEST_GOAL = 0.35, 0.6  # of the budget
MORE_ROWS, LATER_GOAL = 10, 0.9  # attackers with so many times the rows may read this of the budget
DRIFT = 0.2  # of a leak: how far the next may be from falling as the directions do
RESIDUAL_READ = 0.65  # of the linear residual, by attackers with the usual share of held-out rows
PARTS = 3  # of the rows, of which each is measured by candidates that the others fitted
MOST_EXCESS, CERTAIN = 1.5, 4  # of the usual gap of means, unless it is so many errors more
FORECAST_ERROR = 0.1  # of a leak
FALL = np.array([1, 1.5])  # squared gaps of means and of covariances go as the directions to these


class Sums(NamedTuple):
    """The squared gaps of means and of covariances that one candidate leaves on the parts.

    `directions` and `squares` are the sums of its shares of signal, and of their squares.
    """

    gaps: Float[np.ndarray, "2"]
    directions: float
    squares: float


class Gaps(NamedTuple):
    """Squared gaps: a χ² divergence between so many `classes`, or with none an R²."""

    means: float
    covariances: float
    directions: float
    classes: int

    def leakage(self, new_rows: float, fitted_rows: float = 0) -> float:
        """What an attacker reads, who has so many rows that did not fit the eraser, and that did.

        Of a squared gap g, it finds `g² / (g + parameters / rows)`. The fitted rows show nothing of
        the means, which the eraser made equal there, and about half as much of the covariances.
        """
        gaps, outputs = np.array(self[:2]), max(self.classes - 1, 1)
        parameters = outputs * self.directions * np.array([1, (self.directions + 1) / 2])
        rows = np.maximum([new_rows, new_rows + fitted_rows / 2], 1)
        found = (gaps**2 / (gaps + parameters / rows + 1e-12)).sum()
        if not self.classes:
            return float(found / (1 + found))
        # The best guess is the class with the largest of so many normal scores (Blom, 1958).
        largest = NormalDist().inv_cdf((self.classes - 0.375) / (self.classes + 0.25))
        return float(np.tanh(largest * np.sqrt(found * self.classes / outputs**3)))


def forecast_gaps(
    sums: Sequence[Sums],
    nearness: Float[np.ndarray, "candidates"],
    directions: float,
    classes: int,
    rows: float,
    fitting_rows: float,
) -> Gaps:
    """The gaps of a candidate of so many `directions`, from a smooth curve through its neighbours'.

    The parts are worth `rows` together, and the candidate will be fitted on `fitting_rows`.
    """
    gaps, kept, squares = (np.array(column) for column in zip(*sums, strict=True))
    outputs, rows = max(classes - 1, 1), max(rows, 1)
    variances = 2 * PARTS * outputs * np.c_[squares, squares * (squares + 1) / 2] / rows**2
    scales = ((directions + 1e-9) / (kept[:, None] + 1e-9)) ** FALL
    gaps, variances = gaps * scales, variances * scales**2
    nearness = np.where(kept > 0, nearness, 1e-200)  # one that keeps nothing says nothing
    weights = nearness[:, None] / (variances + (2 * DRIFT * gaps) ** 2 + 1e-30)
    # Neighbours are measured on the same rows, so their errors do not average out.
    gaps, errors = (np.average(own, 0, weights) for own in (gaps, np.sqrt(variances)))

    def beyond_luck(gap: float, error: float) -> float:
        """James and Stein's shrinkage."""
        return gap * max(1 - error**2 / (gap**2 + 1e-30), 0)

    # A linear guard leaves its own sampling error, unless the rows show more or less than that.
    share = 1 - 1 / PARTS
    usual, final = (outputs * directions / max(own, 1) for own in (share * rows, fitting_rows))
    excess = beyond_luck(gaps[0] - usual, errors[0])
    # The parts' own sampling errors vary widely, and say nothing of the last fit's.
    if excess < CERTAIN * PARTS**2 / (PARTS - 1) * errors[0] / np.sqrt(2 * PARTS):
        excess = min(excess, MOST_EXCESS * final)
    means = final + excess * (1 if excess > 0 else final / (usual + 1e-30))
    # The covariances that are left are mostly sampling error too, of which all rows leave less.
    return Gaps(max(means, 0), max(share * beyond_luck(gaps[1], errors[1]), 0), directions, classes)


class Reading(NamedTuple):
    """A candidate's leakage on validation rows, the directions that it lets through, and its
    `linear_residual`."""

    leakage: Leakage
    directions: float
    residual: float


def goal(limit: float, test_margin: float) -> float:
    """The leakage to aim for on the test rows.

    One margin is room for their interval, and another for their luck. The forecast errs too.
    """
    return max((1 - FORECAST_ERROR) * (limit - 2 * test_margin), LOWEST_GOAL * limit)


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
        read = np.sqrt(max((factor * strongest(reading.leakage)) ** 2 - noise, 0))
        gain = variance / (variance + noise)
        estimate, variance = estimate + gain * (read - estimate), (1 - gain) * variance
        directions = reading.directions
        found.append(float(np.clip(estimate, RESIDUAL_READ * reading.residual, 1)))
    return found


def strongest(found: Leakage) -> float:
    if found.attacker is None:
        return 0.0
    return max(found.value, found.quarters or 0, *(spot.leakage.low for spot in found.hotspots))
