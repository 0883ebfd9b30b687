"""Audit one eraser on one file, and write the findings with their report."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tcrjax import audit as audits
from tcrjax import report
from tcrjax.data import Table, folded, listed, load_eraser, read_notes, write_files
from tcrjax.editing import Transform
from tcrjax.erasers import Eraser
from tcrjax.evaluation import draw_split
from tcrjax.report import plain

from ._columns import Columns, find_concepts
from ._dataset import TEST, TRAIN, VAL, Dataset, load_dataset
from ._methods import check_settings, method_name, parse_method
from ._output import Progress, as_json, prepare_folder, quiet
from ._provenance import fitting_count, recorded_split
from ._scorecard import judge_of, verdict_fields
from ._search import Options

FEWEST_FRESH_ROWS = 20


@dataclasses.dataclass(frozen=True)
class _Subject:
    """What is audited. `split` says what each row was to `edit`, and `fitted_on` counts its own.

    `refit` is the method behind it, or the reason why that cannot be run again.
    """

    name: str
    edit: Transform
    refit: Callable[..., Eraser] | str
    split: np.ndarray
    fitted_on: int | None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    chosen_on_val: bool = True


def audit(
    table: Table,
    columns: Columns,
    saved: Path | None,
    method: str | None,
    procedure: str,
    maps: int,
    options: Options,
    out: Path,
    progress: Progress = quiet,
) -> dict[str, Any]:
    """Write `audit.json` and `report.html`, and return the findings."""
    if saved is not None and (method or options.settings):
        raise ValueError("--eraser is already fitted. Leave out --method and --set.")
    counting = audits.Procedure.preset(procedure)
    key = jax.random.key(options.seed)
    progress("preparing the eraser", 0, 5)
    prepare_folder(out)
    if saved is None:
        data = load_dataset(table, columns, options.seed)
        subject = _fitted_here(data, method or "leace", options.settings, key)
    else:
        data, subject = _saved(table, columns, saved, options.seed)
    rows = data.features, data.concepts
    shared: dict[str, Any] = {"key": key, "groups": data.source}
    roles = _roles(data, subject.split, options.seed)

    progress("counting directions", 1, 5)
    counted = audits.erasure_count(*rows, counting, **shared)
    dimensions = audits.dimensions(*rows, **shared)
    with warnings.catch_warnings():
        # The results carry these warnings, and the summary shows each once.
        warnings.simplefilter("ignore", UserWarning)
        progress("attacking with fresh rows", 2, 5)
        attack = audits.fresh_attacker(
            subject.edit, *rows, roles=roles, fitted_on=subject.fitted_on, **shared
        )
        progress("refitting in other coordinates", 3, 5)
        equivariance = None
        if not isinstance(subject.refit, str):
            own = _roles(data, data.split, options.seed)
            equivariance = audits.equivariance(
                subject.refit, *rows, maps=maps, roles=own, task=data.task, **shared
            )
    progress("attacking with the scorecard's panel", 4, 5)
    verdicts, cautions, nonlinear = _verdicts(data, subject, options)

    summary = plain(
        {
            "file": data.origin,
            "eraser": subject.name,
            "concepts": list(data.concepts),
            "seed": options.seed,
            "within": data.condition()[0],
            **verdicts,
            "rows": {name: len(own) for name, own in roles.items()} | {"eraser": subject.fitted_on},
            "attack": report.attack_summary(attack) | {"mlp_leakage": nonlinear},
            "equivariance": equivariance and report.equivariance_summary(equivariance),
            "dimensions": report.fields(dimensions, "cross_covariance_rank", "guarding_rank")
            | report.fields(dimensions, "largest_possible_rank", "p_values", "statements"),
            "count": {"procedure": procedure}
            | report.fields(counted, "count", "rank", "censored", "specification", "departures")
            | report.fields(counted, "across_metrics", "depends_on_metric"),
            "notes": [*data.notes, *subject.notes, *[subject.refit] * (equivariance is None)],
            "warnings": [
                *subject.warnings,
                *(w for w in attack.warnings if "fitted_on" not in w),
                *cautions,
            ],
        }
    )
    summary["headlines"] = report.audit_headlines(summary)
    summary["verdict"] = report.audit_verdict(summary)
    write_files(
        {
            out / "audit.json": as_json(summary).encode(),
            out / "report.html": report.audit_page(summary).encode(),
        }
    )
    return summary


def _verdicts(
    data: Dataset, subject: _Subject, options: Options
) -> tuple[dict[str, Any], tuple[str, ...], float | None]:
    """The scorecard's fields, its warnings, and the most that its network reads."""
    if not (subject.split == TEST).any():
        verdicts = dict.fromkeys(data.concepts, "not measurable")
        return (
            {"verdicts": verdicts, "strongest_leakage": dict.fromkeys(verdicts), "scorecard": None},
            (),
            None,
        )
    judge = judge_of(
        dataclasses.replace(data, split=subject.split), options, not subject.chosen_on_val
    )
    card = judge.scorecard(subject.edit(data.features))
    networks = [
        own.after.attackers["network"] for own in card.findings.values() if own.after.attacker
    ]
    return verdict_fields(card), card.warnings, max(networks, default=None)


def _method(name: str, settings: dict[str, Any], data: Dataset) -> Callable[..., Eraser]:
    """A method by its command-line name, with the library's defaults for what is not set."""
    first, *rest = (
        functools.partial(part.fit, **part.own_settings(settings))
        for part in parse_method(name, data)
    )
    return functools.partial(first, then=rest[0]) if rest else first


def _fitted_here(data: Dataset, name: str, settings: Any, key: Any) -> _Subject:
    chain = parse_method(name, data)
    check_settings(settings, chain)
    method = _method(name, settings, data)
    features, concepts, task = data.rows(TRAIN)
    note = f"No --eraser was given, so {method_name(chain)} was fitted on the train rows."
    edit = method(features, concepts, task=task, key=key)
    return _Subject(method_name(chain), edit, method, data.split, len(features), (note,), (), False)


def _saved(table: Table, columns: Columns, saved: Path, seed: int) -> tuple[Dataset, _Subject]:
    edit, notes = load_eraser(saved), read_notes(saved)
    task = table.find(notes["task"]) if notes.get("task") else None
    if columns.task is None and task and task not in find_concepts(table, columns.concepts):
        columns = dataclasses.replace(columns, task=f"{task}:classes")
    given = table.find(notes["given"]) if notes.get("given") else None
    if given and given not in find_concepts(table, columns.concepts):
        columns = dataclasses.replace(columns, given=given)
    data = load_dataset(table, columns, seed)
    edit(data.features[:1])  # refuses features of another width before any work is done

    name = edit.method if isinstance(edit, Eraser) else "a saved transform"
    refit: Callable[..., Eraser] | str
    refit = f"Equivariance was not tested: {name} cannot be refitted from this file."
    fitted_with = getattr(edit, "settings", {})
    conditional = notes.get("given") or any(key.endswith("given") for key in fitted_with)
    cautions = _other_concept(notes.get("concepts"), data)
    if conditional:
        cautions += (
            f"The eraser removes only what goes beyond {notes.get('given') or 'a given label'}. "
            "The AUROC's linear attacker may still read the concept through that label.",
        )
    else:
        with contextlib.suppress(ValueError):
            refit = _method(name, {key: value.item() for key, value in fitted_with.items()}, data)

    split, count = recorded_split(notes, data.features), fitting_count(notes)
    if split is not None:
        seen = int((split == TRAIN).sum())
        note = f"{seen} rows of this file are among the {count} that fitted the eraser."
        return data, _Subject(
            name, edit, refit, split, count, (note,), cautions, notes.get("chosen_on_val", True)
        )
    caution = f"{saved} does not record which rows fitted it"
    if columns.split or table.find("split"):
        split, count = data.split, count or data.counts()["train"]
        caution += ", so they are taken to be the train rows."
    else:
        split = np.full_like(data.split, TEST)
        caution += ", so they may be shared with the attacker. Mark them 'train' in a split column."
    return data, _Subject(name, edit, refit, split, count, warnings=(*cautions, caution))


def _other_concept(erased: list[str] | None, data: Dataset) -> tuple[str, ...]:
    known = {folded(part) for name in erased or () for part in (name, *name.split(" & "))}
    others = [name for name in data.concepts if folded(name) not in known]
    if not erased or not others:
        return ()
    return (f"The eraser was fitted to erase {listed(erased)}, and not {listed(others)}.",)


def _roles(data: Dataset, split: np.ndarray, seed: int) -> dict[str, np.ndarray]:
    """Validation rows attack and test rows judge. Without the former, the latter are halved."""
    seen, attacker, evaluation = (np.flatnonzero(split == part) for part in (TRAIN, VAL, TEST))
    if not len(attacker):
        # With too few fresh rows the eraser's own must serve, of which the audit then warns.
        pool = evaluation if len(evaluation) >= FEWEST_FRESH_ROWS else np.arange(len(split))
        strata = [np.asarray(own.values)[pool] for own in data.concepts.values() if own.classes]
        units = data.units()
        half = draw_split(
            strata, len(pool), seed, None if units is None else units[pool], (0.5, 0.5)
        )
        attacker, evaluation = pool[half == 0], pool[half == 1]
    return {"eraser": seen, "attacker": attacker, "evaluation": evaluation}
