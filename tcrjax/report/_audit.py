"""The tables, plots and report of `audit`."""

import dataclasses
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tcrjax.audit import Attack, Equivariance

from ._page import AFTER, BEFORE, INK, drawing, new_figure, render
from ._plain import fields
from ._scorecard import scorecard_parts
from ._tables import Grid

SMALLEST_DRAWN = 1e-16


def attack_summary(attack: Attack) -> dict[str, Any]:
    envelope = attack.envelope and fields(attack.envelope, "expected", "low", "high")
    figures = fields(attack, "auroc", "interval", "intact_auroc", "intact_interval", "verdict")
    return figures | fields(attack, "shared_rows", "shared_sources") | {"envelope": envelope}


def equivariance_summary(result: Equivariance) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(result) if field.name != "warnings"]
    return fields(result, "equivariant", "discrepancy", "control_passes", "auroc_change", *names)


def audit_page(summary: dict[str, Any]) -> str:
    result = summary["equivariance"]
    with drawing():
        return render(
            "audit.html",
            summary=summary,
            card=summary["scorecard"] and scorecard_parts(summary["scorecard"]),
            attack=attack_table(summary),
            attack_figure=attack_figure(summary["attack"]),
            changes=result and changes_table(result),
            coordinates_figure=result and coordinates_figure(result),
            metrics=_metrics_table(summary["count"]),
        )


def _attack_rows(attack: dict[str, Any]) -> dict[str, tuple[float, ...]]:
    rows = {
        "Without the eraser": (attack["intact_auroc"], *attack["intact_interval"]),
        "With the eraser": (attack["auroc"], *attack["interval"]),
    }
    if attack["envelope"]:
        figures = (attack["envelope"][name] for name in ("expected", "low", "high"))
        rows["From estimation error alone"] = tuple(figures)
    return rows


def attack_table(summary: dict[str, Any]) -> Grid:
    rows = [
        [name, f"{value:.3f}", f"{low:.3f} to {high:.3f}"]
        for name, (value, low, high) in _attack_rows(summary["attack"]).items()
    ]
    return Grid(["A fresh linear attacker", "AUROC", "95% range"], rows)


def changes_table(result: dict[str, Any]) -> Grid:
    def cells(index: int, condition: float) -> list[str]:
        worst = np.max(np.array(result["discrepancies"][index], float))
        changes = zip(result["auroc_change"][index], result["auroc_interval"][index], strict=True)
        shown = [
            "{:+.3f} ({:+.3f} to {:+.3f})".format(*np.round([change, *ends], 3) + 0.0)
            for change, ends in changes
        ]
        return [f"{condition:g}", f"{worst:.1e}", *shown[1:]]

    ranks = ["AUROC change" + f", rank {rank}" * (rank >= 0) for rank in result["ranks"][1:]]
    rows = [cells(*item) for item in enumerate(result["conditions"])]
    return Grid(["Condition number", "Discrepancy", *ranks], rows)


def _metrics_table(count: dict[str, Any]) -> Grid:
    rows = [
        [name, str(row["count"]), str(row["rank"]), "yes" if row["censored"] else "no"]
        for name, row in count["across_metrics"].items()
    ]
    return Grid(["Metric", "Count", "Directions changed", "Stopped at the limit"], rows)


def attack_figure(attack: dict[str, Any]) -> Figure:
    rows = _attack_rows(attack)
    values, lows, highs = np.array(list(rows.values())).T
    figure = new_figure(8, 2.1)
    axes = figure.subplots()
    if attack["envelope"]:
        axes.axvspan(lows[-1], highs[-1], color=BEFORE, alpha=0.25, linewidth=0)
    axes.axvline(0.5, color=INK, linewidth=1, linestyle=":")
    colours = [INK, AFTER, BEFORE][: len(rows)]
    axes.hlines(range(len(rows)), lows, highs, colors=colours, linewidth=2)
    axes.scatter(values, range(len(rows)), color=colours, zorder=3)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set(xlim=(min(lows.min(), 0.5) - 0.03, 1.01), ylim=(len(rows) - 0.5, -0.5))
    axes.set_xlabel("AUROC: 0.5 is guessing and 1 is perfect")
    return figure


def coordinates_figure(result: dict[str, Any]) -> Figure:
    figure = new_figure(9.5, 3.6)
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

    ranks, baseline = np.abs(result["ranks"]), np.array(result["baseline_auroc"])
    attacks.plot(ranks, baseline, "o-", color=INK, linewidth=4, alpha=0.3, label="Original")
    curves = zip(conditions, result["auroc"], result["auroc_interval"], strict=True)
    for condition, auroc, ends in curves:
        (line,) = attacks.plot(ranks, auroc, ".-", label=f"Condition {condition:g}")
        band = baseline[None] + np.array(ends).T
        attacks.fill_between(ranks, *band, color=line.get_color(), alpha=0.15, linewidth=0)
    attacks.set(xlabel="Rank erased", title="AUROC of a fresh attacker")
    attacks.xaxis.set_major_locator(MaxNLocator(integer=True))
    if min(result["ranks"]) < 0:
        attacks.set_xticks([0, 1], ["Unedited", "Erased"])
        attacks.set_xlabel("")
    figure.legend(loc="outside right center")
    return figure
