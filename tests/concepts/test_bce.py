import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tcrjax as tcr
from tests.oracles import directional_slope, leace_map, logistic_gain
from tests.rows import C, X, correlated, three_classes

FEATURES, CONCEPT, TASK, _ = correlated()
KINDS = three_classes(FEATURES)
DIRECTION = np.random.default_rng(0).normal(size=FEATURES.shape)


@pytest.mark.parametrize("classes", [CONCEPT, KINDS], ids=["binary", "softmax"])
def test_score_and_gradient_equal_scikit_learn(classes):
    @jax.jit
    @jax.value_and_grad
    def score(features, C):
        return tcr.describe(features, classes, tcr.BCE(C)).scores[0]

    for C_ in (0.01, 100.0):
        value, gradient = score(FEATURES, C_)
        assert_allclose(value, logistic_gain(FEATURES, classes, C_), atol=2e-5)
        expected = directional_slope(
            lambda x, C_=C_: logistic_gain(x, classes, C_), FEATURES, DIRECTION
        )
        assert_allclose(np.vdot(gradient, DIRECTION), expected, rtol=5e-3)
    assert abs(value - logistic_gain(FEATURES, classes, 0.01)) > 0.05

    awkward = FEATURES * np.float32([1e-5, 1e5, 0, 1]) + np.float32([0, 0, 7, 1e4])
    assert_allclose(score(awkward, 1.0)[0], logistic_gain(awkward, classes, 1), atol=2e-5)
    assert np.isnan(score(FEATURES * np.nan, 1.0)[0])
    value, gradient = score(0 * FEATURES, 1.0)
    assert value == 0 and np.isfinite(gradient).all()


def test_interference_and_its_gradient_equal_refitted_probes():
    def reference(features):
        def lost(erased, kept):
            left = logistic_gain(leace_map(features, erased)(features), kept)
            return 1 - left / logistic_gain(features, kept)

        return (lost(CONCEPT, TASK) + lost(TASK, CONCEPT)) / 2

    def saddle(features):
        described = tcr.describe(features, {"c": CONCEPT, "t": TASK}, tcr.BCE(), tcr.Interference())
        return described.saddles[0, 1], described

    gradient, described = jax.jit(jax.grad(saddle, has_aux=True))(FEATURES)
    assert described.status == tcr.Status.OK
    assert_allclose(described.interactions[0, 1], reference(FEATURES), atol=1e-4)
    # The lower score is held fixed, so only the interaction moves the saddle.
    expected = described.scores.min() * directional_slope(reference, FEATURES, DIRECTION)
    assert_allclose(np.vdot(gradient, DIRECTION), expected, rtol=5e-3)


@pytest.mark.parametrize("standardize", [True, False])
def test_weights_are_repeated_rows(standardize):
    weights = np.array([2, 1, 0, 1, 3, 1])
    masked = np.where(weights[:, None] == 0, np.nan, X)
    score = tcr.describe(masked, C, tcr.BCE(1, standardize=standardize), weights=weights).scores[0]
    expected = logistic_gain(X.repeat(weights, 0), C.repeat(weights), 1, scale=standardize)
    assert_allclose([score, expected], 0.358844 if standardize else 0.401632, atol=1e-5)


def test_whitened_penalty_is_affine_invariant_where_the_plain_one_is_not():
    mapped = FEATURES @ np.array([[1, 0, 0, 0], [0, 1, 0, 0], [30, 30, 1, 0], [0, 0, 0, 1.0]])
    white = np.linalg.svd(FEATURES - FEATURES.mean(0), full_matrices=False)[0]
    prior = np.bincount(CONCEPT) / 200
    expected = logistic_gain(white, CONCEPT) / -(prior @ np.log(prior))
    for features in (FEATURES, mapped):
        score = tcr.describe(features, CONCEPT, tcr.BCE(whiten=True, normalize=True)).scores
        assert_allclose(score, expected, atol=1e-4)
    assert logistic_gain(mapped, CONCEPT) < logistic_gain(FEATURES, CONCEPT) / 2


def test_refusals():
    with pytest.raises(ValueError, match="continuous"):
        tcr.describe(FEATURES, FEATURES[:, 0], tcr.BCE())
    with pytest.raises(ValueError, match="`C`"):
        tcr.BCE(C=0)
