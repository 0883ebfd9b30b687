"""The moments of one site, from rows that come in batches of any length.

They are kept in float64, since a model's first token may be thousands of times the others.
"""

from typing import Any

import jax
import numpy as np

from tcrjax.core import Concepts, Layout
from tcrjax.numerics import Moments, moments

BLOCK = 1024


class _Running:
    """Rows wait until they fill a block, so that one compiled shape serves every batch."""

    def __init__(self, total: Moments | None = None) -> None:
        self.total, self.layout = total, Layout()
        self.waiting: list[tuple[np.ndarray, np.ndarray]] = []

    def add(self, features: np.ndarray, concepts: Concepts) -> None:
        if concepts.layout != self.layout:
            self.flush()
            self.layout = concepts.layout
        if len(features):
            self.waiting.append((features, np.asarray(concepts.columns)))
        if sum(len(rows) for rows, _ in self.waiting) >= BLOCK:
            self.flush(whole_blocks=True)

    def flush(self, whole_blocks: bool = False) -> Moments | None:
        if not self.waiting:
            return self.total
        both = [np.concatenate(parts) for parts in zip(*self.waiting, strict=True)]
        end = len(both[0]) - len(both[0]) % BLOCK * whole_blocks
        for start in range(0, end, BLOCK):
            count = min(BLOCK, end - start)
            block: Any = [part[start : start + count].astype(float) for part in both]
            rows, columns = (np.pad(part, [(0, BLOCK - count), (0, 0)]) for part in block)
            with jax.enable_x64(True):
                labels = Concepts(columns, None, self.layout)
                part = moments(rows, labels, weights=np.arange(BLOCK) < count)
                self.total = jax.block_until_ready(self.total.merge(part) if self.total else part)
        self.waiting = [(both[0][end:].copy(), both[1][end:].copy())] * (end < len(both[0]))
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
        known = concepts.known
        known = np.ones((len(features), len(names)), bool) if known is None else known
        for index, name in enumerate(names):
            if name not in self.own and not known[:, index].all():
                self.own[name] = _Running(self.of(name))  # until now, its rows were all rows
            if name in self.own:
                own = take(concepts.select([index]), known[:, index])
                self.own[name].add(features[known[:, index]], own)
        # Here the columns of those concepts only hold their place.
        self.whole.add(features, jax.tree.map(np.nan_to_num, concepts))

    def all_rows(self) -> Moments | None:
        """For their mean and covariance. Like `of`, use the result with x64 on."""
        return self.whole.flush()

    def of(self, name: str) -> Moments | None:
        """The moments of the rows that have this concept's label."""
        if name in self.own:
            return self.own[name].flush()
        with jax.enable_x64(True):
            return (whole := self.all_rows()) and whole.select([name])


def take(concepts: Concepts, rows: Any) -> Concepts:
    return jax.tree.map(lambda leaf: np.asarray(leaf)[rows], concepts)


def require_labels(name: str, found: Moments | None) -> Moments:
    if found is None or not np.asarray(found.concept_variance).any():
        raise ValueError(
            f"The concept {name!r} has {'one value' if found else 'no label'} on all tokens that "
            "are not padding. Give batches in which it varies."
        )
    return found
