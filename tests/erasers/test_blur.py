"""The noisy eraser: its channel, its noise, and what it hides."""

from pathlib import Path

import jax
import numpy as np
import pytest
import scipy
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis

import tcrjax as tcr
from tcrjax.core import hosted
from tcrjax.editing._lossy import row_noise
from tcrjax.erasers._blur import RATE_WEIGHT, Channels, best_channel
from tcrjax.erasers._secret_noise import chacha20
from tests.erasers.methods import CONCEPT, FEATURES, KEY, SEVERAL, TASK, cross_covariance
from tests.rows import spread_apart

SEED = np.array([3, 4], np.int32)
SECRET = np.array([3_141_592_653, 2, 3, 4], np.uint32)


def solved(worth, contrasts, strength):
    eye = np.eye(len(worth))
    found = best_channel(Channels(eye, worth, 0 * eye, contrasts, {}), strength)
    return found.amplitude @ found.amplitude.T, found.history


def test_without_contrasts_the_channel_is_reverse_water_filling():
    worth = np.array([0.5, 0.1, 0.02, 0.004, 0.001])
    passed, _ = solved(worth, np.zeros((0, 5, 5)), 2.0)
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
    passed, history = solved(worth, contrasts, 1.0)
    assert loss(passed) == pytest.approx(history[-1], abs=1e-4) and history[-1] < best + 1e-3
    assert history[1] > best + 0.01


def noise_of(eraser, rows):
    """What the eraser adds, in white coordinates."""
    *first, noisy, _ = eraser.stages
    for stage in first:
        rows = np.asarray(stage(rows))
    return np.asarray(noisy(rows)) - rows @ np.asarray(noisy.matrix)


def dense(count, width=16, seed=0):
    random = np.random.default_rng(seed)
    concept = random.integers(0, 2, count)
    features = random.normal(size=(count, width))
    features[:, :4] *= 1 + concept[:, None]
    return features.astype(np.float32), concept


@pytest.mark.parametrize("width", [4, 16])
@pytest.mark.parametrize("scale", [2.0**-30, 2.0**17])
def test_noise_is_normal_and_unrelated_to_the_row_its_neighbour_and_another_secret(width, scale):
    features, concept = dense(4000, width)
    features *= scale
    first, second = (
        noise_of(tcr.erasers.blur(features, concept, secret=[0, 0, 0, last]), features)[:, :2]
        for last in (0, 1)
    )
    first /= first.std(axis=0)
    assert scipy.stats.kstest(first.ravel(), "norm").pvalue > 1e-3
    nearest = scipy.spatial.KDTree(features).query(features, 2)[1][:, 1]
    related = np.corrcoef(np.c_[first, second, first[nearest], features / scale].T)[:2]
    assert np.abs(np.triu(related, 1)).max() < 0.08


def test_the_stream_is_the_published_one_of_chacha20():
    # The first test vector of Strömbergson's, for a 128-bit key and a nonce of zeros.
    words = hosted(chacha20)(np.zeros(4, np.uint32), 2, 20)
    assert words[0, :4].tobytes().hex() == "89670952608364fd00b2f90936f031c8"
    assert len(np.unique(words)) == 40


@pytest.mark.slow
def test_strengths_and_secrets_map_in_one_compiled_call():
    def edit(strength, secret):
        how = {"task": TASK, "strength": strength, "secret": secret}
        return tcr.erasers.blur(FEATURES, CONCEPT, **how)(FEATURES)

    strengths, secrets = np.float32([0.5, 8, 8]), np.stack([SECRET, SECRET, SECRET + 1])
    mapped = np.asarray(jax.jit(jax.vmap(edit))(strengths, secrets))
    for found, *arguments in zip(mapped, strengths, secrets, strict=True):
        assert_allclose(found, edit(*arguments), atol=0.01)
    assert np.abs(np.diff(mapped, axis=0)).max(axis=(1, 2)).min() > 0.1


def test_a_traced_call_never_draws_a_secret():
    for call in (
        jax.jit(lambda: tcr.erasers.blur(FEATURES, CONCEPT)),
        lambda: jax.vmap(lambda key: tcr.erasers.blur(FEATURES, CONCEPT, key=key))(KEY[None]),
    ):
        with pytest.raises(ValueError, match="Pass `secret=`"):
            call()


def test_only_the_secret_decides_the_noise():
    def output(**how):
        return np.asarray(tcr.erasers.blur(FEATURES, CONCEPT, **how)(FEATURES))

    assert np.abs(output(key=KEY) - output(key=KEY)).mean() > 0.01
    assert_array_equal(output(secret=SECRET, key=KEY), output(secret=SECRET))
    eraser = tcr.erasers.blur(FEATURES, CONCEPT, secret=SECRET)
    assert eraser.has_secret and eraser.miss is None
    assert not tcr.erasers.leace(FEATURES, CONCEPT).has_secret
    shown = f"{eraser} {eraser.stages} {eraser.settings} {eraser.options}"
    assert str(SECRET[0]) not in shown and f"{float(eraser.stages[-2].phases[0]):.3f}" not in shown


def test_known_rows_and_the_public_settings_recover_no_other_row():
    features, concept = dense(4000, 8)
    eraser = tcr.erasers.blur(features, concept, key=KEY, secret=SECRET)
    outputs = np.asarray(eraser(features), float)

    def unexplained(guess):
        """Of the noisiest direction, by an attacker who takes a guess at the noise off."""
        noise = noise_of(guess, features) @ np.asarray(guess.stages[-1].matrix)
        design = np.c_[features, np.ones(4000)]
        slopes = np.linalg.lstsq(design[:50], (outputs - noise)[:50])[0]
        return (outputs - noise - design @ slopes)[50:].std(axis=0).max()

    assert (
        unexplained(eraser) < 1e-3 < 0.3 < unexplained(tcr.erasers.blur(features, concept, key=KEY))
    )


def test_near_copies_do_not_average_the_noise_away():
    features, concept = dense(2000)
    eraser, random = tcr.erasers.blur(features, concept, strength=4), np.random.default_rng(1)

    def left(change):
        copies = features * (1 + change * random.normal(size=(32, *features.shape)))
        return np.mean([noise_of(eraser, own.astype("f4")) for own in copies], axis=0).std()

    assert left(1e-5) > 0.999 * left(0) > 3 * left(0.5)


@pytest.mark.parametrize("offset", [0, 100, 1e5])
@pytest.mark.parametrize("width", [2, 16])
def test_rows_that_differ_by_rounding_get_the_same_noise(offset, width):
    features, concept = dense(2000, width)
    features[:, 0] += offset
    eraser = tcr.erasers.blur(features, concept, strength=0.1)
    noise = noise_of(eraser, features)
    rounded = noise_of(eraser, np.nextafter(features, np.float32("inf")))
    assert (rounded - noise).std() < 1e-3 * noise.std()


def test_the_noise_of_saved_erasers_never_changes():
    found = hosted(row_noise)(np.array([[0.1, -2.5, 3000.0]], np.float32), SEED, 3)
    assert_allclose(found, [[1.687631, 0.126155, -0.053201]], atol=1e-5)


def test_an_eraser_with_a_public_seed_is_a_miss():
    old = tcr.load(Path(__file__).parent.parent / "data/format-2/blur.safetensors")
    assert old.has_secret and "public seed" in old.miss and "public seed" in str(old)


def test_one_row_gives_one_output_in_any_batch_or_type_and_after_other_stages():
    first = tcr.erasers.pca(FEATURES, 3)
    eraser = first.followed_by(tcr.erasers.blur(first(FEATURES), CONCEPT, task=TASK))
    whole = np.asarray(eraser(FEATURES))
    assert_allclose([eraser(row) for row in FEATURES[:20]], whole[:20], atol=1e-3)
    assert_allclose(jax.jit(lambda rows: eraser(rows))(FEATURES), whole, atol=1e-3)
    with jax.enable_x64(True):
        assert_allclose(eraser(FEATURES.astype(float)), whole, atol=1e-3)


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
    eraser = tcr.erasers.blur(*rows, task=own, secret=SECRET, strength=4)
    accuracy, edited = read(eraser)
    assert accuracy < 0.54 < 0.7 < read(tcr.erasers.leace(*rows, given=own))[0]
    assert np.corrcoef(edited[:, 2], features[new][:, 2])[0, 1] > 0.9
    assert eraser.conditional == with_task


def test_the_signal_keeps_leaces_guard_for_several_concepts():
    eraser = tcr.erasers.blur(FEATURES, SEVERAL, key=KEY, strength=0.01)
    signal = FEATURES
    for stage in eraser.stages[:-2]:
        signal = stage(signal)
    signal = signal @ eraser.stages[-2].matrix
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
    [
        ({"strength": 0}, "strength"),
        ({"units": np.ones(3)}, "for each column"),
        ({"secret": 7}, "four integers"),
        ({"secret": [1, 2, 3, -4]}, "four integers"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        tcr.erasers.blur(FEATURES, CONCEPT, key=KEY, **options)
