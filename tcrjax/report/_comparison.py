"""The report of `compare`."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ._page import BEFORE, INK, drawing, new_figure, render
from ._tables import Grid, comparison_table, groups_table, percent, settings_text

MARKERS = "osD^vP*Xh"


def comparison_page(summary: dict[str, Any]) -> str:
    with drawing():
        return render(
            "comparison.html",
            summary=summary,
            results=comparison_table(summary),
            trade_off=_trade_off_figure(summary),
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
            "yes" if run["feasible"] else "no",
            percent(run["wga"]),
            "–" if low is None else f"{100 * low:.0f} to {100 * high:.0f}",
        ]

    runs = sorted(summary["runs"][1:], key=lambda run: run["method"])
    header = ["Method", "Seed", "Chosen settings", "Feasible", "Worst group", "95% interval"]
    return Grid(header, [[run["method"], str(run["seed"]), *cells(run)] for run in runs])


def _trade_off_figure(summary: dict[str, Any]) -> Figure:
    """Utility against each kind of leakage. Without a task, utility is similarity to the input."""
    utility, title = ("wga", "Worst-group accuracy") if summary["task"] else ("cka", "CKA")
    figure = new_figure(9.5, 4.4)
    linear, nonlinear = figure.subplots(1, 2, sharey=True)
    linear.axvline(100 * summary["leakage_limit"], color=BEFORE, linewidth=1, linestyle=":")
    for index, row in enumerate(row for row in summary["table"] if row["runs"]):
        colour = f"C{(index - 1) % 10}" if index else INK
        filled = row["feasible"] in (None, row["runs"])
        style: Any = {"color": colour, "marker": MARKERS[index % len(MARKERS)], "linestyle": ""}
        style["markerfacecolor"] = colour if filled else "white"
        for axes, name in ((linear, "leakage"), (nonlinear, "mlp_leakage")):
            x, y, spread = 100 * np.array(
                [row[name], row[utility], row[f"{utility}_sd"] or 0], float
            )
            axes.errorbar(x, y, spread, label=row["method"] if axes is linear else None, **style)
        curves = [
            r["curve"] for r in summary["runs"] if r["method"] == row["method"] and "curve" in r
        ]
        if curves and summary["task"]:
            linear.plot(
                *100 * np.array(curves, float).mean(axis=0)[:, 1:].T, color=colour, alpha=0.5
            )
    linear.set(xlabel="Linear leakage (%)", ylabel=f"{title} (%)")
    nonlinear.set(xlabel="MLP leakage (%)")
    for axes in (linear, nonlinear):
        axes.set_xlim(min(axes.get_xlim()[0], -3), 100)
    figure.legend(loc="outside right center")
    return figure
