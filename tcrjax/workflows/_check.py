"""Judge an edit that was made elsewhere, and write its metrics and report."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

from tcrjax import report
from tcrjax.core import plain, row_identities
from tcrjax.data import Table
from tcrjax.evaluation import scorecard

from ._columns import Columns, edited_features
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
    rows, note = edited_features(table, data.names.columns, edited, edited_name, columns.features)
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
