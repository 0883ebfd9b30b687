"""The result of `fit`, and the five sentences that sum it up."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Int

from tcrjax.concepts import TCR
from tcrjax.core import Shown, settings_text
from tcrjax.datasets import TEST
from tcrjax.judging import Scorecard
from tcrjax.wording import findings_text, next_step, titled_summary

from ._catalogue import AUTO, Options, next_method
from ._eraser import Eraser

LABELS_GIVEN = (
    "This eraser was given each row's true concept when it was applied, held-out rows included. "
    "These figures hold only where that label is known, and the edit may itself carry it."
)
FOR_SEARCH = (
    "for search or clustering, where the concept need not be hidden, the method align "
    "(--method align) keeps neighbours and adds no noise"
)


class Erasure(Shown):
    """The result of `fit`.

    Attributes:
        eraser: the chosen one, with any reduction before it.
        scorecard: its verdicts and costs, on rows that neither fitted nor chose it.
        method, settings: its name, and the options that were chosen or fixed. After "auto",
            they are those of the choice. After "align", `settings["edit"]` names the choice.
        candidates: wherever there was a choice, each one's settings and validation figures.
        feasible: whether its linear leakage was within the limit on train and validation rows;
            `None` for a conditional method. After "auto", whether it expected success before it
            saw the test rows.
        split: 0, 1 or 2 for each row of positive weight, as it served to train, choose or test.
        paper, described: with `details`, the TCR paper's figures "before" and "after", and the TCR
            of the train rows at each stage.
        notes: what was decided on the caller's behalf.
        auto, drew_split: whether the method was "auto", and whether the split was drawn.
        fitted_on_val: whether some validation rows fitted it, as they do for "auto" and "align".
        bounds: for an eraser that ends in cells, by concept, a leakage beyond the task that no
            attacker exceeds, with probability 95%. See `tcr.evaluation.certify`.

    >>> found = tcr.fit("leace-given", features, concept, task=task, split=split)
    >>> found.eraser.conditional, found.met, found.candidates
    (True, False, ())
    """

    eraser: Eraser
    scorecard: Scorecard
    method: str
    settings: Options
    candidates: tuple[dict[str, Any], ...]
    feasible: bool | None
    chosen_on_val: bool
    split: Int[np.ndarray, "n"]
    paper: dict[str, Any]
    described: dict[str, TCR]
    notes: tuple[str, ...]
    auto: bool = False
    drew_split: bool = False
    fitted_on_val: bool = False
    bounds: dict[str, float] = eqx.field(default_factory=dict)
    _unstacked = "split", 1

    @property
    def met(self) -> bool:
        """Whether the scorecard says "removed" or "aligned", and the result is of use."""
        return self.scorecard.met

    def _text(self) -> list[Any]:
        within = self.scorecard.within_text
        lines = first_screen(self, titled_summary(self.scorecard), within)
        return [*lines, *provisos(self, within), "", "`.scorecard` and `.notes` have the rest."]

    def _drawn(self) -> Scorecard:
        return self.scorecard


def first_screen(
    found: Any,
    card: dict[str, Any],
    within: str | None,
    use: Callable[[bool], str] | None = None,
    columns: str = "",
) -> list[str]:
    """What an `Erasure` did, whether the concept is gone, how surely, the cost, and what next.

    `card` is its scorecard's summary. `use` says how to apply an eraser that missed its budget or
    did not, and `columns` what it was fitted on.
    """
    advice = functools.partial(next_method, AUTO if found.auto else found.method)
    mend = next_step(card, advice, (found.split == TEST).mean() if found.drew_split else 1.0)
    call = f"call `.eraser` on your rows{' and their classes' if card['aligned'] else ''}"
    use = use or (lambda missed: call)
    step = use(False)
    if mend is not None:
        step = f"{mend}; or to use the eraser as it is, {use(found.auto)}"
    *findings, cost = findings_text(card, within)
    if found.auto and not card["task_classes"] and card["mixing"]:
        cost = f"{cost.removesuffix('.')}; {FOR_SEARCH}."
    return [_done(found, columns), *findings, cost, f"Next, {step}."]


def _done(found: Any, columns: str) -> str:
    method = found.method + (f" ({settings_text(found.settings)})" if found.settings else "")
    line = f"Fitted {method}{columns}"
    if found.auto:
        outcome = "MET" if found.met else "NOT MET"
        line = f"The budget of {100 * found.scorecard.limit:g}% leakage is {outcome} by {method}"
        line += columns
    if found.eraser.has_secret:
        line += ", which adds noise (keep the eraser secret, since it can take that noise off)"
    if found.scorecard.aligned:
        line += f", the best of {len(found.candidates)} edits on validation rows"
    elif found.eraser.needs_label:
        line += ", which is given each row's true concept, also on test rows"
    if found.drew_split:
        line += (
            f"; a split was drawn, with {(found.split == TEST).mean():.0%} of the rows to test it"
        )
    return f"{line}."


def provisos(found: Any, within: str | None) -> list[str]:
    """What else a reader of an `Erasure` should know: that labels were given, and any bound."""
    lines = [LABELS_GIVEN] if found.eraser.needs_label and not found.scorecard.aligned else []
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
