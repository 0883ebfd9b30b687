"""What a representation still serves, and what it still leaks."""

from ._certify import certify
from ._counts import Estimate, Z
from ._dataset import (
    TEST,
    TRAIN,
    VAL,
    Dataset,
    Names,
    as_dataset,
    as_limit,
    check_keywords,
    is_constant,
    known_rows,
)
from ._draw import draw_split, split_units
from ._evaluate import Evaluation, Metrics, evaluate, largest_leakage
from ._figures import (
    evaluate_rows,
    group_warnings,
    panel_figures,
    paper_figures,
    seeing_rare_classes,
    verdict_fields,
)
from ._fresh import FreshLeakage, fresh_leakage, linear_scores
from ._groups import intersect, resample
from ._headlines import AUTO_ADVICE, findings_text, headlines, next_step
from ._judge import Judge, scorecard
from ._probes import Labelled
from ._reading import Leakage
from ._scorecard import Scorecard
from ._selection import Selection, leakage_utility_curve, select
from ._similarity import linear_cka, retained
from ._splits import SPELLINGS, SPLITS, split_codes
from ._stronger import conditional_leakage, mlp_leakage
from ._text import (
    leakage_table,
    negative_note,
    ranged,
    remarks,
    scorecard_summary,
    titled_summary,
    utility_table,
)
from ._trial import MOST_ROWS
from ._utility import Fairness, Head, equalised
from ._verdict import VERDICTS, Finding

__all__ = [
    "Estimate",
    "Evaluation",
    "Fairness",
    "Finding",
    "FreshLeakage",
    "Head",
    "Leakage",
    "Metrics",
    "Scorecard",
    "Selection",
    "certify",
    "conditional_leakage",
    "evaluate",
    "fresh_leakage",
    "intersect",
    "leakage_utility_curve",
    "linear_cka",
    "mlp_leakage",
    "resample",
    "retained",
    "scorecard",
    "select",
]
