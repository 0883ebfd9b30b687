"""LEACE's options against oblique edits, and the warnings of an edit that goes wrong."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tcrjax as tcr
from tcrjax.erasers import leace, sal
from tests.oracles import r_squared
from tests.rows import correlated, three_classes

RANDOM = np.random.default_rng(0)
ROTATION = np.linalg.qr(RANDOM.normal(size=(24, 24)))[0]
# Few rows that hardly vary in most directions, with labels that mean nothing, and then other rows.
NARROW = np.float32(RANDOM.normal(size=(60, 24)) * np.logspace(0, -2.5, 24) @ ROTATION)
SHUFFLED, OTHERS = RANDOM.integers(0, 3, 60), np.float32(RANDOM.normal(size=(100, 24)) / 3)
OPTIONS = [
    {"shrinkage": True},
    {"shrinkage": 0.3},
    {"max_norm": 2},
    {"shrinkage": 1e-4, "max_norm": 3},
]


def norm(eraser):
    return np.linalg.norm(np.eye(24) - eraser.matrix, 2)


@pytest.mark.parametrize("options", OPTIONS)
def test_the_guard_stays_exact_and_other_rows_move_less(options):
    eraser = leace(NARROW, SHUFFLED, **options)
    classes = np.eye(3)[SHUFFLED]
    before, after = (np.cov(x.T, classes.T)[:24, 24:] for x in (NARROW, eraser(NARROW)))
    assert np.abs(after).max() < 1e-5 * np.abs(before).max()
    assert np.linalg.matrix_rank(np.eye(24) - eraser.matrix, 1e-3) == 2
    assert norm(eraser) <= options.get("max_norm", 3) + 1e-4 < 30 < norm(leace(NARROW, SHUFFLED))
    merged = tcr.moments(NARROW[:9], SHUFFLED[:9]).merge(tcr.moments(NARROW[9:], SHUFFLED[9:]))
    for other in (leace(merged, **options), eraser.refit(NARROW, SHUFFLED)):
        assert_allclose(other(OTHERS), eraser(OTHERS), atol=1e-3)


def test_the_options_keep_the_guard_within_each_given_class():
    task = np.arange(60) % 2
    plain, restrained = (
        leace(NARROW, SHUFFLED == 0, given=task, pooled=False, **options)
        for options in ({}, OPTIONS[-1])
    )
    assert norm(restrained) <= 3 + 1e-4 < 30 < norm(plain)
    for own in (task == 0, task == 1):
        before, after = (
            np.cov(x[own].T, SHUFFLED[own] == 0)[:24, 24] for x in (NARROW, restrained(NARROW))
        )
        assert np.abs(after).max() < 1e-5 * np.abs(before).max()
    again = restrained.refit(NARROW, SHUFFLED == 0, task=task)
    assert_allclose(again(OTHERS), restrained(OTHERS), atol=1e-4)


def test_shrinkage_is_leace_in_the_shrunk_covariance():
    rows = NARROW.astype(float)
    covariance, cross = np.cov(rows.T, ddof=0), np.cov(rows.T, SHUFFLED == 0)[:24, 24]
    trace = np.trace(covariance)
    estimated = trace**2 / 60 / ((covariance**2).sum() - trace**2 / 24)
    for option, share in [(0.3, 0.3), (True, estimated)]:
        read = np.linalg.solve((1 - share) * covariance + share * trace / 24 * np.eye(24), cross)
        expected = np.eye(24) - np.outer(read, cross) / (read @ cross)
        assert_allclose(leace(NARROW, SHUFFLED == 0, shrinkage=option).matrix, expected, atol=1e-4)


def test_the_ends_of_both_options_are_leace_and_the_orthogonal_projection():
    features = correlated().features
    kinds = three_classes(features)
    plain, orthogonal = leace(features, kinds).matrix, sal(features, kinds).matrix
    assert np.abs(plain - orthogonal).max() > 0.05
    traced = jax.jit(jax.vmap(lambda s, n: leace(features, kinds, shrinkage=s, max_norm=n).matrix))
    settings = [(0, 1e3), (1, 1e3), (0, 1)]
    for (share, most), found, expected in zip(
        settings, traced(*np.float32(settings).T), [plain, orthogonal, orthogonal], strict=True
    ):
        assert_allclose(found, expected, atol=1e-4)
        assert_allclose(
            leace(features, kinds, shrinkage=share, max_norm=most).matrix, found, atol=1e-4
        )


@pytest.mark.parametrize("wrong", [{"shrinkage": 2}, {"shrinkage": "auto"}, {"max_norm": 0.5}])
def test_a_wrong_option_is_named(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        leace(NARROW, SHUFFLED, **wrong)


def test_an_edit_far_larger_than_on_the_fitting_rows_is_warned_of():
    plain = leace(NARROW, SHUFFLED)
    for eraser in (
        plain,
        tcr.erasers.pca(NARROW, 24).followed_by(
            leace(tcr.erasers.pca(NARROW, 24)(NARROW), SHUFFLED)
        ),
    ):
        with pytest.warns(UserWarning, match="over 10 times as far"):
            eraser(OTHERS)
    with warnings.catch_warnings(action="error"):
        plain(NARROW), plain(NARROW[0]), leace(NARROW, SHUFFLED, shrinkage=True)(OTHERS)


def guard(rows, concept):
    task, key = np.arange(len(rows)) % 2, jax.random.key(0)
    return tcr.erasers.tcr_guard(rows, concept, task=task, key=key, steps=2, strength=0.1)


@pytest.mark.parametrize("method", [leace, sal, pytest.param(guard, marks=pytest.mark.slow)])
def test_rounding_to_bfloat16_does_not_put_the_concept_back(method):
    concept = RANDOM.integers(0, 2, 1000)
    rows = RANDOM.normal(size=(1000, 8)) + concept[:, None]
    narrow = (rows + 1000 * (np.arange(8) < 3)).astype(jnp.bfloat16)
    edited = method(narrow, concept)(narrow)
    assert r_squared(edited, concept) < 0.01 < 0.1 < r_squared(edited.astype(narrow.dtype), concept)
