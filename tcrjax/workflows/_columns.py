"""From the names that a user typed to the labels and features of a file."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tcrjax.core import Labels, check_width, source_codes
from tcrjax.data import Table, listed, require_memory
from tcrjax.evaluation import Dataset, Names, known_rows, split_codes

KINDS = "classes", "continuous"
# The least that a job holds at once, in copies of the features, their covariance and the classes.
COPIES, COVARIANCES, COPIES_OF_CLASSES = 6, 8, 2
MOST_SHOWN = 10


@dataclasses.dataclass(frozen=True)
class Columns:
    """Which columns play which part, as the user named them. A label may be `NAME:KIND`."""

    concepts: Sequence[str]
    features: str = "features"
    task: str | None = None
    split: str | None = None
    source: str | None = None
    intersect: bool = False
    given: str | None = None
    skip_missing: bool = False


class Label(NamedTuple):
    """A label column, and its kind if the user said."""

    name: str
    kind: Any = None


def read_features(table: Table, data: Dataset) -> np.ndarray:
    classes = sum(len(own.classes or ()) for own in data.concepts.values())
    _require_room(table, data.shape[0], table.shape(data.names.columns)[1], classes)
    rows = table.features(data.names.columns)
    return rows if len(rows) == len(data.places) else rows[data.places]


def select(table: Table, columns: Columns, streams: bool = False, splits: bool = False) -> Dataset:
    """The checked labels, as yet without features. The split is read only if the job `splits`.

    Features that will not fit in memory are refused first, unless the job `streams` them.
    """
    wanted = dict(sorted(find_concepts(table, columns.concepts).items()))
    task = _label(table, columns.task, "--task") if columns.task else None
    given = _label(table, columns.given, "--given") if columns.given else None
    source = table.require(columns.source, "--source") if columns.source else None
    # Drawing a split over the file's own would put its test rows into training.
    split = table.require(columns.split, "--split") if columns.split else table.find("split")
    labelled = list(dict.fromkeys([*wanted.values(), *filter(None, [task, given])]))
    grouping = list(filter(None, [source, split if splits else None]))
    used = [label.name for label in labelled] + grouping
    feature_names = table.feature_names(columns.features, [*used, *filter(None, [split])])
    rough_count, width = table.shape(feature_names)
    _require_room(table, 0 if streams else rough_count, width)

    table.fetch(used)
    count, skip = table.count(feature_names[0]), columns.skip_missing
    table.check_order(set(feature_names))
    labels = {label: table.labels(label.name, count, label.kind, skip) for label in labelled}
    keys = {name: table.keys(name, count, skip) for name in grouping}
    gaps = {label.name: ~known_rows(own) for label, own in labels.items()}
    gaps |= {name: missing for name, (_, missing) in keys.items()}
    # A row that has any of the concepts still counts for those, and one with none for the task.
    needed = [*grouping, *(label.name for label in (task, given) if label)]
    unlabelled = np.all([gaps[name] for name in wanted], axis=0)
    kept = ~np.any([unlabelled & (task is None), *(gaps[name] for name in needed)], axis=0)
    if not (kept & ~unlabelled).any():
        raise ValueError(f"{table.origin} has no row with all of {listed(gaps)}. Name fewer.")
    labels = {label: _rows(own, kept) for label, own in labels.items()}

    notes = [features_note((count, width), feature_names), *_label_notes(labels)]
    if counts := [f"{own.sum()} of {name!r}" for name, own in gaps.items() if own.any()]:
        notes.append(f"Missing labels skipped: {', '.join(counts)}. {kept.sum()} rows are in use.")
    task_name, given_name = (label.name if label else None for label in (task, given))
    return Dataset(
        np.empty((kept.sum(), 0)),
        {name: labels[label] for name, label in wanted.items()},
        task=labels[task] if task else None,
        given=labels[given] if given else None,
        split=_split(table, keys[split][0], split)[kept] if split and splits else None,
        source=source_codes(keys[source][0], (count,))[kept] if source else None,
        weights=None,
        places=np.flatnonzero(kept),
        shape=(count,),
        names=Names(table.origin, task_name, given_name, feature_names, split, source),
        notes=tuple(notes),
    )


def edited_features(
    original: Table, names: Sequence[str], edited: Table, name: str | None, usual: str
) -> tuple[np.ndarray, str]:
    """The features of a file that holds an edit of `original`, and a note of what was read."""
    if name is None and all(map(edited.find, names)):
        own = [edited.require(column, "--edited-features") for column in names]
    else:
        lone = next(iter(edited.columns)) if len(edited.columns) == 1 else None
        wanted = name or lone or ("features" if edited.find("features") else usual)
        try:
            own = edited.feature_names(wanted)
        except ValueError as error:
            raise ValueError(str(error).replace("--features", "--edited-features")) from error
    count, edited_count = original.count(names[0]), edited.count(own[0])
    if count != edited_count:
        raise ValueError(
            f"{edited.origin} has {edited_count} rows, but {original.origin} has {count}. Give "
            "--edited the edit of every row, in the same order."
        )
    _require_room(edited, *edited.shape(own))
    dataclasses.replace(original, beside=(edited,)).check_order({*names, *own})
    rows = edited.features(own)
    return rows, f"Edited f{features_note(rows.shape, own)[1:]}"


def features_note(shape: Sequence[int], names: Sequence[str]) -> str:
    return f"Features: {shape[0]} rows of width {shape[1]}, from {listed(names)}."


def _label(table: Table, text: str, option: str) -> Label:
    name, kind = _without_kind(table, text)
    return Label(table.require(name, option), kind)


def _without_kind(table: Table, text: str) -> tuple[str, str | None]:
    """A column's own name may hold a colon."""
    name, colon, kind = text.rpartition(":")
    kind = kind.strip().lower()
    if not colon or table.find(text):
        return text, None
    if kind not in KINDS and table.find(name):
        raise ValueError(f"{text!r} names no kind. Write {name}:classes or {name}:continuous.")
    return (name, kind) if kind in KINDS else (text, None)


def find_concepts(table: Table, texts: Sequence[str]) -> dict[str, Label]:
    """Each text is a column, or else several with commas between."""
    found = {}
    for text in texts:
        whole = table.find(text) or table.find(text.rpartition(":")[0] or text)
        listing = "," in text and not (whole and "," in whole)
        for part in filter(str.strip, text.split(",")) if listing else [text]:
            label = _label(table, part, "--concept")
            found[label.name] = label
    if not found:
        raise ValueError(f"Name a column of {table.origin} with --concept.")
    return found


def _require_room(table: Table, count: int, width: int, classes: int = 0) -> None:
    check_width(width, f"{table.origin}: the features")
    needed = 4 * width * (COPIES * count + COVARIANCES * width)
    needed += 4 * COPIES_OF_CLASSES * count * classes
    rows = f"{count:,} rows" if count else "Features"
    labelled = f", with {classes:,} classes," if classes > width else ""
    require_memory(needed, f"{table.origin}: {rows} of width {width:,}{labelled}")


def _rows(labels: Labels, kept: np.ndarray) -> Labels:
    labels = labels[kept]
    return dataclasses.replace(labels, known=None) if known_rows(labels).all() else labels


def _split(table: Table, values: np.ndarray, name: str) -> np.ndarray:
    try:
        return split_codes(values, name)
    except ValueError as error:
        raise ValueError(f"{table.homes[name].origin}: column {error}") from error


def _label_notes(labels: dict[Label, Labels]) -> list[str]:
    if len(labels) <= MOST_SHOWN:
        return [_label_note(*pair) for pair in labels.items()]
    continuous = sum(own.classes is None for own in labels.values())
    return [f"Of {len(labels)} label columns, {continuous} are read as continuous."]


def _label_note(label: Label, labels: Labels) -> str:
    """With the classes spelled out, a stray spelling that became one of its own is seen."""
    name, classes = label.name, labels.classes
    if classes is None:
        return f"{name!r} is read as continuous."
    note = f"{name!r} has {len(classes)} classes"
    if len(classes) <= MOST_SHOWN:
        return f"{note}: {', '.join(map(repr, classes))}."
    if label.kind or isinstance(classes[0], str):
        return f"{note}."
    return f"{note}. If it is a quantity, write {name}:continuous."
