"""Apply a saved eraser to a file, a chunk of rows at a time."""

import shlex
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tcrjax.core import Labels, Progress, few, quiet
from tcrjax.data import (
    Table,
    carried_columns,
    check_order,
    listed,
    load_eraser,
    matching,
    read_notes,
    write_anndata,
    write_rows,
)
from tcrjax.erasers import ALIGN, check_leakage, layout_of
from tcrjax.evaluation import intersect

from ._columns import features_note
from ._fitted import erased_concepts, fitted_features
from ._output import carried_notes


def apply(
    saved: Path,
    table: Table,
    out: Path,
    features: str | None = None,
    progress: Progress = quiet,
    keep: Sequence[str] = (),
    accept_leakage: bool = False,
) -> dict[str, Any]:
    """Write the edited features, with the rows' key and split and the columns to `keep`.

    By default the features come from the columns of the fit.
    """
    eraser: Any = load_eraser(saved)
    fit = read_notes(saved)
    leaks = check_leakage(eraser, accept_leakage)
    names, encoding = chosen = fitted_features(table, saved, eraser, fit, features)
    erased = erased_concepts(eraser, fit)
    concepts = {own for name in erased if (own := table.find(name))}
    available = carried_columns(table, names, out)
    if keep and out.suffix.lower() == ".npy":
        raise ValueError("An .npy holds the edit alone. For --keep, write a .parquet or .csv.")
    wanted = {table.key, table.find(fit.get("split") or "split")}
    wanted |= _kept(table, keep, names, concepts)
    others = [name for name in available if name in wanted]
    rough_count, width = table.shape(*chosen)
    check_order(table, set(names))

    labels = _labels(table, eraser, names[0])

    def edited() -> Iterator[tuple[np.ndarray, Any]]:
        done = 0
        for rows, cells in table.feature_batches(names, others, encoding):
            progress("editing rows", done, max(rough_count, done))
            own = {name: column[done : done + len(rows)] for name, column in labels.items()}
            yield np.asarray(eraser(rows, own) if own else eraser(rows)), cells
            done += len(rows)

    notes, whole = [], False
    if out.suffix.lower() == ".h5ad":
        # An alignment hides nothing, so all that the file holds may stay.
        whole = _is_alignment(eraser) and not keep
        shape, name = write_anndata(out, edited(), table, names, None if whole else others)
        notes.append(f"The edit is obsm[{name!r}]{', beside all of the input' if whole else ''}.")
    else:
        shape = write_rows(out, edited(), table, names, encoding)
    notes.insert(0, features_note(table, (shape[0], width), chosen))
    if not whole:
        notes += carried_notes(others)
        if left := [name for name in available if name not in others]:
            notes.append(f"Left out: {listed(left)}. --keep names columns to write unedited.")
    if shown := [name for name in others if name in concepts]:
        leaks.append(f"The output gives the concept away: it holds {listed(shown)} unedited.")
    notes += leaks
    return {"out": str(out), "shape": list(shape), "notes": notes, "warnings": []}


def _is_alignment(eraser: Any) -> bool:
    judged = getattr(eraser, "judgement", None)
    return judged.is_alignment if judged else getattr(eraser, "method", None) == ALIGN


def _kept(
    table: Table, keep: Sequence[str], features: Sequence[str], concepts: Collection[str]
) -> set[str]:
    """The columns that `keep` names. A pattern passes over the concepts, which must be named."""
    kept = set()
    for text in keep:
        for part in table.split_list(text):
            found = [] if table.find(part) else matching(table.file_of, part)
            kept |= set(found) - set(concepts) if found else {table.require(part, "--keep")}
            if table.find(part) in features:
                raise ValueError(
                    f"{part!r} is a feature, which the edit replaces. Leave it out of --keep."
                )
    return kept


def _labels(table: Table, eraser: Any, features: str) -> dict[str, np.ndarray]:
    """The columns of the concepts, if the eraser needs them."""

    def read(name: str, kind: Any) -> Labels:
        if not table.find(name) and " & " in name:
            return intersect({part: read(part, kind) for part in name.split(" & ")})
        if not (column := table.find(name)):
            raise ValueError(
                f"This eraser needs each row's {name!r}, and {table.origin} has no such column. "
                "Add it, or name a file that has it with --labels."
            )
        return table.labels(column, table.count(features), kind)

    found = {}
    for name, _, classes in layout_of(getattr(eraser, "stages", ())):
        own = read(name, "classes" if classes else "continuous")
        found[name] = own.decoded() if classes else np.asarray(own.values)
        if classes and (new := set(found[name]) - set(classes)):
            raise ValueError(
                f"{table.origin} has {few(sorted(map(repr, new)))} in {name!r}, which this eraser "
                f"has not met. It knows {few(list(map(repr, classes)))}. Fit it again with rows of "
                "every class."
            )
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
