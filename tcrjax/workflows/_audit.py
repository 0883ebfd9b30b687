"""Audit one eraser on one file, and write the findings with their report."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tcrjax import report
from tcrjax.audit import examine
from tcrjax.core import Progress, folded, plain, quiet
from tcrjax.data import DEFAULT_FEATURES, Table, listed, load_eraser, read_notes
from tcrjax.datasets import TEST, TRAIN, VAL, Dataset

from ._columns import Columns, find_concepts, load_dataset
from ._fitted import (
    erased_concepts,
    fitted_features,
    require_held_out,
    split_matches,
    split_of,
    with_split,
)
from ._output import Options, about, verdicts, write_outputs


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
    unseen: bool = False,
) -> dict[str, Any]:
    """Write `audit.json` and `report.html`, and return the findings.

    A `saved` eraser needs the split that fitted it, unless all these rows were `unseen` by it.
    """
    if saved is not None and (method or options.settings):
        raise ValueError("--eraser is already fitted. Leave out --method and --set.")
    if unseen and saved is None:
        raise ValueError("--unseen applies only to a saved eraser. Name one with --eraser.")
    progress("preparing the eraser", 0, 4)
    eraser, notes = (load_eraser(saved), read_notes(saved)) if saved else (method or "leace", {})
    wanted = None if columns.features == DEFAULT_FEATURES else columns.features
    fitted = fitted_features(table, saved, eraser, notes, wanted) if saved else None
    if saved is not None:
        table, columns = _with_fitted_split(table, columns, saved, notes, unseen)
    data = load_dataset(table, _with_fitted_labels(table, columns, notes), options.seed, fitted)
    known, cautions = {"fitted_on": data.counts()["train"]}, _other_concept(eraser, notes, data)
    if saved is not None:
        known = _row_roles(data, notes, unseen)
    if (limit := notes.get("limit", options.limit)) != options.limit:
        cautions.append(
            f"The eraser was made for a limit of {100 * limit:g}%, and is judged here at "
            f"{100 * options.limit:g}%. To use its own, add --max-leakage {limit:g}."
        )
    how: Any = {"limit": options.limit, "options": options.settings, "maps": maps, **known}
    key = jax.random.key(options.seed)
    found = examine(eraser, data, key=key, procedure=procedure, progress=progress, **how)

    card, attack = found.scorecard, found.attack
    read = [own.after.attackers for own in card.findings.values()]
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


def _with_fitted_labels(table: Table, columns: Columns, notes: dict[str, Any]) -> Columns:
    """The task and the given label of a saved eraser's fit, where the file has them."""
    concepts = find_concepts(table, columns.concepts)
    task, given = (notes.get(role) and table.find(notes[role]) for role in ("task", "given"))
    if columns.task is None and task and task not in concepts:
        columns = dataclasses.replace(columns, task=f"{task}:classes")
    return dataclasses.replace(columns, given=given) if given and given not in concepts else columns


def _with_fitted_split(
    table: Table, columns: Columns, saved: Path, notes: dict[str, Any], unseen: bool
) -> tuple[Table, Columns]:
    """The split that was named, or else the one that `erase` wrote or read for this eraser."""
    split, path = columns.split, split_of(saved)
    same = path and split_matches(table, path)
    if unseen and same:
        raise ValueError(f"{saved} was fitted on {table.origin}. Leave out --unseen.")
    if unseen:
        return table, columns
    if split is None and path and (same or (table.key and not table.find("split"))):
        with contextlib.suppress(ValueError):  # its keys are those of other rows
            table, split = with_split(table, str(path), columns.skip_missing)
    elif split is None and notes.get("split") not in (None, "split"):
        split = notes["split"]  # a column called 'split' is then another, and must not stand in
    require_held_out(table, split, f"if these are the rows of the fit, {path or 'its split.csv'}")
    return table, dataclasses.replace(columns, split=split)


def _row_roles(data: Dataset, notes: dict[str, Any], unseen: bool) -> dict[str, Any]:
    """What each row was to a saved eraser, as `examine` takes it."""
    seen, count = data.split, notes.get("fitted_on")
    if unseen:
        seen = np.full_like(seen, TEST)
    elif notes.get("fitted_on_val"):
        seen = np.where(seen == VAL, TRAIN, seen)
    count = count or int((seen == TRAIN).sum()) or None
    return {"seen": seen, "fitted_on": count, "score_val": not notes.get("chosen_on_val", True)}


def _other_concept(eraser: Any, notes: dict[str, Any], data: Dataset) -> list[str]:
    known = set(map(folded, erased_concepts(eraser, notes)))
    others = [name for name in data.concepts if folded(name) not in known]
    if not (others and (erased := notes.get("concepts"))):
        return []
    return [f"The eraser was fitted to erase {listed(erased)}, and not {listed(others)}."]
