"""The reports of `erase` and `describe`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from tcrjax.concepts import BCE, TCR
from tcrjax.core import settings_text

from ._page import AFTER, BEFORE, INK, drawing, label, new_figure, render
from ._scorecard import scorecard_parts
from ._tables import before_and_after, candidates_table, description_table, groups_table
from ._topology import diagram_figure, merge_tree_figure

MOST_GROUPS_DRAWN = 16


@drawing()
def erasure_page(summary: dict[str, Any], stages: Mapping[str, TCR], history: Any) -> str:
    return render(
        "erasure.html",
        summary=summary,
        settings=settings_text(summary["settings"]),
        candidates=candidates_table(summary),
        frontier=budget_figure(summary) if summary["auto"] else None,
        card=scorecard_parts(summary["scorecard"]),
        paper=_paper_parts(summary, stages) if stages else None,
        training=None if history is None else series_figure(history, "Step", "Objective"),
    )


def _paper_parts(summary: dict[str, Any], stages: Mapping[str, TCR]) -> dict[str, Any]:
    unit = "nats" if isinstance(next(iter(stages.values())).score, BCE) else "adjusted R²"
    return {
        "figures": before_and_after(summary),
        "groups": groups_table(summary, {"Before": summary["before"], "After": summary["after"]}),
        "group_accuracy": _groups_before_and_after(summary) if summary["task"] else None,
        "diagram": diagram_figure(stages, unit),
        "merge_tree": merge_tree_figure(stages, unit),
    }


@drawing()
def description_page(summary: dict[str, Any], described: TCR) -> str:
    return render(
        "description.html",
        summary=summary,
        scores=description_table(summary),
        diagram=diagram_figure({"": described}, summary["unit"]),
        merge_tree=merge_tree_figure({"": described}, summary["unit"]),
    )


def budget_figure(summary: dict[str, Any], panel: Any = None) -> Figure:
    """What each candidate of `auto` leaks and keeps, with the budget and the choice marked."""
    tried, card = summary["candidates"], summary["scorecard"]
    read, allowed, kept = (
        100 * np.array([own[name] for own in tried], float)
        for name in ("val_leakage", "expected_leakage", "val_retained")
    )
    chosen = [own["chosen"] for own in tried]
    tested = [found["after"]["value"] for found in card["findings"].values()]
    final = 100 * np.array(tested, float).max(), 100 * np.array(card["retained"], float)
    figure = new_figure(8, 3.6, panel)
    axes = figure.subplots()
    axes.axvline(100 * card["limit"], color=INK, linewidth=1, linestyle=":", label="The budget")
    axes.plot(read, kept, "o", color=BEFORE, label="Read on validation rows")
    axes.plot(allowed, kept, "o-", color=AFTER, label="Expected on new rows")
    axes.plot(allowed[chosen], kept[chosen], "o", c=INK, ms=14, mfc="none", label="The choice")
    axes.plot(*final, "*", color=INK, markersize=12, label="The choice, on test rows")
    axes.set(xlabel="Strongest attacker's leakage (%)", ylabel="Variance retained (%)")
    axes.set(xlim=(-2, None), ylim=(-3, 103))
    figure.legend(loc="outside right center")
    return figure


def group_figure(names: list[str], accuracy: Any, intervals: Any, panel: Any = None) -> Figure:
    """Bars for the worst groups, from one row of test accuracy, or a row before and one after."""
    values, ends = 100 * np.array(accuracy, float), 100 * np.array(intervals, float)
    drawn = np.sort(np.argsort(values[-1])[:MOST_GROUPS_DRAWN])
    which = f" of the {len(drawn)} worst groups" if len(drawn) < len(names) else ""
    names, values, ends = [names[index] for index in drawn], values[:, drawn], ends[:, drawn]
    sides = [("Before", BEFORE), ("After", AFTER)][-len(values) :]
    figure = new_figure(8, 1.1 + 0.5 * len(names), panel)
    axes = figure.subplots()
    for side, (title, colour) in enumerate(sides):
        rows = np.arange(len(names)) + 0.38 * (side - (len(sides) - 1) / 2)
        axes.barh(rows, values[side], 0.36, color=colour, label=title)
        axes.hlines(rows, *ends[side].T, color=INK, linewidth=1)
        for row, value, (_, high) in zip(rows, values[side], ends[side], strict=True):
            text = "no rows" if np.isnan(value) else str(round(value))
            axes.text(np.fmax(high, 0) + 1, row, text, va="center")
    axes.set_yticks(range(len(names)), names)
    axes.set(xlim=(np.nanmin(ends, initial=0), 106), ylim=(len(names) - 0.5, -0.5))
    axes.set_xlabel(f"Test accuracy{which} (%), with 95% intervals")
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


def series_figure(values: Any, step: str, title: str, panel: Any = None, first: int = 1) -> Figure:
    """One value for each step, with markers if the steps are few enough to tell apart."""
    figure = new_figure(8, 2.6, panel)
    axes = figure.subplots()
    axes.plot(first + np.arange(len(values)), values, "o-" if len(values) < 20 else "-", c=AFTER)
    axes.set(xlabel=step, ylabel=title)
    axes.locator_params("x", integer=True, min_n_ticks=1)
    return figure
