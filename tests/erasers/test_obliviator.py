import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import null_space

import tcrjax as tcr
from tcrjax.core import precise
from tcrjax.erasers import first_rounds
from tcrjax.erasers._obliviator import eigen_step, encode
from tcrjax.numerics import fourier_features
from tests.erasers.methods import (
    CONCEPT,
    FEATURES,
    KEY,
    PARTLY,
    TASK,
    THREE,
    cross_covariance,
    held_out_accuracy,
    independent,
)

obliviator = functools.partial(tcr.erasers.obliviator, key=KEY, random_features=64)


@jax.jit
@precise
def before_unit(stage, rows):
    return fourier_features(encode(stage.encoder, rows), stage.frequencies) @ stage.directions


def test_every_stage_is_orthonormal_and_uncorrelated_with_the_concept():
    scale, *stages = obliviator(FEATURES, CONCEPT, task=TASK, rounds=2).stages
    rows = scale(FEATURES)
    for stage in stages:
        directions = np.asarray(stage.directions)
        assert_allclose(directions.T @ directions, np.eye(directions.shape[1]), atol=1e-3)
        rows = np.asarray(before_unit(stage, rows))
        assert_allclose(cross_covariance(rows, CONCEPT), 0, atol=1e-6)
        assert np.abs(cross_covariance(rows, TASK)).max() > 1e-3
        rows = rows / np.linalg.norm(rows, axis=1, keepdims=True)


def test_the_eigen_step_matches_a_dense_null_space():
    random = np.random.default_rng(0)
    concept, *targets = (random.normal(size=(rows, 12)) for rows in (2, 3, 2))
    free = null_space(concept)
    merits = [free.T @ target.T @ target @ free for target in targets]
    merit = sum(w * m / np.linalg.norm(m, 2) for w, m in zip((0.2, 2), merits, strict=True))
    expected = free @ np.linalg.eigh(merit)[1][:, :-6:-1]
    directions, count = jax.jit(eigen_step)(concept, targets, [0.2, 2.0], 1e-5)
    assert count == 5
    assert_allclose(np.abs(expected.T @ np.asarray(directions)), np.eye(5, 12), atol=1e-3)


def test_erases_gradually_and_keeps_the_task():
    (train, concept, task), (test, test_concept, test_task) = independent(0), independent(1)
    # One key's last probe lands anywhere from 0.53 to 0.71, so the bound is on a mean.
    erasers = [
        obliviator(train, concept, task=task, rounds=6, key=key) for key in jax.random.split(KEY, 4)
    ]
    leaks = [
        np.mean([held_out_accuracy(one, train, concept, test, test_concept) for one in transforms])
        for transforms in ([np.asarray], [first_rounds(one, 1) for one in erasers], erasers)
    ]
    assert leaks[0] > 0.9 and leaks[0] > leaks[1] > leaks[2] and leaks[2] < 0.65
    assert held_out_accuracy(erasers[0], train, task, test, test_task) > 0.9


def test_first_rounds_is_the_shorter_fit():
    longer, shorter = (obliviator(FEATURES, CONCEPT, task=TASK, rounds=n) for n in (4, 2))
    assert_array_equal(first_rounds(longer, 2)(FEATURES), shorter(FEATURES))
    assert_array_equal(first_rounds(longer, 2).history, shorter.history)


@pytest.mark.slow
def test_validation_is_tested_again_after_each_round():
    (train, concept, task), (test, test_concept, _) = independent(0), independent(1)
    options = {"task": task, "validation": (test, test_concept), "rounds": 12}
    assert obliviator(train, concept, leakage_limit=1, **options).settings["rounds"] == 1
    assert 1 < obliviator(train, concept, leakage_limit=0.5, **options).settings["rounds"] < 12


@pytest.mark.slow
def test_several_concepts_of_any_kind_without_a_task():
    values, known = FEATURES[:, 1], PARTLY >= 0
    concepts = {"a": THREE, "b": tcr.labels(PARTLY, ignore=-100), "c": values}
    eraser = obliviator(FEATURES, concepts, rounds=1, steps=2)
    scale, first, last = eraser.stages
    rows = np.asarray(before_unit(last, first(scale(FEATURES))))
    assert_allclose(cross_covariance(rows, np.eye(3)[THREE]), 0, atol=1e-5)
    assert_allclose(cross_covariance(rows[known], CONCEPT[known]), 0, atol=1e-5)
    assert_allclose(cross_covariance(rows, values), 0, atol=1e-3)
    assert rows.std(axis=0).max() > 0.01


def test_refusals():
    with pytest.raises(ValueError, match="Python loop"):
        jax.jit(lambda: obliviator(FEATURES, CONCEPT))()
    with pytest.raises(ValueError, match="Python loop"):
        jax.vmap(lambda key: obliviator(FEATURES, CONCEPT, key=key))(KEY[None])
    with pytest.raises(ValueError, match="Pass `validation=`"):
        obliviator(FEATURES, CONCEPT, leakage_limit=0.2)
    with pytest.raises(ValueError, match="`random_features`"):
        obliviator(FEATURES, CONCEPT, random_features=(64, 32))
    with pytest.raises(ValueError, match="nothing to keep"):
        obliviator(0 * FEATURES, CONCEPT, task=TASK)
