"""Audit one eraser on one file, and write the findings with their report."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tcrjax import report
from tcrjax.audit import examine
from tcrjax.core import plain
from tcrjax.data import USUAL, Table, folded, listed, load_eraser, read_notes
from tcrjax.evaluation import TEST, TRAIN, Dataset

from ._columns import Columns, find_concepts
from ._dataset import about, load_dataset, verdicts
from ._fitted import fitted_features
from ._output import Options, Progress, prepare_folder, quiet, write_outputs
from ._provenance import fitting_count, recorded_split


def audit(
    table: Table,
    columns: Columns,
    options: Options,
    saved: Path | None,
    method: str | None,
    procedure: str,
    maps: int,
    out: Path,
    progress: Progress = quiet,
) -> dict[str, Any]:
    """Write `audit.json` and `report.html`, and return the findings."""
    if saved is not None and (method or options.settings):
        raise ValueError("--eraser is already fitted. Leave out --method and --set.")
    progress("preparing the eraser", 0, 4)
    prepare_folder(out)
    eraser, notes = (load_eraser(saved), read_notes(saved)) if saved else (method or "leace", {})
    wanted = None if columns.features == USUAL else columns.features
    fitted = fitted_features(table, saved, eraser, notes, wanted) if saved else None
    data = load_dataset(table, _with_its_labels(table, columns, notes), options.seed, fitted)
    known, cautions = {"fitted_on": data.counts()["train"]}, _other_concept(notes, data)
    if saved is not None:
        data, known, caution = _its_rows(data, notes)
        cautions += [f"{saved} does not record which rows fitted it, so {caution}"] * bool(caution)
    if (limit := notes.get("limit", options.limit)) != options.limit:
        cautions.append(
            f"The eraser was made for a limit of {100 * limit:g}%, and is judged here at "
            f"{100 * options.limit:g}%. To use its own, add --limit {limit:g}."
        )
    how: Any = {"limit": options.limit, "options": options.settings, "maps": maps, **known}
    key = jax.random.key(options.seed)
    found = examine(eraser, data, key=key, procedure=procedure, progress=progress, **how)

    card, attack = found.scorecard, found.attack
    read = [own.after.attackers for own in card.findings.values()] if card else []
    network = max((own["network"] for own in read if own), default=None)
    summary = about(data, options) | verdicts(card, data, found.method)
    summary |= {
        "eraser": found.method,
        "rows": {"eraser": known["fitted_on"]}
        | {"attacker": len(attack.roles[1]), "evaluation": len(attack.roles[2])},
        "attack": report.attack_summary(attack) | {"mlp_leakage": network},
        "equivariance": found.equivariance and report.equivariance_summary(found.equivariance),
        "dimensions": report.fields(found.dimensions, "cross_covariance_rank", "guarding_rank")
        | report.fields(found.dimensions, "largest_possible_rank", "p_values", "statements"),
        "count": {"procedure": procedure}
        | report.fields(found.count, "count", "rank", "censored", "specification", "departures")
        | report.fields(found.count, "across_metrics", "depends_on_metric"),
        "notes": found.notes,
        "warnings": [*cautions, *found.warnings],
    }
    summary = plain(summary)
    summary["verdict"] = report.audit_verdict(summary)
    return write_outputs(out, "audit.json", summary, report.audit_page(summary))


def _with_its_labels(table: Table, columns: Columns, notes: dict[str, Any]) -> Columns:
    """The task and the given label of a saved eraser's fit, where the file has them."""
    concepts = find_concepts(table, columns.concepts)
    task, given = (notes.get(role) and table.find(notes[role]) for role in ("task", "given"))
    if columns.task is None and task and task not in concepts:
        columns = dataclasses.replace(columns, task=f"{task}:classes")
    return dataclasses.replace(columns, given=given) if given and given not in concepts else columns


def _its_rows(data: Dataset, notes: dict[str, Any]) -> tuple[Dataset, dict[str, Any], str | None]:
    """What each row was to a saved eraser, and what had to be assumed."""
    seen, count, caution = recorded_split(notes, data.features), fitting_count(notes), None
    if seen is not None:
        among = f"are among the {count} that fitted the eraser"
        data = data.noting(f"{(seen == TRAIN).sum()} rows of this file {among}.")
    elif data.names.split:
        count, caution = count or data.counts()["train"], "they are taken to be the train rows."
    else:
        seen = np.full_like(data.split, TEST)
        caution = "they may be shared with the attacker. Mark them 'train' in a split column."
    score_val = not notes.get("chosen_on_val", True)
    return data, {"seen": seen, "fitted_on": count, "score_val": score_val}, caution


def _other_concept(notes: dict[str, Any], data: Dataset) -> list[str]:
    erased = notes.get("concepts") or ()
    known = {folded(part) for name in erased for part in (name, *name.split(" & "))}
    others = [name for name in data.concepts if folded(name) not in known]
    text = f"The eraser was fitted to erase {listed(erased)}, and not {listed(others)}."
    return [text] * bool(erased and others)
