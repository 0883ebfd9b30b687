import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression

import tcrjax as tcr
from tcrjax.erasers import leace, splince
from tests.erasers.methods import CONCEPT, FEATURES, TASK, THREE, cross_covariance, matrix_of
from tests.rows import C, X, Y


def test_fixture():
    assert_allclose(
        matrix_of(splince(X, C, task=Y), 2), np.array([[2, -3], [-6, 9]]) / 11, atol=1e-5
    )


def test_erases_the_concept_and_keeps_the_task_where_leace_does_not():
    units = np.float32([1e4, 1, 1e-3, 1])
    features = FEATURES * units
    erased = splince(features, CONCEPT, task=TASK)(features) / units
    kept = cross_covariance(FEATURES, TASK)
    assert_allclose(cross_covariance(erased, CONCEPT), 0, atol=1e-5)
    assert_allclose(cross_covariance(erased, TASK), kept, atol=1e-5)
    assert np.abs(cross_covariance(leace(FEATURES, CONCEPT)(FEATURES), TASK) - kept).max() > 0.1


def test_is_a_projection_with_the_null_space_of_leace_and_more_distortion():
    own, least = splince(FEATURES, CONCEPT, task=TASK), leace(FEATURES, CONCEPT)
    assert_allclose(matrix_of(own) @ matrix_of(own), matrix_of(own), atol=1e-5)
    outputs = [np.asarray(eraser(FEATURES)) for eraser in (own, least)]
    assert ((outputs[0] - FEATURES) ** 2).sum() > ((outputs[1] - FEATURES) ** 2).sum()
    predictions = [LinearRegression(tol=1e-4).fit(rows, TASK).predict(rows) for rows in outputs]
    assert_allclose(*predictions, atol=1e-4)


def test_many_classes_and_a_continuous_task_with_dependent_columns():
    features = np.c_[FEATURES, FEATURES[:, 0] + FEATURES[:, 1], np.full(200, 7, np.float32)]
    task = FEATURES[:, 1] ** 2
    erased = splince(features, {"a": THREE, "b": THREE}, task=task)(features)
    assert_allclose(cross_covariance(erased, np.eye(3)[THREE]), 0, atol=1e-5)
    assert_allclose(cross_covariance(erased, task), cross_covariance(features, task), atol=1e-4)


def test_a_task_that_the_features_do_not_encode_gives_leace():
    unrelated = np.array([1, 0, 0, 0, 0, 0])
    weights = np.array([0, 1, 1, 1, 1, 1])
    expected = leace(X, C, weights=weights)(X)
    assert_allclose(splince(X, C, task=unrelated, weights=weights)(X), expected, atol=1e-5)


def test_refuses_a_task_in_the_direction_of_the_concept():
    with pytest.raises(ValueError, match="share a direction"):
        splince(FEATURES, CONCEPT, task=1 - CONCEPT)
    assert jax.jit(lambda x: splince(x, C, task=C))(X).status == tcr.Status.NON_FINITE
    with pytest.raises(ValueError, match="Pass `task=`"):
        splince(FEATURES, CONCEPT)


def test_a_narrow_angle_still_gives_the_guard():
    nearly = np.r_[1 - CONCEPT[:1], CONCEPT[1:]]
    erased = np.asarray(splince(FEATURES, CONCEPT, task=nearly)(FEATURES))
    assert_allclose((CONCEPT - CONCEPT.mean()) @ erased / 200, 0, atol=1e-3)


def test_gradient_matches_finite_differences():
    direction = np.random.default_rng(0).normal(size=X.shape).astype(np.float32)

    def value(features):
        return splince(features, C, task=Y)(X)[0, 0]

    slope = (value(X + 0.01 * direction) - value(X - 0.01 * direction)) / 0.02
    assert_allclose(np.vdot(jax.jit(jax.grad(value))(X), direction), slope, rtol=0.01)
