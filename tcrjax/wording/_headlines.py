"""A scorecard in four sentences: whether the concept is gone, how surely, the cost, what next."""

from collections.abc import Callable
from typing import Any

from tcrjax.core import MOST_ATTACKED_CLASSES, rounded_up

Summary = dict[str, Any]
# From whether there is a task, and whether the concept has classes, to a suggestion.
Advice = Callable[[bool, bool], str]

MOST_SPOTS = 3
AUTO_ADVICE = "try the method auto, which erases until the limit is met"
WHEN_MET = "check the model that you train on these features, group by group"
WHEN_ALIGNED = "search or cluster the edited rows"
NOT_HIDDEN = (
    "Alignment hides nothing: no attacker was run, and a probe may still name a row's class."
)
ATTACKERS = {
    "linear": "a linear probe",
    "quadratic": "a quadratic probe",
    "kernel": "an RBF kernel",
    "trees": "boosted trees",
    "network": "a network",
    "rounding": "a probe of rounding errors",
    "lookup": "one that remembers rows",
    "pooled": "one that pools the rows of a source",
}


def headlines(
    card: Summary, within: str | None, advice: Advice = lambda *_: AUTO_ADVICE
) -> list[str]:
    """`advice` says what to try if an attacker still reads a concept."""
    step = next_step(card, advice) or (WHEN_ALIGNED if card["aligned"] else WHEN_MET)
    return [*findings_text(card, within), f"Next, {step}."]


def findings_text(card: Summary, within: str | None) -> list[str]:
    """The first three sentences. `within` names the label beyond which leakage is measured."""
    if card["aligned"]:
        mixed = "; ".join(_mixed(card, name, within) for name in card["aligned"])
        return [f"{mixed}.", NOT_HIDDEN, _cost(card)]
    names = list(card["findings"])
    gone = "; ".join(_gone(card, name, within) for name in names)
    sure = "; ".join(_sure(card["findings"][n], f"of {n} " if names[1:] else "") for n in names)
    return [f"{gone}.", f"{sure[0].upper()}{sure[1:]}.", _cost(card)]


def _mixed(card: Summary, name: str, within: str | None) -> str:
    line = f"{name} is {card['aligned'][name].upper()}:"
    if card["mixing"][name] is None:
        return f"{line} too few held-out rows of different classes could be compared"
    line += f" within each class of {within}," if within else ""
    return (
        f"{line} the mixing of its classes among a row's 30 nearest neighbours goes from "
        f"{card['mixing_before'][name]:.0%} to {card['mixing'][name]:.0%}, where classes that do "
        "not differ give 100%"
    )


def _gone(card: Summary, name: str, within: str | None) -> str:
    found = card["findings"][name]
    before, after = found["before"], found["after"]
    line = (
        f"{name} is {'only ' if found['verdict'] == 'reduced' else ''}{found['verdict'].upper()}:"
    )
    if after["value"] is None:
        line += " on the held-out rows it does not vary"
        line += f" within any class of {within}" if within else ""
    else:
        line += f" beyond {within}," if within else ""
        line += (
            f" the strongest attacker reads {after['value']:.0%} of "
            f"{'it' if card['concept_classes'][name] else 'its variance'}, against "
            f"{before['value']:.0%} before the edit and a limit of {100 * card['limit']:g}%"
            f"{_hotspots(after)}"
        )
        if found["obstacle"] == "rows" and after["value"] <= card["limit"]:
            line += ", but the rows are too few to confirm that it is under the limit"
    if within and found["task_reveals"] is not None:
        line += f"; {within} itself reveals {found['task_reveals']:.0%}, and that much stays"
    return line


def _hotspots(leakage: Summary) -> str:
    def place(spot: Summary) -> str:
        binned = spot["of"] == "concept" and leakage["quarters"] is not None
        return f"its {spot['label']}" if binned else f"{spot['of']} class {spot['label']!r}"

    spots = [f"{spot['leakage']['value']:.0%} in {place(spot)}" for spot in leakage["hotspots"]]
    if len(spots) > MOST_SPOTS:
        spots[MOST_SPOTS:] = [f"far more in {len(spots) - MOST_SPOTS} others"]
    return f" (but {', '.join(spots)})" if spots else ""


def _sure(found: Summary, of: str) -> str:
    after = found["after"]
    if after["value"] is None:
        return f"no leakage {of}could be measured (labelled held-out rows: {found['rows']:,})"
    best = f"the best was {ATTACKERS[after['attacker']]}"
    best = best if after["low"] else "no attacker clearly beat chance"
    line = (
        f"with 95% confidence the leakage {of}is at most {after['high']:.1%}, for attackers who "
        f"had {found['attacker_rows']:,} labelled rows, of which {found['rows']:,} were held out "
        f"to score them ({best})"
    )
    if found["obstacle"] == "rows":
        line += "; so few rows could miss a leak, and cannot settle the limit"
        if found["confirmed"]:
            line += f", but they do confirm a limit of {found['confirmed']:.0%}"
    return line


def _cost(card: Summary) -> str:
    kept = []
    if card["neighbours"] is not None and (card["aligned"] or not card["after"]):
        kept.append(
            f"{card['neighbours']:.0%} of a row's 10 nearest neighbours (among "
            f"{card['searched']:,} held-out rows)"
        )
    if card["retained"] is not None:
        kept.append(f"{card['retained']:.0%} of the variance")
    parts = [f"the edit keeps {' and '.join(kept)}"] if kept else []
    if card["recall"] is not None:
        before, after = card["recall_before"], card["recall"]
        parts.append(f"the recall of pairs goes from {before:.0%} to {after:.0%}")
    if card["before"] and card["after"] and card["majority"] is not None:
        sides = card["before"], card["after"]
        accuracy = " to ".join(f"{side['plain']['accuracy']['value']:.0%}" for side in sides)
        worst = [side["balanced"]["wga"]["value"] for side in sides]
        parts.append(
            f"the task's accuracy goes from {accuracy}, where always answering its most common "
            f"class gets {card['majority']:.0%}"
        )
        if None not in worst:
            small = card["after"]["balanced"]["small_groups"]
            parts.append(
                "with the classes weighted equally, its worst group goes from "
                f"{worst[0]:.0%} to {worst[1]:.0%}"
                + (f" (groups that are too small to count: {small})" if small else "")
            )
    if not parts:
        return "The rows are too few to measure what the edit costs."
    line = "; ".join(parts)
    return f"The result is of NO USE: {line}." if card["lost"] else f"T{line[1:]}."


def next_step(card: Summary, advice: Advice, held_out_share: float = 1.0) -> str | None:
    """What stands between these rows and success, if anything does.

    `held_out_share` of any new rows would be held out.
    """
    if "not measurable" in card["aligned"].values():
        return "add rows of every class, since a verdict needs 150 that are held out"
    if card["aligned"] and card["lost"]:
        return "check whether the classes really differ in the task, which aligning them takes away"
    # Of several concepts, the one that needs most rows, since those serve the others too.
    unmet = {name: own for name, own in card["findings"].items() if own["obstacle"]}
    name = max(unmet, key=lambda name: unmet[name]["more_rows"], default=None)
    if name is not None:
        step = _mend(card, name, advice, held_out_share)
        return f"for {name}, {step}" if len(card["findings"]) > 1 else step
    if card["lost"]:
        return "allow more leakage or use other features, and check that the rows are in order"
    return None


def _mend(card: Summary, name: str, advice: Advice, held_out_share: float) -> str:
    found = card["findings"][name]
    more = f"about {rounded_up(found['more_rows'] / held_out_share):,} more"
    if held_out_share == 1:
        more += " held-out rows"
    else:
        more += f" rows, of which {held_out_share:.0%} will be held out"
    match found["obstacle"]:
        case "rows" if found["scarcest"]:
            scarcest, count = found["scarcest"]
            return f"label {more} (the scarcest class, {scarcest!r}, has {count} held out)"
        case "rows" if found["confirmed"] and found["confirmed"] <= 1.5 * card["limit"]:
            return f"label {more}, or allow a leakage of {found['confirmed']:.0%}"
        case "rows":
            return f"label {more}"
        case "constant":
            return f"label {more}, with its classes in even shares"
        case "width":
            return (
                "narrow the features, as with principal components, or merge classes, since a leak "
                f"could hide in {found['after']['directions']} directions for each class"
            )
        case "classes":
            return f"merge classes until there are at most {MOST_ATTACKED_CLASSES}"
        case "seen":
            return "measure on rows that the eraser never saw"
        case "faint":
            return "check that the labels belong to these rows, which show little to remove"
    if found["after"]["low"] > found["before"]["high"]:
        return "check that the original and the edit are not swapped, since the edit leaks more"
    if found["after"]["attacker"] == "rounding":
        return "compute the edit in float64, since its own rounding carries the concept"
    if found["after"]["attacker"] == "lookup" and card["copied"]:
        return "drop the repeated rows, or if they are one person's, say so with --copies"
    return advice(bool(card["task_classes"]), bool(card["concept_classes"][name]))
