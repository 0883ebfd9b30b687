import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression, Ridge

from tcrjax.erasers import first_rounds, inlp
from tests.erasers.methods import (
    CONCEPT,
    FEATURES,
    KEY,
    PARTLY,
    SEVERAL,
    THREE,
    assert_orthogonal_projection,
    cross_covariance,
    independent,
    matrix_of,
)


def scaled(rows):
    centred = rows - rows.mean(0, dtype=np.float64)
    return centred / np.sqrt((centred**2).mean())


def without(directions):
    return np.eye(4) - np.linalg.pinv(directions, rtol=1e-4) @ directions


def logistic(rows, labels):
    return LogisticRegression(tol=1e-10, max_iter=1000).fit(rows, labels).coef_


def test_each_round_removes_the_weights_of_scikit_learns_probe():
    eraser, found = inlp(FEATURES, CONCEPT, rounds=2), np.zeros((1, 4))
    for rounds in (1, 2):
        found = np.r_[found, logistic(scaled(FEATURES @ without(found)), CONCEPT)]
        matrix = matrix_of(first_rounds(eraser, rounds))
        assert_orthogonal_projection(matrix, 4 - rounds)
        assert_allclose(matrix, without(found), atol=1e-3)
    # Unlike LEACE, one round does not guard.
    assert np.abs(cross_covariance(first_rounds(eraser, 1)(FEATURES), CONCEPT)).max() > 0.01


def test_several_concepts_lose_one_direction_fewer_than_their_classes():
    rows, known = scaled(FEATURES), PARTLY >= 0
    found = np.r_[logistic(rows, THREE), logistic(rows[known], CONCEPT[known])]
    eraser = inlp(FEATURES, SEVERAL, rounds=3)
    assert_orthogonal_projection(matrix_of(first_rounds(eraser, 1)), 1)
    assert_allclose(matrix_of(first_rounds(eraser, 1)), without(found), atol=2e-3)
    assert not np.asarray(eraser(FEATURES)).any()


def test_a_continuous_concept_uses_ridge_regression_and_weights_repeat_rows():
    values, weights = FEATURES[:, 0] ** 2, np.arange(200) % 3
    repeated = np.repeat(np.arange(200), weights)
    found = Ridge(alpha=10).fit(scaled(FEATURES[repeated]), values[repeated]).coef_[None]
    eraser = inlp(FEATURES, values, weights=weights, rounds=1, C=0.1)
    assert_allclose(matrix_of(eraser), without(found), atol=1e-4)


def test_one_round_on_white_features_guards():
    centred = FEATURES - FEATURES.mean(0)
    white = np.linalg.svd(centred, full_matrices=False)[0]
    values = FEATURES[:, 0] ** 2
    assert_allclose(cross_covariance(inlp(white, values, rounds=1)(white), values), 0, atol=1e-5)


def test_the_strongest_penalty_guards_in_one_round_at_any_scale_spectrum_and_weight():
    for units, weight in ((1, 1), (1e6, 1), (np.float32([300, 1, 1, 0.1]), 1e4)):
        rows, weights = FEATURES * units, np.full(200, weight, np.float32)
        gap = cross_covariance(rows, CONCEPT).reshape(1, -1)
        limit, usual = (inlp(rows, CONCEPT, weights=weights, rounds=1, C=C) for C in (0, 1e-2))
        assert_allclose(matrix_of(limit), without(gap), atol=1e-4)
        assert np.abs(matrix_of(usual) - without(gap)).max() > 1e-2


def test_by_class_removes_the_probe_of_one_task_class_drawn_at_random():
    task = np.arange(200) % 3
    weights, rows = task < 2, scaled(FEATURES[task < 2])  # the third class is masked
    own = [without(logistic(rows[task[weights] == k], CONCEPT[task == k])) for k in (0, 1)]
    drawn = set()
    for key in jax.random.split(KEY, 8):
        eraser = inlp(
            FEATURES, CONCEPT, task=task, weights=weights, key=key, rounds=1, by_class=True
        )
        errors = [np.abs(matrix_of(eraser) - matrix).max() for matrix in own]
        assert min(errors) < 1e-3 < max(errors)
        drawn.add(np.argmin(errors))
    assert drawn == {0, 1} and eraser.options["inlp"]["by_class"]


def test_dropout_finds_the_copy_that_a_probe_of_unprojected_features_never_needs():
    # The concept is in two equal columns, so a plain probe only ever finds their sum.
    rows = np.c_[FEATURES[:, :1], FEATURES[:, :3]]
    fit = functools.partial(inlp, rows, CONCEPT, key=KEY, rounds=4, autoregressive=False)
    plain = matrix_of(fit())
    assert_orthogonal_projection(plain, 3)
    assert_allclose(matrix_of(fit(dropout=0.0)), plain, atol=1e-5)
    assert_orthogonal_projection(matrix_of(fit(dropout=0.5)), 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"by_class": True, "key": KEY}, "needs `task`"),
        ({"by_class": True, "key": KEY, "task": FEATURES[:, 0]}, "one label with classes"),
        ({"by_class": True, "task": THREE}, "key="),
        ({"dropout": 0.1}, "key="),
        ({"dropout": 2, "key": KEY}, "dropout"),
        (
            {"by_class": True, "task": THREE, "min_score": 0, "validation": (FEATURES, CONCEPT)},
            "concept, task",
        ),
    ],
)
def test_the_random_modes_name_what_they_lack(arguments, message):
    with pytest.raises(ValueError, match=message):
        inlp(FEATURES, CONCEPT, **arguments)


def test_nothing_is_removed_for_a_constant_concept_or_constant_features():
    assert_allclose(matrix_of(inlp(FEATURES, np.ones(200), rounds=1)), np.eye(4))
    assert_allclose(matrix_of(inlp(0 * FEATURES + 3, CONCEPT, rounds=2)), np.eye(4))


def test_stops_at_chance_on_validation_rows():
    (features, concept, _), (held_out, labels, _) = independent(0), independent(1)
    stopped = inlp(features, concept, validation=(held_out, labels), min_score=0.05)
    assert_orthogonal_projection(matrix_of(stopped), 3)
    # Labels that contradict the training rows reject even the first probe.
    rejected = inlp(features, concept, validation=(held_out, 1 - labels), min_score=0.05)
    assert_orthogonal_projection(matrix_of(rejected), 4)


@pytest.mark.parametrize(
    ("validation", "message"),
    [
        (FEATURES, "must be"),
        ((FEATURES[:, :3], CONCEPT), "3 columns"),
        ((FEATURES, THREE), "label 2"),
    ],
)
def test_refuses_validation_rows_that_do_not_match(validation, message):
    with pytest.raises(ValueError, match=message):
        inlp(FEATURES, CONCEPT, validation=validation, min_score=0)
