"""The reports of `erase` and `describe`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from tcrjax.concepts import BCE, TCR

from ._page import AFTER, BEFORE, INK, drawing, label, new_figure, render
from ._scorecard import scorecard_parts
from ._tables import (
    before_and_after,
    candidates_table,
    description_table,
    groups_table,
    settings_text,
)
from ._topology import diagram_figure, merge_tree_figure

MOST_GROUPS_DRAWN = 16


def erasure_page(summary: dict[str, Any], stages: Mapping[str, TCR], history: Any) -> str:
    cards = {"Before": summary["before"], "After": summary["after"]}
    unit = "nats" if isinstance(next(iter(stages.values())).score, BCE) else "adjusted R²"
    with drawing():
        return render(
            "erasure.html",
            summary=summary,
            settings=settings_text(summary["settings"]),
            figures=before_and_after(summary),
            groups=groups_table(summary, cards),
            candidates=candidates_table(summary),
            card=scorecard_parts(summary["scorecard"]),
            group_accuracy=_groups_before_and_after(summary) if summary["task"] else None,
            diagram=diagram_figure(stages, unit),
            merge_tree=merge_tree_figure(stages, unit),
            training=None if history is None else training_figure(np.asarray(history)),
        )


def description_page(summary: dict[str, Any], described: TCR) -> str:
    with drawing():
        return render(
            "description.html",
            summary=summary,
            scores=description_table(summary),
            diagram=diagram_figure({"": described}, summary["unit"]),
            merge_tree=merge_tree_figure({"": described}, summary["unit"]),
        )


def _bars(names: list[str], values: Any, intervals: Any, axis_label: str) -> Figure:
    """`values` holds fractions by name, in one row, or in a row before and a row after."""
    sides = [("Before", BEFORE), ("After", AFTER)][-len(values) :]
    figure = new_figure(8, 1.1 + 0.5 * len(names))
    axes = figure.subplots()
    values = 100 * np.array(values, float)
    ends = 100 * np.array(intervals, float)
    for side, (title, colour) in enumerate(sides):
        rows = np.arange(len(names)) + 0.38 * (side - (len(sides) - 1) / 2)
        axes.barh(rows, values[side], 0.36, color=colour, label=title)
        axes.hlines(rows, *ends[side].T, color=INK, linewidth=1)
        for row, value, (_, high) in zip(rows, values[side], ends[side], strict=True):
            text = "no rows" if np.isnan(value) else str(round(value))
            axes.text(np.fmax(high, 0) + 1, row, text, va="center")
    axes.set_yticks(range(len(names)), names)
    least = np.nanmin(ends, initial=0)
    axes.set(xlim=(least, 106), ylim=(len(names) - 0.5, -0.5), xlabel=axis_label)
    if len(sides) > 1:
        figure.legend(loc="outside upper right", ncols=2)
    return figure


def _groups_before_and_after(summary: dict[str, Any]) -> Figure:
    sides = [summary[side]["test"]["groups"] for side in ("before", "after")]
    return group_figure(
        [f"{label(group['name'])}  (n = {group['count']})" for group in sides[0]],
        [[group["accuracy"] for group in side] for side in sides],
        [[group["interval"] for group in side] for side in sides],
    )


def group_figure(names: list[str], accuracy: Any, intervals: Any) -> Figure:
    """Bars of test accuracy, for the groups that are worst in its last row."""
    accuracy, intervals = np.array(accuracy, float), np.array(intervals, float)
    drawn = np.sort(np.argsort(accuracy[-1])[:MOST_GROUPS_DRAWN])
    which = f" of the {len(drawn)} worst groups" if len(drawn) < len(names) else ""
    return _bars(
        [names[index] for index in drawn],
        accuracy[:, drawn],
        intervals[:, drawn],
        f"Test accuracy{which} (%), with 95% intervals",
    )


def training_figure(history: np.ndarray) -> Figure:
    figure = new_figure(8, 2.6)
    axes = figure.subplots()
    axes.plot(np.arange(1, len(history) + 1), history, color=AFTER)
    axes.set(xlabel="Step", ylabel="Objective")
    return figure
