"""Persistence diagrams and merge trees, and the table and report of `describe`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tcrjax.concepts import TCR
from tcrjax.core import Grid

from ._page import BEFORE, INK, drawing, label, new_figure, render

MOST_NAMED = 20
Draw = Callable[[Axes, TCR, float], None]


def diagram_figure(stages: Mapping[str, TCR], unit: str, panel: Any = None) -> Figure:
    return _panels([(title, one, _diagram) for title, one in stages.items()], unit, panel)


def merge_tree_figure(stages: Mapping[str, TCR], unit: str) -> Figure:
    return _panels([(title, one, _merge_tree) for title, one in stages.items()], unit)


def overview_figure(described: TCR, unit: str, panel: Any = None) -> Figure:
    both = [("Merge tree", described, _merge_tree), ("Diagram", described, _diagram)]
    return _panels(both, unit, panel)


def _panels(panels: Sequence[tuple[str, TCR, Draw]], unit: str, panel: Any = None) -> Figure:
    figure = new_figure(max(3.1 * len(panels), 5), 3.2 if len(panels) > 1 else 4.2, panel)
    top = 1.15 * max(max(float(described.scores.max()) for _, described, _ in panels), 1e-3)
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (title, described, draw) in zip(row, panels, strict=True):
        axes.set(title=title, ylim=(-0.04 * top, top))
        draw(axes, described, top)
    row[0].set_ylabel(f"Score ({unit})")
    return figure


def _diagram(axes: Axes, described: TCR, top: float) -> None:
    axes.plot([0, top], [0, top], color=BEFORE, linewidth=1)
    axes.set(xlim=(-0.04 * top, top), xlabel="Saddle at which it merges")
    for index, (saddle, score) in enumerate(np.asarray(described.diagram)):
        axes.plot(saddle, score, "o", color=f"C{index % 10}")
        if len(described.names) <= MOST_NAMED:
            right = saddle > top / 2
            axes.annotate(
                label(described.names[index]),
                (saddle, score),
                (-6 if right else 6, 4),
                textcoords="offset points",
                ha="right" if right else "left",
            )


def _merge_tree(axes: Axes, described: TCR, top: float) -> None:
    result = described.persistence
    order, elders = np.asarray(result.tree.order), np.asarray(result.elders)
    place = np.argsort(order)
    for index, (saddle, score) in enumerate(np.asarray(result.diagram)):
        colour = f"C{index % 10}"
        axes.plot([place[index]] * 2, [saddle, score], "-o", markevery=[1], color=colour)
        if elders[index] >= 0:
            axes.plot(place[[index, elders[index]]], [saddle] * 2, color=INK, linewidth=1)
    named = order if len(order) <= MOST_NAMED else order[:0]
    slant: Any = {"rotation": 40, "ha": "right"} if len(order) > 3 else {}
    axes.set_xticks(range(len(named)), [label(described.names[i]) for i in named], **slant)
    axes.set_xlim(-0.6, len(order) - 0.4)


def description_table(summary: dict[str, Any]) -> Grid:
    """Each concept's R², corrected for overfitting, and then any other score that was asked for."""
    units = list(dict.fromkeys([summary["r_squared_unit"], summary["unit"]]))
    names = "concepts", "classes", "r_squared", "diagram", "merges_into"
    columns, rows = (summary[name] for name in names), []
    for name, classes, r2, (saddle, score), elder in zip(*columns, strict=True):
        scores = ["too few rows" if r2 is None else f"{r2:.4f}", f"{score:.4f}"][: len(units)]
        merge = [elder, f"{saddle:.4f}"] if elder is not None else ["–", "–"]
        rows.append([name, f"{len(classes)} classes" if classes else "continuous", *scores, *merge])
    titles = [f"Score ({unit})" for unit in units]
    return Grid(["Concept", "Read as", *titles, "Merges into", "At"], rows)


@drawing()
def description_page(summary: dict[str, Any], described: TCR) -> str:
    return render(
        "description.html",
        summary=summary,
        scores=description_table(summary),
        diagram=diagram_figure({"": described}, summary["unit"]),
        merge_tree=merge_tree_figure({"": described}, summary["unit"]),
    )
