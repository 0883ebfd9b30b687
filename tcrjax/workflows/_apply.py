"""Apply a saved eraser to a file, a chunk of rows at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tcrjax.data import Table, carried_columns, load_eraser, read_notes, write_rows

from ._columns import features_note
from ._output import Progress, carried_notes, quiet


def apply(
    saved: Path, table: Table, out: Path, features: str | None = None, progress: Progress = quiet
) -> dict[str, Any]:
    """Write the edited features. By default they come from the columns of the fit."""
    eraser = load_eraser(saved)
    names = _feature_names(table, features, read_notes(saved))
    others = carried_columns(table, names, out)
    rough_count, width = table.shape(names)
    if eraser.widths[-1] != width:
        raise ValueError(
            f"{table.origin} has features of width {width}, but {saved} was fitted on "
            f"{eraser.widths[-1]}. Give it features from the same encoder, or name other columns "
            "with --features."
        )
    if others:
        table.check_order(set(names))

    def edited() -> Iterator[tuple[np.ndarray, Any]]:
        done = 0
        for rows, cells in table.feature_batches(names, others):
            progress("editing rows", done, max(rough_count, done))
            yield np.asarray(eraser(rows)), cells
            done += len(rows)

    shape = write_rows(out, edited(), table, names)
    notes = [features_note((shape[0], width), names), *carried_notes(others)]
    return {"out": str(out), "shape": list(shape), "notes": notes}


def _feature_names(table: Table, features: str | None, notes: dict[str, Any]) -> list[str]:
    fitted_on = notes.get("feature_columns", [])
    if features is None and len(fitted_on) > 1 and table.find(fitted_on[0]):
        return [table.require(name, "--features") for name in fitted_on]
    if (
        features is None
        and fitted_on
        and (table.find(fitted_on[0]) or table.find(f"{fitted_on[0]}_0"))
    ):
        features = fitted_on[0]
    labels = [*notes.get("concepts", []), notes.get("task"), notes.get("given")]
    return table.feature_names(features or "features", [table.find(n) or n for n in labels if n])
