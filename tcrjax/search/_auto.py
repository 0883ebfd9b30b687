"""Try edits from the mildest to the harshest, until the scorecard's attackers meet a budget."""

from typing import Any, NamedTuple

import jax
import numpy as np

from tcrjax.attackers import MOST_ROWS, Leakage
from tcrjax.core import Progress, settings_text
from tcrjax.datasets import TEST, TRAIN, VAL, Dataset
from tcrjax.erasers import (
    Eraser,
    Options,
    Secret,
    quantiser,
    whitened,
)
from tcrjax.judging import Head, Judge

from ._choose import Choice
from ._forecast import Reading, forecasts, goal, linear_residual

MILDEST, HARSHEST = -4, 9  # log strengths, to base 2
USUAL_STEPS = 6
MOST_FITTED, MOST_LEARNT, MOST_SCORED = 50_000, 6_000, 4_000  # rows, while choosing
MOST_DRAWS = 4
SCARCE = 0.7  # a train row's worth beside that of the mean row, under which a group is scarce
CROWDED = 0.05  # of the rows, that get nearly the noise of another source's row
NEARLY_ALL = 0.85  # of what LEACE retains, beyond which a milder edit is not worth its risk
AS_GOOD = 0.25  # of the goal, by which a candidate may be leakier than another
TASK_COST = 0.03  # the accuracy that a candidate may lose beside the best, and still keep the task

REDEALT = (
    "The train rows hold few of the scarcest groups, so the train and validation rows were dealt "
    "again: three quarters fitted the candidates, and the rest chose one."
)
COARSE = (
    "Different people have equal or nearly equal rows. Noise would not hide a row that an "
    "attacker has seen before, so only erasers that merge rows were tried."
)


class Step(NamedTuple):
    """One candidate."""

    method: str
    log_strength: int | None = None

    @property
    def settings(self) -> Options:
        return {} if self.log_strength is None else {"strength": 2**self.log_strength}


class Tried(NamedTuple):
    """A candidate, and what the validation rows showed of it."""

    eraser: Eraser
    leakage: dict[str, Leakage]
    heads: dict[str, Head]
    retained: float

    @property
    def accuracy(self) -> float:
        return self.heads["balanced"].accuracy.value if self.heads else np.nan


def meet_budget(
    data: Dataset, limit: float, seed: int, secret: Secret, progress: Progress
) -> Choice:
    """Fit on the train rows, and choose on the validation rows. Test rows are only counted."""
    search = _BudgetSearch(data, limit, seed, secret, progress)
    chosen = search.best()
    tried = tuple(search.described(step, chosen) for step in search.in_order())
    feasible = search.meets(chosen) and search.is_of_use(chosen)
    eraser = search.tried[chosen].eraser
    return Choice(eraser, chosen.method, chosen.settings, tried, feasible, tuple(search.notes))


class _BudgetSearch:
    """The candidates tried so far."""

    def __init__(
        self, data: Dataset, limit: float, seed: int, secret: Secret, progress: Progress
    ) -> None:
        self.secret, self.progress, self.random = secret, progress, np.random.default_rng(seed)
        self.tried: dict[Step, Tried] = {}
        self.notes: list[str] = []

        def judge(rows: Dataset, scored: Any = True) -> Judge:
            split = np.where(np.broadcast_to(scored, rows.split.shape), TEST, TRAIN)
            return Judge(rows.with_notes(split=split), key=jax.random.key(seed), limit=limit)

        rows = data.take(data.split != TEST)
        own, both = (judge(part).independent_rows() for part in (rows.part(TRAIN), rows))
        least = SCARCE * min(rows.counts()["train"], MOST_ROWS) / min(len(rows.split), MOST_ROWS)
        if any(own[name] < least * both[name] for name in own):
            rows = rows.with_notes(split=rows.draw(seed, (0.75, 0.25)))
            self.notes.append(REDEALT)
        train = rows.part(TRAIN).at_most(MOST_FITTED)
        uncounted = max(len(train.split) / MOST_ROWS, 1)
        self.fitting_rows = {
            n: uncounted * own for n, own in judge(train).independent_rows().items()
        }
        few = rows.at_most(MOST_LEARNT, MOST_SCORED)
        self.judge = judge(few, few.split == VAL)
        self.unedited = self.judge.heads()
        self.draws = int(np.clip(MOST_SCORED // max(few.counts()["val"], 1), 1, MOST_DRAWS))
        test = judge(data.part(TEST))
        here, there = self.judge.independent_rows(), test.independent_rows()
        self.precision = {
            name: (margin, 1 + there[name] / max(here[name], 1))
            for name, margin in self.judge.margins().items()
        }
        self.goals = {name: goal(limit, margin) for name, margin in test.margins().items()}

        labels, units = (train.task, train.other_given, train.weights), train.units
        self.whitened = whitened("auto", train.features, train.concepts, *labels, units)
        self.linear = Step("leace-given" if data.task or data.given else "leace")
        self.family: Channels | SmallCells = Channels(self.whitened, customised=units is not None)
        if not data.copies and (rows.is_coarse or self._is_crowded(train)):
            if not self.is_of_use(self.linear):
                self.whitened = whitened(
                    "auto", train.features, train.concepts, *labels, units, False
                )
            self.family = SmallCells(self.whitened, units is not None)
            self.notes.append(COARSE)

    def _is_crowded(self, train: Dataset) -> bool:
        """Whether rows lie so close that a noise which ignores rounding cannot tell them apart."""
        assert isinstance(self.family, Channels)
        rows = self.whitened.centred * self.family.frequencies
        if train.source is not None:
            rows = rows[np.unique(train.source, return_index=True)[1]]
        return bool((neighbour_distances(rows) < 1).mean() > CROWDED)

    def graded(self, log_strength: int) -> Step:
        return Step("blur" if isinstance(self.family, Channels) else "clusters", log_strength)

    def attempt(self, step: Step) -> Tried:
        if step not in self.tried:
            doing = f"trying {step.method} {settings_text(step.settings)}"
            self.progress(doing, len(self.tried), max(len(self.tried) + 1, USUAL_STEPS))
            eraser, *draws = self._erasers(step)
            edits = [np.asarray(own(self.judge.data.features)) for own in draws or [eraser]]
            side, retained = self.judge.estimate(edits)
            self.tried[step] = Tried(eraser, side.leakage, side.heads, retained)
        return self.tried[step]

    def _erasers(self, step: Step) -> list[Eraser]:
        """The candidate, and for a noisy one the same with other secrets, by which it is chosen.

        Several draws steady the reading, and the choice then says nothing of the real secret.
        """
        if step.log_strength is None:
            return [quantiser(self.whitened, 1) if step.method == "cells" else self.whitened.linear]
        if isinstance(self.family, SmallCells):
            return [self.family.eraser(float(step.settings["strength"]))]
        others = self.random.integers(2**32, size=(self.draws, 4), dtype=np.uint32)
        return self.family.erasers(float(step.settings["strength"]), [self.secret, *others])

    def expected(self, step: Step) -> dict[str, float]:
        """By concept, what attackers should read on new rows."""
        self.attempt(step)
        chain = [step]
        if step.log_strength is not None:
            chain = [own for own in self._graded() if own <= step]
        return {
            name: forecasts(
                [self._reading(own, name) for own in chain], self.goals[name], *self.precision[name]
            )[-1]
            for name in self.goals
        }

    def _reading(self, step: Step, name: str) -> Reading:
        tried = self.tried[step]
        found, settings = tried.leakage[name], tried.eraser.settings
        directions = float(
            settings.get("signal", settings.get("clusters", found.directions + 1) - 1)
        )
        continuous = self.judge.data.concepts[name].classes is None
        residual = linear_residual(directions, self.fitting_rows[name], continuous)
        return Reading(found, directions, residual)

    def excess(self, step: Step) -> float:
        """The largest of the concepts' expected leakages, as a multiple of its goal."""
        return max(own / max(self.goals[name], 1e-9) for name, own in self.expected(step).items())

    def is_allowed(self, step: Step) -> bool:
        """An edit that keeps a coarse table's rows apart leaks all to one who has seen each."""
        return step != self.linear or isinstance(self.family, Channels)

    def meets(self, step: Step) -> bool:
        return self.excess(step) <= 1 and self.is_allowed(step)

    def is_of_use(self, step: Step) -> bool:
        own = self.attempt(step)
        return self.judge.lost(self.unedited, own.heads, own.retained) is None

    def keeps_task(self, step: Step) -> bool:
        cost = np.max([own.accuracy for own in self.tried.values()]) - self.attempt(step).accuracy
        return self.is_of_use(step) and not cost > TASK_COST

    def try_strengths(self) -> None:
        """Try strengths until the mildest that meets the goal is among them, if any does."""

        def far_enough(level: int) -> bool:
            return self.meets(self.graded(level)) or not self.is_of_use(self.graded(level))

        level = 0
        while not far_enough(level) and level < HARSHEST and not self._only_task_is_left(level):
            level = min(level + (2 if self.excess(self.graded(level)) > 4 else 1), HARSHEST)
        most = self.attempt(self.linear).retained if self.is_of_use(self.linear) else 1
        while level > MILDEST and far_enough(level):
            if not self.attempt(self.graded(level)).retained < NEARLY_ALL * most:
                break
            level = max(level - (2 if self.excess(self.graded(level)) < 0.5 else 1), MILDEST)
        # A long stride may have passed over the answer.
        if not far_enough(level) and any(own > self.graded(level) for own in self._graded()):
            far_enough(level + 1)

    def _graded(self) -> list[Step]:
        return [step for step in self.in_order() if step.log_strength is not None]

    def _only_task_is_left(self, log_strength: int) -> bool:
        """Whether the task's own directions are all that is left, so that more would not help."""
        settings = self.attempt(self.graded(log_strength)).eraser.settings
        left = settings.get("rank", settings.get("clusters", 1) - 1)
        return int(left) <= self.whitened.task_axes.shape[1]

    def best(self) -> Step:
        nothing_left = not self.attempt(self.linear).retained and self.is_allowed(self.linear)
        if self.meets(self.linear) or nothing_left:
            return self.linear
        self.try_strengths()
        task = self.judge.data.task
        if task and task.classes and not any(map(self.keeps_task, filter(self.meets, self.tried))):
            self.attempt(Step("cells"))
        allowed = list(filter(self.is_allowed, self.in_order()))
        useful = list(filter(self.is_of_use, allowed)) or allowed
        steps = [step for step in useful if self.meets(step)]
        if not steps:
            # Of those that are about as good as the least leaky, the first keeps most.
            least = min(map(self.excess, useful))
            steps = [step for step in useful if self.excess(step) <= least + AS_GOOD]
        return next(filter(self.keeps_task, steps), steps[0])

    def in_order(self) -> list[Step]:
        """From the one that keeps most."""
        return sorted(
            self.tried, key=lambda s: (s != self.linear, s.log_strength is None, s[1] or 0)
        )

    def described(self, step: Step, chosen: Step) -> dict[str, Any]:
        tried = self.tried[step]
        return {
            "method": step.method,
            "settings": step.settings,
            "chosen": step == chosen,
            "val_leakage": float(np.max([own.value for own in tried.leakage.values()])),
            "expected_leakage": max(self.expected(step).values()),
            "meets_goal": self.meets(step),
            "val_retained": tried.retained,
            "val_accuracy": tried.accuracy,
            "val_wga": tried.heads["balanced"].wga.value if tried.heads else np.nan,
            "keeps_task": self.keeps_task(step),
        }
