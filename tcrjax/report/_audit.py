"""The verdicts, tables, plots and reports of `audit` and `sweep`."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from tcrjax.audit import (
    AXES,
    attack_rows,
    attack_table,
    changes_table,
    coordinates_verdict,
    sweep_table,
)
from tcrjax.core import Grid

from ._page import AFTER, BEFORE, INK, drawing, new_figure, render
from ._scorecard import caveats, scorecard_parts

SMALLEST_DRAWN = 1e-16


@drawing()
def audit_page(summary: dict[str, Any]) -> str:
    result = summary["equivariance"]
    return render(
        "audit.html",
        summary=summary,
        card=scorecard_parts(summary["scorecard"]),
        attack=attack_table(summary),
        attack_figure=auroc_figure(attack_rows(summary["attack"])),
        changes=result and changes_table(result),
        coordinates_figure=result and coordinates_figure(result),
        metrics=_metrics_table(summary["count"]),
    )


def _metrics_table(count: dict[str, Any]) -> Grid:
    rows = [
        [name, str(row["count"]), str(row["rank"]), "yes" if row["censored"] else "no"]
        for name, row in count["across_metrics"].items()
    ]
    return Grid(["Metric", "Count", "Directions changed", "Stopped at the limit"], rows)


def auroc_figure(rows: dict[str, Any], panel: Any = None) -> Figure:
    """Each AUROC with its range. A third is an envelope, which is drawn behind the others."""
    values, lows, highs = np.array(list(rows.values())).T
    figure = new_figure(8, 2.1, panel)
    axes = figure.subplots()
    if len(rows) > 2:
        axes.axvspan(lows[-1], highs[-1], color=BEFORE, alpha=0.25, linewidth=0)
    axes.axvline(0.5, color=INK, linewidth=1, linestyle=":")
    colours = [INK, AFTER, BEFORE][: len(rows)]
    axes.hlines(range(len(rows)), lows, highs, colors=colours, linewidth=2)
    axes.scatter(values, range(len(rows)), color=colours, zorder=3)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set(xlim=(min(lows.min(), 0.5) - 0.03, 1.01), ylim=(len(rows) - 0.5, -0.5))
    axes.set_xlabel("AUROC: 0.5 is guessing and 1 is perfect")
    return figure


def coordinates_figure(result: dict[str, Any], panel: Any = None) -> Figure:
    figure = new_figure(9.5, 3.6, panel)
    edits, attacks = figure.subplots(1, 2)
    conditions = np.array(result["conditions"])
    discrepancies = np.maximum(np.array(result["discrepancies"], float), SMALLEST_DRAWN)
    edits.loglog(conditions, discrepancies, "o", color=AFTER, alpha=0.6)
    edits.axhline(result["tolerance"], color=INK, linewidth=1, linestyle=":")
    edits.set(
        xlabel="Condition number", title="Discrepancy of the edit", ylim=(SMALLEST_DRAWN / 5, 20)
    )
    edits.xaxis.set_major_formatter("{x:g}")
    edits.yaxis.set_major_formatter("{x:.0e}")

    ranks, baseline = np.abs(result["depths"]), np.array(result["baseline_auroc"])
    attacks.plot(ranks, baseline, "o-", color=INK, linewidth=4, alpha=0.3, label="Original")
    curves = zip(conditions, result["auroc"], result["auroc_interval"], strict=True)
    for condition, auroc, ends in curves:
        (line,) = attacks.plot(ranks, auroc, ".-", label=f"Condition {condition:g}")
        band = baseline[None] + np.array(ends).T
        attacks.fill_between(ranks, *band, color=line.get_color(), alpha=0.15, linewidth=0)
    attacks.set(xlabel="Rank erased", title="AUROC of a fresh attacker")
    attacks.locator_params("x", integer=True)
    if min(result["depths"]) < 0:
        attacks.set_xticks([0, 1], ["Unedited", "Erased"])
        attacks.set_xlabel("")
    figure.legend(loc="outside right center")
    return figure


@drawing()
def sweep_page(summary: dict[str, Any]) -> str:
    return render(
        "sweep.html", summary=summary, counts=sweep_table(summary), figure=sweep_figure(summary)
    )


def sweep_figure(summary: dict[str, Any], panel: Any = None) -> Figure:
    order = np.argsort(summary["shears"])
    shears = np.array(summary["shears"], float)[order]
    figure = new_figure(9.5, 3.6, panel)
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
    counts.locator_params("y", integer=True)
    figure.legend(*counts.get_legend_handles_labels(), loc="outside upper right", ncols=2)
    return figure


def audit_verdict(summary: dict[str, Any]) -> list[str]:
    concept = " and ".join(repr(name) for name in summary["concepts"])
    lines = [_linear(summary["attack"], concept), *summary["headlines"]]
    if summary["equivariance"]:
        lines.append(coordinates_verdict(summary["equivariance"], summary["eraser"]))
    return [*lines, _directions(summary), *caveats(summary)]


def _linear(attack: dict[str, Any], concept: str) -> str:
    measured = (
        f"a new linear probe scores {attack['auroc']:.2f} on {concept}, against "
        f"{attack['intact_auroc']:.2f} without the eraser (AUROC: 0.5 is guessing, 1 is perfect)."
    )
    if attack["shared_rows"] or attack["shared_sources"]:
        measured += " Treat this with care, since the rows are not all fresh: see the warnings."
    if attack["intact_interval"][0] <= 0.5:
        return f"Little to erase: {measured} Even the unedited score may be chance."
    if attack["envelope"] is None:
        return f"Not judged: {measured} That means little until the eraser's rows are known."
    usual = "{low:.2f} to {high:.2f}".format(**attack["envelope"])
    if attack["verdict"] == "above":
        return (
            f"Still there: {measured} Estimation error would explain only {usual}, so the eraser "
            "misses part of the concept, or these rows differ from those that fitted it."
        )
    verdict = (
        f"Erased as far as the rows allow, for a linear probe: {measured} A correct linear eraser "
        f"fitted on as many rows leaves {usual}, so this is no evidence that it missed a direction."
    )
    if attack["interval"][0] > 0.5:
        verdict += " What is left can still be exploited. Fitting on more rows would reduce it."
    return verdict


def _directions(summary: dict[str, Any]) -> str:
    count, rank = summary["count"], summary["dimensions"]["cross_covariance_rank"]

    def steps(row: dict[str, Any]) -> str:
        return f"{row['count']} or more" if row["censored"] else str(row["count"])

    rows = sorted(count["across_metrics"].values(), key=lambda row: (row["count"], row["censored"]))
    others = (
        f"from {steps(rows[0])} to {steps(rows[-1])}" if count["depends_on_metric"] else "the same"
    )
    found = {0: "no linear direction", 1: "at least 1 linear direction"}.get(
        rank, f"at least {rank} linear directions"
    )
    return (
        f"The rows show {found} of the concept. Repeated erasure with the {count['procedure']!r} "
        f"procedure counts {steps(count)}, and other metrics give {others}. "
        "Such a count describes a procedure; do not report it as the concept's dimension."
    )


def sweep_verdict(summary: dict[str, Any]) -> list[str]:
    counts, censored = np.array(summary["counts"]), np.array(summary["censored"])
    means, noun = counts.mean(axis=1), AXES[summary["maps"]].lower()
    changed = int((counts != counts[:1]).any(axis=0).sum())
    if len(counts) == 1:
        lines = [f"The mean count is {means[0]:.2f}. Give several --shears to see if it changes."]
    elif censored.all():
        lines = [
            "Every run hit the step limit, so no counts can be compared. Try --set max_steps=100."
        ]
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
