"""The attackers that try to read a concept from features, and the leakage that they achieve."""

from ._network import WIDTH, row_losses
from ._panel import look_up, start_attack, workers
from ._reading import (
    QUARTERS,
    UNREAD,
    Estimate,
    Leakage,
    Z,
    clustering,
    independent_rows,
    margin,
    read,
    stronger,
    wilson,
    with_quarters,
)
from ._screen import Contrasts, contrasts_of, squared_gaps
from ._trial import FOLDS, MOST_ROWS, RARE, Trial, at_most, make_trial
from ._views import clipped, outlier_rows, sum_by
