"""Every figure that reports give for one representation, as plain JSON values."""

from typing import Any

import jax
import numpy as np

from tcrjax.evaluation import (
    SPLITS,
    Evaluation,
    Judge,
    Metrics,
    Scorecard,
    conditional_leakage,
    linear_cka,
    mlp_leakage,
)
from tcrjax.report import plain, scorecard_summary

from ._dataset import TEST, TRAIN, Dataset
from ._search import Options

TINY_GROUP = 30
MOST_LISTED = 4
MOST_EPOCHS, FEWEST_EPOCHS, ROWS_SEEN = 60, 5, 1_000_000  # by the MLP probe


def judge_of(data: Dataset, options: Options, score_val: bool) -> Judge:
    within = data.condition()[1]
    return Judge(
        data.features,
        data.concepts,
        task=data.task,
        given=None if within is data.task else within,
        split=data.split,
        key=jax.random.key(options.seed),
        limit=options.limit,
        source=data.source,
        score_val=score_val,
        numbers=data.numbers,
    )


def verdict_fields(card: Scorecard) -> dict[str, Any]:
    """What every command that gives a verdict adds to its JSON."""
    summary = scorecard_summary(card)
    return {"verdicts": card.verdicts, "strongest_leakage": card.leakage, "scorecard": summary}


def panel_figures(card: Scorecard, side: str) -> dict[str, Any]:
    """The scorecard "before" or "after", as one number each: that of the leakiest concept."""
    found = [getattr(own, side) for own in card.findings.values() if own.after.attacker]
    heads = getattr(card, side)
    return plain(
        {
            "balanced_wga": heads["balanced"].wga.value if heads else None,
            "fresh_linear": max((own.attackers["linear"] for own in found), default=None),
            "fresh_nonlinear": max((own.value for own in found), default=None),
            "fresh_chance": max((own.high - own.value for own in found), default=None),
            "retained": card.retained if side == "after" else 1.0,
        }
    )


def paper_figures(
    rows: np.ndarray, data: Dataset, evaluation: Evaluation, seed: int
) -> dict[str, Any]:
    """The TCR paper's test figures of `rows`, an edit of `data.features`, and each split's."""
    conditional = None
    if data.task is not None and all(concept.classes for concept in data.concepts.values()):
        conditional = conditional_leakage(rows, data.concepts, task=data.task, split=data.split)
    key, test = jax.random.key(seed), data.split == TEST
    epochs = int(np.clip(ROWS_SEEN // (data.split == TRAIN).sum(), FEWEST_EPOCHS, MOST_EPOCHS))
    figures = {
        "wga": evaluation.wga,
        "accuracy": evaluation.accuracy,
        "tpr_gap": evaluation.tpr_gap,
        "leakage": evaluation.leakage,
        "conditional_leakage": conditional,
        "mlp_leakage": mlp_leakage(rows, data.concepts, split=data.split, key=key, epochs=epochs),
        "cka": linear_cka(data.features[test], rows[test]),
        "converged": evaluation.status == 0,
    }
    return plain(figures | {name: _split(getattr(evaluation, name), evaluation) for name in SPLITS})


def _split(metrics: Metrics, evaluation: Evaluation) -> dict[str, Any]:
    counts, accuracy, intervals = map(
        np.asarray, (metrics.group_counts, metrics.group_accuracy, metrics.group_intervals)
    )
    groups = [
        {
            "name": " / ".join(str(label) for label in (task, *concepts) if label is not None),
            "task": task,
            "concepts": concepts,
            "count": int(counts[row, column]),
            "accuracy": accuracy[row, column],
            "interval": intervals[row, column],
        }
        for row, task in enumerate(evaluation.task_classes)
        for column, concepts in enumerate(evaluation.concept_groups)
    ]
    names = "wga", "wga_interval", "accuracy", "accuracy_interval", "leakage", "leakage_interval"
    leakages = dict(zip(evaluation.concepts, plain(metrics.leakages), strict=True))
    return {name: getattr(metrics, name) for name in names} | {
        "leakages": leakages,
        "groups": groups,
    }


def group_warnings(card: dict[str, Any]) -> list[str]:
    """What a reader must know of empty and tiny groups."""
    warnings = []
    for split in SPLITS:
        groups = card[split]["groups"]
        if len(groups) < 2 or not any(group["count"] for group in groups):
            continue
        empty = [g["name"] for g in groups if not g["count"]]
        tiny = [f"{g['name']} ({g['count']})" for g in groups if 0 < g["count"] < TINY_GROUP]
        if empty:
            warnings.append(f"No {split} rows, so left out of its figures: {_listed(empty)}.")
        if tiny:
            warnings.append(
                f"Under {TINY_GROUP} {split} rows, so figures are rough: {_listed(tiny)}."
            )
    return warnings


def _listed(groups: list[str]) -> str:
    more = f" and {len(groups) - MOST_LISTED} more" if len(groups) > MOST_LISTED else ""
    return f"group{'s' if len(groups) > 1 else ''} {', '.join(groups[:MOST_LISTED])}{more}"
