"""What a representation still serves, and what it still leaks."""

from tcrjax.attackers import Estimate, Leakage
from tcrjax.judging import (
    Fairness,
    Finding,
    Head,
    Judge,
    Scorecard,
    certify,
    linear_cka,
    retained,
    scorecard,
)

from ._evaluate import Evaluation, Metrics, evaluate, largest_leakage
from ._figures import (
    evaluate_rows,
    group_warnings,
    panel_figures,
    paper_figures,
    seeing_rare_classes,
    verdict_fields,
)
from ._groups import intersect, resample, sampling_weights
from ._selection import Selection, best_within, leakage_utility_curve, select
from ._stronger import conditional_leakage, mlp_leakage

__all__ = [
    "Estimate",
    "Evaluation",
    "Fairness",
    "Finding",
    "Head",
    "Leakage",
    "Metrics",
    "Scorecard",
    "Selection",
    "certify",
    "conditional_leakage",
    "evaluate",
    "intersect",
    "leakage_utility_curve",
    "linear_cka",
    "mlp_leakage",
    "resample",
    "retained",
    "scorecard",
    "select",
]
