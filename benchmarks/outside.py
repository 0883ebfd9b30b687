"""scikit-learn's attackers, one for each task class. They share no code with the scorecard's."""

import warnings

import numpy as np
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import balanced_accuracy_score, r2_score
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler


def attackers(continuous):
    network = {"hidden_layer_sizes": 128, "max_iter": 40, "batch_size": 256, "random_state": 0}
    network |= {"learning_rate_init": 3e-3, "early_stopping": True, "n_iter_no_change": 8}
    if continuous:
        trees = HistGradientBoostingRegressor(random_state=0)
        return {"linear": Ridge(), "trees": trees, "network": MLPRegressor(**network)}
    return {
        "linear": LogisticRegression(),
        "quadratic": make_pipeline(PCA(0.99), QuadraticDiscriminantAnalysis(reg_param=0.05)),
        "kernel": make_pipeline(Nystroem(n_components=400, random_state=0), LogisticRegression()),
        "trees": HistGradientBoostingClassifier(max_iter=60, random_state=0),
        "network": MLPClassifier(**network),
    }


def leakages(features, concept, task, scored, source=None, only=None):
    """Each attacker's leakage on the `scored` rows, having learnt from the others."""
    continuous, found = concept.dtype.kind == "f", {}
    task = np.zeros(len(concept), int) if task is None else task
    rows = StandardScaler().fit_transform(np.asarray(features, float))
    if source is not None:
        source = np.unique(source, return_inverse=True)[1]
        means = np.array([np.bincount(source, own) for own in rows.T]) / np.bincount(source)
        rows = np.c_[rows, means.T[source]]
    for label in np.unique(task):
        learnt, tested = (np.flatnonzero((task == label) & own) for own in (~scored, scored))
        if not continuous:
            learnt = _balanced(learnt, concept)
        for name, attacker in attackers(continuous).items():
            if only and name not in only:
                continue
            with warnings.catch_warnings(action="ignore"):
                guesses = attacker.fit(rows[learnt], concept[learnt]).predict(rows[tested])
            score = (
                r2_score(concept[tested], guesses)
                if continuous
                else balanced_accuracy_score(concept[tested], guesses, adjusted=True)
            )
            found[name] = found.get(name, 0) + score * len(tested) / scored.sum()
    return found


def _balanced(rows, concept):
    """As many rows of each class as the smallest has."""
    parts = [rows[concept[rows] == label] for label in np.unique(concept[rows])]
    random = np.random.default_rng(0)
    return np.concatenate([random.permutation(own)[: min(map(len, parts))] for own in parts])
