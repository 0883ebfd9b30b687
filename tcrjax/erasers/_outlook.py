"""What test rows should read of a concept, from what validation rows read of a candidate."""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from tcrjax.evaluation import EASY_MARGIN, Leakage

LUCK = 0.5  # of the 95% margin of a difference between validation and test readings
ROOM = 1.2  # times the test rows' margin, under which "removed" is the usual verdict


class Outlook(NamedTuple):
    """The sizes that part the two readings.

    Attributes:
        rows: the independent rows that the validation rows are worth.
        more: the test rows, as a multiple of the validation rows.
        gain: the precision of the last fit, as a multiple of the candidates'.
        allowance: for chance.
    """

    rows: float
    more: float
    gain: float
    allowance: float

    def expected(self, found: Leakage) -> float:
        """Leaks add as squares. The linear one is LEACE's own error, which the last fit lessens.

        The rest may be what the eraser lets through by design, so more rows earn it nothing.
        """
        if found.attacker is None:
            return 1.0
        spots = (spot.leakage.low for spot in found.hotspots)
        strongest = max(found.value, found.quarters or 0, *spots)
        linear, rank = min(max(found.attackers["linear"], 0), strongest), found.directions
        rest = (strongest**2 - linear**2) ** 0.5
        linear *= max(self.gain**-0.5, max(self.more, 1) ** 0.5 / self.gain)
        rest *= self.growth(rest, rank * (rank + 3) / 2)
        return min(float(np.hypot(linear, rest)) + self.allowance, 1.0)

    def growth(self, leakage: float, parameters: float) -> float:
        """How much more an attacker reads with `more` rows: up to √more, if it has much to learn.

        Of a gap g between two normal classes, it finds `g² / √(g² + 4 parameters / rows)`.
        """
        normal, noise = NormalDist(), 4 * parameters / self.rows
        found = 2 * normal.inv_cdf((1 + np.clip(leakage, 1e-3, 0.999)) / 2)
        square = found * (found + (found**2 + 4 * noise) ** 0.5) / 2
        later = square / (square + noise / max(self.more, 1)) ** 0.5
        return (2 * normal.cdf(later / 2) - 1) / (2 * normal.cdf(found / 2) - 1)


def allowance(val_margin: float, test_margin: float, limit: float) -> float:
    """For chance, and for the test rows' interval if they are so many that it takes little."""
    interval = ROOM * test_margin * (test_margin <= EASY_MARGIN * limit)
    return max(LUCK * float(np.hypot(val_margin, min(test_margin, limit / 2))), interval)
