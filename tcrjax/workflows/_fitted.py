"""Which columns and rows fitted a saved eraser. The rows are in a split file, and never in it."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np

from tcrjax.core import few, folded
from tcrjax.data import (
    DEFAULT_FEATURES,
    ERASER_FILE,
    FeatureRequest,
    Features,
    Table,
    as_csv,
    load_eraser,
    matched,
    read_notes,
    read_table,
    unnumbered,
)
from tcrjax.datasets import SPLITS, TRAIN, VAL, Dataset
from tcrjax.frames import Column, Encoding

from ._output import SPLIT_FILE


def fitted_features(
    table: Table, saved: Path, eraser: Any, notes: dict[str, Any], wanted: str | None
) -> Features:
    """They are matched by name. `wanted` may name others, which then stand for them in order."""
    noted, width = notes.get("feature_columns", []), eraser.widths[-1]
    # Format 1 has the names only among its notes.
    encoding = eraser.encoding or (Encoding(tuple(map(Column, noted))) if noted[1:] else None)
    named = [*notes.get("concepts", []), notes.get("task"), notes.get("given")]
    labels = [table.find(name) or name for name in named if name]

    def has(name: str) -> bool:
        return bool(table.find(name) or table.find(f"{name}_0"))

    if encoding is None:
        usual = noted[0] if noted and has(noted[0]) else DEFAULT_FEATURES
        names = FeatureRequest(table, wanted or usual, labels).named()[0]
    elif wanted is None and (any(map(table.find, encoding.inputs)) or not has(DEFAULT_FEATURES)):
        names = encoding.among(list(table.file_of), table.origin)
    else:
        names, _, exact = FeatureRequest(table, wanted or DEFAULT_FEATURES, labels).named()
        if not _stand_in(names, encoding.inputs, exact):
            names = encoding.among(names, f"What --features takes from {table.origin}")
    if encoding and encoding.has_text and len(names) == len(encoding.inputs):
        return Features(names, encoding)
    if (found := table.shape(names)[1]) != width:
        raise ValueError(
            f"{table.origin} has features of width {found}, but {saved} was fitted on {width}"
            + (f", from {few(encoding.inputs)}" if encoding else "")
            + ". Give it features from the same encoder, or name other columns with --features."
        )
    one_for_each = encoding and len(names) == len(encoding.inputs)
    return Features(names, eraser.encoding if one_for_each else None)


def erased_concepts(eraser: Any, notes: dict[str, Any]) -> list[str]:
    """The names that a saved eraser has for its concepts, and for the parts of an intersection."""
    judged = getattr(eraser, "judgement", None)
    names = [*notes.get("concepts", ()), *(judged.concepts if judged else ())]
    return list(dict.fromkeys(part for name in names for part in (name, *name.split(" & "))))


def _stand_in(names: list[str], inputs: list[str], exact: set[str]) -> bool:
    """Whether the user or their numbers ordered these columns, and no name says otherwise."""
    own, theirs = list(map(folded, names)), list(map(folded, inputs))
    shared = set(own) & set(theirs)
    if not shared:
        return exact >= set(unnumbered(names))
    in_place = sum(one == other for one, other in zip(own, theirs, strict=False))
    return exact >= set(names) and len(own) == len(theirs) and in_place == len(shared)


def fitting_notes(data: Dataset, fitted_on_val: bool) -> dict[str, Any]:
    """What `apply` and `audit` need to know of the fit. Nothing in it tells of any one row."""
    return {
        "feature_columns": data.names.columns,
        "concepts": list(data.concepts),
        "task": data.names.task,
        "given": data.names.given,
        "split": data.names.split,
        "fitted_on": int(np.isin(data.split, [TRAIN, VAL] if fitted_on_val else TRAIN).sum()),
        "fitted_on_val": fitted_on_val,
    }


def split_file(data: Dataset, table: Table | None) -> bytes | None:
    """A line for each row of the file, unless the file has the split."""
    if data.names.split and (table is None or data.names.split in table.columns):
        return None
    codes = np.full(data.shape, TRAIN)  # a skipped row may share a source with the train rows
    codes[data.places] = data.split
    columns = {"split": np.take(SPLITS, codes)}
    if table is not None and table.key:
        columns = {table.key: table.column(table.key)} | columns
    return as_csv(columns)


def order_digest(table: Table, features: Features) -> str:
    """A checksum of all rows together, by which a split finds out that they have been moved."""
    result = hashlib.sha256()
    for rows, _ in table.feature_batches(features.names, (), features.encoding):
        result.update(np.ascontiguousarray(rows, "<f4").data)
    return result.hexdigest()[:8]


def with_split(table: Table, split: str | None, skip: bool) -> tuple[Table, str | None]:
    """The table and the column of its split, where `split` names that column or a file of it."""
    if not split or table.find(split) or not Path(split).is_file():
        return table, split
    other = read_table(Path(split))
    name = other.require("split", "--split")
    if table.key and other.find(table.key):
        other = matched(table, other, skip)
    return dataclasses.replace(table, label_files=(*table.label_files, other)), name


def split_of(saved: Path) -> Path | None:
    """The split that `erase` wrote beside an eraser."""
    folder = saved.parent if saved.name == ERASER_FILE else saved
    return folder / SPLIT_FILE if (folder / SPLIT_FILE).is_file() else None


def split_matches(table: Table, path: Path) -> bool | None:
    """Whether a split that `erase` wrote was for these rows, in this order. `None` if unknown."""
    folder = path.parent
    if not ((folder / ERASER_FILE).is_file() and (folder / "metrics.json").is_file()):
        return None
    recorded = json.loads((folder / "metrics.json").read_bytes()).get("order_digest")
    if path.name != SPLIT_FILE or not recorded:
        return None
    eraser, notes = load_eraser(folder), read_notes(folder)
    try:
        return order_digest(table, fitted_features(table, folder, eraser, notes, None)) == recorded
    except ValueError:  # the columns of the fit are not here to compare
        return None


def require_held_out(table: Table, split: str | None, mend: str) -> None:
    """Refuse rows of which it is not known which the eraser saw. `mend` names its split's file."""
    if not (name := table.require(split, "--split") if split else table.find("split")):
        raise ValueError(
            f"{table.origin} has no split, and only rows that the eraser never saw can be scored. "
            f"Give --split a column of train and test, or {mend}. If the eraser saw none of these "
            "rows, add --unseen."
        )
    file = table.file_of[name]
    by_key = table.key in file
    if not by_key and split_matches(table, Path(file.origin)) is False:
        raise ValueError(
            f"{file.origin} was drawn for other rows than those of {table.origin}, or for another "
            "order. Give the file that `erase` was given. If the eraser saw none of these rows, "
            "use --unseen in its place."
        )
