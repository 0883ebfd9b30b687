"""The moments of one site, from rows that come in batches of any length.

The host sums them in float64, since a model's first token may be thousands of times the others.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from tcrjax.core import Concepts, Layout, Sample, hosted
from tcrjax.numerics import Moments, sample_moments

BLOCK = 1024


class _Running:
    """Rows wait until they fill a block, for which a merge costs little beside the product."""

    def __init__(self, total: Moments | None = None) -> None:
        self.total, self.layout = total, Layout()
        self.waiting: list[tuple[np.ndarray, Any]] = []

    def add(self, features: np.ndarray, concepts: Concepts) -> None:
        if concepts.layout != self.layout:
            self.flush()
            self.layout = concepts.layout
        if len(features):
            self.waiting.append((features, concepts.columns))
        if sum(len(rows) for rows, _ in self.waiting) >= BLOCK:
            self.flush()

    def flush(self) -> Moments | None:
        if self.waiting:
            both: Any = map(np.concatenate, zip(*self.waiting, strict=True))
            rows, columns = both
            weights: Any = np.ones(len(rows))
            sample = Sample(rows, Concepts(columns, None, self.layout), weights)
            part = hosted(sample_moments)(sample, exact=True)
            self.total, self.waiting = merged([self.total, part]), []
        return self.total


class Tally:
    """Moments of all rows, and for each concept that lacks some labels, those of its own rows."""

    def __init__(self) -> None:
        self.names: tuple[str, ...] = ()
        self.whole = _Running()
        self.own: dict[str, _Running] = {}

    def add(self, features: np.ndarray, concepts: Concepts) -> None:
        names = concepts.layout.names
        if self.names not in ((), names):
            raise ValueError(
                f"One batch has the concepts {list(self.names)} and another {list(names)}. Give "
                "every batch the same."
            )
        self.names = names
        every = np.ones((len(features), len(names)), bool)
        known = every if concepts.known is None else np.asarray(concepts.known)
        for index, name in enumerate(names):
            if name not in self.own and not known[:, index].all():
                self.own[name] = _Running(self.of(name))  # until now, its rows were all rows
            if name in self.own:
                own = take(concepts.select([index]), known[:, index])
                self.own[name].add(features[known[:, index]], own)
        # Here the columns of those concepts only hold their place.
        self.whole.add(features, jax.tree.map(np.nan_to_num, concepts))

    def all_rows(self) -> Moments | None:
        """For their mean and covariance."""
        return self.whole.flush()

    def of(self, name: str) -> Moments | None:
        """The moments of the rows that have this concept's label."""
        if name in self.own:
            return self.own[name].flush()
        return (whole := self.all_rows()) and whole.select([name])


@hosted
def merged(parts: Sequence[Moments | None]) -> Moments | None:
    present = [own for own in parts if own]
    return functools.reduce(Moments.merge, present) if present else None


def take(concepts: Concepts, rows: Any) -> Concepts:
    return jax.tree.map(lambda leaf: np.asarray(leaf)[rows], concepts)


def require_labels(name: str, found: Moments | None) -> Moments:
    if found is None or not np.asarray(found.concept_variance).any():
        raise ValueError(
            f"The concept {name!r} has {'one value' if found else 'no label'} on all tokens that "
            "are not padding. Give batches in which it varies."
        )
    return found
