"""The tables and the picture of a scorecard."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from tcrjax.evaluation import Scorecard

from ._page import AFTER, BEFORE, INK, drawing, label, new_figure, render
from ._plain import plain
from ._tables import Grid, percent

MOST_DRAWN, MOST_GAPS = 6, 60
HEADS = {"plain": "Plain head", "balanced": "Balanced head"}
FAIRNESS = {
    "tpr_gap": "TPR gap, root mean square",
    "demographic_parity": "Demographic parity gap",
    "equalised_odds": "Equalised odds gap",
}


def scorecard_summary(card: Scorecard) -> dict[str, Any]:
    """The scorecard as plain values, with the fields of its records by name."""

    def named(value: Any) -> Any:
        value = value._asdict() if hasattr(value, "_asdict") else value
        if isinstance(value, dict):
            return {name: named(item) for name, item in value.items()}
        return [named(item) for item in value] if isinstance(value, tuple) else value

    return plain(named(vars(card)))


def _ranged(estimate: dict[str, Any] | None, sign: str = "") -> str:
    if estimate is None or estimate["value"] is None:
        return "–"
    value, low, high = (100 * estimate[name] for name in ("value", "low", "high"))
    return f"{round(value, 1) + 0.0:{sign}.1f}% ({round(low)} to {round(high)})"


def leakage_table(card: dict[str, Any]) -> Grid:
    rows = []
    for name, found in card["findings"].items():
        sides, of = [found["before"], found["after"]], f" of {name}" * (len(card["findings"]) > 1)
        rows.append([f"Leakage{of}, strongest attacker", *map(_ranged, sides)])
        for attacker in sides[0]["attackers"] | sides[1]["attackers"]:
            rows.append([f"  {attacker}", *(percent(s["attackers"].get(attacker)) for s in sides)])
        bits = [
            "–" if own["value"] is None else "{value:.3f} ({low:.3f} to {high:.3f})".format(**own)
            for own in (side["bits"] for side in sides)
        ]
        rows.append([f"V-information{of}, in bits", *bits])
    return Grid(["On held-out rows", "Before", "After"], rows)


def utility_table(card: dict[str, Any]) -> Grid:
    """Each head before and after, and the one that balances groups in place of erasing."""
    heads = {
        f"{title}, {side}": card[side][name]
        for name, title in HEADS.items()
        for side in ("before", "after")
        if name in card[side]
    }
    if card["alternative"]:
        heads["Group-balanced, unedited"] = card["alternative"]
    titles = {"accuracy": "Accuracy", "wga": "Worst-group accuracy"}
    rows = [[title, *(_ranged(h[name]) for h in heads.values())] for name, title in titles.items()]
    concepts = [name for name, classes in card["concept_classes"].items() if classes]
    for concept in concepts:
        for name, title in FAIRNESS.items():
            cells = (_ranged(head["fairness"][concept][name]) for head in heads.values())
            rows.append([title + f", by {concept}" * (len(concepts) > 1), *cells])
    return Grid(["The task, on test rows", *heads], rows if heads else [])


def gaps_table(card: dict[str, Any]) -> Grid:
    """Signed true-positive gaps of the plain head: the widest before the edit, if they are many."""
    rows = []
    for concept, classes in card["concept_classes"].items() if card["after"] else ():
        if not classes or len(classes) < 2:
            continue
        sides = [card[s]["plain"]["fairness"][concept]["tpr_gaps"] for s in ("before", "after")]
        for row, task in enumerate(card["task_classes"]):
            for column in range(len(classes) == 2, len(classes)):
                own = [{end: gaps[end][row][column] for end in gaps} for gaps in sides]
                rest = classes[0] if len(classes) == 2 else "the others"
                cells = [str(task), f"{concept}: {classes[column]} less {rest}"]
                rows.append((-abs(own[0]["value"] or 0), cells + [_ranged(e, "+") for e in own]))
    shown = sorted(rows)[:MOST_GAPS] if len(rows) > MOST_GAPS else rows
    title = "Task class" + f" (the {MOST_GAPS} widest gaps)" * (len(rows) > MOST_GAPS)
    return Grid([title, "True-positive rate", "Before", "After"], [cells for _, cells in shown])


def scorecard_figure(card: dict[str, Any]) -> Figure:
    """For each of the leakiest concepts, what each attacker reads before and after."""
    findings = sorted(card["findings"].items(), key=lambda item: -(item[1]["after"]["value"] or 0))
    findings = findings[:MOST_DRAWN]
    figure = new_figure(8, 0.5 + 2.3 * len(findings))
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


def scorecard_parts(card: dict[str, Any]) -> dict[str, Any]:
    """What the template `scorecard.html` shows. Call it inside `drawing`."""
    return {
        "figure": scorecard_figure(card),
        "leakage": leakage_table(card),
        "utility": utility_table(card),
        "gaps": gaps_table(card),
    }


def check_page(summary: dict[str, Any]) -> str:
    with drawing():
        return render("check.html", summary=summary, card=scorecard_parts(summary["scorecard"]))
