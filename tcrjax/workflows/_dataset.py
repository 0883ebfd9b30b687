"""From a file and the names of its columns to checked, split rows."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from tcrjax.data import Table
from tcrjax.evaluation import SPLITS, draw_split, intersect, split_codes
from tcrjax.numerics import Labels

TRAIN, VAL, TEST = range(3)


@dataclasses.dataclass(frozen=True)
class Columns:
    """Which columns play which part, as the user named them."""

    concepts: Sequence[str]
    features: str = "features"
    task: str | None = None
    split: str | None = None
    source: str | None = None
    intersect: bool = False
    given: str | None = None


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Rows ready for a workflow. `notes` tells the user what was decided on their behalf."""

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

    def rows(self, part: int) -> tuple[np.ndarray, dict[str, Labels], Labels | None]:
        """The features, concepts and task of `TRAIN`, `VAL` or `TEST`."""
        whole = self.features, self.concepts, self.task
        return jax.tree.map(lambda column: column[self.split == part], whole)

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
        source = None if self.source is None else self.source[train]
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

    def fingerprint(self) -> str:
        """A digest that changes with any feature, label or split."""
        whole = self.features, self.concepts, self.task, self.given, self.split
        leaves, structure = jax.tree.flatten(whole)
        return digest(np.array(str(structure)), *leaves)


def digest(*arrays: np.ndarray) -> str:
    result = hashlib.sha256()
    for array in arrays:
        result.update(f"{array.dtype}{array.shape}".encode())
        result.update(np.ascontiguousarray(array).view(np.uint8).data)
    return result.hexdigest()


def read_rows(
    table: Table, features: str, labels: Sequence[str], others: Sequence[str] = ()
) -> tuple[np.ndarray, list[str], dict[str, Labels]]:
    """The features, the columns that they came from, and the named label columns."""
    names = table.feature_names(features, [*labels, *others])
    rows = table.features(names)
    return rows, names, {name: table.labels(name, len(rows)) for name in sorted(labels)}


def features_note(rows: np.ndarray, names: list[str]) -> str:
    shown = ", ".join(names if len(names) <= 4 else [*names[:2], "...", names[-1]])
    return f"Features: {rows.shape[0]} rows of width {rows.shape[1]}, from {shown}."


def load_dataset(table: Table, columns: Columns, seed: int) -> Dataset:
    concept_names = sorted({table.require(name, "--concept") for name in columns.concepts})
    task_name = columns.task and table.require(columns.task, "--task")
    given_name = columns.given and table.require(columns.given, "--given")
    source_name = columns.source and table.require(columns.source, "--source")
    # Drawing a split over the file's own would put its test rows into training.
    split_name = table.require(columns.split, "--split") if columns.split else table.find("split")
    if task_name in concept_names:
        raise ValueError(
            f"{task_name!r} is both the task and a concept. It cannot be kept and erased."
        )
    if given_name in concept_names:
        raise ValueError(f"{given_name!r} is both given and a concept. Nothing goes beyond itself.")

    features, feature_names, concepts = read_rows(
        table,
        columns.features,
        [*concept_names, *filter(None, [task_name])],
        [*filter(None, [split_name, source_name, given_name])],
    )
    for name, labels in concepts.items():
        if (labels.values == labels.values[:1]).all():
            raise ValueError(f"{table.origin}: column {name!r} has only one value. Name another.")
    task = concepts.pop(task_name) if task_name else None
    if task is not None and task.classes is None:
        raise ValueError(
            f"{table.origin}: the task {task_name!r} is continuous, and accuracy needs classes. "
            "Bin it, or save its classes as integers or text."
        )
    read = (concepts | {task_name: task}) if task_name and task else concepts
    counts = [f"{name} has {len(c.classes)} classes" for name, c in read.items() if c.classes]
    notes = [features_note(features, feature_names)]
    notes += [f"Labels: {', '.join(counts)}."] * bool(counts)
    notes += [
        f"{name!r} is read as continuous, so its leakage is R² and it forms no groups."
        for name, labels in concepts.items()
        if labels.classes is None
    ]
    if columns.intersect:
        concepts = {" & ".join(concepts): intersect(concepts)}

    source = table.column(source_name, len(features)) if source_name else None
    if split_name:
        split = table.located(split_codes, table.column(split_name, len(features)), split_name)
        notes.append(f"The split is read from {split_name!r}.")
    else:
        split = draw_split(_strata(concepts, task), len(features), seed, source)
        together = f", keeping each {source_name!r} together" if source_name else ""
        notes.append(f"No split column: drew a stratified 60/20/20 one with seed {seed}{together}.")
    if (
        source is not None
        and (shared := np.intersect1d(source[split == TRAIN], source[split != TRAIN])).size
    ):
        notes.append(f"{shared.size} values of {source_name!r} have rows both in and out of train.")

    data = Dataset(
        table.origin,
        features,
        feature_names,
        concepts,
        task,
        task_name,
        split,
        source,
        tuple(notes),
        table.labels(given_name, len(features)) if given_name else None,
        given_name,
    )
    _check_split(data)
    return data


def _strata(concepts: dict[str, Labels], task: Labels | None) -> list[np.ndarray]:
    return [np.asarray(c.values) for c in [*concepts.values(), task] if c is not None and c.classes]


def _check_split(data: Dataset) -> None:
    for part in (TRAIN, TEST):
        if not (data.split == part).any():
            raise ValueError(
                f"{data.origin} has no {SPLITS[part]} rows. Mark some as {SPLITS[part]!r} in a "
                "split column, or add rows."
            )
    _, concepts, task = data.rows(TRAIN)
    for name, labels in (concepts | {str(data.task_name): task}).items():
        if labels is not None and (labels.values == labels.values[:1]).all():
            raise ValueError(
                f"{data.origin}: {name!r} has only one value in the train rows, so nothing can be "
                "learned of it. Mend the split."
            )
