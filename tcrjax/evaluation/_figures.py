"""The figures that reports give for one representation, as plain values."""

from typing import Any

import equinox as eqx
import jax
import numpy as np

from tcrjax.attackers import RARE
from tcrjax.core import few, plain
from tcrjax.datasets import SPLITS, TEST, TRAIN, Dataset, class_codes
from tcrjax.judging import Scorecard, equalised, linear_cka
from tcrjax.wording import scorecard_summary

from ._evaluate import Evaluation, Metrics, evaluate
from ._stronger import conditional_leakage, mlp_leakage

TINY_GROUP = 30
MOST_LISTED = 4
MOST_EPOCHS, FEWEST_EPOCHS, ROWS_SEEN = 60, 5, 1_000_000  # by the MLP probe


def evaluate_rows(rows: np.ndarray, data: Dataset) -> Evaluation:
    return evaluate(rows, data.concepts, task=data.task, split=data.split, weights=data.weights)


def seeing_rare_classes(evaluation: Evaluation, rows: np.ndarray, data: Dataset) -> Evaluation:
    """With a class-balanced probe's leakage wherever the paper's would never guess a class."""
    for index, labels in enumerate(map(data.concepts.__getitem__, evaluation.concepts)):
        if not labels.classes:
            continue
        codes, weights = class_codes(labels), 1.0 if data.weights is None else data.weights
        counts = np.unique(codes[(data.split == TRAIN) & (codes >= 0)], return_counts=True)[1]
        if counts.min() < RARE * counts.mean():
            weights = sum(equalised(codes, weights * (data.split == part)) for part in range(3))
            balanced = evaluate(rows, labels, split=data.split, weights=weights)
            train = evaluation.train.leakages.at[index].set(balanced.train.leakage)
            val = evaluation.val.leakages.at[index].set(balanced.val.leakage)
            evaluation = eqx.tree_at(
                lambda e: (e.train.leakages, e.val.leakages), evaluation, (train, val)
            )
    return evaluation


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
    conditional, how = None, {"split": data.split, "weights": data.weights}
    if data.task is not None and all(concept.classes for concept in data.concepts.values()):
        conditional = conditional_leakage(rows, data.concepts, task=data.task, **how)
    key, test = jax.random.key(seed), data.split == TEST
    epochs = int(np.clip(ROWS_SEEN // (data.split == TRAIN).sum(), FEWEST_EPOCHS, MOST_EPOCHS))
    figures = {
        "wga": evaluation.wga,
        "accuracy": evaluation.accuracy,
        "tpr_gap": evaluation.tpr_gap,
        "leakage": evaluation.leakage,
        "conditional_leakage": conditional,
        "mlp_leakage": mlp_leakage(rows, data.concepts, key=key, epochs=epochs, **how),
        "cka": linear_cka(data.features[test], rows[test], weights=data.part(TEST).weights),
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
    return f"group{'s' if len(groups) > 1 else ''} {few(groups, MOST_LISTED)}"
