"""Checked, split rows, ready for an eraser."""

import dataclasses
import hashlib
from typing import Any

import jax
import numpy as np

from tcrjax.data import Table
from tcrjax.evaluation import SPLITS, draw_split, intersect, split_units
from tcrjax.numerics import Labels, row_identities

from ._columns import Columns, Selection, select

TRAIN, VAL, TEST = range(3)


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Rows ready for a workflow. `notes` tells the user what was decided on their behalf.

    `numbers` are the rows' places in the file.
    """

    origin: str
    features: np.ndarray
    feature_names: list[str]
    concepts: dict[str, Labels]
    task: Labels | None
    task_name: str | None
    split: np.ndarray
    source: np.ndarray | None
    notes: tuple[str, ...]
    given: Labels | None = None
    given_name: str | None = None
    numbers: np.ndarray | None = None

    def rows(self, part: int) -> tuple[np.ndarray, dict[str, Labels], Labels | None]:
        """The features, concepts and task of `TRAIN`, `VAL` or `TEST`."""
        whole = self.features, self.concepts, self.task
        return jax.tree.map(lambda column: column[self.split == part], whole)

    def at_most(self, count: int) -> "Dataset":
        """A fixed random choice of up to `count` rows of each split."""
        order = np.random.default_rng(0).permutation(len(self.split))
        kept = np.sort(np.concatenate([order[self.split[order] == p][:count] for p in range(3)]))
        if len(kept) == len(order):
            return self
        names = "features", "concepts", "task", "given", "split", "source", "numbers"
        columns = {name: getattr(self, name) for name in names}
        return dataclasses.replace(self, **jax.tree.map(lambda column: column[kept], columns))

    def condition(self) -> tuple[str | None, Labels | None]:
        """The name and labels of the classes within which fresh leakage is measured."""
        if self.given is not None and self.given.classes:
            return self.given_name, self.given
        return self.task_name, self.task

    def units(self) -> np.ndarray | None:
        """What a drawn split must keep together."""
        return _units(self.source, self.features, self.concepts)

    def counts(self) -> dict[str, int]:
        return {name: int((self.split == part).sum()) for part, name in enumerate(SPLITS)}

    def noting(self, note: str, **changes: Any) -> "Dataset":
        return dataclasses.replace(self, notes=(*self.notes, note), **changes)

    def with_validation(self, seed: int) -> "Dataset":
        """The same rows, with a fifth of the train rows set aside if none are for validation."""
        if (self.split == VAL).any():
            return self
        train = self.split == TRAIN
        split = self.split.copy()
        units = self.units()
        source = None if units is None else units[train]
        strata = [labels[train] for labels in _strata(self.concepts, self.task)]
        split[train] = draw_split(strata, train.sum(), seed, source, shares=(0.8, 0.2))
        if not (split == VAL).any():
            raise ValueError(
                f"{self.origin} has too few train rows to choose settings on. Add rows."
            )
        note = (
            f"The split has no validation rows, so {(split == VAL).sum()} train rows serve as such."
        )
        return self.noting(note, split=split)


def fingerprint(arrays: Any, setup: str) -> str:
    """A digest that changes with any leaf or name in a pytree, or with the text."""
    leaves, structure = jax.tree.flatten(arrays)
    return digest(np.array(f"{structure}{setup}"), *map(np.asarray, leaves))


def digest(*arrays: np.ndarray) -> str:
    result = hashlib.sha256()
    for array in arrays:
        result.update(f"{array.dtype}{array.shape}".encode())
        result.update(np.ascontiguousarray(array).view(np.uint8).data)
    return result.hexdigest()


def load_dataset(table: Table, columns: Columns, seed: int) -> Dataset:
    found = select(table, columns, splits=True)
    _check_labels(found)
    concepts, source, notes = found.concepts, found.source, list(found.notes)
    notes += [
        f"The leakage of {name!r} is R², and it forms no groups."
        for name, labels in concepts.items()
        if labels.classes is None
    ]
    if columns.intersect:
        concepts = {" & ".join(concepts): intersect(concepts)}
    features = found.features()
    if found.split is not None:
        split = found.split
        notes.append(f"The split is read from {found.split_name!r}.")
    else:
        units = _units(source, features, concepts)
        split = draw_split(_strata(concepts, found.task), len(features), seed, units)
        together = f", keeping each {found.source_name!r} together" * (source is not None)
        notes.append(f"No split column: drew a stratified 60/20/20 one with seed {seed}{together}.")
    data = Dataset(
        table.origin,
        features,
        found.feature_names,
        concepts,
        found.task,
        found.task_name,
        split,
        source,
        (*notes, *_overlap_notes(features, split, found)),
        found.given,
        found.given_name,
        np.flatnonzero(found.kept),
    )
    _check_split(data)
    return data


def _check_labels(found: Selection) -> None:
    origin, task_name = found.table.origin, found.task_name
    if task_name in found.concepts:
        raise ValueError(
            f"{task_name!r} is both the task and a concept. It cannot be kept and erased."
        )
    if found.given_name in found.concepts:
        raise ValueError(
            f"{found.given_name!r} is both given and a concept. Nothing goes beyond itself."
        )
    for name, labels in found.concepts.items():
        if _is_constant(labels):
            raise ValueError(f"{origin}: column {name!r} has only one value. Name another.")
    if found.task is not None and found.task.classes is None:
        raise ValueError(
            f"{origin}: the task {task_name!r} is continuous, and accuracy needs classes. Bin it, "
            f"or if its values are classes, write {task_name}:classes."
        )


def _is_constant(labels: Labels) -> bool:
    known = labels if labels.known is None else labels[np.unique(np.nonzero(labels.known)[0])]
    return bool((known.values == known.values[:1]).all())


def _overlap_notes(features: np.ndarray, split: np.ndarray, found: Selection) -> list[str]:
    """What the train rows share with the others, which makes held-out figures too kind."""
    notes, hashes, source = [], row_identities(features), found.source
    if copies := np.isin(hashes[split == TEST], hashes[split == TRAIN]).sum():
        notes.append(
            f"{copies} of {(split == TEST).sum()} test rows have the same features as a train row, "
            "so they are not held out."
        )
    if source is not None and (
        shared := np.intersect1d(source[split == TRAIN], source[split != TRAIN]).size
    ):
        notes.append(
            f"{shared} values of {found.source_name!r} have rows both in and out of train."
        )
    return notes


def _units(
    source: np.ndarray | None, features: np.ndarray, concepts: dict[str, Labels]
) -> np.ndarray | None:
    return split_units(source, features, [np.nan_to_num(own.values) for own in concepts.values()])


def _strata(concepts: dict[str, Labels], task: Labels | None) -> list[np.ndarray]:
    return [np.asarray(c.values) for c in [*concepts.values(), task] if c is not None and c.classes]


def _check_split(data: Dataset) -> None:
    for part in (TRAIN, TEST):
        if not (data.split == part).any():
            raise ValueError(
                f"{data.origin} has no {SPLITS[part]} rows. Mark some as {SPLITS[part]!r} in a "
                "split column, or add rows."
            )
    for name, labels in (data.concepts | {str(data.task_name): data.task}).items():
        if labels is not None and _is_constant(labels[data.split == TRAIN]):
            raise ValueError(
                f"{data.origin}: {name!r} has only one value in the train rows, so nothing can be "
                "learned of it. Mend the split."
            )
