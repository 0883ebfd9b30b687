"""The verdict, tables, plots and report of `erase`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from tcrjax.concepts import BCE, TCR
from tcrjax.core import Grid, percent, settings_text
from tcrjax.wording import ranged

from ._page import AFTER, BEFORE, INK, drawing, label, new_figure, render
from ._scorecard import caveats, scorecard_parts
from ._topology import diagram_figure, merge_tree_figure

MOST_GROUPS_DRAWN = 16
ALIGNMENT = {
    "val_mixing": "Mixing",
    "val_neighbours": "Neighbours kept",
    "val_recall": "Recall of pairs",
    "val_apart": "Private clusters kept apart",
}


def erasure_verdict(summary: dict[str, Any]) -> list[str]:
    """The headlines of `erase`, and then what else its reader must know."""
    lines = list(summary["headlines"])
    if summary["scorecard"]["aligned"]:
        return lines
    if summary["feasible"] is False and not summary["auto"]:
        lines.append(
            f"No setting brought linear leakage under {summary['leakage_limit']:.0%} on both train "
            "and validation rows, so the one with the least leakage was kept."
        )
    return lines + caveats(summary)


@drawing()
def erasure_page(
    summary: dict[str, Any], stages: Mapping[str, TCR], history: Any, scatter: Any = None
) -> str:
    return render(
        "alignment.html" if summary["scorecard"]["aligned"] else "erasure.html",
        summary=summary,
        settings=settings_text(summary["settings"]),
        candidates=_candidates_table(summary),
        frontier=budget_figure(summary) if summary["auto"] else None,
        card=scorecard_parts(summary["scorecard"], scatter),
        paper=_paper_parts(summary, stages) if stages else None,
        training=None if history is None else series_figure(history, "Step", "Objective"),
    )


def _paper_parts(summary: dict[str, Any], stages: Mapping[str, TCR]) -> dict[str, Any]:
    unit = "nats" if isinstance(next(iter(stages.values())).score, BCE) else "adjusted R²"
    return {
        "figures": _protocol_table(summary),
        "groups": groups_table(summary, {"Before": summary["before"], "After": summary["after"]}),
        "group_accuracy": _groups_before_and_after(summary) if summary["task"] else None,
        "diagram": diagram_figure(stages, unit),
        "merge_tree": merge_tree_figure(stages, unit),
    }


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
    axes.plot(read, kept, "o", color=BEFORE, label="Attacked while choosing")
    axes.plot(allowed, kept, "o-", color=AFTER, label="Expected on new rows")
    axes.plot(allowed[chosen], kept[chosen], "o", c=INK, ms=14, mfc="none", label="Chosen")
    axes.plot(*final, "*", color=INK, markersize=12, label="Chosen, on test rows")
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


def _with_interval(metrics: dict[str, Any], name: str) -> str:
    low, high = metrics[f"{name}_interval"]
    estimate = {"value": metrics[name], "low": low, "high": high}
    return percent(metrics[name]) if low is None else ranged(estimate)


def _protocol_table(summary: dict[str, Any]) -> Grid:
    def column(card: dict[str, Any]) -> dict[str, str]:
        test = card["test"]
        each = test["leakages"] if len(test["leakages"]) > 1 else {}
        return {
            "The paper's WGA": _with_interval(test, "wga"),
            "Accuracy": _with_interval(test, "accuracy"),
            "Majority baseline": percent(summary["scorecard"]["majority"]),
            "True-positive-rate gap": percent(card["tpr_gap"]),
            "Linear leakage, train rows": percent(card["train"]["leakage"]),
            "Linear leakage, validation rows": percent(card["val"]["leakage"]),
            "Linear leakage": _with_interval(test, "leakage"),
            **{f"Linear leakage of {name}": percent(value) for name, value in each.items()},
            "Linear leakage given the task": percent(card["conditional_leakage"]),
            "MLP leakage": percent(card["mlp_leakage"]),
            "Similarity to the input (CKA)": percent(card["cka"]),
        }

    before, after = column(summary["before"]), column(summary["after"])
    rows = [
        [name, before[name], after[name]] for name in before if {before[name], after[name]} != {"–"}
    ]
    return Grid(["On test rows (95% interval)", "Before", "After"], rows)


def groups_table(summary: dict[str, Any], cards: dict[str, dict[str, Any]]) -> Grid:
    """Each group's rows by split, and its test accuracy in each of the named scorecards."""
    first = next(iter(cards.values()))
    shown = cards if summary["task"] else {}
    rows = [
        [group["name"]]
        + [str(first[split]["groups"][index]["count"]) for split in ("train", "val", "test")]
        + [percent(card["test"]["groups"][index]["accuracy"]) for card in shown.values()]
        for index, group in enumerate(first["test"]["groups"])
    ]
    title = " / ".join(filter(None, [summary["task"], *summary["concepts"]]))
    return Grid([f"Group ({title})", "Train rows", "Validation rows", "Test rows", *shown], rows)


def _why_not(tried: dict[str, Any]) -> str:
    if not tried.get("meets_goal", True):
        return " (not shown to be safe)"
    return "" if tried.get("keeps_task", True) else " (costs too much)"


def _candidates_table(summary: dict[str, Any]) -> Grid:
    titles = {"train_leakage": "Train leakage", "val_leakage": "Val. leakage"}
    titles |= {"val_accuracy": "Val. accuracy", "val_wga": "Val. WGA"}
    if summary["auto"]:
        titles = {"val_leakage": "Attacked leakage", "expected_leakage": "Expected leakage"}
        titles |= {"val_retained": "Retained", "val_accuracy": "Accuracy", "val_wga": "Worst group"}
    if summary["scorecard"]["aligned"]:
        titles = ALIGNMENT
    known = {name for own in summary["candidates"] for name in own if own[name] is not None}
    titles, rows = {name: title for name, title in titles.items() if name in known}, []
    for tried in summary["candidates"]:
        name = ": ".join(filter(None, [tried["method"], settings_text(tried["settings"])]))
        figures = [percent(tried[column]) for column in titles]
        remark = " (chosen)" if tried["chosen"] else _why_not(tried)
        rows.append([name + remark, *figures])
    return Grid(["Settings", *titles.values()], rows)
