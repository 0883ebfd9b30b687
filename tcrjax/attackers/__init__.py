"""The attackers that try to read a concept from features, and the leakage that they achieve."""

from ._counts import Estimate, Tally, Z, tally, wilson
from ._network import Network, new_network, train_network
from ._panel import look_up, start_attack, workers
from ._probes import (
    PENALTY_GRID,
    Labelled,
    class_balanced,
    explained_share,
    labelled,
    labelled_splits,
    least_squares_probe,
    logistic_probe,
    some_rows,
    standardised,
    standardised_targets,
)
from ._reading import (
    QUARTERS,
    UNREAD,
    Leakage,
    clustering,
    independent_rows,
    margin,
    read,
    stronger,
    with_quarters,
)
from ._trial import FOLDS, MOST_ROWS, RARE, Trial, at_most, make_trial
from ._views import clipped, outlier_rows, sum_by
