import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tcrjax as tcr
from tests.erasers.methods import KEY, held_out_accuracy
from tests.rows import spread_apart

guard = functools.partial(tcr.erasers.tcr_guard, steps=300, learning_rate=1e-2, key=KEY)


def rows(seed):
    """The concept shifts column 1 and widens column 2, which holds more variance than any other."""
    random = np.random.default_rng(seed)
    task = random.integers(0, 2, 400)
    concept = np.where(random.random(400) < 0.75, task, 1 - task)
    features = random.normal(size=(400, 8))
    features[:, :2] += 3 * np.c_[task, concept]
    features[:, 2] *= np.where(concept, 2.5, 0.2)
    return features.astype(np.float32), concept, task


FEATURES, CONCEPT, TASK = rows(0)


def accuracy_within_tasks(eraser):
    """Of a nonlinear attacker on new rows with as many of each concept class."""
    features, concept, task = map(np.concatenate, zip(*map(rows, range(1, 7)), strict=True))
    chosen = np.concatenate([np.flatnonzero((task == 0) & (concept == c))[:250] for c in (0, 1)])
    x, c = features[chosen], concept[chosen]
    return held_out_accuracy(eraser, x[::2], c[::2], x[1::2], c[1::2])


def test_hides_a_difference_of_spread_that_leace_leaves_and_keeps_the_task():
    eraser = guard(FEATURES, CONCEPT, task=TASK)
    linear = tcr.erasers.leace(FEATURES, CONCEPT, given=TASK)
    assert accuracy_within_tasks(eraser) < 0.58 < 0.63 < accuracy_within_tasks(linear)
    new, _, new_task = rows(1)
    kept, before = (held_out_accuracy(f, FEATURES, TASK, new, new_task) for f in (eraser, linear))
    assert kept > before - 0.05

    edited = np.asarray(eraser(FEATURES))
    for task in (0, 1):
        means = [edited[(task == TASK) & (c == CONCEPT)].mean(axis=0) for c in (0, 1)]
        assert_allclose(*means, atol=1e-4)
    assert_allclose(eraser(edited), edited, atol=1e-3)
    assert_allclose(np.trace(eraser.matrix), eraser.settings["rank"], atol=1e-3)


@pytest.mark.slow
def test_vmaps_over_seeds_and_strengths_from_leace_downward():
    strengths, keys = np.float32([0, 1, 4]), jax.random.split(KEY, 3)
    batch = jax.vmap(lambda s, key: guard(FEATURES, CONCEPT, task=TASK, strength=s, key=key))
    erasers = batch(strengths, keys)
    edited = jax.vmap(lambda one: one(FEATURES))(erasers)
    assert_allclose(
        edited[0], tcr.erasers.leace(FEATURES, CONCEPT, given=TASK)(FEATURES), atol=2e-3
    )
    # Training amplifies rounding, so the batch is judged beside what another strength changes.
    alone = guard(FEATURES, CONCEPT, task=TASK, key=keys[1])(FEATURES)
    weaker, same, stronger = np.linalg.norm(edited - alone[None], axis=(1, 2))
    assert same < min(weaker, stronger) / 10
    assert (np.diff(erasers.settings["rank"]) < 0).all()


@pytest.mark.slow
def test_units_and_masked_rows_do_not_matter():
    usual = guard(FEATURES, CONCEPT, task=TASK)
    assert_allclose(guard(FEATURES * 1024, CONCEPT, task=TASK).matrix, usual.matrix, atol=1e-6)
    # A shift rounds the rows, and long training amplifies that. Stretching a column is the control.
    changes = FEATURES, FEATURES * 1024 + 4096, FEATURES * np.float32([1] * 7 + [2])
    plain, moved, stretched = (guard(x, CONCEPT, task=TASK, steps=10).matrix for x in changes)
    assert np.abs(moved - plain).max() < 0.01 < 0.1 < np.abs(stretched - plain).max()
    weights = np.float32(np.arange(400) % 5 != 0)
    spoiled = np.where(weights[:, None] == 0, np.float32("nan"), FEATURES)
    masked, clean = (guard(x, CONCEPT, task=TASK, weights=weights) for x in (spoiled, FEATURES))
    assert_array_equal(masked.matrix, clean.matrix)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"task": FEATURES[:, 0]}, "one label with classes"),
        ({"concept": FEATURES[:, 0]}, "needs classes"),
        ({"strength": -1}, "`strength`"),
    ],
)
def test_refuses_what_it_cannot_do(change, message):
    with pytest.raises(ValueError, match=message):
        guard(FEATURES, **{"concept": CONCEPT, "task": TASK} | change)


def test_without_a_task_it_hides_a_difference_in_spread_and_is_not_conditional():
    features, concept, *_ = spread_apart(2000)
    eraser = tcr.erasers.tcr_guard(features, concept, key=jax.random.key(0), steps=200)

    def ratio(rows):
        return np.asarray(rows)[concept == 1, 3].std() / features[concept == 1, 3].std()

    assert (
        ratio(eraser(features)) < 0.3 < 0.9 < ratio(tcr.erasers.leace(features, concept)(features))
    )
    assert float(tcr.describe(eraser(features), concept).scores[0]) < 1e-5
    assert not eraser.conditional
