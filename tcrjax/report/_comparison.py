"""The report of `compare`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from tcrjax.core import Grid, percent, settings_text
from tcrjax.erasers import comparison_table, verdicts_table

from ._erasure import groups_table
from ._page import BEFORE, INK, drawing, new_figure, render

MARKERS = "osD^vP*Xh"
TITLES = {
    "wga": "Worst-group accuracy",
    "cka": "CKA",
    "retained": "Retained",
    "leakage": "Linear leakage",
    "mlp_leakage": "MLP leakage",
    "fresh_nonlinear": "Strongest attacker's leakage",
}


@drawing()
def comparison_page(summary: dict[str, Any]) -> str:
    return render(
        "comparison.html",
        summary=summary,
        verdicts=verdicts_table(summary),
        results=comparison_table(summary),
        trade_off=_trade_off_figure(summary),
        frontier=frontier_figure(summary),
        groups=groups_table(summary, {"Unedited accuracy": summary["runs"][0]}),
        runs=_runs_table(summary),
    )


def _runs_table(summary: dict[str, Any]) -> Grid:
    def cells(run: dict[str, Any]) -> list[str]:
        if "error" in run:
            return [f"failed: {run['error']}", "–", "–", "–"]
        low, high = run["test"]["wga_interval"]
        return [
            settings_text(run["settings"]) or "–",
            {True: "yes", False: "no", None: "–"}[run["feasible"]],
            percent(run["wga"]),
            "–" if low is None else f"{100 * low:.0f} to {100 * high:.0f}",
        ]

    runs = sorted(summary["runs"][1:], key=lambda run: run["method"])
    header = ["Method", "Seed", "Chosen settings", "Feasible", "Worst group", "95% interval"]
    return Grid(header, [[run["method"], str(run["seed"]), *cells(run)] for run in runs])


def _styled_rows(summary: dict[str, Any]) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Each method that has results, with a marker that is hollow if a run missed the limit."""
    for index, row in enumerate(row for row in summary["table"] if row["runs"]):
        colour = f"C{(index - 1) % 10}" if index else INK
        style = {"color": colour, "marker": MARKERS[index % len(MARKERS)], "linestyle": ""}
        filled = row["feasible"] in (None, row["runs"])
        yield row, style | {"markerfacecolor": colour if filled else "white"}


def _panels(summary: dict[str, Any], pairs: list[tuple[str, str]]) -> Figure:
    """A panel for each pair of a leakage and a utility, with a point for each method."""
    figure = new_figure(9.5, 4)
    row_of_axes = figure.subplots(1, len(pairs), squeeze=False)[0]
    for axes, (leakage, utility) in zip(row_of_axes, pairs, strict=True):
        for row, style in _styled_rows(summary):
            point = 100 * np.array([row[leakage], row[utility], row[f"{utility}_sd"] or 0], float)
            axes.errorbar(*point, label=row["method"], **style)
        axes.set(xlabel=f"{TITLES[leakage]} (%)", ylabel=f"{TITLES[utility]} (%)")
        axes.set_xlim(min(axes.get_xlim()[0], -3), 100)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center")
    return figure


def _trade_off_figure(summary: dict[str, Any]) -> Figure:
    """Utility against the paper's leakages. Without a task, utility is similarity to the input."""
    utility = "wga" if summary["task"] else "cka"
    figure = _panels(summary, [("leakage", utility), ("mlp_leakage", utility)])
    linear = figure.axes[0]
    linear.axvline(100 * summary["leakage_limit"], color=BEFORE, linewidth=1, linestyle=":")
    for row, style in _styled_rows(summary) if summary["task"] else ():
        runs = [run for run in summary["runs"] if run["method"] == row["method"]]
        if curves := [run["curve"] for run in runs if "curve" in run]:
            points = 100 * np.array(curves, float).mean(axis=0)[:, 1:]
            linear.plot(*points.T, color=style["color"], alpha=0.5)
    return figure


def frontier_figure(summary: dict[str, Any]) -> Figure:
    """Leakage against what is kept, with a line through the methods that none beats."""
    kept = [name for name in ("wga", "retained") if summary["table"][0][name] is not None]
    figure = _panels(summary, [("fresh_nonlinear", utility) for utility in kept])
    for axes, utility in zip(figure.axes, kept, strict=True):
        points = [(row["fresh_nonlinear"], row[utility]) for row in summary["table"]]
        leakage, best = 100 * np.array(sorted(p for p in points if None not in p)).reshape(-1, 2).T
        axes.step(leakage, np.maximum.accumulate(best), where="post", color=BEFORE, zorder=0)
    return figure
