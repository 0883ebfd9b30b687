"""The evaluation protocol: what a representation still serves, and what it still leaks."""

from ._evaluate import Evaluation, Metrics, evaluate
from ._selection import Selection, select
from ._similarity import linear_cka
from ._splits import SPLITS, split_codes
from ._stronger import conditional_leakage, mlp_leakage
