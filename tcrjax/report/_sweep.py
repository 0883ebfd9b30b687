"""The table, verdict and report of `sweep`."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ._page import AFTER, BEFORE, drawing, new_figure, render
from ._tables import Grid, percent

AXES = {"shear": "Shear", "random": "Condition number", "matrices": "Matrix"}


def sweep_page(summary: dict[str, Any]) -> str:
    with drawing():
        return render(
            "sweep.html", summary=summary, counts=sweep_table(summary), figure=sweep_figure(summary)
        )


def sweep_table(summary: dict[str, Any]) -> Grid:
    def cells(index: int, shear: float) -> list[str]:
        counts, ranks, censored, r2 = (
            np.array(summary[name][index], float)
            for name in ("counts", "ranks", "censored", "r2_after_first_edit")
        )
        return [
            f"{shear:g}",
            f"{counts.mean():.2f}",
            f"{counts.min():.0f} to {counts.max():.0f}",
            percent(censored.mean()),
            f"{ranks.mean():.2f}",
            f"{r2.mean():.3f}",
        ]

    header = [AXES[summary["maps"]], "Mean count", "Range", "Censored", "Mean rank", "R² after one"]
    return Grid(header, [cells(*item) for item in enumerate(summary["shears"])])


def sweep_verdict(summary: dict[str, Any]) -> list[str]:
    counts, censored = np.array(summary["counts"]), np.array(summary["censored"])
    means, noun = counts.mean(axis=1), AXES[summary["maps"]].lower()
    changed = int((counts != counts[:1]).any(axis=0).sum())
    if len(counts) == 1:
        lines = [f"The mean count is {means[0]:.2f}. Give several --shears to see if it changes."]
    elif censored.all():
        lines = ["No run stopped by itself, so nothing can be compared. Try --set max_steps=100."]
    elif changed:
        low, high = (summary["shears"][index] for index in (means.argmin(), means.argmax()))
        lines = [
            f"The count depends on the coordinates: it changed with the {noun} for {changed} of "
            f"{summary['seeds']} seeds, and its mean runs from {means.min():.2f} at {low:g} to "
            f"{means.max():.2f} at {high:g}. These maps lose no information, so the count "
            "describes the procedure and is not a dimension of the concept."
        ]
    else:
        lines = [
            f"No {noun} changed the count for any seed; its mean is {means[0]:.2f}. It still "
            "depends on the procedure, and is not a dimension of the concept."
        ]
    if (counts == 0).any():
        lines.append(
            f"In {(counts == 0).sum()} runs even the first probe failed. The concept may be weak, "
            "or the probe unsuited to these features: try --procedure covariance."
        )
    if censored.any():
        lines.append(
            f"{censored.sum()} of {censored.size} runs reached the limit of {counts.max()} steps, "
            "so their counts are lower bounds."
        )
    if summary["departures"]:
        lines.append(f"Why this count can change: {'; '.join(summary['departures'])}.")
    return lines


def sweep_figure(summary: dict[str, Any]) -> Figure:
    order = np.argsort(summary["shears"])
    shears = np.array(summary["shears"], float)[order]
    figure = new_figure(9.5, 3.6)
    panels = {"counts": "Erasure count", "r2_after_first_edit": "Held-out R² after the first edit"}
    for axes, (name, title) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        values = np.array(summary[name], float)[order]
        ends = values.min(axis=1), values.max(axis=1)
        axes.fill_between(shears, *ends, color=BEFORE, alpha=0.35, linewidth=0, label="Range")
        axes.plot(shears, values.mean(axis=1), ".-", color=AFTER, label="Mean over seeds")
        axes.set(xlabel=AXES[summary["maps"]], title=title)
        axes.set_xscale("log" if summary["maps"] == "random" else "linear")
        if summary["maps"] == "random":
            axes.xaxis.set_major_formatter("{x:g}")
    counts = figure.axes[0]
    counts.set_ylim(0, np.max(summary["counts"]) + 0.5)
    counts.yaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(*counts.get_legend_handles_labels(), loc="outside upper right", ncols=2)
    return figure
