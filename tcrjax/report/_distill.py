"""The tables, pictures and report of `distill`."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from tcrjax.concepts import TCR
from tcrjax.core import Grid, percent

from ._page import as_png, drawing, new_figure, render
from ._topology import merge_tree_figure

TITLES = {
    "teacher": "Teacher",
    "student": "Student alone",
    "kd": "KD",
    "fitnet": "FitNet",
    "spkd": "SPKD",
    "topkd": "TopKD",
    "tcr": "TCR",
}
CONCEPTS_PER_COLUMN = 10
GAP = 2


@drawing()
def distill_page(summary: dict[str, Any], crops: np.ndarray, teacher: TCR) -> str:
    settings = [
        [name, ", ".join(map(str, np.atleast_1d(value))) or "the paper's"]
        for name, value in summary["settings"].items()
    ]
    return render(
        "distill.html",
        summary=summary,
        results=distill_table(summary),
        trade_off=_trade_off_figure(summary),
        gains=gains_table(summary),
        validation=_table(summary, summary["validation"]),
        crops=_crops_figure(crops),
        merge_tree=merge_tree_figure({"Teacher": teacher}, "R²"),
        settings=Grid(["Setting", "Value"], settings),
    )


@drawing()
def top_crops_png(crops: np.ndarray) -> bytes:
    return as_png(_crops_figure(crops))


def _title(row: dict[str, Any]) -> str:
    return TITLES[row["method"]] + (f", {row['concepts']} concepts" if row.get("concepts") else "")


def _figures(row: dict[str, Any]) -> list[str]:
    means = [row["top1"], *row["recoverability"].values()]
    spreads = row.get("top1_sd"), *map(row.get("recoverability_sd", {}).get, row["recoverability"])
    return [f"{row['beta']:g}" if row.get("beta") else "–"] + [
        percent(mean, "") + ("" if spread is None else f" ± {percent(spread, '')}")
        for mean, spread in zip(means, spreads, strict=True)
    ]


def _table(summary: dict[str, Any], rows: list[dict[str, Any]]) -> Grid:
    recovered = (f"Recoverability of {count}" for count in summary["settings"]["concepts"])
    cells = [
        [_title(row) + (" (chosen)" if row.get("chosen") else ""), *_figures(row)] for row in rows
    ]
    return Grid(["Method", "β", "Top-1", *recovered], cells)


def distill_table(summary: dict[str, Any]) -> Grid:
    return _table(summary, [summary["teacher"] | {"method": "teacher"}, *summary["table"]])


def gains_table(summary: dict[str, Any]) -> Grid:
    """Each TCR student's recoverability less the best baseline's, on every set of concepts."""
    counts = list(map(str, summary["settings"]["concepts"]))
    scored = [r for r in summary["table"] if None not in r["recoverability"].values()]
    baselines = [row["recoverability"] for row in scored if row["method"] != "tcr"]
    best = {k: max((own[k] for own in baselines), default=0) for k in counts}
    rows = [
        [str(r["concepts"]), *(f"{100 * (r['recoverability'][k] - best[k]):+.1f}" for k in counts)]
        for r in scored
        if r["method"] == "tcr" and baselines and len(counts) > 1
    ]
    return Grid(["Trained on", *(f"Scored on {count}" for count in counts)], rows)


def _trade_off_figure(summary: dict[str, Any]) -> Figure:
    count = str(summary["settings"]["concepts"][0])
    figure = new_figure(7.5, 4)
    axes = figure.subplots()
    for row, marker in zip(summary["table"], "osD^vP*Xh" * len(summary["table"]), strict=False):
        runs = [run for run in summary["runs"] if _title(run) == _title(row)]
        points = np.array([(run["top1"], run["recoverability"][count]) for run in runs], float)
        axes.plot(*100 * points.T, marker, label=_title(row))
    axes.set(xlabel="Top-1 (%)", ylabel=f"Recoverability of {count} concepts (%)")
    figure.legend(loc="outside right center")
    return figure


def _crops_figure(crops: np.ndarray) -> Figure:
    """A strip of crops for each concept, from an array of shape (k, count, h, w, 3)."""
    margins = (0, 0), (0, 0), (GAP, GAP), (GAP // 2, GAP // 2), (0, 0)
    tiles = np.pad(crops / 255, margins, constant_values=1).clip(0, 1)
    columns = -(-len(tiles) // CONCEPTS_PER_COLUMN)
    rows = -(-len(tiles) // columns)
    figure = new_figure(4.6 * min(columns, 2), 0.56 * rows / max(columns / 2, 1) + 0.2)
    for column, axes in enumerate(figure.subplots(1, columns, squeeze=False)[0]):
        numbers = range(len(tiles))[column * rows : (column + 1) * rows]
        axes.imshow(np.vstack([np.hstack(tiles[number]) for number in numbers]))
        axes.set(xticks=[], frame_on=False, anchor="N")
        axes.set_yticks((np.arange(len(numbers)) + 0.5) * tiles.shape[2], map(str, numbers))
        axes.tick_params(length=0)
    return figure
