"""What the reader of an erasure must know before its scorecard."""

from typing import Any

LABELS_GIVEN = (
    "This eraser was given each row's true concept when it was applied, held-out rows included. "
    "These figures hold only where that label is known, and the edit may itself carry it."
)


def opening(found: Any) -> list[str]:
    """For an `Erasure`: the budget's outcome, that labels were given, and any proved bound."""
    lines = [] if found.within_budget is None else [_budget(found)]
    lines += [LABELS_GIVEN] * found.eraser.needs_label
    return lines + [
        f"Proved, with probability 95%: no attacker of any kind reads more than {bound:.1%} of "
        f"{found.scorecard.title or name} from one output, on rows drawn like the held-out ones."
        for name, bound in found.bounds.items()
    ]


def _budget(found: Any) -> str:
    card, chosen = found.scorecard, next(own for own in found.candidates if own["chosen"])
    budget, read = f"budget of {100 * card.limit:g}% leakage", max(card.leakage.values())
    if found.within_budget:
        high = max(own.after.high for own in card.findings.values())
        unsure = f' Their interval reaches {high:.0%}, so the verdict stops short of "removed".'
        return f"The {budget} is MET, with {read:.0%} on test rows." + unsure * (high >= card.limit)
    if not found.feasible:
        return (
            f"The {budget} is NOT MET. On validation rows, no eraser that keeps the task was "
            f"surely within it. This is the least leaky, and they promise only "
            f"{chosen['expected_leakage']:.0%} for it."
        )
    obstacles = {own.obstacle for own in card.findings.values()}
    if obstacles & {"leak", "hotspot"}:
        return f"The {budget} is NOT MET. Validation rows met it, but the test rows leak more."
    return f"The {budget} is NOT MET. Validation rows met it, but test rows cannot confirm that."
