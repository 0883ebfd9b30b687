"""A scorecard in tables and remarks, as it prints and as reports show it."""

import re
from typing import Any

from tcrjax.core import Grid, few, percent, plain

MOST_CARRIERS = 5
HEADS = {"plain": "Plain classifier", "balanced": "Balanced classifier"}
FAIRNESS = {
    "tpr_gap": "TPR gap, root mean square",
    "demographic_parity": "Demographic parity gap",
    "equalised_odds": "Equalised odds gap",
}


def scorecard_summary(card: Any) -> dict[str, Any]:
    """The scorecard as plain values, with the fields of its records by name. It holds no row."""
    return plain({name: value for name, value in vars(card).items() if name != "scatter"})


def titled_summary(card: Any) -> dict[str, Any]:
    """The same for a reader, with a lone concept under its own name."""
    summary = scorecard_summary(card)
    fields = "findings", "concept_classes", "carriers", "mixing", "mixing_before", "aligned"
    keyed = [summary[name] for name in fields]
    heads = *summary["before"].values(), *summary["after"].values(), summary["alternative"]
    for own in [*keyed, *(head["fairness"] for head in heads if head)] if card.title else []:
        if "concept" in own:
            own[card.title] = own.pop("concept")
    return summary


def remarks(card: dict[str, Any]) -> list[str]:
    """The columns of a table that went with each concept, and what a negative figure means."""
    lines = []
    for name, shares in card["carriers"].items():
        named = [f"{column} ({share:.0%})" for column, share in shares.items()]
        lines.append(
            f"Columns that carried {name}, by the share of it that each explained alone: "
            f"{few(named, MOST_CARRIERS)}."
            if named
            else f"No column carried {name} by itself, though several together may."
        )
    return lines + negative_note(leakage_table(card))


def negative_note(*tables: Grid) -> list[str]:
    """A line to go with tables of leakage, if a figure in them is below 0."""
    cells = (cell for table in tables for row in table.rows for cell in row[1:])
    if not any(re.search(r"(^|\()-\d", cell) for cell in cells):
        return []
    return [
        "Leakage below 0 means that an attacker did worse than guessing on rows new to it, as "
        "happens by chance when it finds nothing. Read it as 0."
    ]


def ranged(estimate: dict[str, Any] | None, sign: str = "", digits: int = 1) -> str:
    if estimate is None or estimate["value"] is None:
        return "–"
    value, low, high = (100 * estimate[name] for name in ("value", "low", "high"))
    return f"{round(value, digits) + 0.0:{sign}.{digits}f}% ({round(low)} to {round(high)})"


def leakage_table(card: dict[str, Any]) -> Grid:
    rows = []
    for name, found in card["findings"].items():
        sides, of = (
            [found["before"], found["after"]],
            f" of {name}" if len(card["findings"]) > 1 else "",
        )
        rows.append([f"Leakage{of}, strongest attacker", *map(ranged, sides)])
        for attacker in sides[0]["attackers"] | sides[1]["attackers"]:
            rows.append([f"  {attacker}", *(percent(s["attackers"].get(attacker)) for s in sides)])
        bits = [
            "–" if own["value"] is None else "{value:.3f} ({low:.3f} to {high:.3f})".format(**own)
            for own in (side["bits"] for side in sides)
        ]
        rows.append([f"V-information{of}, in bits", *bits])
        if found["task_reveals"] is not None:
            rows.append([f"Leakage{of} from the task alone", *[percent(found["task_reveals"])] * 2])
    return Grid(["On held-out rows", "Before", "After"], rows)


def neighbours_table(card: dict[str, Any]) -> Grid:
    figures = {"Neighbours kept": (1.0, card["neighbours"])}
    for name, after in card["mixing"].items():
        of = f" of {name}" if len(card["mixing"]) > 1 else ""
        figures[f"Mixing{of}"] = card["mixing_before"][name], after
    figures["Recall of pairs"] = card["recall_before"], card["recall"]
    rows = [[name, *map(percent, own)] for name, own in figures.items() if None not in own]
    return Grid([f"Among {card['searched']:,} held-out rows", "Before", "After"], rows)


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
    # The plain classifier's worst group is the TCR paper's figure, which has a table of its own.
    worst = ["–" if n.startswith(HEADS["plain"]) else ranged(h["wga"]) for n, h in heads.items()]
    rows = [
        ["Accuracy", *(ranged(head["accuracy"]) for head in heads.values())],
        ["Majority baseline", *[percent(card["majority"])] * len(heads)],
        ["Worst-group accuracy", *worst],
    ]
    concepts = [name for name, classes in card["concept_classes"].items() if classes]
    for concept in concepts:
        for name, title in FAIRNESS.items():
            cells = (ranged(head["fairness"][concept][name]) for head in heads.values())
            rows.append([f"{title}, by {concept}" if concepts[1:] else title, *cells])
    return Grid(["The task, on test rows", *heads], rows if heads else [])
