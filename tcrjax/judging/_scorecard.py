"""The record of a scorecard: a verdict for each concept, beside what the edit cost."""

from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Int

from tcrjax.core import Grid, Shown
from tcrjax.wording import (
    headlines,
    leakage_table,
    neighbours_table,
    remarks,
    titled_summary,
    utility_table,
)

from ._neighbours import ClassScatter
from ._utility import Head
from ._verdict import Finding


class _ByConcept(dict[str, Any]):
    """Its key stays "concept", as for any lone concept, and the Series' own name works too."""

    def __init__(self, values: Any = (), title: str | None = None) -> None:
        super().__init__(values)
        self.title = title

    def __missing__(self, name: str) -> Any:
        if name != self.title:
            raise KeyError(name)
        return self["concept"]


def by_concept(values: dict[str, Any], title: str | None) -> dict[str, Any]:
    return _ByConcept(values, title) if title else values


class Scorecard(Shown):
    """The result of `scorecard`. Figures are fractions, and NaN where there is none.

    Attributes:
        findings: for each concept, its verdict and what the panel read before and after.
        limit: the leakage that "removed" allows.
        within: "task" or "given", if leakage is measured within the classes of that label.
        retained: the share of the original features' variance that a linear map recovers.
        before, after: the task's "plain" head, and the one that is "balanced" over its classes.
            Empty without a task.
        alternative: a head on the unedited features that is balanced over all groups. It needs
            the concept's labels, and no eraser.
        task_classes, concept_classes: the names of the rows and columns of `tpr_gaps`.
        wild_rows: the flat positions of the rows that lie far from all others.
        copied: the share of held-out rows that repeat another row.
        warnings: what a reader must know of the rows.
        carriers: for a data frame, by concept, the columns that went with it before the edit, and
            the share of its variance that each explains alone.
        title: what "concept" is printed as, if it was a named Series.
        majority: the test accuracy of always answering the train rows' most common task class.
        lost: "task", if the edit took a task that could be learnt to about that baseline. With no
            such task, "variance" if under 5% is retained. Otherwise `None`.
        neighbours: the share of a row's 10 nearest in its own concept class that are still so.
        mixing, mixing_before: for each concept with classes, the share of a row's 30 nearest that
            are of another class, where 1 is what chance gives.
        recall, recall_before: with `pairs`, the share of a row's m nearest by cosine that are its
            m partners.
        searched: the number of held-out rows among which neighbours were sought.
        aligned: after `fit("align")`, the verdicts. No attacker ran then, so `findings` is empty.
        scatter: some held-out rows in two dimensions, from which reports draw the densities.

    >>> card = tcr.scorecard(features, features, concept, task=task, split=split)
    >>> card.findings["concept"].verdict, round(card.retained, 3)
    ('not removed', 1.0)
    """

    findings: dict[str, Finding]
    limit: float
    within: str | None
    retained: float
    before: dict[str, Head]
    after: dict[str, Head]
    alternative: Head | None
    task_classes: tuple[Any, ...]
    concept_classes: dict[str, tuple[Any, ...] | None]
    wild_rows: Int[np.ndarray, "..."]
    copied: float
    warnings: tuple[str, ...]
    carriers: dict[str, dict[str, float]] = eqx.field(default_factory=dict)
    title: str | None = None
    majority: float = np.nan
    lost: str | None = None
    neighbours: float = np.nan
    mixing: dict[str, float] = eqx.field(default_factory=dict)
    mixing_before: dict[str, float] = eqx.field(default_factory=dict)
    recall: float = np.nan
    recall_before: float = np.nan
    searched: int = 0
    aligned: dict[str, str] = eqx.field(default_factory=dict)
    scatter: ClassScatter | None = None

    @property
    def met(self) -> bool:
        """Whether every verdict is "removed", or "aligned", and the features are still of use."""
        return self.lost is None and set(self.verdicts.values()) in ({"removed"}, {"aligned"})

    @property
    def verdicts(self) -> dict[str, str]:
        """By concept: "removed", "reduced", "not removed" or "not measurable".

        Those of an alignment are "aligned", "partly aligned", "not aligned" or "not measurable".
        """
        found = {name: own.verdict for name, own in self.findings.items()}
        return by_concept(found | self.aligned, self.title)

    @property
    def leakage(self) -> dict[str, float]:
        """By concept, what the strongest attacker reads of the edited features."""
        found = {name: own.after.value for name, own in self.findings.items()}
        return by_concept(found | dict.fromkeys(self.aligned, np.nan), self.title)

    @property
    def accuracy(self) -> float:
        return self.after["plain"].accuracy.value if self.after else np.nan

    @property
    def wga(self) -> float:
        """The worst group's accuracy on the edited features, with the plain head."""
        return self.after["plain"].wga.value if self.after else np.nan

    @property
    def balanced_wga(self) -> float:
        """The same with the head that balances the task's classes."""
        return self.after["balanced"].wga.value if self.after else np.nan

    @property
    def within_text(self) -> str | None:
        return {"task": "the task", "given": "the given label"}.get(self.within or "")

    def _text(self) -> list[str | Grid]:
        card = titled_summary(self)
        utility = utility_table(card)
        # A line for each head is narrower than a column for each.
        heads, *figures = map(list, zip(utility.header, *utility.rows[:3], strict=True))
        tables = [leakage_table(card), neighbours_table(card), Grid(heads, figures)]
        lines = headlines(card, self.within_text) + remarks(card)
        return [*lines, *(part for table in tables if table.rows for part in ("", table))]
