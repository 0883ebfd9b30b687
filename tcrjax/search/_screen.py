"""Screen the candidates of `auto` by the gaps that they leave between the classes' moments.

Each part of the rows is measured with candidates that the other parts fitted, so all rows count.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from tcrjax.attackers import Contrasts, Trial, contrasts_of, independent_rows, squared_gaps, workers
from tcrjax.core import hosted, widen
from tcrjax.datasets import Dataset
from tcrjax.erasers import Whitened

from ._family import Family, Step
from ._forecast import Gaps, Sums, forecast_gaps

# A concept's name, and whether it is a continuous one that is cut into quarters.
Target = tuple[str, bool]


class Part(NamedTuple):
    """Candidates, and by target the white rows that did not fit them, with their contrasts."""

    family: Family
    held_out: dict[Target, tuple[Float[np.ndarray, "n k"], Contrasts]]


class Screen:
    """By concept, the rows that will fit the choice are worth `fitting_rows` independent ones."""

    def __init__(
        self,
        rows: Dataset,
        parts: Sequence[Bool[np.ndarray, "n"]],
        trials: dict[str, Trial | None],
        fitting_rows: dict[str, float],
    ) -> None:
        targets = {(name, False): own for name, own in trials.items() if own}
        for (name, _), own in list(targets.items()):
            if own.continuous and own.targets.shape[1] == 1:
                targets[name, True] = own.in_quarters()

        def part(held: Bool[np.ndarray, "n"]) -> Part:
            family, held_out = Family(rows.take(~held)), {}
            for target, trial in targets.items():
                if held[trial.rows].any():
                    own = trial.take(held[trial.rows])
                    white = _white(family.white, rows.features[own.rows])
                    held_out[target] = (
                        own.beyond_task(white, own.weights).astype("f4"),
                        contrasts_of(own),
                    )
            return Part(family, held_out)

        with workers() as pool:
            self.parts = list((map if rows.has_many_classes else pool.map)(part, parts))
        self.fitting_rows = fitting_rows
        self.classes = {
            t: 0 if own.continuous else own.targets.shape[1] for t, own in targets.items()
        }
        self.rows = {target: independent_rows(own) for target, own in targets.items()}
        self.sums: dict[Step, dict[Target, Sums]] = {}
        self.directions: dict[Step, float] = {}

    def measure(self, steps: Sequence[Step]) -> None:
        """Judge a batch of candidates, in one call for each part and target."""

        def measured(part: Part) -> tuple[np.ndarray, dict[Target, np.ndarray]]:
            passing = np.array([part.family.passing(step) for step in steps])
            signal = (passing**2).sum(axis=1)
            gaps = {
                t: squared_gaps(white, passing, own) for t, (white, own) in part.held_out.items()
            }
            return np.array([signal.sum(axis=1), (signal**2).sum(axis=1)]), gaps

        with workers() as pool:
            sizes, gaps = zip(*pool.map(measured, self.parts), strict=True)
        sizes = np.mean(sizes, axis=0)
        self.directions |= zip(steps, sizes[0].tolist(), strict=True)
        for index, step in enumerate(steps):
            self.sums[step] = {}
            for target in self.classes:
                pairs = sum(
                    own.held_out[target][1].pairs for own in self.parts if target in own.held_out
                )
                total = sum(np.asarray(own[target], float)[index] for own in gaps if target in own)
                both: Any = total / pairs if pairs > 0 else np.zeros(2)
                self.sums[step][target] = Sums(both, *sizes[:, index])

    def gaps(self, step: Step) -> dict[Target, Gaps]:
        """What the candidate should leave, if all rows fit it. Any level among those measured."""
        if step.level is None:
            near, directions = {step: 1.0}, self.directions[step]
        else:
            ladder = self.ladder(step.drop)
            levels = np.array([own.level for own in ladder])
            near = dict(zip(ladder, np.exp(-((levels - step.level) ** 2) / 2), strict=True))
            logs = np.log1p([self.directions[own] for own in ladder])
            directions = float(np.expm1(np.interp(step.level, levels, logs)))
        return {
            target: forecast_gaps(
                [self.sums[own][target] for own in near],
                np.array(list(near.values())),
                directions,
                classes,
                self.rows[target],
                self.fitting_rows[target[0]],
            )
            for target, classes in self.classes.items()
        }

    def ladder(self, drop: int) -> list[Step]:
        """The strengths that were measured, from the mildest."""
        return sorted(own for own in self.sums if own.level is not None and own.drop == drop)


@hosted
def _white(white: Whitened, features: Float[Any, "n d"]) -> Float[Any, "n k"]:
    return white.scale.apply(white.linear.apply(widen(features))) @ white.read
