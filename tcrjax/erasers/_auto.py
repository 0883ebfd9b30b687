"""Climb from the mildest edit to the harshest, until the scorecard's attackers meet a budget."""

import statistics
from typing import Any, NamedTuple

import jax
import numpy as np

from tcrjax.core import settings_text
from tcrjax.evaluation import TEST, TRAIN, VAL, Dataset, Judge, Scorecard

from ._blur import Channels
from ._catalogue import Options
from ._cells import quantiser
from ._eraser import Eraser
from ._outlook import Outlook, allowance
from ._search import Progress
from ._secret_noise import as_secret
from ._white import whitened

MILDEST, HARSHEST = -5, 5  # rungs, whose strength doubles at each
BETWEEN = 4  # the steps from one rung to the next
USUAL_STEPS = 7
MOST_ATTACKED, MOST_FITTED = 4_000, 50_000  # rows, while choosing
TASK_COST = 0.03  # the accuracy that a candidate may lose beside LEACE given the task


class Step(NamedTuple):
    """One candidate. A `rung` places `blur` on its ladder."""

    method: str
    rung: float | None = None

    @property
    def settings(self) -> Options:
        return {} if self.rung is None else {"strength": float(f"{2.0**self.rung:.3g}")}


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
    chosen = ladder.best(has_cells=data.task is not None and data.task.classes is not None)
    progress("fitting the choice on train and validation rows", *ladder.steps(ending=True))
    eraser = _Maker(data.take(data.split != TEST), seed)(chosen)
    tried = tuple(ladder.described(step, chosen) for step in ladder.in_order())
    return Choice(eraser, chosen.method, chosen.settings, tried, ladder.serves(chosen))


class _Maker:
    """Fits any step on one set of rows, and does the work that they share once."""

    def __init__(self, rows: Dataset, seed: int) -> None:
        labels, units = (rows.task, rows.other_given, rows.weights), rows.units
        self.white = whitened("auto", rows.features, rows.concepts, *labels, units)
        self.seed, self.customised = seed, units is not None
        self.channels: Channels | None = None

    def __call__(self, step: Step) -> Eraser:
        if step.rung is None:
            return quantiser(self.white, 1) if step.method == "cells" else self.white.linear
        self.channels = self.channels or Channels(self.white, customised=self.customised)
        return self.channels.eraser(step.settings["strength"], as_secret(None))


class _Ladder:
    """The candidates tried so far, each with its scorecard on the validation rows."""

    def __init__(self, data: Dataset, limit: float, seed: int, progress: Progress) -> None:
        train = data.part(TRAIN).at_most(MOST_FITTED)
        self.make = _Maker(train, seed)
        self.limit, self.progress = limit, progress
        self.linear = Step("leace-given" if data.task or data.given else "leace")
        self.cards: dict[Step, Scorecard] = {}

        def judge(rows: Dataset, tested: np.ndarray) -> Judge:
            rows = rows.noting(split=np.where(tested, TEST, TRAIN))
            return Judge(rows, key=jax.random.key(seed), limit=limit)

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
                self.judge.independent_rows()[name],
                more,
                max(final[name] / max(first[name], 1), 1),
                allowance(here[name], there[name], limit),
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
            self.judge.redeal((self.judge.seed + 1_000_003) % 2**32)
        return self.cards[step]

    def alone(self, step: Step) -> float:
        findings = self.card(step).findings
        return max(own.expected(findings[name].after) for name, own in self.outlooks.items())

    def expected(self, step: Step) -> float:
        """What the test rows should read at most. One reading is noisy, so neighbours count."""
        if step.rung is None:
            return self.alone(step)
        if step.rung % 1:
            ends = [self.expected(Step("blur", step.rung // 1 + side)) for side in (0, 1)]
            return float(np.interp(step.rung % 1, [0, 1], ends))
        sides = (-1, 0, 1) if self.checked(step) else (0,)
        # Leakage falls about as a power of the strength, so the mean is geometric.
        return statistics.geometric_mean(self.alone(Step("blur", step.rung + n)) for n in sides)

    def meets(self, step: Step) -> bool:
        return self.expected(step) <= self.limit

    def keeps_task(self, step: Step) -> bool:
        first, own = (_accuracy(self.card(one)) for one in (self.linear, step))
        return not own < first - TASK_COST

    def serves(self, step: Step) -> bool:
        return self.keeps_task(step) and self.meets(step)

    def search(self) -> Step:
        """The mildest blur that meets the budget, or else one that loses the task, or the last."""

        def far_enough(rung: float) -> bool:
            for side in (0, -1, 1):
                self.card(Step("blur", rung + side))
            return self.meets(Step("blur", rung)) or not self.keeps_task(Step("blur", rung))

        rung = 0
        while rung < HARSHEST and not far_enough(rung):
            rung += 1
        while far_enough(rung) and rung > MILDEST and far_enough(rung - 1):
            rung -= 1
        below = range(BETWEEN - 1, 0, -1) if rung > MILDEST else ()
        between = (Step("blur", rung - count / BETWEEN) for count in below)
        return next(filter(self.meets, between), Step("blur", rung))

    def best(self, has_cells: bool) -> Step:
        if self.serves(self.linear):
            return self.linear
        if self.serves(found := self.search()):
            return found
        if has_cells and self.serves(Step("cells")):
            return Step("cells")
        # None serves, so of those within chance of the least leaky, this keeps most.
        steps = [step for step in self.in_order() if self.keeps_task(step) and self.checked(step)]
        noise = max(own.allowance for own in self.outlooks.values())
        least = min(map(self.expected, steps))
        return next(step for step in steps if self.expected(step) <= least + noise)

    def checked(self, step: Step) -> bool:
        """Whether it has the neighbours that would show a lucky reading, or needs none."""
        rung = step.rung
        return rung is None or all(Step("blur", rung + side) in self.cards for side in (-1, 1))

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
