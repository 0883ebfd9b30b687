"""Sweep an erasure procedure over shears and seeds, and write the counts with their report."""

import inspect
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

import tcrjax
from tcrjax import report
from tcrjax.audit import Procedure, shear_sweep
from tcrjax.core import Progress, plain, quiet
from tcrjax.data import Table

from ._columns import Columns, read_features, select
from ._output import (
    Options,
    fingerprint,
    prepare_folder,
    read_finished,
    write_finished,
    write_outputs,
)

PAPER_SHEARS = (0, 0.25, 0.5, 0.75, 1, 1.25, 2)
USUAL_CONDITIONS = (1, 3, 10, 100, 1000)
PAPER_ROWS = 4000
RUNS_PER_SAVE = 1000
PER_SWEEP = "specification", "departures"
PER_RUN = "counts", "ranks", "censored", "r2_before", "r2_after_first_edit"
# On real features Adam takes minutes, and tends to reach its limit of steps under every shear.
FOR_FILES = {"transport": "neither", "max_steps": 32}


def sweep(
    table: Table | None,
    columns: Columns,
    options: Options,
    shears: Sequence[float],
    random_maps: bool,
    seeds: int,
    rows: int | None,
    procedure: str | None,
    out: Path,
    progress: Progress = quiet,
    chunk: int | None = None,
) -> dict[str, Any]:
    """Write `sweep.json` and `report.html`, and return the counts. No table means the paper's.

    Each `chunk` of seeds is kept in `out/chunks`, and reused while the inputs are the same.
    """
    name = procedure or ("paper" if table is None else "euclidean")
    known = inspect.signature(Procedure).parameters
    if unknown := set(options.settings) - set(known):
        raise ValueError(f"--set {min(unknown)}: a procedure has only {', '.join(known)}.")
    usual = FOR_FILES if table is not None and procedure is None else {}
    chosen = Procedure.preset(name, **{**usual, **options.settings})
    given, notes = _paper_rows(columns, rows) if table is None else _file_rows(table, columns, rows)
    shears = shears or (USUAL_CONDITIONS if random_maps else PAPER_SHEARS)
    prepare_folder(out / "chunks")

    keys = jax.random.split(jax.random.key(options.seed), seeds)
    maps = "random" if random_maps else "shear"
    size = chunk or max(RUNS_PER_SAVE // len(shears), 1)
    setup = fingerprint(given, repr([name, options.settings, procedure, maps, list(shears)]))
    parts, reused = [], 0
    for start in range(0, seeds, size):
        progress(f"running {len(shears) * seeds} erasures", start, seeds)
        own = keys[start : start + size]
        tag = fingerprint(jax.random.key_data(own), setup + tcrjax.__version__)[:12]
        path = out / "chunks" / f"seed{start}-{tag}.json"
        part = read_finished(path)
        reused += part is not None
        if part is None:
            result = shear_sweep(shears, own, procedure=chosen, maps=maps, **given)
            part = plain({field: getattr(result, field) for field in (*PER_SWEEP, *PER_RUN)})
            write_finished(path, part)
        parts.append(part)
    if reused:
        notes.append(f"Reused {reused} finished chunks.")
    joined = {
        field: [
            list(itertools.chain(*rows))
            for rows in zip(*(part[field] for part in parts), strict=True)
        ]
        for field in PER_RUN
    }
    summary = plain(
        {
            "file": None if table is None else table.origin,
            "maps": maps,
            "shears": shears,
            "seeds": seeds,
            "seed": options.seed,
            "procedure": name,
            **{field: parts[0][field] for field in PER_SWEEP},
            **joined,
            "notes": notes,
        }
    )
    summary["verdict"] = report.sweep_verdict(summary)
    return write_outputs(out, "sweep.json", summary, report.sweep_page(summary))


def _paper_rows(columns: Columns, rows: int | None) -> tuple[dict[str, Any], list[str]]:
    if columns.concepts or columns.source:
        raise ValueError("--concept and --source name columns of a FILE. Give one, or drop them.")
    note = "No FILE was given, so each seed draws an angle, as sine and cosine, beside two noises."
    return {"n": rows or PAPER_ROWS}, [note]


def _file_rows(
    table: Table, columns: Columns, rows: int | None
) -> tuple[dict[str, Any], list[str]]:
    if not columns.concepts:
        raise ValueError(f"Name the column of {table.origin} to erase with --concept.")
    if rows is not None:
        raise ValueError("--rows sets the size of the paper's construction. With a FILE, drop it.")
    found = select(table, columns)
    given = {
        "features": read_features(table, found),
        "concept": found.concepts,
        "groups": found.source,
    }
    return given, list(found.notes)
