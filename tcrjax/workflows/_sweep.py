"""Sweep an erasure procedure over shears and seeds, and write the counts with their report."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from tcrjax import report
from tcrjax.audit import Procedure, shear_sweep
from tcrjax.data import Table, write_files

from ._dataset import Columns, features_note, read_rows
from ._output import Progress, as_json, plain, prepare_folder, quiet
from ._search import Options

PAPER_SHEARS = (0, 0.25, 0.5, 0.75, 1, 1.25, 2)
USUAL_CONDITIONS = (1, 3, 10, 100, 1000)
PAPER_ROWS = 4000
# On real features Adam takes minutes, and tends to reach its limit of steps under every shear.
FOR_FILES = {"transport": "neither", "max_steps": 32}


def sweep(
    table: Table | None,
    columns: Columns,
    shears: Sequence[float],
    random_maps: bool,
    seeds: int,
    rows: int | None,
    procedure: str | None,
    options: Options,
    out: Path,
    progress: Progress = quiet,
) -> dict[str, Any]:
    """Write `sweep.json` and `report.html`, and return the counts. No table means the paper's."""
    name = procedure or ("paper" if table is None else "euclidean")
    known = inspect.signature(Procedure).parameters
    if unknown := set(options.settings) - set(known):
        raise ValueError(f"--set {min(unknown)}: a procedure has only {', '.join(known)}.")
    usual = FOR_FILES if table is not None and procedure is None else {}
    chosen = Procedure.preset(name, **{**usual, **options.settings})
    given, notes = _paper(columns, rows) if table is None else _own(table, columns, rows)
    shears = shears or (USUAL_CONDITIONS if random_maps else PAPER_SHEARS)
    prepare_folder(out)

    progress(f"running {len(shears) * seeds} erasures", 0, 1)
    keys = jax.random.split(jax.random.key(options.seed), seeds)
    maps = "random" if random_maps else "shear"
    result = shear_sweep(shears, keys, procedure=chosen, maps=maps, **given)
    fields = "counts", "ranks", "censored", "r2_before", "r2_after_first_edit"
    summary = plain(
        {
            "file": None if table is None else table.origin,
            "maps": maps,
            "shears": shears,
            "seeds": seeds,
            "seed": options.seed,
            "procedure": name,
            **{field: getattr(result, field) for field in ("specification", "departures", *fields)},
            "notes": notes,
        }
    )
    summary["verdict"] = report.sweep_verdict(summary)
    write_files(
        {
            out / "sweep.json": as_json(summary).encode(),
            out / "report.html": report.sweep_page(summary).encode(),
        }
    )
    return summary


def _paper(columns: Columns, rows: int | None) -> tuple[dict[str, Any], list[str]]:
    if columns.concepts or columns.source:
        raise ValueError("--concept and --source name columns of a FILE. Give one, or drop them.")
    note = "No FILE was given, so each seed draws an angle, as sine and cosine, beside two noises."
    return {"n": rows or PAPER_ROWS}, [note]


def _own(table: Table, columns: Columns, rows: int | None) -> tuple[dict[str, Any], list[str]]:
    if not columns.concepts:
        raise ValueError(f"Name the column of {table.origin} to erase with --concept.")
    if rows is not None:
        raise ValueError("--rows sets the size of the paper's construction. With a FILE, drop it.")
    names = sorted({table.require(name, "--concept") for name in columns.concepts})
    source = columns.source and table.require(columns.source, "--source")
    others = [*filter(None, [source, table.find("split")])]
    features, feature_names, concepts = read_rows(table, columns.features, names, others)
    groups = table.column(source, len(features)) if source else None
    given = {"features": features, "concept": concepts, "groups": groups}
    return given, [features_note(features, feature_names)]
