"""Find the edit that keeps most within a budget: by the screen first, and then by the panel.

The screen is cheap and precise, but sees only means and covariances. The panel sees more, but on
few rows only a large leak. So it attacks a milder candidate than the screen's choice. If it finds
no more than the screen did, that choice stands, and otherwise it judges each strength itself.
"""

import math
from typing import Any

import jax
import numpy as np

from tcrjax.attackers import MOST_ROWS, Leakage
from tcrjax.core import Progress, settings_text
from tcrjax.datasets import TEST, TRAIN, VAL, Dataset, known_rows
from tcrjax.erasers import Eraser, Secret, crowded_share
from tcrjax.judging import Head, Judge, without_outliers

from ._choose import Candidate, Choice, choose
from ._family import Family, Step, streamed_leace
from ._forecast import (
    HIGHEST_GOAL,
    LATER_GOAL,
    MORE_ROWS,
    PARTS,
    RESIDUAL_READ,
    Gaps,
    Reading,
    forecasts,
    goal,
    linear_residual,
    strongest,
)
from ._screen import Screen

MILDEST, HARSHEST, FINEST = -4, 9, 0.25  # log strengths, to base 2, and the screen's step in them
STRIDE = 2  # between the levels that the screen measures
USUAL_STEPS = 4
MOST_SCREENED, MOST_LEARNT, MOST_SCORED = 18_000, 6_000, 4_000  # rows, while choosing
MOST_DRAWS = 4
SCARCE, NARROW = 4000, 256  # independent rows and columns, under which the parts are drawn twice
LUCK = 1.3  # margins, which the best of five attackers seldom reads by chance
CROWDED = 0.05  # of the rows, that get nearly the noise of another source's row
NEARLY_ALL = 0.85  # of what LEACE retains, beyond which a milder edit is not worth its risk
AS_GOOD = 0.25  # of the goal, by which a candidate may be leakier than another
TASK_COST = 0.03  # the accuracy that a candidate may lose beside the best, and still keep the task

COARSE = (
    "Different people have equal or nearly equal rows. Noise would not hide a row that an "
    "attacker has seen before, so only erasers that merge rows were tried."
)


def meet_budget(
    data: Dataset,
    limit: float,
    seed: int,
    secret: Secret,
    progress: Progress,
    streamed: Dataset | None = None,
) -> Choice:
    """Choose by cross-fitting, and then fit on the train and validation rows together.

    Test rows are only counted. If `data` is a sample of `streamed`, then that fits LEACE.
    """
    search = _BudgetSearch(data, limit, seed, progress, streamed)
    search.explore()
    steps = sorted(search.costs, key=lambda step: (step.method == "cells", -search.costs[step][1]))
    choice = choose([search.candidate(step) for step in steps], AS_GOOD)
    (step,) = (step for step, own in zip(steps, choice.candidates, strict=True) if own["chosen"])
    return choice._replace(
        eraser=search.whole.eraser(step, secret),
        feasible=bool(choice.feasible) and search.is_of_use(step),
        notes=() if search.screen else (COARSE,),
    )


def _few(rows: Dataset) -> Dataset:
    many = len(rows.split) > MOST_SCREENED
    return rows.at_most(MOST_SCREENED * 3 // 4, MOST_SCREENED // 4) if many else rows


def _parts(rows: Dataset, seed: int, repeats: int) -> list[np.ndarray]:
    """The rows to hold out in turn, or the validation rows if those would take all of a label."""
    # The attackers' folds come from `seed` itself, and must be unrelated to these.
    draws = (rows.draw(seed + 1 + index, (1 / PARTS,) * PARTS) for index in range(repeats))
    parts = [drawn == index for drawn in draws for index in range(PARTS)]
    labels = *rows.concepts.values(), rows.task, rows.given
    known = [known_rows(own) for own in labels if own is not None]
    usable = all(own.any() and all(has[~own].any() for has in known) for own in parts)
    return parts if usable else [rows.split == VAL]


class _BudgetSearch:
    """What is known so far of each candidate, as two thirds of the rows fit it."""

    def __init__(
        self, data: Dataset, limit: float, seed: int, progress: Progress, streamed: Dataset | None
    ) -> None:
        self.limit, self.progress, self.random = limit, progress, np.random.default_rng(seed)
        self.erasers: dict[Step, Eraser] = {}
        self.costs: dict[Step, tuple[dict[str, Head], float]] = {}
        self.attacks: dict[Step, dict[str, Leakage]] = {}

        def judge(rows: Dataset, scored: Any = True) -> Judge:
            split = np.where(np.broadcast_to(scored, rows.split.shape), TEST, TRAIN)
            return Judge(rows.replace(split=split), key=jax.random.key(seed), limit=limit)

        test = judge(data.part(TEST).at_most(0, MOST_ROWS))
        self.test_rows = test.independent_rows()
        self.goals = {name: goal(limit, margin) for name, margin in test.margins().items()}
        del test
        rows = without_outliers(data.take(data.split != TEST))
        every = streamed and streamed.take(streamed.split != TEST)
        self.whole = Family(rows, first=streamed_leace(every) if every else None)
        count, rows = len((every or rows).split), _few(rows)
        screened = judge(rows)
        scarce = min(screened.independent_rows().values()) < SCARCE and rows.width <= NARROW
        parts = _parts(rows, seed, 2 if scarce and not rows.has_many_classes else 1)
        # A sample has more than their share of rare groups, so it would overstate this count.
        counted = judge(_few(every)) if every else screened
        self.fitting_rows = {
            name: own * count / len(counted.data.split)
            for name, own in counted.independent_rows().items()
        }
        few = rows.replace(split=parts[0] * VAL).at_most(MOST_LEARNT, MOST_SCORED)
        self.judge = judge(few, few.split == VAL)
        self.unedited = self.judge.costs(few.features)[0]
        self.draws = int(np.clip(MOST_SCORED // max(few.counts()["val"], 1), 1, MOST_DRAWS))
        self.linear = Step("leace-given" if data.task or data.given else "leace")

        self.screen: Screen | None = None
        one_each = np.unique(rows.places if rows.source is None else rows.source, return_index=True)
        crowded = (
            crowded_share(self.whole.white, rows.features[self.random.permutation(one_each[1])])
            > CROWDED
        )
        if data.copies or not (crowded or rows.is_coarse):
            self.screen = Screen(rows, parts, screened.trials, self.fitting_rows)
        self.family = self.screen.parts[0].family if self.screen else Family(rows.take(~parts[0]))
        if not (self.screen or self.is_of_use(self.linear)):
            self.whole = Family(without_outliers(data.take(data.split != TEST)), after_leace=False)
            self.family = Family(rows.take(~parts[0]), after_leace=False)
        self.by_panel = self.screen is None  # whether the panel must pass each candidate

    def explore(self) -> None:
        """Try candidates until the one that keeps most within the budget is among them."""
        self.cost(self.linear)
        first = Step("clusters", 0)
        if self.screen:
            best = self._screened(self.screen)
            first = Step("blur", 0 if best.level is None else math.ceil(best.level), best.drop)
            milder = (
                best if best.level is None else first._replace(level=math.floor(best.level) - 1)
            )
            self.by_panel = self._is_convicted(milder)
            if not self.cost(self.linear)[1]:
                return
        if self.by_panel:
            self._try_strengths(first)
        elif not self.is_of_use(best):
            while first.level > MILDEST and not self.is_of_use(first):  # type: ignore[operator]
                first = first._replace(level=first.level - 1)  # type: ignore[operator]
        task = self.judge.data.task
        if task and task.classes and not any(map(self.keeps_task, filter(self.meets, self.costs))):
            self.attack(Step("cells"))

    def _screened(self, screen: Screen) -> Step:
        """The best by the screen: an edit without noise if one passes, or the mildest noise."""
        trim = Step("trim", None, int(self.whole.spread[1]))
        noiseless = [self.linear, trim] if trim.drop else [self.linear]
        screen.measure(noiseless)
        for step in noiseless:
            if self.is_of_use(step) and self._screen_excess(screen.gaps(step)) <= 1:
                return step
        found = [self._mildest(screen, 0)]
        # If TRIM fails only by its sampling error, a little noise may do after it.
        rest = {target: own._replace(means=0) for target, own in screen.gaps(noiseless[-1]).items()}
        if trim.drop and self._screen_excess(rest) <= 1:
            found.append(self._mildest(screen, trim.drop))
        return max(found, key=lambda own: (self.is_of_use(own), self.meets(own), self.cost(own)[1]))

    def _mildest(self, screen: Screen, drop: int) -> Step:
        def excess(level: float) -> float:
            return self._screen_excess(self._gaps(Step("blur", level, drop)))

        low, high, task = 0, STRIDE, self.whole.white.task_axes.shape[1]
        screen.measure([Step("blur", level, drop) for level in (low, high)])
        while excess(high) > 1 and high < HARSHEST:
            if screen.directions[Step("blur", high, drop)] <= task:
                break
            high += STRIDE
        while excess(low) <= 1 and low > MILDEST:
            low -= STRIDE
        levels = np.arange(low, high + FINEST, FINEST).tolist()
        excesses = np.array([excess(level) for level in levels])
        bar = 1 if excesses.min() <= 1 else excesses.min() + AS_GOOD
        return Step("blur", levels[int((excesses <= bar).argmax())], drop)

    def _gaps(self, step: Step) -> dict[Any, Gaps]:
        if self.screen is None or step.method == "cells":
            return {}
        levels: Any = [own.level for own in self.screen.ladder(step.drop)]
        if step.level is not None and not (levels and levels[0] <= step.level <= levels[-1]):
            self.screen.measure([step])
        return self.screen.gaps(step)

    def _screen_excess(self, gaps: dict[Any, Gaps]) -> float:
        """The larger of what the test rows' attackers and later ones read, each over its goal."""
        found = [0.0]
        for (name, _), own in gaps.items():
            test, fitting = self.test_rows[name], self.fitting_rows[name]
            found.append(own.leakage(test, fitting) / (self.goals[name] + 1e-9))
            later = own.leakage(MORE_ROWS * min(test + fitting, 2 * MOST_ROWS))
            found.append(later / (LATER_GOAL * self.limit + 1e-9))
        return max(found)

    def _is_convicted(self, step: Step) -> bool:
        """Whether the panel reads more of a candidate than its means and covariances explain."""
        gaps, read = self._gaps(step), self.attack(step)
        rows, margins = self.judge.independent_rows(), self.judge.margins()
        more = (1 - 1 / PARTS) ** -0.5  # since the attacked candidate was fitted on fewer rows
        for name, found in read.items():
            own = [gap for (of, _), gap in gaps.items() if of == name]
            likely = more * max((gap.leakage(rows[name], 2 * rows[name]) for gap in own), default=0)
            likely = max(likely, RESIDUAL_READ * self._reading(step, name).residual)
            most = more * max((gap.leakage(np.inf) for gap in own), default=0)
            if strongest(found) > max(likely + max(LUCK * margins[name], 0.2 * self.limit), most):
                return True
        return False

    def _try_strengths(self, first: Step) -> None:
        """Attack strengths until the mildest that meets the goal is among them, if any does."""

        def at(level: Any) -> Step:
            self.attack(step := first._replace(level=level))
            return step

        def far_enough(level: int) -> bool:
            return self.meets(at(level)) or not self.is_of_use(at(level))

        def only_task_is_left(level: int) -> bool:
            settings = self.erasers[at(level)].settings
            left = settings.get("rank", settings.get("clusters", 1) - 1)
            return int(left) <= self.family.white.task_axes.shape[1]

        level: Any = first.level
        while not far_enough(level) and level < HARSHEST and not only_task_is_left(level):
            level = min(level + (2 if self.excess(at(level)) > 4 else 1), HARSHEST)
        most = self.cost(self.linear)[1] if self.is_of_use(self.linear) else 1
        while level > MILDEST and far_enough(level) and self.cost(at(level))[1] < NEARLY_ALL * most:
            level = max(level - (2 if self.excess(at(level)) < 0.5 else 1), MILDEST)
        # A long stride may have passed over the answer.
        if not far_enough(level) and any(own.level > level for own in self._attacked(first)):  # type: ignore[operator]
            far_enough(level + 1)

    def _attacked(self, like: Step) -> list[Step]:
        return sorted(own for own in self.attacks if own[::2] == like[::2])

    def _edit(self, step: Step) -> np.ndarray:
        """Any noise has a secret of its own, so the choice says nothing of the real one."""
        secret = self.random.integers(2**32, size=4, dtype=np.uint32)
        self.erasers[step] = self.family.eraser(step, secret)
        return np.asarray(self.erasers[step](self.judge.data.features))

    def cost(self, step: Step) -> tuple[dict[str, Head], float]:
        """The task's classifiers after a candidate, and the share that it retains."""
        if step not in self.costs:
            doing = f"trying {step.method} {settings_text(step.settings)}"
            self.progress(doing, len(self.costs), max(len(self.costs) + 1, USUAL_STEPS))
            self.costs[step] = self.judge.costs(self._edit(step))
        return self.costs[step]

    def attack(self, step: Step) -> dict[str, Leakage]:
        if step not in self.attacks:
            self.cost(step)
            draws = [np.asarray(self.erasers[step](self.judge.data.features))]
            draws += [self._edit(step) for _ in range(self.draws - 1) if step.method == "blur"]
            self.attacks[step] = self.judge.attack(draws)
        return self.attacks[step]

    def _panel_forecasts(self, step: Step) -> dict[str, float]:
        """By concept, what the panel should read on new rows, by it and the milder strengths."""
        if step not in self.attacks or not (self.by_panel or step.method == "cells"):
            return {}
        chain = [own for own in self._attacked(step) if own == step or own < step]
        rows, found = self.judge.independent_rows(), {}
        for name, margin in self.judge.margins().items():
            readings = [self._reading(own, name) for own in chain]
            more = 1 + self.test_rows[name] / max(rows[name], 1)
            found[name] = forecasts(readings, self._panel_goal(name), margin, more)[-1]
        return found

    def _panel_goal(self, name: str) -> float:
        """The panel cannot tell what more rows would read, so it leaves more room for that."""
        return min(self.goals[name], HIGHEST_GOAL * self.limit) + 1e-9

    def _reading(self, step: Step, name: str) -> Reading:
        found, settings = self.attacks[step][name], self.erasers[step].settings
        left = settings.get("signal", settings.get("clusters", found.directions + 1) - 1)
        continuous = self.judge.data.concepts[name].classes is None
        residual = linear_residual(float(left), self.fitting_rows[name], continuous)
        return Reading(found, float(left), residual)

    def excess(self, step: Step) -> float:
        """The largest of the concepts' expected leakages, as a multiple of its goal."""
        # On a coarse table this also bars LEACE, which leaks all to one who has seen each row.
        if self.by_panel and step not in self.attacks:
            return np.inf
        panel = [own / self._panel_goal(n) for n, own in self._panel_forecasts(step).items()]
        return max([self._screen_excess(self._gaps(step)), *panel])

    def meets(self, step: Step) -> bool:
        return self.excess(step) <= 1

    def is_of_use(self, step: Step) -> bool:
        return self.judge.lost(self.unedited, *self.cost(step)) is None

    def _accuracy(self, step: Step) -> float:
        heads = self.cost(step)[0]
        return heads["balanced"].accuracy.value if heads else np.nan

    def keeps_task(self, step: Step) -> bool:
        lost = np.max(list(map(self._accuracy, self.costs))) - self._accuracy(step)
        return self.is_of_use(step) and not lost > TASK_COST

    def candidate(self, step: Step) -> Candidate:
        (heads, retained), gaps = self.costs[step], self._gaps(step)
        screened = [
            own.leakage(self.test_rows[n], self.fitting_rows[n]) for (n, _), own in gaps.items()
        ]
        if self.by_panel and step not in self.attacks:
            screened = []  # the panel has shown that the screen misses part of this leak
        read = [own.value for own in self.attacks.get(step, {}).values()]
        figures = {
            "val_leakage": max(read, default=np.nan),
            "expected_leakage": max(
                [*screened, *self._panel_forecasts(step).values()], default=np.nan
            ),
            "meets_goal": self.meets(step),
            "val_retained": retained,
            "val_accuracy": self._accuracy(step),
            "val_wga": heads["balanced"].wga.value if heads else np.nan,
            "keeps_task": self.keeps_task(step),
        }
        useful = [own for own in self.costs if self.excess(own) < np.inf and self.is_of_use(own)]
        shortfall = self.excess(step) - 1 if step in useful or not useful else np.inf
        merit = self.keeps_task(step), step.method in (self.linear.method, "trim")
        return Candidate(self.erasers[step], step.method, step.settings, shortfall, merit, figures)
