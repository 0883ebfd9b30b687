"""From the names that a user typed to the labels and features of a file."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tcrjax.core import Labels, check_width, source_codes
from tcrjax.data import FeatureRequest, Features, Table, check_order, listed, require_memory
from tcrjax.datasets import (
    SPELLINGS,
    Dataset,
    Names,
    is_constant,
    is_large,
    known_rows,
    split_codes,
)
from tcrjax.evaluation import intersect
from tcrjax.judging import sample_sizes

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
    drop: Sequence[str] = ()
    copies: bool | None = None
    pairs: str | None = None


class Label(NamedTuple):
    """A label column, and its kind if the user said."""

    name: str
    kind: Any = None


def load_dataset(
    table: Table,
    columns: Columns,
    seed: int | None,
    fitted: Features | None = None,
    streams: bool = False,
) -> Dataset:
    """The rows with their split, or one drawn by `seed`. With no seed they have none.

    If the job `streams`, large features stay in their file, unless they are a table with text.
    """
    data = select(table, columns, streams, splits=seed is not None, fitted=fitted)
    _check_labels(data)
    for name in (name for name, labels in data.concepts.items() if labels.classes is None):
        data = data.with_notes(f"The leakage of {name!r} is R², and it forms no groups.")
    if columns.intersect:
        data = data.replace(concepts={" & ".join(data.concepts): intersect(data.concepts)})
    features = Features([*data.names.columns], data.encoding)
    has_text = data.encoding is not None and data.encoding.has_text
    if streams and not has_text and is_large((data.shape[0], table.shape(*features)[1])):
        data = streamed(table, features, data)
    else:
        data = data.with_features(read_features(table, data))
    if data.split is not None:
        data = data.with_notes(f"The split is read from {data.names.split!r}.")
    if seed is not None:
        data = data.for_fitting(seed)
    return data.with_carriers()


def _check_labels(data: Dataset) -> None:
    origin, task_name = data.names.origin, data.names.task
    if task_name in data.concepts:
        raise ValueError(
            f"{task_name!r} is both the task and a concept. It cannot be kept and erased."
        )
    if data.names.given in data.concepts:
        raise ValueError(
            f"{data.names.given!r} is both given and a concept. Name another with --given."
        )
    for name, labels in data.concepts.items():
        if is_constant(labels):
            raise ValueError(f"{origin}: column {name!r} has only one value. Name another.")
    if data.task is not None and data.task.classes is None:
        raise ValueError(
            f"{origin}: the task {task_name!r} is continuous, and accuracy needs classes. Bin it, "
            f"or if its values are classes, write {task_name}:classes."
        )


def read_features(table: Table, data: Dataset) -> np.ndarray:
    classes = sum(len(own.classes or ()) for own in data.concepts.values())
    require_room(table, data.shape[0], table.shape(data.names.columns, data.encoding)[1], classes)
    rows = table.features(data.names.columns, data.encoding)
    return rows if len(rows) == len(data.places) else rows[data.places]


def streamed(table: Table, features: Features, data: Dataset) -> Dataset:
    """The labels of `data` with these features, of which only a sample must fit in memory."""
    width = table.shape(*features)[1]
    require_room(table, min(len(data.places), sum(sample_sizes(width))), width)
    names, encoding = features
    return data.with_stream(lambda: (own for own, _ in table.feature_batches(names, (), encoding)))


def select(
    table: Table,
    columns: Columns,
    streams: bool = False,
    splits: bool = False,
    fitted: Features | None = None,
) -> Dataset:
    """The checked labels, as yet without features. The split is read only if the job `splits`.

    Features that will not fit in memory are refused first, unless the job `streams` them. They
    are those that a saved eraser was `fitted` on, if there is one.
    """
    wanted = dict(sorted(find_concepts(table, columns.concepts).items()))
    task = _label(table, columns.task, "--task") if columns.task else None
    given = _label(table, columns.given, "--given") if columns.given else None
    source = table.require(columns.source, "--source") if columns.source else None
    pairs = table.require(columns.pairs, "--pairs") if columns.pairs else None
    # Drawing a split over the file's own would put its test rows into training.
    split = table.require(columns.split, "--split") if columns.split else table.find("split")
    labelled = list(dict.fromkeys([*wanted.values(), *filter(None, [task, given])]))
    grouping = list(filter(None, [source, pairs, split if splits else None]))
    used = [label.name for label in labelled] + grouping
    taken = [*used, *filter(None, [split, table.key])]
    request = FeatureRequest(table, columns.features, taken, columns.drop)
    unusable = {} if fitted else request.unusable()
    chosen = fitted or dataclasses.replace(request, labels=[*taken, *unusable]).choose()
    feature_names, encoding = chosen
    rough_count, width = table.shape(*chosen)
    require_room(table, 0 if streams else rough_count, width)

    table.fetch(used)
    count, skip = table.count(feature_names[0]), columns.skip_missing
    check_order(table, set(feature_names))
    spare, spare_notes = _spare_rows(table, count)
    labels = {own: table.labels(own.name, count, own.kind, skip | spare) for own in labelled}
    keys = {name: table.keys(name, count, skip | spare) for name in grouping}
    gaps = {label.name: ~known_rows(own) for label, own in labels.items()}
    gaps |= {name: missing for name, (_, missing) in keys.items()}
    # A row that has any of the concepts still counts for those, and one with none for the task.
    needed = [*grouping, *(label.name for label in (task, given) if label)]
    unlabelled = np.all([gaps[name] for name in wanted], axis=0)
    kept = ~np.any([spare, unlabelled & (task is None), *(gaps[name] for name in needed)], axis=0)
    gaps = {name: missing & ~spare for name, missing in gaps.items()}
    if not (kept & ~unlabelled).any():
        raise ValueError(f"{table.origin} has no row with all of {listed(gaps)}. Name fewer.")
    labels = {label: _rows(own, kept) for label, own in labels.items()}

    notes = [features_note(table, (count, width), chosen), *_label_notes(labels), *spare_notes]
    if unusable:
        notes.insert(1, _left_out_note(unusable))
    if table.key:
        notes.append(f"Rows are matched by {table.key!r}.")
    elif table.label_files:
        notes.append("The files' rows are matched by position. To match by a column, use --on.")
    notes += encoding.notes() if encoding and not splits else []  # else the train rows decide
    if counts := [f"{own.sum()} of {name!r}" for name, own in gaps.items() if own.any()]:
        notes.append(f"Missing labels skipped: {', '.join(counts)}. {kept.sum()} rows are in use.")
    codes = None
    if split and splits:  # the parts that are no split have names that `_split` would refuse
        values = keys[split][0]
        codes = _split(table, np.where(spare, values[kept.argmax()], values), split)[kept]
    task_name, given_name = (label.name if label else None for label in (task, given))
    return Dataset(
        np.empty((kept.sum(), 0)),
        {name: labels[label] for name, label in wanted.items()},
        task=labels[task] if task else None,
        given=labels[given] if given else None,
        split=codes,
        source=source_codes(keys[source][0], (count,))[kept] if source else None,
        weights=None,
        places=np.flatnonzero(kept),
        shape=(count,),
        names=Names(table.origin, task_name, given_name, feature_names, split, source),
        notes=tuple(notes),
        encoding=encoding,
        provisional=fitted is None,
        copies=columns.copies,
        pairs=source_codes(keys[pairs][0], (count,))[kept] if pairs else None,
    )


def _spare_rows(table: Table, count: int) -> tuple[np.ndarray, list[str]]:
    """The rows of a data set's parts that are no split, such as IMDb's `unsupervised`."""
    parts = table.stored.parts
    spare = [part for part in parts if part.lower() not in SPELLINGS]
    if len(spare) in (0, len(parts)):
        return np.zeros(count, bool), []
    rows = np.isin(table.column("split"), spare)
    note = f"Left out, as neither train, val nor test: {rows.sum()} rows of {listed(spare)}."
    return rows, [note]


def features_note(
    table: Table, shape: Sequence[int], chosen: Features, title: str = "Features"
) -> str:
    names, encoding = chosen
    width = "" if encoding and encoding.has_text else f" of width {shape[1]}"
    source = table.origin if table.stored.nameless else listed(names)
    return f"{title}: {shape[0]} rows{width}, from {source}."


def _left_out_note(unusable: dict[str, str]) -> str:
    kinds = {
        kind: [name for name, own in unusable.items() if own == kind] for kind in unusable.values()
    }
    parts = "; ".join(f"{listed(names)} ({kind})" for kind, names in kinds.items())
    return f"Left out, since they cannot be features: {parts}."


def _label(table: Table, text: str, option: str) -> Label:
    """The column and kind in `NAME` or `NAME:KIND`. A column's own name may hold a colon."""
    name, colon, kind = text.rpartition(":")
    kind = kind.strip().lower()
    if colon and not table.find(text):
        if kind in KINDS:
            return Label(table.require(name, option), kind)
        if table.find(name):
            raise ValueError(f"{text!r} names no kind. Write {name}:classes or {name}:continuous.")
    return Label(table.require(text, option))


def find_concepts(table: Table, texts: Sequence[str]) -> dict[str, Label]:
    """Each text is a column, or else several with commas between."""
    found = {}
    for text in texts:
        whole = table.find(text) or table.find(text.rpartition(":")[0] or text)
        listing = "," in text and not (whole and "," in whole)
        for part in filter(str.strip, text.split(",")) if listing else [text]:
            label = _label(table, part, "the concept")
            found[label.name] = label
    if not found:
        raise ValueError(f"No concept is named. Name a column of {table.origin}.")
    return found


def require_room(table: Table, count: int, width: int, classes: int = 0) -> None:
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
        raise ValueError(f"{table.file_of[name].origin}: column {error}") from error


def _label_notes(labels: dict[Label, Labels]) -> list[str]:
    if len(labels) <= MOST_SHOWN:
        return [_label_note(*pair) for pair in labels.items()]
    continuous = sum(own.classes is None for own in labels.values())
    return [f"Of {len(labels)} label columns, {continuous} are read as continuous."]


def _label_note(label: Label, labels: Labels) -> str:
    """The classes are listed, so that the user sees a typo that has become a class."""
    name, classes = label.name, labels.classes
    if classes is None:
        return f"{name!r} is read as continuous."
    note = f"{name!r} has {len(classes)} classes"
    if len(classes) <= MOST_SHOWN:
        return f"{note}: {', '.join(map(repr, classes))}."
    if label.kind or isinstance(classes[0], str):
        return f"{note}."
    return f"{note}. If it is a quantity, write {name}:continuous."
