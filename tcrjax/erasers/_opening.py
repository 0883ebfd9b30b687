"""The first screen of an erasure, which is five sentences."""

import functools
from collections.abc import Callable
from typing import Any

from tcrjax.core import settings_text
from tcrjax.evaluation import TEST, findings_text, next_step

from ._catalogue import AUTO, next_method

LABELS_GIVEN = (
    "This eraser was given each row's true concept when it was applied, held-out rows included. "
    "These figures hold only where that label is known, and the edit may itself carry it."
)


def opening(
    found: Any,
    card: dict[str, Any],
    within: str | None,
    use: Callable[[bool], str] = lambda missed: "call `.eraser` on your rows",
    columns: str = "",
) -> list[str]:
    """What an `Erasure` did, whether the concept is gone, how surely, the cost, and what next.

    `card` is its scorecard's summary. `use` says how to apply an eraser that missed its budget or
    did not, and `columns` what it was fitted on.
    """
    advice = functools.partial(next_method, AUTO if found.auto else found.method)
    mend = next_step(card, advice, (found.split == TEST).mean() if found.drew_split else 1.0)
    step = use(False)
    if mend is not None:
        step = f"{mend}; or to use the eraser as it is, {use(found.auto)}"
    return [_done(found, columns), *findings_text(card, within), f"Next, {step}."]


def _done(found: Any, columns: str) -> str:
    method = found.method + (f" ({settings_text(found.settings)})" if found.settings else "")
    line = f"Fitted {method}{columns}"
    if found.auto:
        outcome = "MET" if found.met else "NOT MET"
        line = f"The budget of {100 * found.scorecard.limit:g}% leakage is {outcome} by {method}"
        line += columns
    if found.eraser.has_secret:
        line += ", which adds noise (keep the eraser secret, since it can take that noise off)"
    if found.eraser.needs_label:
        line += ", which is given each row's true concept, also on test rows"
    if found.drew_split:
        line += (
            f"; a split was drawn, with {(found.split == TEST).mean():.0%} of the rows to test it"
        )
    return f"{line}."


def provisos(found: Any, within: str | None) -> list[str]:
    """What else a reader of an `Erasure` should know: that labels were given, and any bound."""
    lines = [LABELS_GIVEN] if found.eraser.needs_label else []
    for name, bound in found.bounds.items():
        line = (
            f"With probability 95%, no attacker of any kind reads more than {bound:.1%} of "
            f"{found.scorecard.title or name}{f' beyond {within}' if within else ''} from one "
            "output, on rows drawn like the held-out ones."
        )
        reveals = found.scorecard.findings[name].task_reveals
        if within and reveals is not None:
            line += f" The output still tells {within}, which by itself reveals {reveals:.0%}."
        lines.append(line)
    return lines
