"""Judge an edit that was made elsewhere, and write its metrics and report."""

from pathlib import Path
from typing import Any

from tcrjax import report
from tcrjax.data import Table, write_files
from tcrjax.report import plain

from ._columns import Columns, edited_features
from ._dataset import load_dataset
from ._output import Progress, as_json, prepare_folder, quiet
from ._scorecard import judge_of, verdict_fields
from ._search import Options


def check(
    table: Table,
    edited: Table,
    columns: Columns,
    options: Options,
    out: Path,
    edited_name: str | None = None,
    test_only: bool = False,
    progress: Progress = quiet,
) -> dict[str, Any]:
    """Write `metrics.json` and `report.html`, and return the metrics."""
    data = load_dataset(table, columns, options.seed)
    rows, note = edited_features(table, data.feature_names, edited, edited_name, columns.features)
    data = data.noting(note)
    prepare_folder(out)
    progress("attacking the features", 0, 2)
    card = judge_of(data, options, score_val=not test_only).scorecard(rows[data.numbers])
    progress("writing the report", 1, 2)
    unsplit = (
        "There is no split column, so the eraser may have seen the rows that are taken as held "
        "out, which would flatter it. Mark its rows 'train' and the others 'test'."
    )
    summary = plain(
        {
            "file": data.origin,
            "edited": edited.origin,
            "seed": options.seed,
            "concepts": list(data.concepts),
            "task": data.task_name,
            "within": data.condition()[0],
            "rows": data.counts(),
            "leakage_limit": options.limit,
            **verdict_fields(card),
            "notes": data.notes,
            "warnings": [*card.warnings, *[unsplit] * (not (columns.split or table.find("split")))],
        }
    )
    summary["headlines"] = report.summary_headlines(summary, "")
    summary["verdict"] = summary["headlines"] + report.caveats(summary)
    write_files(
        {
            out / "metrics.json": as_json(summary).encode(),
            out / "report.html": report.check_page(summary).encode(),
        }
    )
    return summary
