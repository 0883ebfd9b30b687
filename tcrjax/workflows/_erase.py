"""Fit one eraser, and write it with its metrics and report."""

import dataclasses
from pathlib import Path
from typing import Any

from tcrjax import erasers, report
from tcrjax.core import plain
from tcrjax.data import ERASER_FILE, Features, Table, serialise, stored_recipe
from tcrjax.evaluation import Dataset, group_warnings, panel_figures

from ._dataset import about, verdicts
from ._output import SPLIT_FILE, Options, Progress, prepare_folder, quiet, write_outputs
from ._provenance import fitting_notes, order_digest, split_file


def erase(
    data: Dataset,
    method: str | None,
    options: Options,
    out: Path,
    progress: Progress = quiet,
    table: Table | None = None,
) -> dict[str, Any]:
    """Write `eraser.safetensors`, `metrics.json` and `report.html`, and return the metrics.

    Unless the `table` of `data` has its own split, that is written as `split.csv`.
    """
    prepare_folder(out)
    split = split_file(data, table)
    found = erasers.fit(method, data, **options.arguments(), details=True, progress=progress)
    data, card, eraser = data.noting(split=found.split), found.scorecard, found.eraser
    if not (data.encoding and data.encoding.has_text):
        recipe = stored_recipe(Path(data.names.origin), data.names.columns)
        eraser = dataclasses.replace(eraser, recipe=recipe)
    auto = found.within_budget is not None
    progress("writing the report", 1, 1)
    summary = plain(
        about(data, options)
        | verdicts(card, data, erasers.AUTO if auto else found.method)
        | {side: own | panel_figures(card, side) for side, own in found.paper.items()}
        | report.fields(found, "method", "settings", "feasible", "candidates", "notes")
        | {"auto": auto, "met": found.met, "bounds": found.bounds}
        | {"needs_label": eraser.needs_label}
        | {"given": data.within_name if eraser.conditional and not data.given else data.names.given}
        | {"warnings": [*card.warnings, *group_warnings(found.paper["before"])]}
    )
    if split and table:
        features = Features([*data.names.columns], data.encoding)
        summary["order_digest"] = order_digest(table, features)
    summary["headlines"] = [*erasers.opening(found), *summary["headlines"]]
    summary["verdict"] = report.erasure_verdict(summary)
    page = report.erasure_page(summary, found.described, eraser.history)
    notes = fitting_notes(data, fitted_on_val=auto)
    notes |= {"chosen_on_val": found.chosen_on_val, "seed": options.seed, "limit": options.limit}
    files = {ERASER_FILE: serialise(eraser, notes), SPLIT_FILE: split}
    return write_outputs(out, "metrics.json", summary, page, files)
