"""Gradient-boosted trees, the one attacker that always runs on the host."""

import numpy as np
from jaxtyping import Float, Int

from ._models import Fold
from ._trial import Trial
from ._views import Table

ROUNDS, MOST_TREES = 50, 300
BINS, MOST_COLUMNS = 48, 64  # at an effort of 1
SAMPLED = 4096  # rows, that place the bins' edges


def boosted(features: Table, trial: Trial, fold: Fold, seed: int, effort: int) -> Table:
    """The scored rows' logits, or their predicted values."""
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    kind = HistGradientBoostingRegressor if trial.continuous else HistGradientBoostingClassifier
    model = kind(
        max_iter=max(min(ROUNDS, MOST_TREES // fold.targets.shape[1]), 2) * min(effort, 2),
        learning_rate=0.25 / effort**0.5,
        max_leaf_nodes=8 * effort,
        max_bins=BINS * effort,
        l2_regularization=10.0 / effort,
        min_samples_leaf=10,
        early_stopping=False,
        random_state=seed,
    )
    learnt = fold.weights > 0
    known, weights, scored = features[learnt], fold.weights[learnt], features[fold.scored]
    if trial.continuous:
        fits = (model.fit(known, own, sample_weight=weights) for own in fold.targets[learnt].T)
        return np.column_stack([fit.predict(scored) for fit in fits])
    found = model.fit(known, trial.classes[learnt], sample_weight=weights).decision_function(scored)
    if trial.targets.shape[1] == 2:
        return found[:, None]
    found = np.column_stack([-found, found]) / 2 if found.ndim == 1 else found
    scores = np.zeros((len(found), trial.targets.shape[1]))
    scores[:, model.classes_] = found - found.mean(axis=1, keepdims=True)
    return scores


def tree_columns(features: Table, task: Int[np.ndarray, "n"], fold: Fold, effort: int) -> Table:
    """The task class and the most promising columns, in bins.

    scikit-learn's own binning of weighted rows outlasts the boosting.
    """
    if features.shape[1] > MOST_COLUMNS * effort:
        features = features[:, np.argsort(-_evidence(features, fold))[: MOST_COLUMNS * effort]]

    def bins(column: np.ndarray) -> np.ndarray:
        edges = np.unique(column)
        if len(edges) > BINS * effort:
            edges = np.sort(column)[np.arange(BINS * effort) * len(column) // (BINS * effort)]
        return np.searchsorted(edges, column, "right")

    return np.array([bins(column) for column in (*features.T, task)], float).T


def _evidence(features: Table, fold: Fold) -> Float[np.ndarray, "d"]:
    """Each column's χ² with the target, over its eighths. A tree's first split needs some."""
    some = np.sort(features[:: len(features) // SAMPLED + 1], axis=0)
    pulls = fold.weights[:, None] * fold.targets
    terms = np.c_[pulls, (pulls**2).sum(axis=1)].T
    edges = some[np.arange(8) * len(some) // 8]
    runs = [slice(start, start + SAMPLED) for start in range(0, len(features), SAMPLED)]
    above = [
        sum(terms[:, run] @ (features[run] > edge).astype(np.float32) for run in runs)
        for edge in edges
    ]
    whole = terms.sum(axis=1, keepdims=True)
    sums = -np.diff([whole + 0 * above[0], *above, 0 * above[0]], axis=0)
    filled = sums[:, -1] > 1e-4 * whole[-1]
    shares = (sums[:, :-1] ** 2).sum(axis=1) / np.where(filled, sums[:, -1], np.inf)
    return (shares.sum(axis=0) - filled.sum(axis=0)) / np.sqrt(np.maximum(filled.sum(axis=0), 1))
