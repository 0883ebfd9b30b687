"""Fit one eraser, judge it, and write it with its metrics and report."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tcrjax import report
from tcrjax.concepts import BCE, MSE, TCR, Interference, Overlap, describe
from tcrjax.data import serialise, write_files
from tcrjax.report import plain

from ._dataset import TRAIN, Dataset
from ._methods import NETWORKS, check_settings, method_name, parse_method
from ._output import Progress, as_json, prepare_folder, quiet
from ._pca import reduce_width
from ._provenance import fitting_notes
from ._scorecard import group_warnings, judge_of, panel_figures, paper_figures, verdict_fields
from ._search import (
    MOST_JUDGED,
    Candidate,
    Options,
    Outcome,
    Search,
    edited_rows,
    evaluate_rows,
    is_costly,
    settings_to_try,
)


def erase(
    data: Dataset, method: str | None, options: Options, out: Path, progress: Progress = quiet
) -> dict[str, Any]:
    """Write `eraser.safetensors`, `metrics.json` and `report.html`, and return the metrics."""
    if method is None and data.task is None and data.given is None:
        data = data.noting(
            "No --task was given, so the method is LEACE and only leakage is measured."
        )
    trains = data.task is not None and data.given is None
    chain = parse_method(method or ("tcr-dis" if trains else "leace"), data)
    if data.given is not None and not chain[-1].conditional:
        raise ValueError(
            f"{chain[-1].name} cannot use --given. Use leace or tcr-guard, or drop it."
        )
    check_settings(options.settings, chain)
    chooses = any(
        part.rounds or sum(map(len, settings_to_try(part, data, options))) > 1 for part in chain
    )
    if chooses:
        data = data.with_validation(options.seed)
    provenance = fitting_notes(data) | {"chosen_on_val": chooses}
    data, reduction = reduce_width(data, options.pca)
    if chain[0].name in NETWORKS and is_costly(data):
        data = data.noting(
            "Training is slow at this width and number of classes, so the first setting that met "
            "the leakage limit was kept. Try others with --set, or narrow the features with --pca."
        )
    prepare_folder(out)

    def judge_unedited() -> dict[str, Any]:
        return paper_figures(data.features, data, evaluate_rows(data.features, data), options.seed)

    # Compiling uses one core, so the unedited features are measured on another meanwhile.
    describe_stage = _stage_describer(data, has_network=len(chain) > 1)
    with ThreadPoolExecutor(1) as beside:
        unedited = beside.submit(judge_unedited)
        stages = {"Before": beside.submit(describe_stage)}
        outcome = Search(data, options, progress, in_pairs=True).run(chain)
        eraser = outcome.chosen.eraser
        progress("probing the erased features", 0, 2)
        if outcome.first_stage:
            network = outcome.first_stage.chosen.eraser
            stages["After the network"] = beside.submit(describe_stage, network)
        stages["After erasure"] = beside.submit(describe_stage, eraser)
        edited = edited_rows(eraser, data.features)
        paper = beside.submit(paper_figures, edited, data, outcome.chosen.evaluation, options.seed)
        card = judge_of(data, options, score_val=not chooses).scorecard(edited)
        before = unedited.result() | panel_figures(card, "before")
        after = paper.result() | panel_figures(card, "after")

    progress("writing the report", 1, 2)
    summary = plain(
        {
            "file": data.origin,
            "method": method_name(chain),
            "seed": options.seed,
            "settings": outcome.chosen.settings,
            "concepts": list(data.concepts),
            "task": data.task_name,
            "given": data.given_name or (data.task_name if chain[-1].conditional else None),
            "within": data.condition()[0],
            "rows": data.counts(),
            "leakage_limit": options.limit,
            "feasible": outcome.feasible,
            **verdict_fields(card),
            "before": before,
            "after": after,
            "candidates": _tried(outcome),
            "notes": data.notes,
            "warnings": [*card.warnings, *group_warnings(before)],
        }
    )
    summary["headlines"] = report.summary_headlines(summary, summary["method"])
    summary["verdict"] = report.erasure_verdict(summary)
    described = {name: stage.result() for name, stage in stages.items()}
    page = report.erasure_page(summary, described, eraser.history)
    whole = eraser if reduction is None else reduction.followed_by(eraser)
    write_files(
        {
            out / "eraser.safetensors": serialise(whole, provenance | {"seed": options.seed}),
            out / "metrics.json": as_json(summary).encode(),
            out / "report.html": page.encode(),
        }
    )
    return summary


def _tried(outcome: Outcome) -> list[dict[str, Any]]:
    """The candidates of each stage that had a choice, with the figures that decided it."""

    def row(candidate: Candidate, stage: Outcome) -> dict[str, Any]:
        train, val = candidate.judged.train, candidate.judged.val
        return {
            "method": candidate.eraser.method,
            "settings": candidate.settings,
            "chosen": candidate.settings == stage.chosen.settings,
            "train_leakage": train.leakage,
            "val_leakage": val.leakage,
            "val_accuracy": val.accuracy,
            "val_wga": val.wga,
        }

    stages = [
        stage for stage in (outcome.first_stage, outcome) if stage and len(stage.candidates) > 1
    ]
    return [row(candidate, stage) for stage in stages for candidate in stage.candidates]


def _stage_describer(data: Dataset, has_network: bool) -> Callable[..., TCR]:
    """Describes the train rows, or a sample if they are many, as they are or after an eraser."""
    features, concepts, task = data.at_most(MOST_JUDGED).rows(TRAIN)
    named = concepts if task is None else concepts | {str(data.task_name): task}
    # With R² a saddle cannot fall below the labels' own correlation, whatever a network does.
    logistic = has_network and all(labels.classes for labels in named.values())
    how = (BCE(), Interference()) if logistic else (MSE(adjusted=True), Overlap())
    return lambda eraser=None: describe(eraser(features) if eraser else features, named, *how)
