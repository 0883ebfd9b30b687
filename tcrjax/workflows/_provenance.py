"""Which rows fitted an eraser. That is kept in a file of its own, and never in the eraser."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np

from tcrjax.data import (
    ERASER_FILE,
    Features,
    Table,
    as_csv,
    load_eraser,
    matched,
    read_notes,
    read_table,
)
from tcrjax.datasets import TRAIN, VAL, Dataset

from ._fitted import fitted_features
from ._output import SPLIT_FILE

PARTS = "train", "val", "test"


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
    columns = {"split": np.take(PARTS, codes)}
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
    return dataclasses.replace(table, beside=(*table.beside, other)), name


def split_of(saved: Path) -> Path | None:
    """The split that `erase` wrote beside an eraser."""
    folder = saved.parent if saved.name == ERASER_FILE else saved
    return folder / SPLIT_FILE if (folder / SPLIT_FILE).is_file() else None


def are_its_rows(table: Table, path: Path) -> bool | None:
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
    home = table.homes[name]
    by_key = table.key in home
    if not by_key and are_its_rows(table, Path(home.origin)) is False:
        raise ValueError(
            f"{home.origin} was drawn for other rows than those of {table.origin}, or for another "
            "order. Give the file that `erase` was given. If the eraser saw none of these rows, "
            "use --unseen in its place."
        )
