"""The scorecard: a verdict for each concept, beside what the edit cost."""

from ._call import scorecard
from ._certify import certify
from ._judge import PENALTY_GRID, Judge, without_outliers
from ._sample import sample_sizes, sampled
from ._scorecard import Scorecard
from ._similarity import linear_cka, retained
from ._stack import (
    TITLES,
    Stack,
    as_stack,
    by_setting,
    concept_columns,
    gathered,
    originals,
    scorecards,
    setting_text,
    settings,
    with_judges,
)
from ._utility import Fairness, Head, combined, equalised
from ._verdict import VERDICTS, Finding
