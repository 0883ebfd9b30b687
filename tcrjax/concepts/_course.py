"""How a TCR changes along the steps of a run, or the layers of a network."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np

from tcrjax.core import Grid, Shown, require_concrete

from ._record import TCR

MERGED = 0.5  # the interaction from which two concepts share more than they do not
FAINT = 0.05  # of the other concept's score: so weak a concept is gone, and not merged
MOST_SHOWN = 12  # steps in the printed table


class Course(Shown):
    """The result of `course`. It plots each concept's score, and how far each pair has merged.

    Attributes:
        tcrs: a stack, with one TCR for each step.
        steps: the name of each step or layer.

    >>> tcr.course([tcr.describe(features, concept)] * 3).tcrs.scores.shape
    (3, 1)
    """

    tcrs: TCR
    steps: tuple[Any, ...] = eqx.field(static=True)

    @property
    def merges(self) -> dict[tuple[str, str], Any]:
        """For each pair that ends with an interaction of at least 0.5, the step since when.

        A concept with under a twentieth of the other's score does not count as merged with it.
        """
        names, scores = self.tcrs.names, np.asarray(self.tcrs.scores)
        held = scores[:, None] >= FAINT * scores[:, :, None]
        merged = (np.asarray(self.tcrs.interactions) >= MERGED) & held & held.swapaxes(1, 2)
        lasting = np.logical_and.accumulate(merged[::-1])[::-1]
        pairs = np.argwhere(np.triu(merged[-1], 1))
        return {(names[i], names[j]): self.steps[lasting[:, i, j].argmax()] for i, j in pairs}

    def _text(self) -> list[str | Grid]:
        scores = np.asarray(self.tcrs.scores)
        shown = np.unique(np.linspace(0, len(scores) - 1, MOST_SHOWN).round().astype(int))
        rows = [[str(self.steps[at]), *(f"{own:.4f}" for own in scores[at])] for at in shown]
        return [
            f"Scores by {type(self.tcrs.score).__name__}",
            Grid(["At", *self.tcrs.names], rows),
            *(f"{a} and {b} are merged from {at} on." for (a, b), at in self.merges.items()),
        ]


def course(
    described: TCR | Sequence[TCR] | Mapping[Any, TCR], steps: Iterable[Any] | None = None
) -> Course:
    """Follow the same concepts through the steps of a run, or the layers of a network.

    Args:
        described: a list of TCRs, a mapping to them, or a stack such as `jax.lax.scan` returns.
        steps: a name or a number for each. By default the mapping's keys, or 0, 1, 2 and so on.

    >>> pair = {"concept": concept, "task": task}
    >>> layers = {"input": features, "sum": features.sum(axis=1, keepdims=True)}
    >>> tcr.course({name: tcr.describe(own, pair) for name, own in layers.items()}).merges
    {('concept', 'task'): 'sum'}
    """
    if isinstance(described, Mapping):
        steps, described = described.keys() if steps is None else steps, list(described.values())
    require_concrete("course", described)
    if isinstance(described, Sequence) and described and isinstance(first := described[0], TCR):
        for index, one in enumerate(described):
            first.check_comparable(one, f"described[{index}]")
        # A signature is as wide as its layer.
        parts = [dataclasses.replace(own, signatures=None) for own in described]
        described = jax.tree.map(lambda *leaves: np.stack(leaves), *parts)
    if not isinstance(described, TCR) or described.scores.ndim != 2:
        raise ValueError(
            "`described` must be a list of TCRs, or a stack with one leading axis. To take one "
            "seed of a larger stack, use `jax.tree.map(lambda leaf: leaf[0], stack)`."
        )
    count = len(described.scores)
    names = tuple(range(count) if steps is None else np.asarray(list(steps)).tolist())
    if len(names) != count:
        raise ValueError(f"There are {count} TCRs, but {len(names)} `steps`. Name each once.")
    return Course(described, names)
