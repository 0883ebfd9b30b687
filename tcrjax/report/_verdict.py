"""Say in plain words what an erasure did and did not do."""

from typing import Any

NOTABLE_LOSS = 0.05  # of accuracy, overall and on the worst group
MOST_SPOTS = 3
NOT_FAIRNESS = (
    "Erasure alone does not make a model fair. It hides one labelled concept from some probes; "
    "proxies for it, biased labels and the way decisions are used are all still there. Check the "
    "model that you train on these features, group by group."
)
ATTACKERS = {
    "linear": "a linear probe",
    "quadratic": "a quadratic probe",
    "kernel": "an RBF kernel",
    "trees": "boosted trees",
    "network": "a network",
    "rounding": "a probe of rounding errors",
}


def headlines(card: dict[str, Any], within: str | None, method: str | None) -> list[str]:
    """One line for each concept. `method` is the eraser's, or "" in a command that has none."""
    beyond = f" beyond {within}" if within else ""
    lines = []
    for name, found in card["findings"].items():
        before, after = found["before"], found["after"]
        line = f"{name}: {found['verdict'].upper()}. "
        if after["value"] is None:
            line += f"It does not vary{' within any class of ' + within if within else ''} among "
            line += f"the {found['rows']:,} labelled held-out rows."
        else:
            line += (
                f"Leakage{beyond} went from {before['value']:.0%} to {_ranged(after)}, against a "
                f"limit of {100 * card['limit']:g}%; the strongest attacker was "
                f"{ATTACKERS[after['attacker']]}.{_hotspots(after)}"
            )
        lines.append(f"{line}{_cost(card)} {_next_step(card, name, method)}")
    return lines


def _ranged(estimate: dict[str, Any]) -> str:
    return f"{estimate['value']:.0%} ({100 * estimate['low']:.0f} to {100 * estimate['high']:.0f})"


def _hotspots(leakage: dict[str, Any]) -> str:
    spots = [
        f"{spot['of']} class {spot['label']!r} at {_ranged(spot['leakage'])}"
        for spot in leakage["hotspots"]
    ]
    more = f" and {len(spots) - MOST_SPOTS} more" * (len(spots) > MOST_SPOTS)
    return f" Far more than that leaks in {', '.join(spots[:MOST_SPOTS])}{more}." * bool(spots)


def _cost(card: dict[str, Any]) -> str:
    parts = [] if card["retained"] is None else [f"{1 - card['retained']:.0%} of the variance"]
    for title, name in (("accuracy", "accuracy"), ("worst group", "wga")):
        pair = [card[side]["plain"][name]["value"] for side in ("before", "after") if card[side]]
        if pair and None not in pair:
            parts.append("{} {:.0%} to {:.0%}".format(title, *pair))
    return f" Cost: {'; '.join(parts)}." * bool(parts)


def _next_step(card: dict[str, Any], name: str, method: str | None) -> str:
    found = card["findings"][name]
    match found["obstacle"]:
        case None:
            return "Next: check the model that you train on these features, group by group."
        case "rows":
            return (
                f"Next: label about {found['more_rows']:,} more held-out rows like these "
                f"{found['rows']:,}, which are too few to tell."
            )
        case "constant":
            return (
                f"Next: label about {found['more_rows']:,} held-out rows in which it does vary, in "
                "even shares."
            )
        case "width":
            return (
                "Next: narrow the features, as with principal components, or merge task classes. "
                f"A leak could hide in {found['after']['rank']} directions for each class."
            )
        case "seen":
            return "Next: measure on rows that the eraser never saw, as it saw these."
        case "faint":
            return (
                "Next: check that the labels belong to these rows, for the unedited features show "
                "little to remove."
            )
    if found["after"]["attacker"] == "rounding":
        return (
            "Next: the edit's own rounding carries the concept, so compute it in float64, or add "
            "noise of 1e-4 of each column's spread."
        )
    guards = card["task_classes"] and card["concept_classes"][name]
    if method is None:
        guard = "`tcr.erasers.tcr_guard`, or raise its `strength`"
        return f"Next: try {guard if guards else '`tcr.erasers.kram` or `obliviator`'}."
    if "tcr-guard" in method.split("+"):
        return "Next: double its strength, with --set strength=N (the default is 1)."
    others = [own for own in ("kram", "obliviator") if own not in method.split("+")]
    return f"Next: try erase --method {'tcr-guard' if guards else ' or '.join(others)}."


def summary_headlines(summary: dict[str, Any], method: str) -> list[str]:
    within = summary["within"] and repr(summary["within"])
    return headlines(summary["scorecard"], within, method)


def erasure_verdict(summary: dict[str, Any]) -> list[str]:
    """The headlines of `erase`, and then what else its reader must know."""
    before, after = summary["before"], summary["after"]
    lines = summary_headlines(summary, summary["method"])
    if summary["feasible"] is False:
        lines.append(
            f"No setting brought linear leakage under {summary['leakage_limit']:.0%} on both train "
            "and validation rows, so the least leaky was kept."
        )
    lost = min((before[name] or 0) - (after[name] or 0) for name in ("accuracy", "wga"))
    if summary["given"] and not summary["settings"].get("pooled") and lost > NOTABLE_LOSS:
        lines.append(
            "Removing a direction for each class can take part of the task from narrow features. "
            "To remove one for all, try --method leace-given --set pooled=true."
        )
    return lines + caveats(summary)


def caveats(summary: dict[str, Any]) -> list[str]:
    within = summary["within"]
    implied = f"What {within!r} itself implies of a concept is not counted as leakage, and stays."
    return [implied] * bool(within) + [NOT_FAIRNESS]
