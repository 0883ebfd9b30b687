"""Outside judges, in float64."""

import numpy as np
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import log_loss
from sklearn.preprocessing import StandardScaler


def logistic(C, **options):
    """scikit-learn's probe, whose penalty is `C` until its 1.10 and `alpha` from then on."""
    penalty = {"alpha": 1 / C} if "alpha" in LogisticRegression().get_params() else {"C": C}
    return LogisticRegression(**penalty, **options)


def r_squared(features, values, weights=None):
    """Explained over total variance, summed over the columns of `values`."""
    features = StandardScaler().fit_transform(np.asarray(features, float))
    values = np.asarray(values, float).reshape(len(features), -1)
    fitted = LinearRegression().fit(features, values, weights).predict(features)
    total = np.average((values - np.average(values, 0, weights)) ** 2, 0, weights).sum()
    return 1 - np.average((values - fitted) ** 2, 0, weights).sum() / total


def logistic_gain(features, classes, C=0.01, scale=True):
    """The log-loss that scikit-learn's probe saves over the class prior."""
    inputs = StandardScaler(with_std=scale).fit_transform(np.asarray(features, float))
    probe = logistic(C, solver="newton-cholesky", tol=1e-12).fit(inputs, classes)
    prior = np.bincount(classes) / len(classes)
    return -prior @ np.log(prior) - log_loss(classes, probe.predict_proba(inputs))


def leace_map(features, values):
    """LEACE by its textbook formula with Moore–Penrose inverses, as a function."""
    features = np.asarray(features, float)
    mean, values = features.mean(0), np.asarray(values, float).reshape(len(features), -1)
    cross = (features - mean).T @ (values - values.mean(0))
    read = np.linalg.pinv((features - mean).T @ (features - mean), 1e-10) @ cross
    write = np.linalg.pinv(cross.T @ read, 1e-10) @ cross.T
    return lambda rows: rows - (rows - mean) @ read @ write


def gudhi_diagram(scores, saddles):
    """The (death, birth) points of the concept mesh, sorted."""
    import gudhi

    mesh = gudhi.SimplexTree()
    for i, score in enumerate(scores):
        mesh.insert([i], -score)
    for i, j in zip(*np.triu_indices(len(scores), 1), strict=True):
        mesh.insert([i, j], -saddles[i, j])
    bars = mesh.persistence(min_persistence=-1, persistence_dim_max=True)
    return sorted((max(-death, 0), -birth) for order, (birth, death) in bars if order == 0)


def directional_slope(function, point, direction, step=1e-5):
    point = np.asarray(point, float)
    return (function(point + step * direction) - function(point - step * direction)) / (2 * step)
