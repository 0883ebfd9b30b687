"""What the tests of the six published baselines share. Equal shapes share compiled programs."""

import jax
import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier

import tcrjax as tcr
from tests.rows import correlated, three_classes

KEY = jax.random.key(0)
FEATURES, CONCEPT, TASK, _ = correlated()
THREE = three_classes(FEATURES)
# Three classes, and two classes of which every fourth label is unknown.
PARTLY = np.where(np.arange(200) % 4 == 0, -100, CONCEPT)
SEVERAL = {"a": THREE, "b": tcr.labels(PARTLY, ignore=-100)}


def independent(seed):
    """A concept in column 0 and an unrelated task in column 1, each a shift of 4 deviations."""
    random = np.random.default_rng(seed)
    concept, task = random.integers(0, 2, (2, 200))
    features = random.normal(size=(200, 4)) + 4 * np.c_[concept, task, np.zeros((200, 2))]
    return features.astype(np.float32), concept, task


def matrix_of(eraser, width=4):
    """P such that the eraser is `x ↦ P x + b`."""
    images = np.asarray(eraser(np.eye(width + 1, width, dtype=np.float32)), np.float64)
    return (images[:-1] - images[-1]).T


def cross_covariance(features, labels):
    features, labels = np.asarray(features, np.float64), np.asarray(labels, np.float64)
    return (features - features.mean(0)).T @ (labels - labels.mean(0)) / len(labels)


def assert_orthogonal_projection(matrix, rank):
    np.testing.assert_allclose(matrix, matrix.T, atol=1e-5)
    np.testing.assert_allclose(matrix @ matrix, matrix, atol=1e-5)
    np.testing.assert_allclose(np.trace(matrix), rank, atol=1e-4)


def linear_accuracy(features, labels):
    features = np.asarray(features, np.float64)
    return LogisticRegression().fit(features, labels).score(features, labels)


def held_out_accuracy(transform, train, train_labels, test, test_labels):
    """Of a nonlinear probe."""
    probe = KNeighborsClassifier(15).fit(np.asarray(transform(train)), train_labels)
    return probe.score(np.asarray(transform(test)), test_labels)
