"""Fit one eraser, and write it with its metrics and report."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from tcrjax import erasers, report
from tcrjax.core import plain
from tcrjax.data import ERASER_FILE, serialise, stored_recipe
from tcrjax.evaluation import TRAIN, VAL, Dataset, group_warnings, panel_figures

from ._dataset import about, verdicts
from ._output import Options, Progress, prepare_folder, quiet, write_outputs
from ._provenance import fitting_notes


def erase(
    data: Dataset, method: str | None, options: Options, out: Path, progress: Progress = quiet
) -> dict[str, Any]:
    """Write `eraser.safetensors`, `metrics.json` and `report.html`, and return the metrics."""
    prepare_folder(out)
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
    summary["headlines"] = [*erasers.opening(found), *summary["headlines"]]
    summary["verdict"] = report.erasure_verdict(summary)
    page = report.erasure_page(summary, found.described, eraser.history)
    fitted = data.noting(split=np.where(data.split == VAL, TRAIN, data.split)) if auto else data
    notes = fitting_notes(fitted) | {"chosen_on_val": found.chosen_on_val, "seed": options.seed}
    notes["limit"] = options.limit
    return write_outputs(
        out, "metrics.json", summary, page, {ERASER_FILE: serialise(eraser, notes)}
    )
