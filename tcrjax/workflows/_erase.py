"""Fit one eraser, and write it with its metrics and report."""

import dataclasses
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tcrjax import erasers, report, search
from tcrjax.core import Progress, plain, quiet
from tcrjax.data import ERASER_FILE, Features, Table, listed, serialise, stored_recipe
from tcrjax.datasets import Dataset
from tcrjax.evaluation import group_warnings, panel_figures, verdict_fields

from ._fitted import fitting_notes, order_digest, split_file
from ._output import SPLIT_FILE, Options, about, where_the_rest_is, write_outputs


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
    split = split_file(data, table)
    found = search.fit(method, data, **options.arguments(), details=True, progress=progress)
    data, card, eraser = data.replace(split=found.split), found.scorecard, found.eraser
    if not (data.encoding and data.encoding.has_text):
        recipe = stored_recipe(Path(data.names.origin), data.names.columns)
        eraser = dataclasses.replace(eraser, recipe=recipe)
    progress("writing the report", 1, 1)
    summary = plain(
        about(data, options)
        | verdict_fields(card)
        | {side: own | panel_figures(card, side) for side, own in found.paper.items()}
        | report.fields(found, "method", "settings", "feasible", "candidates", "notes")
        | report.fields(found, "auto", "met", "bounds")
        | report.fields(card, "neighbours", "mixing", "recall")
        | {"needs_label": eraser.needs_label}
        | {"given": data.within_name if eraser.conditional and not data.given else data.names.given}
        | {"warnings": card.warnings}
    )
    if found.paper:
        summary["warnings"] += group_warnings(found.paper["before"])
    if split and table:
        features = Features([*data.names.columns], data.encoding)
        summary["order_digest"] = order_digest(table, features)
    within = data.within_name and repr(data.within_name)
    how = _how_to_use(data, where_the_rest_is(out, card.warnings), out), _columns_used(data, table)
    summary["headlines"] = erasers.first_screen(found, summary["scorecard"], within, *how)
    summary["verdict"] = report.erasure_verdict(summary) + erasers.provisos(found, within)
    page = report.erasure_page(summary, found.described, eraser.history, card.scatter)
    notes = fitting_notes(data, fitted_on_val=found.fitted_on_val)
    notes |= {"chosen_on_val": found.chosen_on_val, "seed": options.seed, "limit": options.limit}
    files = {ERASER_FILE: serialise(eraser, notes), SPLIT_FILE: split}
    return write_outputs(out, "metrics.json", summary, page, files)


def _how_to_use(data: Dataset, rest: str, out: Path) -> Callable[[bool], str]:
    edited = "edited.npy" if len(data.names.columns) == 1 and not data.has_text else "edited.csv"
    if Path(data.names.origin).suffix.lower() == ".h5ad":
        edited = "edited.h5ad"
    command = shlex.join(["tcrjax", "apply", str(out), data.names.origin, "--out", edited])
    return lambda missed: f"run `{command}{' --accept-leakage' if missed else ''}` {rest}"


def _columns_used(data: Dataset, table: Table | None) -> str:
    """Said on the first screen if some columns of a table are neither features nor labels."""
    names = data.names
    known = {*names.columns, *data.concepts, names.task, names.given, names.split, names.source}
    if table is None or len(names.columns) == 1 or set(table.columns) <= {*known, table.key}:
        return ""
    return f" on {len(names.columns)} of the {len(table.columns)} columns ({listed(names.columns)})"
