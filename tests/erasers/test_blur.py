"""The noisy eraser: its channel, its noise, and what it hides."""

import jax
import numpy as np
import pytest
import scipy
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis

import tcrjax as tcr
from tcrjax.core import hosted
from tcrjax.editing._lossy import row_noise
from tcrjax.erasers._blur import RATE_WEIGHT, best_channel
from tests.erasers.methods import CONCEPT, FEATURES, KEY, SEVERAL, TASK, cross_covariance
from tests.rows import spread_apart

SEED = np.array([3, 4], np.int32)


def test_without_contrasts_the_channel_is_reverse_water_filling():
    worth = np.array([0.5, 0.1, 0.02, 0.004, 0.001])
    passed, _ = best_channel(np.diag(worth), np.zeros((0, 5, 5)), 2.0, 300)
    assert_allclose(passed, np.diag(np.maximum(1 - 2 * RATE_WEIGHT / worth, 0)), atol=1e-4)


def test_the_channel_is_as_good_as_a_general_optimiser_finds():
    random = np.random.default_rng(0)
    worth, halves = np.array([0.5, 0.3, 0.1, 0.05]), random.normal(size=(2, 4, 4)) / 4
    contrasts = halves + halves.transpose(0, 2, 1)

    def loss(passed):
        apart = sum(np.trace(passed @ own @ passed @ own) for own in contrasts)
        return apart - np.diag(passed) @ worth - RATE_WEIGHT * np.linalg.slogdet(eye - passed)[1]

    def of_root(flat):
        return loss(eye - np.linalg.inv(eye + flat.reshape(4, 4) @ flat.reshape(4, 4).T))

    eye = np.eye(4)
    best = min(scipy.optimize.minimize(of_root, random.normal(size=16)).fun for _ in range(3))
    passed, history = best_channel(np.diag(worth), contrasts, 1.0, 300)
    assert loss(passed) == pytest.approx(history[-1], abs=1e-4) and history[-1] < best + 1e-3
    assert history[1] > best + 0.01


@pytest.mark.parametrize("scale", [2.0**-30, 1, 2.0**17])
def test_noise_is_normal_and_unrelated_even_for_rows_of_a_grid(scale):
    grid = scale * np.indices((8,) * 4, np.float32).reshape(4, -1).T
    noise = hosted(row_noise)(grid, SEED, 16)
    assert scipy.stats.kstest(noise.ravel(), "norm").pvalue > 1e-3
    others = hosted(row_noise)(grid, SEED + 1, 16), hosted(row_noise)(-grid, SEED, 16)
    table = np.c_[noise, noise**2, np.roll(noise, 1, 0), *others, grid][1:]
    related = np.triu(np.corrcoef(table.T), 1)
    related[range(16), range(16, 32)] /= (
        7.5**0.5
    )  # a value with its own square varies this much more
    assert np.abs(related).max() < 5 / len(grid) ** 0.5


def test_the_noise_of_saved_erasers_never_changes():
    found = hosted(row_noise)(np.array([[0.1, -2.5, 3000.0]], np.float32), SEED, 3)
    assert_allclose(found, [[1.687631, 0.126155, -0.053201]], atol=1e-5)


def test_one_row_gives_one_output_in_any_batch_and_after_other_stages():
    first = tcr.erasers.pca(FEATURES, 3)
    eraser = first.followed_by(tcr.erasers.blur(first(FEATURES), CONCEPT, task=TASK, key=KEY))
    whole = np.asarray(eraser(FEATURES))
    assert_allclose([eraser(row) for row in FEATURES[:20]], whole[:20], atol=1e-4)
    assert_allclose(jax.jit(lambda rows: eraser(rows))(FEATURES), whole, atol=1e-4)
    assert np.abs(eraser(np.nextafter(FEATURES, np.float32(9))) - whole).mean() > 0.01


@pytest.mark.parametrize("with_task", [True, False])
def test_it_hides_a_difference_in_spread_that_leace_leaves(with_task):
    features, concept, task, _ = spread_apart(8000)
    task, fitted, new = task if with_task else None, slice(4000), slice(4000, None)

    def read(eraser):
        rows = np.asarray(eraser(features[new]))
        probe = QuadraticDiscriminantAnalysis(reg_param=1e-3).fit(rows[::2], concept[new][::2])
        return probe.score(rows[1::2], concept[new][1::2]), rows

    rows = features[fitted], concept[fitted]
    own = None if task is None else task[fitted]
    eraser = tcr.erasers.blur(*rows, task=own, key=KEY, strength=4)
    accuracy, edited = read(eraser)
    assert accuracy < 0.54 < 0.7 < read(tcr.erasers.leace(*rows, given=own))[0]
    assert np.corrcoef(edited[:, 2], features[new][:, 2])[0, 1] > 0.9
    assert eraser.conditional == with_task


def test_the_signal_keeps_leaces_guard_for_several_concepts():
    eraser = tcr.erasers.blur(FEATURES, SEVERAL, key=KEY, strength=0.01)
    signal = FEATURES
    for stage in eraser.stages[:-2]:
        signal = stage(signal)
    labels = np.eye(3)[SEVERAL["a"]]
    assert np.abs(cross_covariance(signal, labels)).max() < 1e-5 < 0.5 < np.std(signal)
    assert np.abs(cross_covariance(FEATURES, labels)).max() > 0.1


def test_features_that_are_only_the_concept_become_a_constant():
    only = np.c_[CONCEPT, 2 * CONCEPT, 0 * CONCEPT, 1 - CONCEPT].astype(np.float32)
    eraser = tcr.erasers.blur(only, CONCEPT, key=KEY)
    assert eraser.settings["rank"] == 0
    assert_array_equal(np.ptp(np.asarray(eraser(only)), axis=0), 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"strength": 0}, "strength"), ({"units": np.ones(3)}, "for each column")],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        tcr.erasers.blur(FEATURES, CONCEPT, key=KEY, **options)
