"""Results for the features of many seeds and settings, as one table."""

import copy
import itertools
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import scipy

from tcrjax.attackers import Estimate
from tcrjax.core import Grid, Shown, as_array, percent, require_concrete

from ._judge import Judge
from ._scorecard import Scorecard

Axes = dict[str, tuple[Any, ...]]

SEED_AXES = "seed", "seeds"
FORWARDED = {"leakage", "verdicts", "met", "accuracy", "wga", "balanced_wga", "retained", "tpr_gap"}
FORWARDED |= {"neighbours", "mixing", "recall"}
TITLES = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "wga": "Worst group",
    "balanced_wga": "Balanced worst group",
    "retained": "Retained",
}
PRINTED = 2  # figures beside the leakages


class Stack(Shown):
    """The result of `scorecard` or `evaluate` with `stack=`. It plots leakage against the task.

    Index it for one member. The members' `leakage`, `verdicts`, `accuracy`, `wga` and so on are
    its attributes too, as arrays of its `shape`.

    Attributes:
        axes: for each leading axis by name, the value at each position.
        members: a `Scorecard` or an `Evaluation` for each position, in row-major order.
        figures: the columns of `to_frame` by name, as arrays of its `shape`.
        limit: the leakage that "removed" allows, if the members are scorecards.

    >>> seeds = np.stack([features, features**2])
    >>> found = tcr.evaluation.evaluate(seeds, concept, task=task, split=split, stack="seed")
    >>> found.accuracy.shape, bool(found[1].accuracy == found.accuracy[1])
    ((2,), True)
    """

    axes: Axes
    members: tuple[Any, ...]
    figures: dict[str, np.ndarray]
    limit: float | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.axes)

    @property
    def warnings(self) -> tuple[str, ...]:
        texts = (text for one in self.members for text in getattr(one, "warnings", ()))
        failed = sum(bool(getattr(one, "status", 0)) for one in self.members)
        status = [f"The `status` of {failed} of the members is not OK."] if failed else []
        return (*dict.fromkeys(texts), *status)

    def __getitem__(self, at: int | tuple[int, ...]) -> Any:
        try:
            index = np.arange(len(self.members)).reshape(self.shape)[at]
        except IndexError:
            raise IndexError(f"There is no position {at} in a stack of {self.axes}.") from None
        if np.ndim(index):
            raise ValueError(f"Give one position for each of the axes {list(self.axes)}.")
        return self.members[int(index)]

    def __getattr__(self, name: str) -> Any:
        if name not in FORWARDED:
            raise AttributeError(f"A `Stack` has no {name!r}. Index it for one member's.")
        return _stacked([getattr(one, name) for one in self.members], self.shape)

    def means(self) -> dict[str, Estimate]:
        """For each numeric figure and each setting, the mean over seeds and its 95% interval.

        It is Student's interval, for other seeds on the same rows, and NaN if there is one seed.
        """
        found = {}
        for name, values in self.figures.items():
            if values.dtype.kind == "f":
                table = by_setting(self.axes, values)
                mean, seeds, half = table.mean(axis=1), table.shape[1], np.nan
                if seeds > 1:
                    half = scipy.stats.t.ppf(0.975, seeds - 1) * scipy.stats.sem(table, axis=1)
                found[name] = Estimate(mean, mean - half, mean + half)
        return found

    def to_frame(self) -> Any:
        """A pandas data frame with a row for each member: its settings, and its figures."""
        import pandas as pd

        places = pd.DataFrame(itertools.product(*self.axes.values()), columns=list(self.axes))
        return places.join(pd.DataFrame({n: own.ravel() for n, own in self.figures.items()}))

    def _shown(self) -> tuple[list[str], list[str]]:
        """The names of the leakages, and of the most telling of the other figures."""
        known = [name for name in TITLES if np.isfinite(self.figures.get(name, np.nan)).any()]
        others = [name for name in known if f"balanced_{name}" not in known]
        return [name for name in self.figures if name.startswith("leakage")], others[:PRINTED]

    def _text(self) -> list[str | Grid]:
        means, (leakages, others), columns = self.means(), self._shown(), {}
        kind = "Linear leakage" if self.limit is None else "Leakage"
        for name in (*leakages, *others):
            title = TITLES.get(name) or kind + name.removeprefix("leakage").replace("/", " of ", 1)
            columns[title] = [_cell(*own) for own in zip(*means[name], strict=True)]
        seeds = len(self.members) // len(settings(self.axes))
        if "met" in self.figures:
            counts = by_setting(self.axes, self.figures["met"]).sum(axis=1)
            columns["Met"] = [f"{count} of {seeds}" for count in counts]
        names = list(map(setting_text, settings(self.axes)))
        rows = [list(row) for row in zip(names, *columns.values(), strict=True)]
        heading = f"Means of {seeds} seeds, with 95% intervals" if seeds > 1 else "One run each"
        lines: list[str | Grid] = [heading, Grid(["", *columns], rows)]
        if "met" in self.figures:
            lines.append(
                f"The column Met counts runs that are removed at a limit of {percent(self.limit)},"
                " and still of use."
            )
        return lines


def _cell(mean: float, low: float, high: float) -> str:
    text = percent(None if np.isnan(mean) else mean)
    return text if np.isnan(low) else f"{text} ± {percent(high - mean, '')}"


def _stacked(values: Sequence[Any], shape: tuple[int, ...]) -> Any:
    if isinstance(values[0], dict):
        found = copy.copy(values[0])  # which may also answer to a Series' name
        found.update({name: _stacked([one[name] for one in values], shape) for name in found})
        return found
    return np.reshape([np.nan if own is None else own for own in values], shape)


def shape_of(axes: Axes) -> tuple[int, ...]:
    return tuple(map(len, axes.values()))


def settings(axes: Axes) -> list[dict[str, Any]]:
    """Each combination of values on the axes that are not seeds."""
    others = {name: values for name, values in axes.items() if name not in SEED_AXES}
    return [dict(zip(others, own, strict=True)) for own in itertools.product(*others.values())]


def setting_text(setting: dict[str, Any]) -> str:
    cells = (
        f"{n} {own:g}" if isinstance(own, float) else f"{n} {own}" for n, own in setting.items()
    )
    return ", ".join(cells) or "All"


def by_setting(axes: Axes, values: np.ndarray) -> np.ndarray:
    """An array of the stack's shape, with a row for each of its `settings`."""
    order = np.argsort([name in SEED_AXES for name in axes], kind="stable")
    return values.transpose(order).reshape(len(settings(axes)), -1)


def as_stack(features: Any, stack: Any, name: str) -> tuple[Any, Axes]:
    """The features as one array, and the leading axes that `stack` names."""
    require_concrete("stack=", features)
    features = as_array(features)
    if not isinstance(stack, Mapping):
        stack = dict.fromkeys(np.ravel(stack).tolist())
    if (
        not stack
        or not all(isinstance(own, str) for own in stack)
        or features.ndim < len(stack) + 2
    ):
        raise ValueError(
            f"`stack` must name the axes of `{name}` that come before its rows, as in "
            f"`stack={{'seed': 8, 'weight': [0, 1]}}`, but is {list(stack)} for {features.shape}."
        )
    axes = {}
    for (axis, values), size in zip(stack.items(), features.shape, strict=False):
        if values is None or isinstance(values, numbers.Integral):
            values = range(size if values is None else int(values))
        listed = np.asarray(values)
        if listed.shape != (size,) or not size:
            raise ValueError(
                f"`stack` gives {axis!r} {listed.size} values, but that axis of `{name}`, whose "
                f"shape is {features.shape}, has {size}. List the axes in order, with a value for "
                "each position."
            )
        # Through text, a float32 0.3 stays 0.3.
        exact = listed.astype(str).astype(float) if listed.dtype.kind == "f" else listed
        axes[axis] = tuple(exact.tolist())
    return features, axes


def originals(original: Any, edited: Any, axes: Axes) -> tuple[list[Any], np.ndarray]:
    """The distinct originals, and which is each member's. One with no stack axes serves all."""
    shape, own = shape_of(axes), np.shape(original)[: len(axes)]
    if np.ndim(original) != edited.ndim:
        return [original], np.zeros(shape, int)
    if any(size not in (1, full) for size, full in zip(own, shape, strict=True)):
        raise ValueError(
            f"`original` has the leading axes {own}, but the stack has {shape}. Pass it once "
            "as (rows, width), or with the same leading axes."
        )
    distinct = [as_array(original)[at] for at in np.ndindex(own)]
    return distinct, np.broadcast_to(np.arange(len(distinct)).reshape(own), shape)


def gathered(
    axes: Axes,
    members: Sequence[Any],
    figures_of: Callable[[Any], dict[str, Any]],
    limit: float | None = None,
) -> Stack:
    figures = _stacked(list(map(figures_of, members)), shape_of(axes))
    return Stack(axes, tuple(members), figures, limit)


def concept_columns(figure: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """A column for each concept, which is named only if there are several."""
    return {f"{figure}/{name}" if len(values) > 1 else figure: own for name, own in values.items()}


def with_judges(
    original: Any, edited: Any, axes: Axes, judge_of: Callable[[Any], Judge]
) -> Iterator[tuple[Judge, np.ndarray]]:
    """Each member's judge and rows. Members with one original share all that is measured of it."""
    distinct, which = originals(original, edited, axes)
    judges, places = list(map(judge_of, distinct)), list(np.ndindex(which.shape))
    for at in places:  # so that a diverged seed is named before any attacker runs
        judges[which[at]].data.like(edited[at], f"edited{list(at)}")
    return ((judges[which[at]], edited[at]) for at in places)


def scorecards(axes: Axes, cards: Sequence[Scorecard]) -> Stack:
    def figures_of(card: Scorecard) -> dict[str, Any]:
        balanced = card.after["balanced"].balanced_accuracy.value if card.after else np.nan
        return {
            **concept_columns("leakage", card.leakage),
            **concept_columns("verdict", card.verdicts),
            "met": card.met,
            "accuracy": card.accuracy,
            "balanced_accuracy": balanced,
            "wga": card.wga,
            "balanced_wga": card.balanced_wga,
            "retained": card.retained,
        }

    return gathered(axes, cards, figures_of, cards[0].limit)
