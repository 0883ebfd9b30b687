"""The scorecard: a verdict for each concept, beside what the edit cost."""

from ._certify import certify
from ._judge import PENALTY_GRID, Judge, scorecard
from ._scorecard import Scorecard
from ._similarity import linear_cka, retained
from ._utility import Fairness, Head, equalised
from ._verdict import VERDICTS, Finding
