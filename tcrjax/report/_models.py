"""The pictures and pages of a trace through a model, and of what scrubbing it did."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from tcrjax.core import Grid
from tcrjax.models import TITLES, Trace, effects_table, layers_table, trace_table

from ._page import AFTER, BEFORE, INK, drawing, label, new_figure, render
from ._scorecard import scorecard_parts
from ._topology import merge_tree_figure

MOST_LINES, MOST_TICKS = 10, 16
MEASURES = {"loss": "Loss (nats)", "kl": "KL divergence (nats)", "change": "Change of the output"}


def _short(sites: Sequence[str]) -> list[str]:
    """Without the modules that all of their paths start with."""
    paths = [site.split(".") for site in sites]
    columns = zip(*paths, strict=False)
    shared = len(list(itertools.takewhile(lambda parts: len(set(parts)) == 1, columns)))
    return [label(".".join(path[max(shared - 1, 0) :])) for path in paths]


def _along_sites(axes: Any, sites: Sequence[str]) -> None:
    every = -(-len(sites) // MOST_TICKS)
    axes.set_xticks(range(len(sites))[::every], _short(sites)[::every], rotation=40, ha="right")


def trace_figure(summary: dict[str, Any], panel: Any = None) -> Figure:
    """The strongest concepts' scores along the sites, and what the closest pairs share."""
    names, sites, scores = summary["concepts"], summary["sites"], np.array(summary["scores"])
    strongest = sorted(np.argsort(-scores.max(axis=0))[:MOST_LINES])
    shared, pairs = np.array(summary["interactions"]), list(itertools.combinations(strongest, 2))
    figure = new_figure(9 if pairs else 6, 3.6, panel)
    row = figure.subplots(1, 1 + bool(pairs), squeeze=False)[0]
    for index in strongest:
        (line,) = row[0].plot(scores[:, index], "-o", markersize=3, label=label(names[index]))
        if born := summary["born"][names[index]]:
            at = sites.index(born)
            row[0].plot(at, scores[at, index], "o", ms=10, mfc="none", color=line.get_color())
    row[0].set(title="How well each concept is read (○ born)", ylabel="R²")
    for i, j in sorted(pairs, key=lambda pair: -shared[:, pair[0], pair[1]].max())[:MOST_LINES]:
        title = f"{label(names[i])} and {label(names[j])}"
        row[1].plot(shared[:, i, j], "-o", markersize=3, label=title)
        row[1].set(title="How far each pair has merged", ylabel="Overlap")
    for axes in row:
        axes.set_ylim(0, max(1.08 * axes.dataLim.ymax, 0.1))
        lines = [own for own in axes.lines if own.get_linestyle() != "None"]
        axes.legend(lines, [own.get_label() for own in lines])  # even if a name starts with "_"
        _along_sites(axes, sites)
    return figure


def effects_figure(summary: dict[str, Any], panel: Any = None) -> Figure:
    """The cost of the scrubber beside its controls, and of erasing at each layer alone."""
    measure = next(name for name in MEASURES if summary["unedited"][name] is not None)
    layers = summary["layers"]
    figure = new_figure(9 if layers else 5.5, 3.2, panel)
    row = figure.subplots(1, 1 + bool(layers), squeeze=False)[0]
    values = [summary[name][measure] for name in TITLES]
    bars = row[0].barh(list(TITLES.values()), values, color=[INK, AFTER, BEFORE, BEFORE])
    row[0].bar_label(bars, fmt="%.3g", padding=3)
    row[0].set(title="At all sites", xlabel=MEASURES[measure], ylim=(3.6, -0.6))
    row[0].margins(x=0.15)
    if layers:
        row[1].plot([own[measure] for own in layers.values()], "-o", color=AFTER)
        row[1].axhline(values[0], color=INK, linewidth=1)
        row[1].set(title="At one layer alone", ylabel=MEASURES[measure])
        _along_sites(row[1], list(layers))
    return figure


@drawing()
def trace_page(summary: dict[str, Any], traced: Trace) -> str:
    shown = sorted({0, len(traced) // 2, len(traced) - 1})
    trees = {_short(traced.sites)[index]: traced.tcrs[index] for index in shown}
    return render(
        "trace.html",
        summary=summary,
        figure=trace_figure(summary),
        scores=trace_table(summary),
        trees=merge_tree_figure(trees, "R²") if len(traced.names) > 1 else None,
    )


@drawing()
def scrub_page(summary: dict[str, Any]) -> str:
    ranks = [
        [site, str(rank)] for site, rank in zip(summary["sites"], summary["ranks"], strict=True)
    ]
    return render(
        "scrub.html",
        summary=summary,
        figure=effects_figure(summary),
        effects=effects_table(summary),
        layers=layers_table(summary),
        sites=Grid(["Site", "Directions erased"], ranks),
        card=scorecard_parts(summary["scorecard"]),
    )
