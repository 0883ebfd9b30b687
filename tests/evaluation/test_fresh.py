import jax
import numpy as np
from numpy.testing import assert_allclose
from scipy.stats import norm
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score

import tcrjax as tcr
from tests.rows import correlated

KEY = jax.random.key(0)
RANDOM = np.random.default_rng(0)
TASK = RANDOM.integers(0, 2, 2000)
CONCEPT = np.where(RANDOM.random(2000) < 0.8, TASK, 1 - TASK)
NOISE = RANDOM.normal(size=(2000, 4)).astype(np.float32)


def attack(first_column):
    features = np.c_[first_column, NOISE[:, 1:]].astype(np.float32)
    return tcr.evaluation.fresh_leakage(features, CONCEPT, task=TASK, key=KEY)


def test_a_shift_leaks_its_bayes_rate_even_if_it_differs_by_task_class():
    found = attack(NOISE[:, 0] + 2 * (CONCEPT ^ TASK))
    assert_allclose(found[:2], 2 * norm.cdf(1) - 1, atol=found.chance)


def test_what_the_task_implies_is_no_leak():
    found = attack(NOISE[:, 0] + 6 * TASK)
    assert abs(found.linear) < found.chance < 0.06 and found.nonlinear < found.chance


def test_a_difference_of_spread_leaks_only_to_the_network():
    found = attack(NOISE[:, 0] * np.where(CONCEPT, 5, 1))
    crossing = np.sqrt(2 * np.log(5) / (1 - 1 / 25))
    assert_allclose(found.nonlinear, 2 * (norm.cdf(crossing) - norm.cdf(crossing / 5)), atol=0.07)
    assert found.linear < 0.25


def test_many_small_task_classes_share_one_probe():
    random = np.random.default_rng(0)
    concept, task = random.integers(0, 2, 600), random.integers(0, 50, 600)
    features = random.normal(size=(600, 64)) + 1.6 * np.outer(concept, np.eye(64)[0])
    assert tcr.evaluation.fresh_leakage(features, concept, task=task, key=KEY).linear > 0.3


def test_a_continuous_concept_leaks_r_squared_and_tokens_stay_together():
    tokens, values = NOISE.reshape(500, 4, 4), RANDOM.normal(size=500)
    found = tcr.evaluation.fresh_leakage(
        tokens + np.eye(4)[0] * values[:, None, None], values, key=KEY
    )
    assert_allclose(found[:2], 0.5, atol=0.06)
    alike = tokens[:, :1] + 0.01 * tokens
    assert tcr.evaluation.fresh_leakage(alike, values, key=KEY).nonlinear < 0.02


def test_retained_is_the_held_out_variance_explained():
    features, concept, task, split = correlated()
    edited = np.tanh(features) * np.float32([1, 1, 0, 1])
    train, test = split == "train", split == "test"
    guess = LinearRegression().fit(edited[train], features[train]).predict(edited[test])
    found = tcr.evaluation.evaluate(edited, concept, task=task, split=split, original=features)
    expected = r2_score(features[test], guess, multioutput="variance_weighted")
    assert_allclose(found.retained, expected, 1e-4)
    assert expected < 0.9 and found.fresh is None
