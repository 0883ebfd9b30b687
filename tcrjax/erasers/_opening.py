"""What the reader of an erasure must know before its scorecard."""

from typing import Any

from ._auto import TASK_COST

LABELS_GIVEN = (
    "This eraser was given each row's true concept when it was applied, held-out rows included. "
    "These figures hold only where that label is known, and the edit may itself carry it."
)


def opening(found: Any) -> list[str]:
    """For an `Erasure`: the budget's outcome, that labels were given, and any proved bound."""
    lines = [] if found.within_budget is None else [_budget(found), *_task(found)]
    lines += [LABELS_GIVEN] * found.eraser.needs_label
    return lines + [
        f"Proved, with probability 95%: no attacker of any kind reads more than {bound:.1%} of "
        f"{found.scorecard.title or name} from one output, on rows drawn like the held-out ones."
        for name, bound in found.bounds.items()
    ]


def _chosen(found: Any) -> dict[str, Any]:
    return next(own for own in found.candidates if own["chosen"])


def _task(found: Any) -> list[str]:
    head, promised = found.scorecard.after.get("balanced"), _chosen(found)["val_accuracy"]
    if not (head and promised and head.accuracy.high < promised - 2 * TASK_COST):
        return []
    return [
        f"The task does worse than when the eraser was chosen: its balanced head has "
        f"{head.accuracy.value:.0%} on test rows, and had {promised:.0%} on validation rows. Check "
        "that those are alike, or try another seed."
    ]


def _budget(found: Any) -> str:
    card, chosen = found.scorecard, _chosen(found)
    budget, read = f"budget of {100 * card.limit:g}% leakage", max(card.leakage.values())
    if found.within_budget:
        high = max(own.after.high for own in card.findings.values())
        unsure = f' Their interval reaches {high:.0%}, so the verdict stops short of "removed".'
        return f"The {budget} is MET, with {read:.0%} on test rows." + unsure * (high >= card.limit)
    if not found.feasible:
        return (
            f"The {budget} is NOT MET. On validation rows, no eraser"
            f"{' that keeps the task' * bool(card.after)} was surely within it. This one is among "
            f"the least leaky, and was expected to stay under {chosen['expected_leakage']:.0%}."
        )
    obstacles = {own.obstacle for own in card.findings.values()}
    if obstacles & {"leak", "hotspot"}:
        return f"The {budget} is NOT MET. Validation rows met it, but the test rows leak more."
    return f"The {budget} is NOT MET. Validation rows met it, but test rows cannot confirm that."
