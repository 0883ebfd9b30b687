"""Apply a saved eraser to a file, a chunk of rows at a time."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tcrjax.core import Tally, warn
from tcrjax.data import Table, carried_columns, check_order, load_eraser, read_notes, write_rows
from tcrjax.erasers import Oracle

from ._columns import features_note
from ._fitted import fitted_features
from ._output import Progress, carried_notes, quiet


def apply(
    saved: Path, table: Table, out: Path, features: str | None = None, progress: Progress = quiet
) -> dict[str, Any]:
    """Write the edited features. By default they come from the columns of the fit."""
    eraser, tally = load_eraser(saved), Tally()
    names, encoding = chosen = fitted_features(table, saved, eraser, read_notes(saved), features)
    others = carried_columns(table, names, out)
    rough_count, width = table.shape(*chosen)
    if others or not set(names) <= set(table.columns):
        check_order(table, set(names))

    labels = _labels(table, eraser, names[0])

    def edited() -> Iterator[tuple[np.ndarray, Any]]:
        done = 0
        for rows, cells in table.feature_batches(names, others, encoding, tally):
            progress("editing rows", done, max(rough_count, done))
            own = {name: column[done : done + len(rows)] for name, column in labels.items()}
            yield np.asarray(eraser(rows, *[own] * bool(own))), cells
            done += len(rows)

    shape = write_rows(out, edited(), table, names, encoding)
    notes = [features_note(table, (shape[0], width), chosen), *carried_notes(others)]
    warnings = encoding.surprises(tally) if encoding else []
    for message in warnings:
        warn(message)
    return {"out": str(out), "shape": list(shape), "notes": notes, "warnings": warnings}


def _labels(table: Table, eraser: Any, features: str) -> dict[str, np.ndarray]:
    """The columns of the concepts, if the eraser needs them."""
    oracle = next((own for own in getattr(eraser, "stages", ()) if isinstance(own, Oracle)), None)
    found = {}
    for name, _, classes in oracle.layout if oracle else ():
        if not (column := table.find(name)):
            raise ValueError(
                f"This eraser needs each row's {name!r}, and {table.origin} has no such column. "
                "Add it, or name a file that has it with --labels."
            )
        own = table.labels(column, table.count(features), "classes" if classes else "continuous")
        found[name] = own.decoded() if classes else np.asarray(own.values)
    return found


def check_arguments(saved: Path, file: Path) -> None:
    if _is_saved(file) and not _is_saved(saved):
        mended = shlex.join(["tcrjax", "apply", str(file), str(saved)])
        raise ValueError(f"{file} is the eraser, which comes first: `{mended}`.")


def _is_saved(path: Path) -> bool:
    try:
        return (path.is_dir() or path.suffix == ".safetensors") and read_notes(path) is not None
    except (ValueError, OSError):
        return False
