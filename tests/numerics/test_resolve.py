"""Rows that float32 cannot resolve: a first token in the thousands, as language models have."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tcrjax as tcr
from tests.oracles import leace_map, r_squared
from tests.rows import correlated


def tokens(massive=1.0, rotated=False):
    """64 sequences of 16 states of width 32, and each sequence's concept."""
    random = np.random.default_rng(0)
    states, concept = random.normal(size=(64, 16, 32)), random.integers(0, 2, 64)
    states[:, 1:, [5, 9]] += concept[:, None, None] * np.array([1, -1])
    states[:, 0, [5, 9, 20]] += massive * np.array([12000, 7200, -3600])
    if rotated:
        states = states @ np.linalg.qr(random.normal(size=(32, 32)))[0]
    return np.float32(states), concept


def flat(states, concept):
    return np.reshape(states, (-1, 32)), np.repeat(concept, 16)


def in_batches(states, concept):
    parts = [tcr.moments(states[i : i + 10], concept[i : i + 10]) for i in range(0, 64, 10)]
    return functools.reduce(tcr.Moments.merge, parts)


@pytest.mark.parametrize(("massive", "rotated"), [(0.05, False), (1, False), (1, True), (4, False)])
def test_a_massive_first_token_costs_the_others_nothing(massive, rotated, tmp_path):
    states, concept = tokens(massive, rotated)
    rows, labels = flat(states, concept)
    expected, erased = r_squared(rows, labels), leace_map(rows, labels)(rows)
    assert expected > 0.25
    np.save(tmp_path / "states.npy", states)
    mapped = np.load(tmp_path / "states.npy", mmap_mode="r")
    for given in [
        (states, concept),
        (jnp.asarray(states), concept),
        (mapped, concept),
        (in_batches(states, concept),),
    ]:
        described, eraser = tcr.describe(*given), tcr.erasers.leace(*given)
        assert described.status == eraser.status == tcr.Status.OK
        assert_allclose(described.scores, expected, atol=2e-4)
        assert_allclose(eraser(rows), erased, atol=0.02 * max(massive, 1))
    assert r_squared(eraser(rows), labels) < 0.01


def test_conditional_and_held_out_scores_see_past_it_too():
    (states, concept), calm = tokens(), tokens(0.001)[0]
    for how in ({"given": np.arange(64) % 2}, {"held_out": True}):
        found, expected = (tcr.describe(x, concept, **how).scores for x in (states, calm))
        assert expected > 0.15
        assert_allclose(found, expected, atol=0.02)


@pytest.mark.parametrize("pooled", [None, False, True])
def test_erasing_given_a_label_sees_past_it_too(pooled):
    states, concept = tokens()
    task = np.arange(64) % 2
    rows, labels = flat(states, concept)
    within = np.eye(2)[np.repeat(task, 16)]
    left = within * (labels - within @ (labels @ within / within.sum(axis=0)))[:, None]
    expected = leace_map(rows, left.sum(axis=1) if pooled else left)(rows)

    def fit(states):
        return tcr.erasers.leace(states, concept, given=task, pooled=pooled)

    assert_allclose(fit(states)(rows), expected, atol=0.02)
    assert jax.jit(fit)(states).status == tcr.Status.IMPRECISE


def test_least_squares_probes_of_other_rows_see_past_it_too():
    rows, labels = flat(*tokens())
    values, split = labels + np.float32(np.arange(1024) % 7) / 100, np.arange(1024) // 512 * 2
    train, test = split == 0, split == 2
    inputs = np.c_[rows.astype(float), np.ones(1024)]
    missed = values[test] - inputs[test] @ np.linalg.lstsq(inputs[train], values[train])[0]
    expected = 1 - (missed**2).sum() / ((values[test] - values[train].mean()) ** 2).sum()
    assert expected > 0.15
    found = tcr.transfer.recoverability(rows[train], values[train], rows[test], values[test])
    assert_allclose(found, expected, atol=1e-3)
    assert_allclose(tcr.evaluation.evaluate(rows, values, split=split).leakage, expected, atol=1e-3)
    kept = tcr.evaluation.retained(rows, values[:, None], split=split)
    assert_allclose(kept, 1 - (missed**2).mean() / values[test].var(), atol=1e-3)


@pytest.mark.slow
def test_the_bootstrap_sees_past_it_and_training_says_that_it_cannot():
    (states, concept), key = tokens(), jax.random.key(0)
    bands = tcr.bootstrap(states, concept, key=key, resamples=5)
    assert_allclose(bands.described.scores, r_squared(*flat(states, concept)), atol=1e-3)
    with pytest.warns(UserWarning, match="Precision was lost"):
        assert tcr.edit(states, concept, tcr.erase(0), key=key, steps=1).status == 3


@pytest.mark.slow
def test_the_guard_keeps_its_guarantee_or_says_that_it_could_not():
    states, concept = tokens()
    rows, labels = flat(states, concept)

    def guard(states):
        return tcr.erasers.tcr_guard(states, concept, key=jax.random.key(0), steps=1, strength=0)

    assert_allclose(guard(states).stages[0](rows), leace_map(rows, labels)(rows), atol=0.02)
    assert jax.jit(guard)(states).status == tcr.Status.IMPRECISE


def test_float32_says_that_it_lost_the_concept():
    describe, summarise = jax.jit(tcr.describe), jax.jit(tcr.moments)
    for massive in (0.3, 1, 4):
        states, concept = tokens(massive)
        assert describe(states, concept == 1).status == tcr.Status.IMPRECISE
        rough = summarise(states, concept == 1)
        for summary in (rough, rough.merge(tcr.moments(states, concept == 1))):
            for call in (tcr.describe, tcr.erasers.leace):
                with pytest.warns(UserWarning, match="Precision was lost"):
                    assert call(summary).status == tcr.Status.IMPRECISE
    calm = tokens(0.001)[0]
    repeated = np.concatenate([calm[..., :16], calm[..., :16]], axis=-1)
    for states in (calm, repeated, tcr.erasers.leace(calm, concept)(calm)):
        assert describe(states, concept == 1).status == tcr.Status.OK


@pytest.mark.parametrize("offset", [0, 30, 1e4])
def test_float64_sums_do_not_read_the_rounding_that_an_erasure_leaves(offset):
    features, concept, *_ = correlated()
    erased = tcr.erasers.leace(features + offset, concept)(features + offset)
    described = tcr.describe(tcr.moments(erased, concept))
    assert described.status == tcr.Status.OK and described.scores[0] < 0.02


@pytest.mark.parametrize("call", [tcr.describe, tcr.moments, tcr.erasers.leace])
def test_a_code_for_missing_values_in_two_columns_is_refused(call):
    rows, concept = flat(*tokens(massive=0))
    coded, kept = rows.copy(), np.arange(len(rows)) > 2
    coded[np.ix_(~kept, [5, 9])] = 99_999_999
    with pytest.raises(ValueError, match="Columns 5 and 9 of `features` share rows"):
        call(coded, concept)
    # Neither masked codes nor long tails are.
    call(coded, concept, weights=kept)
    call(np.c_[rows, np.exp(6 * rows[:, :1]), np.exp(6 * rows[:, :1] + rows[:, 1:2])], concept)
