"""A scorecard in words and tables, as it prints and as reports show it."""

import re
from collections.abc import Callable
from typing import Any

from tcrjax.core import Grid, percent, plain

from ._cautions import NEXT_TO_NOTHING

MOST_SPOTS, MOST_CARRIERS = 3, 5
ATTACKERS = {
    "linear": "a linear probe",
    "quadratic": "a quadratic probe",
    "kernel": "an RBF kernel",
    "trees": "boosted trees",
    "network": "a network",
    "rounding": "a probe of rounding errors",
    "lookup": "a table of the rows that it had seen",
}
AUTO_ADVICE = "try the method auto, which erases until the limit is met"
HEADS = {"plain": "Plain head", "balanced": "Balanced head"}
FAIRNESS = {
    "tpr_gap": "TPR gap, root mean square",
    "demographic_parity": "Demographic parity gap",
    "equalised_odds": "Equalised odds gap",
}


def scorecard_summary(card: Any) -> dict[str, Any]:
    """The scorecard as plain values, with the fields of its records by name."""
    return plain(vars(card))


def titled_summary(card: Any) -> dict[str, Any]:
    """The same for a reader, with a lone concept under its own name."""
    summary = scorecard_summary(card)
    keyed = [summary[name] for name in ("findings", "concept_classes", "carriers")]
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
        more = f" and {len(named) - MOST_CARRIERS} more" * (len(named) > MOST_CARRIERS)
        lines.append(
            f"Columns that carried {name}, by the share of it that each explained alone: "
            f"{', '.join(named[:MOST_CARRIERS])}{more}."
            if named
            else f"No column carried {name} by itself, though several together may."
        )
    return lines + negative_note(leakage_table(card))


def negative_note(*tables: Grid) -> list[str]:
    """A line to go with tables of leakage, if a figure in them is below 0."""
    cells = (cell for table in tables for row in table.rows for cell in row[1:])
    line = (
        "Leakage below 0 means that an attacker did worse than guessing on rows new to it, as "
        "happens by chance when it finds nothing. Read it as 0."
    )
    return [line] * any(re.search(r"(^|\()-\d", cell) for cell in cells)


def ranged(estimate: dict[str, Any] | None, sign: str = "", digits: int = 1) -> str:
    if estimate is None or estimate["value"] is None:
        return "–"
    value, low, high = (100 * estimate[name] for name in ("value", "low", "high"))
    return f"{round(value, digits) + 0.0:{sign}.{digits}f}% ({round(low)} to {round(high)})"


def leakage_table(card: dict[str, Any]) -> Grid:
    rows = []
    for name, found in card["findings"].items():
        sides, of = [found["before"], found["after"]], f" of {name}" * (len(card["findings"]) > 1)
        rows.append([f"Leakage{of}, strongest attacker", *map(ranged, sides)])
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
    rows = [[title, *(ranged(h[name]) for h in heads.values())] for name, title in titles.items()]
    concepts = [name for name, classes in card["concept_classes"].items() if classes]
    for concept in concepts:
        for name, title in FAIRNESS.items():
            cells = (ranged(head["fairness"][concept][name]) for head in heads.values())
            rows.append([title + f", by {concept}" * (len(concepts) > 1), *cells])
    return Grid(["The task, on test rows", *heads], rows if heads else [])


# From whether there is a task, and whether the concept has classes, to a suggestion.
Advice = Callable[[bool, bool], str]


def _any_method(has_task: bool, has_classes: bool) -> str:
    return AUTO_ADVICE


def headlines(card: dict[str, Any], within: str | None, advice: Advice = _any_method) -> list[str]:
    """One line for each concept. `advice` says what to try if an attacker still reads it."""
    beyond = f" beyond {within}" if within else ""
    lines = []
    for name, found in card["findings"].items():
        before, after = found["before"], found["after"]
        line = f"{name}: {found['verdict'].upper()}. "
        if after["value"] is None:
            line += f"It does not vary{' within any class of ' + within if within else ''} among "
            line += f"the {found['rows']:,} labelled held-out rows."
        else:
            best = "the strongest attacker" if after["low"] else "within chance, the best one"
            line += (
                f"Leakage{'' if card['concept_classes'][name] else ' (R²)'}{beyond} went from "
                f"{before['value']:.0%} to {ranged(after, digits=0)}, against a limit of "
                f"{100 * card['limit']:g}%; {best} was {ATTACKERS[after['attacker']]}."
                f"{_hotspots(after)}"
            )
        lines.append(f"{line}{_cost(card)} {_next_step(card, name, advice)}")
    return lines


def _hotspots(leakage: dict[str, Any]) -> str:
    def place(spot: dict[str, Any]) -> str:
        binned = spot["of"] == "concept" and leakage["quarters"] is not None
        return f"its {spot['label']}" if binned else f"{spot['of']} class {spot['label']!r}"

    spots = [
        f"{place(spot)} at {ranged(spot['leakage'], digits=0)}" for spot in leakage["hotspots"]
    ]
    more = f" and {len(spots) - MOST_SPOTS} more" * (len(spots) > MOST_SPOTS)
    return f" Far more than that leaks in {', '.join(spots[:MOST_SPOTS])}{more}." * bool(spots)


def _cost(card: dict[str, Any]) -> str:
    parts = [] if card["retained"] is None else [f"{1 - card['retained']:.0%} of the variance"]
    for title, name in (("accuracy", "accuracy"), ("worst group", "wga")):
        pair = [card[side]["plain"][name] for side in ("before", "after") if card[side]]
        if pair and pair[0]["value"] is not None:
            parts.append(f"{title} {pair[0]['value']:.0%} to {ranged(pair[1], digits=0)}")
    return f" Cost: {'; '.join(parts)}." * bool(parts)


def _next_step(card: dict[str, Any], name: str, advice: Advice) -> str:
    found = card["findings"][name]
    scarcest = found["scarcest"]
    match found["obstacle"]:
        case None if card["retained"] is not None and card["retained"] < NEXT_TO_NOTHING:
            return "Next: check the rows' order, for nothing else is left either."
        case None:
            return "Next: check the model that you train on these features, group by group."
        case "rows":
            return (
                f"Next: label about {found['more_rows']:,} more held-out rows like these "
                f"{found['rows']:,}, which are too few to show that it is under the limit."
                + (" The scarcest class, {!r}, has {}.".format(*scarcest) if scarcest else "")
            )
        case "constant":
            return (
                f"Next: label about {found['more_rows']:,} held-out rows in which it does vary, in "
                "even shares."
            )
        case "width":
            return (
                "Next: narrow the features, as with principal components, or merge task classes. "
                f"A leak could hide in {found['after']['directions']} directions for each class."
            )
        case "seen":
            return "Next: measure on rows that the eraser never saw, as it saw these."
        case "faint":
            return (
                "Next: check that the labels belong to these rows, for the unedited features show "
                "little to remove."
            )
    if found["after"]["low"] > found["before"]["high"]:
        return "Next: check that the original and the edit are not swapped, as the edit leaks more."
    if found["after"]["attacker"] == "rounding":
        return (
            "Next: the edit's own rounding carries the concept, so compute it in float64, or add "
            "noise of 1e-4 of each column's spread."
        )
    return f"Next: {advice(bool(card['task_classes']), bool(card['concept_classes'][name]))}."
