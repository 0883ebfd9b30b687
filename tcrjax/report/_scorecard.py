"""The caveats, tables and plot of a scorecard, and the report of `check`."""

from typing import Any

import numpy as np
import scipy
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from tcrjax.core import Grid, percent
from tcrjax.wording import leakage_table, neighbours_table, ranged, remarks, utility_table

from ._page import AFTER, BEFORE, INK, drawing, label, new_figure, render

MOST_DRAWN, MOST_GAPS, MOST_PROXIES = 6, 60, 30
BINS, CONTOURS = 60, (0.9, 0.5)  # the shares of a class that are enclosed
NOT_FAIRNESS = (
    "Erasure alone does not make a model fair. It hides one labelled concept from some probes; "
    "proxies for it, biased labels and the way decisions are used are all still there. Check the "
    "model that you train on these features, group by group."
)


def caveats(summary: dict[str, Any]) -> list[str]:
    lines = remarks(summary["scorecard"]) if summary["scorecard"] else []
    if within := summary["within"]:
        lines.append(
            f"Whatever {within!r} itself reveals about a concept stays in the features, and is not "
            "counted as leakage."
        )
    return [*lines, NOT_FAIRNESS]


def _gaps_table(card: dict[str, Any]) -> Grid:
    """The plain classifier's true-positive-rate gaps. Of many, the widest before the edit."""
    rows = []
    for concept, classes in card["concept_classes"].items() if card["after"] else ():
        if not classes or len(classes) < 2:
            continue
        sides = [card[s]["plain"]["fairness"][concept]["tpr_gaps"] for s in ("before", "after")]
        for row, task in enumerate(card["task_classes"]):
            for column in range(len(classes) == 2, len(classes)):
                own = [{end: gaps[end][row][column] for end in gaps} for gaps in sides]
                rest = classes[0] if len(classes) == 2 else "the others"
                cells = [str(task), f"{concept}: {classes[column]} minus {rest}"]
                rows.append((-abs(own[0]["value"] or 0), cells + [ranged(e, "+") for e in own]))
    title = "Task class"
    if len(rows) > MOST_GAPS:
        rows, title = sorted(rows)[:MOST_GAPS], f"Task class (the {MOST_GAPS} widest gaps)"
    return Grid([title, "True-positive rate", "Before", "After"], [cells for _, cells in rows])


def _proxies_table(card: dict[str, Any]) -> Grid:
    rows = [
        [column, concept, percent(share)]
        for concept, shares in card["carriers"].items()
        for column, share in list(shares.items())[:MOST_PROXIES]
    ]
    return Grid(["Column", "Concept", "Share explained"], rows)


def scorecard_figure(card: dict[str, Any], panel: Any = None) -> Figure:
    """For each of the leakiest concepts, what each attacker reads before and after."""
    findings = sorted(card["findings"].items(), key=lambda item: -(item[1]["after"]["value"] or 0))
    findings = findings[:MOST_DRAWN]
    figure = new_figure(8, 0.5 + 2.3 * len(findings), panel)
    panels = figure.subplots(len(findings), squeeze=False)[:, 0]
    for axes, (name, found) in zip(panels, findings, strict=True):
        attackers = list(found["before"]["attackers"] | found["after"]["attackers"])
        places = np.arange(1 + len(attackers))
        for side, colour, shift in (("before", BEFORE, -0.12), ("after", AFTER, 0.12)):
            own = found[side]
            values = [own["value"], *(own["attackers"].get(attacker) for attacker in attackers)]
            values = np.maximum(100 * np.array(values, float), 0)
            axes.plot(values, places + shift, "o", color=colour, label=side.title(), clip_on=False)
            axes.hlines(
                shift, *100 * np.array([own["low"], own["high"]], float), color=colour, lw=3
            )
        axes.axvspan(0, 100 * card["limit"], color=INK, alpha=0.08, lw=0, label="Within the limit")
        axes.set_yticks(places, ["Strongest", *(attacker.title() for attacker in attackers)])
        axes.set(xlim=(-1, 100), ylim=(len(places) - 0.5, -0.5))
        axes.set_title(f"{label(name)}: {found['verdict']}", loc="left")
        axes.grid(axis="y", linewidth=0.4)
    panels[-1].set_xlabel("Leakage (%): 0 is guessing, and 100 is never wrong")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper right", ncols=3)
    return figure


def density_figure(card: dict[str, Any], scatter: Any, panel: Any = None) -> Figure:
    """Contours of the largest classes of the least mixed concept, before and after."""
    mixing = np.array(list(card["mixing"].values()), float)
    index = int(np.nan_to_num(mixing, nan=np.inf).argmin())
    name, codes = list(card["mixing"])[index], list(scatter.classes.values())[index]
    present, sizes = np.unique(codes[codes >= 0], return_counts=True)
    drawn = np.sort(present[np.argsort(-sizes, kind="stable")[:MOST_DRAWN]])
    figure = new_figure(8, 3.6, panel)
    sides = {"Before": scatter.before, "After": scatter.after}
    for axes, (title, points) in zip(figure.subplots(1, 2), sides.items(), strict=True):
        low, high = np.quantile(points, [0.01, 0.99], axis=0)
        room = 0.3 * np.maximum(high - low, 1e-3 * (high - low).max() or 1)
        edges = np.linspace(low - room, high + room, BINS + 1).T
        for place, code in enumerate(drawn):
            own = points[codes == code]
            scott = own.std(axis=0) * len(own) ** (-1 / 6) / (edges[:, 1] - edges[:, 0])
            counts = np.histogram2d(own[:, 0], own[:, 1], list(edges))[0]
            density = scipy.ndimage.gaussian_filter(counts, scott.clip(1, 8), mode="constant")
            if density.any():
                levels = np.quantile(
                    density, 1 - np.array(CONTOURS), method="inverted_cdf", weights=density
                )
                middles = (edges[:, 1:] + edges[:, :-1]) / 2
                axes.contour(*middles, density.T, np.unique(levels), colors=f"C{place}")
        axes.set(title=title, xlabel="First component", ylabel="Second component")
    keys = [Line2D([], [], color=f"C{place}") for place in range(len(drawn))]
    names = [label(card["concept_classes"][name][code]) for code in drawn]
    figure.legend(keys, names, title=label(name), loc="outside right center")
    return figure


def scorecard_parts(card: dict[str, Any], scatter: Any = None) -> dict[str, Any]:
    """What the template `scorecard.html` shows. Call it inside `drawing`."""
    return {
        "figure": scorecard_figure(card) if card["findings"] else None,
        "densities": density_figure(card, scatter) if scatter else None,
        "neighbours": neighbours_table(card),
        "leakage": leakage_table(card),
        "utility": utility_table(card),
        "proxies": _proxies_table(card),
        "gaps": _gaps_table(card),
    }


@drawing()
def check_page(summary: dict[str, Any], scatter: Any = None) -> str:
    card = scorecard_parts(summary["scorecard"], scatter)
    return render("check.html", summary=summary, card=card)
