"""Judge an edit that was made elsewhere, and write its metrics and report."""

import dataclasses
import re
from pathlib import Path
from shlex import quote
from typing import Any

import jax
import numpy as np

from tcrjax import report
from tcrjax.core import plain, row_identities
from tcrjax.data import USUAL, Features, Table, check_order, choose_features, left_out, matched
from tcrjax.evaluation import Dataset, scorecard

from ._columns import Columns, features_note, require_room
from ._dataset import about, load_dataset, verdicts
from ._output import Options, Progress, prepare_folder, quiet, write_outputs

UNSPLIT = (
    "There is no split column, so the eraser may have seen the rows that are taken as held out, "
    "which would flatter it. Mark its rows 'train' and the others 'test'."
)


def check(
    table: Table,
    columns: Columns,
    options: Options,
    edited: Table,
    out: Path,
    edited_name: str | None = None,
    test_only: bool = False,
    progress: Progress = quiet,
) -> dict[str, Any]:
    """Write `metrics.json` and `report.html`, and return the metrics."""
    data = load_dataset(table, columns, options.seed)
    if edited_name is None:
        _refuse_unjudged(table, data, columns, edited)
    rows, note = _edited_features(table, data, edited, edited_name, columns.features)
    own, theirs = row_identities(data.features), row_identities(rows[data.places])
    if np.array_equal(np.sort(own), np.sort(theirs)) and (own != theirs).any():
        raise ValueError(
            f"{edited.origin} holds the rows of {table.origin} in another order, and unedited. "
            "Give --edited the edit of every row, in the same order."
        )
    prepare_folder(out)
    progress("attacking the features", 0, 1)
    key = jax.random.key(options.seed)
    card = scorecard(data, rows, None, key=key, limit=options.limit, score_val=not test_only)
    warnings = [*card.warnings, *[UNSPLIT] * (not data.names.split)]
    summary = about(data.noting(note), options) | verdicts(card, data, "")
    summary = plain(summary | {"edited": edited.origin, "warnings": warnings})
    summary["verdict"] = summary["headlines"] + report.caveats(summary)
    return write_outputs(out, "metrics.json", summary, report.check_page(summary))


def _refuse_unjudged(original: Table, data: Dataset, columns: Columns, edited: Table) -> None:
    """A name or a date can give the concept away, so only the user may keep it from the verdict."""
    names = data.names
    parts = [*data.concepts, names.task, names.given, names.split, names.source, original.key]
    unusable = left_out(original, columns.features, list(filter(None, parts)), columns.drop)
    if held := [name for name in unusable if edited.find(name)]:
        raise ValueError(
            f"{edited.origin} still has columns that cannot be judged and may give the concept "
            f"away. Remove them, or judge the others alone with --drop {quote(','.join(held))}."
        )


def _edited_features(
    original: Table, data: Dataset, edited: Table, name: str | None, usual: str
) -> tuple[np.ndarray, str]:
    """The features of a file that holds an edit of `original`, and a note of what was read."""
    if original.key and (edited.find(original.key) or not original.beside):
        edited = matched(original, edited)
    names, text = data.names.columns, data.encoding is not None and data.encoding.has_text
    parts = [
        *data.concepts,
        data.names.task,
        data.names.given,
        data.names.split,
        data.names.source,
        original.key,
    ]
    found = [edited.find(column) for column in names]
    if name is None and (text or any(found)):
        # An edit of a table may drop columns, add some, or spread one over several.
        added = len(names) > 1 and not all(map(original.find, edited.columns))
        name = "*" if text or added or not all(found) else None
        parts = [column for column in original.homes if column not in names]
    elif name is None:
        lone = next(iter(edited.columns)) if len(edited.columns) == 1 else None
        name = lone or (USUAL if edited.find(USUAL) else usual)
    try:
        labels = {own for part in parts if part and (own := edited.find(part))}
        chosen = (
            choose_features(edited, name, labels)
            if name
            else Features(list(filter(None, found)), None)
        )
    except ValueError as error:
        mends = re.sub(r"[^.]*--drop[^.]*\.", "", str(error))
        raise ValueError(mends.replace("--features", "--edited-features")) from error
    count, edited_count = original.count(names[0]), edited.count(chosen.names[0])
    if count != edited_count:
        raise ValueError(
            f"{edited.origin} has {edited_count} rows, but {original.origin} has {count}. Give "
            "--edited the edit of every row, in the same order."
        )
    require_room(edited, *edited.shape(*chosen))
    both = dataclasses.replace(original, beside=(*original.beside, edited))
    check_order(both, {*names, *chosen.names})
    rows = edited.features(*chosen)
    return rows, f"Edited f{features_note(edited, rows.shape, chosen)[1:]}"
