"""Choose among candidates under a leakage limit, without looking at test rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tcrjax.core import as_setting

from ._evaluate import Evaluation

CURVE_LIMITS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)


class Selection(NamedTuple):
    """The chosen candidate's position, and whether it is under the limit.

    >>> tcr.evaluation.Selection(position=0, feasible=True).feasible
    True
    """

    position: int
    feasible: bool


def selection_leakage(evaluation: Evaluation) -> float:
    """The larger of train and validation leakage in size; infinite if the fit failed."""
    train, val = (np.abs(np.asarray(m.leakages)).max() for m in (evaluation.train, evaluation.val))
    has_val = np.asarray(evaluation.val.group_counts).sum() > 0
    return float(np.nan_to_num(np.maximum(train, val) if has_val else train, nan=np.inf))


def selection_merit(evaluation: Evaluation) -> float:
    """The mean of validation accuracy and worst-group accuracy; 0 if there are none."""
    return float(np.nan_to_num((float(evaluation.val.accuracy) + float(evaluation.val.wga)) / 2))


def select(candidates: Sequence[Evaluation], limit: float = 0.1) -> Selection:
    """The candidate that serves the task best on validation rows, among those that leak little.

    A candidate is feasible if its train and validation leakage are within `limit` of 0. The
    best has the highest mean of validation accuracy and worst-group accuracy; ties go to the
    first. If none is feasible, the one that leaks least is returned and marked as not feasible.

    >>> erased = tcr.erasers.leace(features[:100], concept[:100])(features)
    >>> raw = tcr.evaluation.evaluate(features, concept, task=task, split=split)
    >>> edited = tcr.evaluation.evaluate(erased, concept, task=task, split=split)
    >>> tcr.evaluation.select([raw, edited])
    Selection(position=1, feasible=True)
    """
    if not candidates:
        raise ValueError("`candidates` is empty. Pass at least one result of `evaluate`.")
    leakages = np.array([selection_leakage(candidate) for candidate in candidates])
    merits = [selection_merit(candidate) for candidate in candidates]
    return best_within(leakages - float(as_setting(limit, "limit")) - 1e-6, merits)


def best_within(shortfalls: Any, merits: Sequence[Any], tolerance: float = 0.0) -> Selection:
    """The rule of every choice: the most merit with a shortfall of at most 0, and then the first.

    If none has that, those within `tolerance` of the least shortfall compete instead.
    """
    shortfalls = np.nan_to_num(shortfalls, nan=np.inf, posinf=np.inf)
    feasible = bool(shortfalls.min() <= 0)
    allowed = np.flatnonzero(shortfalls <= (0 if feasible else shortfalls.min() + tolerance))
    return Selection(max(allowed.tolist(), key=merits.__getitem__), feasible)


def leakage_utility_curve(
    candidates: Sequence[Evaluation], limits: Sequence[float] = CURVE_LIMITS
) -> np.ndarray:
    """For each limit, (limit, test leakage, test worst-group accuracy) of what `select` picks.

    The last two are NaN at a limit that no candidate meets.

    >>> raw = tcr.evaluation.evaluate(features, concept, task=task, split=split)
    >>> np.isnan(tcr.evaluation.leakage_utility_curve([raw], [0.1, 1.0])[:, 2]).tolist()
    [True, False]
    """

    def point(limit: float) -> tuple[float, float, float]:
        position, feasible = select(candidates, limit)
        best = candidates[position]
        return (
            (limit, float(best.leakage), float(best.wga)) if feasible else (limit, np.nan, np.nan)
        )

    return np.array([point(limit) for limit in limits])
