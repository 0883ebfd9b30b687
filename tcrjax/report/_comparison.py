"""The report of `compare`."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from tcrjax.erasers import comparison_table, verdicts_table

from ._page import BEFORE, INK, drawing, new_figure, render

MARKERS = "osD^vP*Xh"
TITLES = {"wga": "Worst-group accuracy", "retained": "Retained"}


@drawing()
def comparison_page(summary: dict[str, Any]) -> str:
    return render(
        "comparison.html",
        summary=summary,
        verdicts=verdicts_table(summary),
        results=comparison_table(summary),
        frontier=frontier_figure(summary),
    )


def frontier_figure(summary: dict[str, Any]) -> Figure:
    """Leakage against what is kept, with a line through the methods that none beats.

    A method's marker is hollow if one of its runs missed the limit on linear leakage.
    """
    rows = [row for row in summary["table"] if row["runs"]]
    kept = [name for name in TITLES if rows[0][name] is not None]
    figure = new_figure(9.5, 4)
    for axes, utility in zip(figure.subplots(1, len(kept), squeeze=False)[0], kept, strict=True):
        points = [(row["fresh_nonlinear"], row[utility]) for row in rows]
        for index, (row, point) in enumerate(zip(rows, points, strict=True)):
            colour = f"C{(index - 1) % 10}" if index else INK
            axes.errorbar(
                *100 * np.array([*point, row[f"{utility}_sd"] or 0], float),
                fmt=MARKERS[index % len(MARKERS)],
                color=colour,
                markerfacecolor=colour if row["feasible"] in (None, row["runs"]) else "white",
                label=row["method"],
            )
        axes.set(xlabel="Strongest attacker's leakage (%)", ylabel=f"{TITLES[utility]} (%)")
        axes.set_xlim(min(axes.get_xlim()[0], -3), 100)
        leakage, best = 100 * np.array(sorted(p for p in points if None not in p)).reshape(-1, 2).T
        axes.step(leakage, np.maximum.accumulate(best), where="post", color=BEFORE, zorder=0)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center")
    return figure
