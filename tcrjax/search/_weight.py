"""Choose among networks that were trained with several weights, and judge the choice."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import PRNGKeyArray

from tcrjax.core import Grid, Shown, percent
from tcrjax.datasets import TEST, TRAIN, VAL, as_limit, check_keywords
from tcrjax.evaluation import best_within
from tcrjax.judging import (
    Head,
    Judge,
    Stack,
    as_stack,
    by_setting,
    concept_columns,
    gathered,
    scorecards,
    setting_text,
    settings,
    with_judges,
)
from tcrjax.wording import next_step, titled_summary

MORE_WEIGHT = "try a larger weight, or a narrower layer"
AS_GOOD = 0.1  # of the budget, by which a setting that misses it may be leakier than another


class _Reading(NamedTuple):
    """One run on the validation rows. `worst` is the most that any concept or class leaks."""

    leakage: dict[str, float]
    worst: float
    of_use: bool
    balanced_accuracy: float
    balanced_wga: float
    retained: float

    def figures(self) -> dict[str, Any]:
        others = self._asdict()
        return concept_columns("leakage", others.pop("leakage")) | others


class ChosenWeight(Shown):
    """The result of `choose_weight`. It plots the validation rows' frontier.

    Attributes:
        setting: the chosen value on each axis but the seeds, such as `{"weight": 1.0}`.
        index: takes the chosen runs from the stack, as in `edited[index]`, or from its parameters.
        feasible: whether validation rows led it to expect that the budget would be met.
        validation: the figures of every run, on the validation rows.
        scorecards: those of the chosen runs, on the test rows, which had no part in the choice.

    >>> runs = np.stack([features, features[:, [1, 1, 2, 3]]])
    >>> found = tcr.choose_weight(features, runs, concept, task=task, split=split, stack="run")
    >>> found.setting, runs[found.index].shape
    ({'run': 1}, (200, 4))
    """

    setting: dict[str, Any]
    index: tuple[Any, ...]
    feasible: bool
    validation: Stack
    scorecards: Stack

    @property
    def met(self) -> bool:
        """Whether every seed's verdicts are "removed", with features that are still of use."""
        return bool(self.scorecards.met.all())

    def _text(self) -> list[str | Grid]:
        budget = f"the budget of {percent(self.scorecards.limit)}"
        why = f"the most useful within {budget}" if self.feasible else f"as none met {budget}"
        missed = [card for card in self.scorecards.members if not card.met]
        verdict = "On the test rows, the budget is MET by every run."
        if missed:
            step = next_step(titled_summary(missed[0]), lambda *_: MORE_WEIGHT)
            verdict = f"On the test rows, the budget is NOT MET. Next, {step}."
        return [
            f"Chose {setting_text(self.setting)}, {why} on the validation rows.",
            verdict,
            *("", "On the validation rows", *self.validation._text()),
            *("", "On the test rows", *self.scorecards._text()),
            *(f"Warning: {text}" for text in self.scorecards.warnings),
        ]

    def _drawn(self) -> Stack:
        return self.validation


def choose_weight(
    original: Any,
    edited: Any,
    concept: Any,
    *,
    split: Any,
    stack: Any,
    max_leakage: float = 0.1,
    key: PRNGKeyArray | None = None,
    **labels: Any,
) -> ChosenWeight:
    """Choose the setting that serves the task best within a budget of leakage, and judge it.

    The choice sees only train and validation rows, and means over seeds. It leaves room for the
    test rows' interval. If no setting is within the budget, one of the least leaky is chosen.

    Args:
        original: the network's inputs, or its features when trained without the penalty.
        edited, stack: the features of every run, and the names of their leading axes, as for
            `scorecard`. Every axis but "seed" is chosen on.
        concept: one concept or several.
        split: "train", "val" or "test" for each row. Only the first may have trained the networks.
        max_leakage: the budget, which is the scorecards' `limit`.
        key: the source of randomness. By default, that of seed 0.
        labels: `task`, `given`, `source`, `weights` and `copies`, as for `scorecard`. Without a
            task, the setting that retains most of `original` is best.

    >>> runs = np.stack([features, features[:, [1, 1, 2, 3]]])
    >>> weights = {"weight": [0, 1]}
    >>> tcr.choose_weight(features, runs, concept, task=task, split=split, stack=weights).setting
    {'weight': 1}
    """
    check_keywords(choose_weight, labels)
    edited, axes = as_stack(edited, stack, "edited")
    how: Any = {"key": key, "limit": as_limit(max_leakage, "max_leakage")}
    runs = list(
        with_judges(
            original, edited, axes, lambda own: Judge(own, concept, split=split, **how, **labels)
        )
    )
    first = runs[0][0]
    if first.data.split is None or not {TRAIN, VAL} <= {*first.data.split.tolist()}:
        raise ValueError(
            "`split` needs 'train' rows, and 'val' rows to choose on. Hold some rows out of "
            "training, and mark them 'val'."
        )
    seen, validators = first.data.split != TEST, {}
    for judge in {judge for judge, _ in runs}:
        data = judge.data.take(seen)
        own = Judge(data.replace(split=np.where(data.split == VAL, TEST, TRAIN)), **how)
        validators[judge] = own, own.costs(data.features)[0]
    readings = [
        _reading(*validators[judge], judge.data.like(rows, "edited")[seen]) for judge, rows in runs
    ]
    validation = gathered(axes, readings, _Reading.figures, max_leakage)

    def mean(name: str) -> np.ndarray:
        return by_setting(axes, validation.figures[name]).mean(axis=1)

    goal = max(max_leakage - max(first.margins().values()), max_leakage / 2)
    shortfalls = np.where(mean("of_use") < 1, np.inf, mean("worst") - goal)
    merits = np.nan_to_num(mean("retained" if first.data.task is None else "balanced_accuracy"))
    best, feasible = best_within(shortfalls.tolist(), merits.tolist(), AS_GOOD * max_leakage)
    places = by_setting(axes, np.arange(len(runs)).reshape(validation.shape))[best]
    at = zip(axes, np.unravel_index(places[0], validation.shape), strict=True)
    setting = settings(axes)[best]
    index = tuple(int(place) if name in setting else slice(None) for name, place in at)
    kept = {name: (setting[name],) if name in setting else own for name, own in axes.items()}
    cards = [runs[place][0].scorecard(runs[place][1]) for place in places]
    return ChosenWeight(setting, index, feasible, validation, scorecards(kept, cards))


def _reading(judge: Judge, unedited: dict[str, Head], rows: np.ndarray) -> _Reading:
    read, (heads, retained) = judge.attack([rows]), judge.costs(rows)
    head, leakage = heads.get("balanced"), {n: own.value for n, own in read.items()}
    spots = [spot.leakage.low for own in read.values() for spot in own.hotspots]
    return _Reading(
        leakage,
        float(np.max([*leakage.values(), *spots])),
        judge.lost(unedited, heads, retained) is None,
        head.balanced_accuracy.value if head else np.nan,
        head.wga.value if head else np.nan,
        retained,
    )
