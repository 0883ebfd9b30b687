"""The evaluation protocol: what a representation still serves, and what it still leaks."""

from ._counts import Z
from ._draw import draw_split
from ._evaluate import Evaluation, Metrics, evaluate
from ._fresh import FreshLeakage, fresh_leakage
from ._groups import intersect, resample
from ._selection import Selection, leakage_utility_curve, select
from ._similarity import linear_cka, retained
from ._splits import SPLITS, split_codes
from ._stronger import conditional_leakage, mlp_leakage

__all__ = [
    "Evaluation",
    "FreshLeakage",
    "Metrics",
    "Selection",
    "conditional_leakage",
    "evaluate",
    "fresh_leakage",
    "intersect",
    "leakage_utility_curve",
    "linear_cka",
    "mlp_leakage",
    "resample",
    "retained",
    "select",
]
