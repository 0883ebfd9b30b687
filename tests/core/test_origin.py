"""Columns such as times since 1970, whose offset would take all of float32's digits."""

import functools

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tcrjax as tcr
from tcrjax.core import origin_of
from tests.erasers.test_contract import each, edited, fit
from tests.oracles import leace_map, r_squared
from tests.rows import correlated

FEATURES, CONCEPT, TASK, SPLIT = correlated()
NOISE = np.random.default_rng(1).normal(size=200)
# The same rows about 0, on a grid that keeps them exact beside any of the offsets.
NEAR = np.c_[np.round(16 * (20 * CONCEPT + NOISE)) / 16, FEATURES[:, 1:]]
START = np.array([1.7e9, 0, 0, 0])
TIMES = NEAR + START
WHOLE = np.round(16 * NEAR).astype(np.int64)


def in_batches(rows, concept):
    cuts = [slice(1), slice(1, 3), slice(3, 120), slice(120, None)]
    return functools.reduce(tcr.Moments.merge, (tcr.moments(rows[s], concept[s]) for s in cuts))


@pytest.mark.parametrize("start", [1.7e9, -1.7e12, 1e14])
def test_every_way_to_describe_finds_the_concept(start, tmp_path):
    rows, expected = NEAR + np.array([start, 0, 0, 0]), r_squared(NEAR, CONCEPT)
    assert expected > 0.99 > 0.7 > r_squared(np.float32(rows), CONCEPT)
    np.save(tmp_path / "x.npy", rows)
    spoiled = np.r_[rows, np.zeros((150, 4)), np.full((150, 4), np.nan)]
    for found in (
        tcr.describe(rows, CONCEPT),
        tcr.describe(rows.tolist(), CONCEPT),
        tcr.describe(pd.DataFrame(rows), CONCEPT),
        tcr.describe(rows.reshape(50, 4, 4), CONCEPT.reshape(50, 4)),
        tcr.describe(np.load(tmp_path / "x.npy", mmap_mode="r"), CONCEPT),
        tcr.describe(in_batches(rows, CONCEPT)),
        tcr.describe(spoiled, np.resize(CONCEPT, 500), weights=np.arange(500) < 200),
    ):
        assert_allclose(found.scores, [expected], atol=1e-4)


@pytest.mark.parametrize("start", [1_700_000_000, 2**62 + 1])
def test_long_integers_are_centred_too(start):
    rows = WHOLE + np.array([start, 0, 0, 0])
    for found in (tcr.describe(rows, CONCEPT), tcr.describe(tcr.moments(rows, CONCEPT))):
        assert_allclose(found.scores, [r_squared(WHOLE, CONCEPT)], atol=1e-4)


def test_a_concept_may_be_such_a_column_unless_it_comes_in_batches():
    found = tcr.describe(FEATURES, TIMES[:, 0]).scores
    assert_allclose(found, [r_squared(FEATURES, NEAR[:, 0])], atol=1e-4)
    with pytest.raises(ValueError, match=r"near 1.7e\+09.*Subtract"):
        tcr.moments(FEATURES, TIMES[:, 0])


def test_ordinary_columns_are_left_as_they_are():
    third = np.cumsum(np.full(200, 1 / 3)) / np.arange(1, 201)  # constant but for rounding
    rare = np.where(np.arange(200) % 20, -0.1, 4.3)
    assert origin_of(np.c_[NEAR + 1e5, third, rare, 1.7e9 + 1e7 * NOISE, 1e-32 * NOISE]) is None


@pytest.mark.parametrize("streamed", [False, True])
def test_leace_is_the_textbook_map_in_float64_also_once_saved(streamed, tmp_path):
    eraser = tcr.erasers.leace(*[in_batches(TIMES, CONCEPT)] if streamed else (TIMES, CONCEPT))
    tcr.save(tmp_path / "e.safetensors", eraser)
    expected = leace_map(NEAR, CONCEPT)(NEAR)
    for found in (
        eraser(TIMES),
        tcr.load(tmp_path / "e.safetensors")(TIMES),
        np.stack([eraser(row) for row in TIMES]),
        TIMES @ eraser.matrix + eraser.bias,
    ):
        assert found.dtype == np.float64
        assert_allclose(found - START, expected, atol=2e-3)
    for rounded in (lambda: eraser(np.float32(TIMES)), lambda: jax.jit(eraser.apply)(TIMES)):
        with pytest.raises(ValueError, match="Call it on float64 rows"):
            rounded()


@each()
def test_every_eraser_is_its_own_fit_on_the_centred_rows(name):
    origin = origin_of(TIMES)
    options = {"secret": np.arange(4, dtype=np.uint32)} if name == "blur" else {}
    far, near = (fit(name, rows, **options) for rows in (TIMES, np.float32(TIMES - origin)))
    found, expected = edited(far, TIMES), edited(near, np.float32(TIMES - origin))
    assert_allclose(found - (origin if found.dtype == float else 0), expected, atol=1e-5)


def test_chains_and_edits_keep_the_digits():
    first = tcr.erasers.leace(TIMES, TASK)
    both = first.followed_by(tcr.erasers.leace(first(TIMES), CONCEPT))
    once = leace_map(NEAR, TASK)(NEAR)
    assert_allclose(both(TIMES) - START, leace_map(once, CONCEPT)(once), atol=2e-3)
    longer = tcr.erasers.inlp(TIMES, CONCEPT, rounds=2)
    shorter = tcr.erasers.inlp(TIMES, CONCEPT, rounds=1)
    assert_allclose(tcr.erasers.first_rounds(longer, 1)(TIMES) - shorter(TIMES), 0, atol=1e-3)
    fitted = tcr.edit(TIMES, CONCEPT, tcr.erase(0), key=jax.random.key(0), steps=50)
    assert fitted.before.scores[0] > 0.99
    assert_allclose(
        r_squared(fitted.transform(TIMES) - START, CONCEPT), fitted.after.scores, 0, 1e-3
    )


def test_whole_jobs_read_and_erase_it():
    assert tcr.scorecard(TIMES, TIMES, CONCEPT, split=SPLIT).leakage["concept"] > 0.95
    found = tcr.fit("leace", TIMES, CONCEPT, split=SPLIT)
    train = SPLIT == "train"
    expected = leace_map(NEAR[train], CONCEPT[train])(NEAR)
    assert_allclose(found.eraser(TIMES) - START, expected, atol=2e-3)
    rows = TIMES[train], 1.0 * CONCEPT[train], TIMES[~train], 1.0 * CONCEPT[~train]
    assert tcr.transfer.recoverability(*rows) > 0.98


@pytest.mark.parametrize("scale", [1e-20, 1.6e-32])
def test_a_column_too_small_to_square_is_read_only_if_it_holds_the_concept(scale):
    live = FEATURES[:, 1:]
    dead = np.float32(np.c_[scale * NOISE, live])
    eraser = tcr.erasers.leace(dead, CONCEPT)
    assert_array_equal(eraser(dead)[:, 1:], eraser(dead * [0, 1, 1, 1])[:, 1:])
    assert r_squared(np.asarray(eraser(dead), float) / [scale, 1, 1, 1], CONCEPT) < 1e-6
    telling = np.float32(NEAR * [scale, 1, 1, 1])
    assert_allclose(tcr.describe(telling, CONCEPT).scores, [r_squared(NEAR, CONCEPT)], atol=1e-4)
    erased = np.asarray(tcr.erasers.leace(telling, CONCEPT)(telling), float) / [scale, 1, 1, 1]
    assert_allclose(erased, leace_map(NEAR, CONCEPT)(NEAR), atol=2e-3)
    with pytest.raises(ValueError, match=r"`concepts` peaks at.*Rescale it"):
        tcr.describe(live, NOISE * scale)
