"""Climb from the mildest edit to the harshest, until the scorecard's attackers meet a budget."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from tcrjax.core import settings_text
from tcrjax.evaluation import TEST, TRAIN, VAL, Dataset, Judge, Scorecard

from ._blur import Channels
from ._catalogue import Options
from ._cells import quantiser
from ._eraser import Eraser
from ._search import Progress
from ._white import White, whitened

MILDEST, HARSHEST = -10, 10  # rungs, whose strength doubles at every second
USUAL_STEPS = 8
MOST_ATTACKED, MOST_FITTED = 4_000, 50_000  # rows, while choosing
TASK_COST = 0.03  # the accuracy that a candidate may lose beside LEACE given the task
# Nonlinear leakage grows as this power of the attackers' rows, and falls as that of the eraser's.
ATTACKER_POWER, ERASER_POWER = 0.25, 0.35
# Of the margin of a difference between validation and test readings. A full one is 95% sure, and
# this is about 90%, which allows for having taken the first reading under the budget.
LUCK = 0.75


class Step(NamedTuple):
    """One candidate. A `rung` places `blur` on its ladder."""

    method: str
    rung: int | None = None

    @property
    def settings(self) -> Options:
        return {} if self.rung is None else {"strength": float(f"{2 ** (self.rung / 2):.3g}")}


class Outlook(NamedTuple):
    """How a concept's leakage on test rows follows from what the validation rows read.

    Attributes:
        more: the test rows, as a multiple of the validation rows.
        gain: the precision of the last fit, as a multiple of the candidates'.
        allowance: for chance.
    """

    more: float
    gain: float
    allowance: float

    def expected(self, strongest: float, linear: float) -> float:
        """What is linear is LEACE's error, whose square falls with the gain. Squares add.

        An attacker with rows enough reads that error, and one with few its square times √rows.
        """
        linear, more = min(max(linear, 0), max(strongest, 0)), max(self.more, 1)
        rest = (max(strongest, 0) ** 2 - linear**2) ** 0.5
        linear *= max(self.gain**-0.5, more**0.5 / self.gain)
        rest *= max(more**ATTACKER_POWER / self.gain**ERASER_POWER, 1)
        return min(float(np.hypot(linear, rest)) + self.allowance, 1.0)


class Choice(NamedTuple):
    """An eraser, and for `Erasure` how it was arrived at."""

    eraser: Eraser
    method: str
    settings: Options
    candidates: tuple[dict[str, Any], ...]
    feasible: bool | None


def climb(data: Dataset, limit: float, seed: int, progress: Progress) -> Choice:
    """Choose on the validation rows, and then fit on those too. Test rows are only counted."""
    ladder = _Ladder(data, limit, seed, progress)
    if not ladder.meets(ladder.linear):
        ladder.search()
        classed = data.task is not None and data.task.classes
        if classed and not any(map(ladder.serves, list(ladder.cards))):
            ladder.card(Step("cells"))
    chosen = ladder.best()
    progress("fitting the choice on train and validation rows", *ladder.steps(ending=True))
    eraser = _Maker(data.take(data.split != TEST), seed)(chosen)
    tried = tuple(ladder.described(step, chosen) for step in ladder.in_order())
    return Choice(eraser, chosen.method, chosen.settings, tried, ladder.serves(chosen))


class _Maker:
    """Fits any step on one set of rows, and does the work that they share once."""

    def __init__(self, rows: Dataset, seed: int) -> None:
        labels = rows.task, rows.given, rows.weights
        self.white: White = whitened("auto", rows.features, rows.concepts, *labels, rows.units)
        self.seed, self.customised = seed, rows.units is not None
        self.channels: Channels | None = None

    def __call__(self, step: Step) -> Eraser:
        if step.rung is None:
            return quantiser(self.white, 1) if step.method == "cells" else self.white.linear
        self.channels = self.channels or Channels(self.white, customised=self.customised)
        return self.channels.eraser(step.settings["strength"], self.seed)


class _Ladder:
    """The candidates tried so far, each with its scorecard on the validation rows."""

    def __init__(self, data: Dataset, limit: float, seed: int, progress: Progress) -> None:
        train = data.part(TRAIN).at_most(MOST_FITTED)
        self.make: Callable[[Step], Eraser] = _Maker(train, seed)
        self.limit, self.progress = limit, progress
        self.linear = Step("leace-given" if data.task or data.given else "leace")
        self.cards: dict[Step, Scorecard] = {}

        def judge(rows: Dataset, tested: np.ndarray) -> Judge:
            roles = np.where(tested, TEST, TRAIN)
            return Judge(
                dataclasses.replace(rows, split=roles), key=jax.random.key(seed), limit=limit
            )

        def precision(rows: Dataset) -> dict[str, float]:
            return judge(rows, np.ones(len(rows.split), bool)).independent_rows()

        rows = data.take(data.split != TEST)
        few = rows.at_most(MOST_ATTACKED)
        self.judge = judge(few, few.split == VAL)
        more = min(data.counts()["test"], Judge.most_rows) / few.counts()["val"]
        first, final = precision(train), precision(rows)
        here, there = self.judge.margins(), self.judge.margins(more)
        self.outlooks = {
            name: Outlook(
                more,
                max(final[name] / max(first[name], 1), 1),
                LUCK * float(np.hypot(here[name], min(there[name], limit / 2))),
            )
            for name in data.concepts
        }

    def steps(self, ending: bool = False) -> tuple[int, int]:
        return len(self.cards), max(len(self.cards) + 1, USUAL_STEPS * (not ending))

    def card(self, step: Step) -> Scorecard:
        if step not in self.cards:
            self.progress(f"trying {step.method} {settings_text(step.settings)}", *self.steps())
            edited = np.asarray(self.make(step)(self.judge.data.features))
            self.cards[step] = self.judge.scorecard(edited)
        return self.cards[step]

    def readings(self, steps: list[Step], name: str) -> tuple[float, float]:
        """On average, the most that one attacker or one class shows, and what is linear."""
        found = [self.card(step).findings[name].after for step in steps]
        if found[0].attacker is None:
            return 1.0, 0.0
        names = found[0].attackers
        means = {one: float(np.mean([own.attackers.get(one, 0) for own in found])) for one in names}
        spots = [max((spot.leakage.low for spot in own.hotspots), default=0) for own in found]
        return max(*means.values(), float(np.mean(spots))), means["linear"]

    def expected(self, step: Step) -> float:
        """What the test rows should read at most. One reading is noisy, so neighbours count."""
        near = [step]
        if step.rung is not None:
            pair = [step._replace(rung=step.rung + side) for side in (-1, 1)]
            near += pair if self.cards.keys() >= {*pair} else []
        return max(own.expected(*self.readings(near, name)) for name, own in self.outlooks.items())

    def meets(self, step: Step) -> bool:
        return self.expected(step) <= self.limit

    def keeps_task(self, step: Step) -> bool:
        first, own = (_accuracy(self.card(one)) for one in (self.linear, step))
        return not own < first - TASK_COST

    def serves(self, step: Step) -> bool:
        return self.meets(step) and self.keeps_task(step)

    def search(self) -> None:
        """Find the mildest rung that meets the budget, or else the harshest that keeps the task."""

        def far_enough(rung: int) -> bool:
            return self.meets(Step("blur", rung)) or not self.keeps_task(Step("blur", rung))

        low, high = MILDEST - 1, HARSHEST
        while high - low > 1:
            middle = (low + high + 1) // 2
            low, high = (low, middle) if far_enough(middle) else (middle, high)
        # A lucky rung is found out by its neighbours.
        for rung in range(high, HARSHEST + 1):
            for near in range(max(rung - 1, MILDEST), min(rung + 1, HARSHEST) + 1):
                self.card(Step("blur", near))
            if far_enough(rung):
                break

    def best(self) -> Step:
        steps = [step for step in self.in_order() if self.keeps_task(step)]
        serving = [step for step in steps if self.meets(step)]
        # Those within the readings' noise of the least leaky are as good as it.
        noise = max(own.allowance for own in self.outlooks.values())
        least = min(map(self.expected, steps)) + noise / 2
        return (serving or [step for step in steps if self.expected(step) <= least])[0]

    def in_order(self) -> list[Step]:
        """From the one that keeps most."""
        return sorted(self.cards, key=lambda s: (s != self.linear, s.rung is None, s.rung or 0))

    def described(self, step: Step, chosen: Step) -> dict[str, Any]:
        card = self.cards[step]
        return {
            "method": step.method,
            "settings": step.settings,
            "chosen": step == chosen,
            "val_leakage": float(np.max(list(card.leakage.values()))),
            "expected_leakage": self.expected(step),
            "val_retained": card.retained,
            "val_accuracy": _accuracy(card),
            "val_wga": card.balanced_wga,
            "keeps_task": self.keeps_task(step),
        }


def _accuracy(card: Scorecard) -> float:
    return card.after["balanced"].accuracy.value if card.after else np.nan


def holds(judge: Judge, card: Scorecard) -> bool:
    """Whether the test rows had the power to overturn the budget, and did not."""
    return all(
        found.verdict in ("removed", "reduced")
        and found.obstacle in (None, "rows")
        and found.after.value < card.limit
        and judge.suffices(name, found.after.directions)
        for name, found in card.findings.items()
    )
