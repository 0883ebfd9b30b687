import numpy as np
import pytest
from numpy.testing import assert_allclose

import tcrjax as tcr
from tcrjax.erasers import leace, leopard
from tests.erasers.methods import (
    CONCEPT,
    FEATURES,
    KEY,
    PARTLY,
    SEVERAL,
    THREE,
    assert_orthogonal_projection,
    cross_covariance,
    matrix_of,
)

PLAIN = {"key": KEY, "keep": 3, "cascade": False, "steps": 100}


def test_the_cascade_guards():
    matrix = matrix_of(leopard(FEATURES, CONCEPT, key=KEY, steps=20))
    assert_orthogonal_projection(matrix, 2)
    assert_allclose(matrix @ cross_covariance(FEATURES, CONCEPT), 0, atol=1e-5)


def test_the_cascade_at_full_rank_removes_only_the_class_means():
    known = PARTLY >= 0
    gaps = np.c_[
        cross_covariance(FEATURES, np.eye(3)[THREE]),
        cross_covariance(FEATURES[known], CONCEPT[known]),
    ]
    expected = np.eye(4) - gaps @ np.linalg.pinv(gaps, rtol=1e-6)
    assert_allclose(matrix_of(leopard(FEATURES, SEVERAL, key=KEY, steps=5)), expected, atol=1e-4)


def test_removes_a_difference_of_spread_that_leace_leaves():
    direction = np.array([1, -1, 1, 1]) / 2
    noise = np.random.default_rng(0).normal(size=(200, 4))
    features = noise + np.outer(noise @ direction * np.where(CONCEPT, 2, -0.5), direction)
    for label in (0, 1):
        features[label == CONCEPT] -= features[label == CONCEPT].mean(0)
    matrix = matrix_of(leopard(features, CONCEPT, **PLAIN, learning_rate=5e-2, weight_decay=0))
    assert_orthogonal_projection(matrix, 3)
    assert np.linalg.norm(matrix @ direction) < 0.3
    assert np.linalg.norm(matrix_of(leace(features, CONCEPT)) @ direction) > 0.99


def test_proposition_6_its_loss_is_the_cost_of_erasing_the_mmd_score():
    # The first step sees all rows, projected on the first three columns, with no penalty yet.
    described = tcr.describe(FEATURES * np.float32([1, 1, 1, 0]), CONCEPT, score=tcr.MMD())
    first = leopard(FEATURES, CONCEPT, **PLAIN).history[0]
    assert_allclose(first, tcr.loss(described, tcr.erase(0), q=2), rtol=1e-4)
    assert first > 0.1


def test_constant_features_and_a_class_of_one_row_stay_finite():
    assert leopard(0 * FEATURES, CONCEPT, key=KEY, steps=20).status == tcr.Status.OK
    assert leopard(FEATURES, (np.arange(200) == 0) * 1, key=KEY, steps=20).status == tcr.Status.OK


def test_refuses_to_keep_more_than_the_cascade_leaves():
    with pytest.raises(ValueError, match="only 3 of 4"):
        leopard(FEATURES, CONCEPT, key=KEY, keep=4)
