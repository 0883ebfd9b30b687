import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq

from tcrjax.core import precise
from tcrjax.erasers import rlace
from tcrjax.erasers._rlace import nearest_relaxed
from tests.erasers.methods import (
    CONCEPT,
    FEATURES,
    KEY,
    PARTLY,
    SEVERAL,
    THREE,
    assert_orthogonal_projection,
    cross_covariance,
    linear_accuracy,
    matrix_of,
)

project = jax.jit(nearest_relaxed, static_argnums=(1, 2))


def dense(relaxed):
    values, vectors = map(np.asarray, relaxed)
    return vectors * values @ vectors.T


def test_fantope_fixture():
    projected = dense(project(np.diag([0.9, 0.5, -0.2]), 1, 3))
    assert_allclose(projected, np.diag([0.7, 0.3, 0]), atol=1e-6)
    assert_allclose(dense(project(projected, 1, 3)), projected, atol=1e-6)


def test_a_low_rank_step_equals_the_dense_one():
    random = np.random.default_rng(0)
    start = project(0.3 * random.normal(size=(20, 20)), 2, 10)
    left, right = 0.1 * random.normal(size=(2, 1, 20))
    change = left.T @ right
    values, vectors = np.linalg.eigh(dense(start) + (change + change.T) / 2)
    shift = brentq(lambda shift: np.clip(values - shift, 0, 1).sum() - 2, -2, 2)
    expected = vectors * np.clip(values - shift, 0, 1) @ vectors.T
    moved = jax.jit(precise(lambda: start.moved(1.0, left, right, 2)))()
    assert_allclose(dense(moved), expected, atol=1e-5)
    assert np.abs(dense(start) - expected).max() > 1e-3


def test_removes_the_difference_of_class_means():
    eraser = rlace(FEATURES, CONCEPT, key=KEY)
    matrix, gap = matrix_of(eraser), cross_covariance(FEATURES, CONCEPT)
    assert_orthogonal_projection(matrix, 3)
    assert np.linalg.norm(matrix @ gap) < 0.05 * np.linalg.norm(gap)
    assert linear_accuracy(eraser(FEATURES), CONCEPT) < 0.58
    assert linear_accuracy(FEATURES, CONCEPT) > 0.9


def test_imbalance_does_not_stop_it_early():
    weights = np.where(CONCEPT == 1, 0.05, 1)
    matrix = matrix_of(rlace(FEATURES, CONCEPT, weights=weights, key=KEY, learning_rate=0.02))
    gap = cross_covariance(FEATURES, CONCEPT)
    assert np.linalg.norm(matrix @ gap) < 0.1 * np.linalg.norm(gap)


@pytest.mark.slow
def test_several_concepts_with_many_classes_and_unknown_labels():
    eraser, known = rlace(FEATURES, SEVERAL, key=KEY, learning_rate=0.02), PARTLY >= 0
    assert_orthogonal_projection(matrix_of(eraser), 1)
    erased = np.asarray(eraser(FEATURES))
    for rows, labels in ((slice(None), np.eye(3)[THREE]), (known, CONCEPT[known])):
        before, after = (cross_covariance(x[rows], labels) for x in (FEATURES, erased))
        assert np.linalg.norm(after) < 0.15 * np.linalg.norm(before)


def test_refuses_to_remove_everything():
    with pytest.raises(ValueError, match="`rank` is 4"):
        rlace(FEATURES, CONCEPT, key=KEY, rank=4)
