import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LinearRegression

import tcrjax as tcr
from tcrjax.transfer import init_bank, loss
from tests.oracles import directional_slope, gudhi_diagram
from tests.rows import C, X, Y
from tests.transfer import stream
from tests.transfer.stream import BATCH, CONCEPTS, SIZE, WIDTH, rows, scores_of

FEATURES, CODES = rows(BATCH, seed=2)


@pytest.fixture(scope="module")
def teacher():
    return stream.teacher()


@pytest.fixture(scope="module")
def full(teacher):
    return stream.filled(teacher)


@jax.jit
def slopes(bank, features, concepts, teacher):
    """The loss, the next bank, and the gradients in the bank and the batch."""
    return jax.value_and_grad(loss, (0, 1), has_aux=True, allow_int=True)(
        bank, features, concepts, teacher
    )


def reference_loss(features, concepts, teacher, held=None):
    """By scikit-learn and GUDHI. `held` are the scores that saddles treat as constants."""
    features, concepts = np.asarray(features, float), np.asarray(concepts, float)
    scores = scores_of(features, concepts)
    held = scores if held is None else held
    overlap = np.corrcoef(LinearRegression().fit(features, concepts).predict(features).T) ** 2
    points = gudhi_diagram(held, np.minimum.outer(held, held) * overlap)
    deaths = [next(death for death, birth in points if birth == score) for score in held]
    return ((np.c_[deaths, scores] - np.asarray(teacher.diagram)) ** 2).sum()


def test_value_and_gradient_are_those_of_the_latest_rows(teacher, full):
    bank, earlier, earlier_codes = full
    (value, _), (of_bank, of_batch) = slopes(bank, FEATURES, CODES, teacher)
    older, codes = earlier[BATCH - SIZE :], np.r_[earlier_codes[BATCH - SIZE :], CODES]
    assert_allclose(value, reference_loss(np.r_[older, FEATURES], codes, teacher), rtol=1e-4)
    assert abs(value - reference_loss(earlier[-SIZE:], earlier_codes[-SIZE:], teacher)) > 1e-3

    held = scores_of(np.r_[older, FEATURES], codes)
    direction = np.random.default_rng(0).normal(size=FEATURES.shape)
    slope = directional_slope(
        lambda batch: reference_loss(np.r_[older, batch], codes, teacher, held), FEATURES, direction
    )
    assert_allclose(np.vdot(of_batch, direction), slope, rtol=1e-3)
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(of_bank._replace(cursor=None)))


def test_warm_up_costs_nothing_even_for_constant_features(teacher):
    bank = init_bank(SIZE, WIDTH, CONCEPTS)
    for features in (0 * FEATURES, FEATURES):
        (value, bank), (_, gradient) = slopes(bank, features, CODES, teacher)
        assert value == 0 and not gradient.any() and not bank.full
    (value, bank), (_, gradient) = slopes(bank, -FEATURES, -CODES, teacher)
    assert value > 0 and bank.full and gradient.any() and np.isfinite(gradient).all()


@pytest.mark.parametrize("batches", [[slice(4), slice(4, 6)], [slice(6)]])
def test_short_and_oversized_batches_leave_the_latest_rows(batches):
    concepts, bank = np.c_[C, Y], init_bank(5, 2, 2)
    teacher = tcr.describe(X, concepts)
    for batch in batches:
        _, bank = loss(bank, X[batch], concepts[batch], teacher)
    assert sorted(bank.features.tolist()) == sorted(X[1:].tolist())
    assert_allclose(bank.describe().scores, [0.663826, 0.853220], atol=1e-4)
    assert_allclose(bank.describe().interactions[0, 1], 0.046297, atol=1e-4)


@pytest.mark.parametrize("spoiled", [0, 1])
@pytest.mark.parametrize("poison", [np.nan, np.inf, 1e30])
def test_a_batch_that_is_not_finite_gives_nan_and_is_not_kept(teacher, full, spoiled, poison):
    batch = [FEATURES.copy(), CODES.copy()]
    batch[spoiled][3, 1] = poison  # 1e30 is finite, but its square is not
    for bank in (full[0], init_bank(SIZE, WIDTH, CONCEPTS)):
        value, after = loss(bank, *batch, teacher)
        assert np.isnan(value)
        jax.tree.map(assert_array_equal, after, bank)


def test_weights_count_rows_and_masked_rows_take_no_place(teacher, full):
    bank, earlier, earlier_codes = full
    weights = np.tile(np.float32([2, 0, 1, 1]), BATCH // 4)
    used, padded = weights > 0, np.where(weights[:, None] > 0, FEATURES, np.nan)
    value, bank = loss(bank, padded, CODES, teacher, weights=weights)
    kept = SIZE - used.sum()
    wanted = scores_of(
        np.r_[earlier[-kept:], FEATURES[used]],
        np.r_[earlier_codes[-kept:], CODES[used]],
        np.r_[np.ones(kept), weights[used]],
    )
    assert np.isfinite(value)
    assert_allclose(bank.describe().scores, wanted, atol=1e-5)


def test_named_concepts_and_bfloat16_tokens(teacher, full):
    rounded = jnp.asarray(FEATURES, jnp.bfloat16)
    wanted, _ = loss(full[0], np.asarray(rounded, np.float32), CODES, teacher)
    named = {name: CODES[:, int(name)].reshape(2, -1) for name in reversed(teacher.names)}
    value, bank = loss(full[0], rounded.reshape(2, -1, WIDTH), named, teacher)
    assert value.dtype == bank.features.dtype == np.float32
    assert_allclose(value, wanted, rtol=1e-6)


def test_adjusted_scores_follow_the_teachers(full):
    teacher = stream.teacher(tcr.MSE(adjusted=True))
    value, bank = loss(full[0], FEATURES, CODES, teacher)
    plain = scores_of(bank.features, bank.concepts)
    adjusted = bank.describe(tcr.MSE(adjusted=True))
    assert_allclose(adjusted.scores, 1 - (1 - plain) * (SIZE - 1) / (SIZE - 1 - WIDTH), atol=1e-5)
    assert_allclose(value, ((adjusted.diagram - teacher.diagram) ** 2).sum(), rtol=1e-4)


def test_seeds_under_vmap_do_not_spoil_each_other(teacher, full):
    banks = jax.tree.map(lambda *own: np.stack(own), full[0], full[0], init_bank(SIZE, WIDTH, 3))
    batches = np.stack([FEATURES, FEATURES * np.nan, FEATURES])
    values, banks = jax.vmap(loss, (0, 0, None, None))(banks, batches, CODES, teacher)
    assert_allclose(values, [loss(full[0], FEATURES, CODES, teacher)[0], np.nan, 0], rtol=1e-4)
    assert banks.full.tolist() == [True, True, False]


@pytest.mark.slow
def test_eight_devices_give_the_loss_bank_and_gradient_of_one(teacher, full, tmp_path):
    fields = tuple(getattr(teacher, field.name) for field in dataclasses.fields(teacher))
    inputs = {"bank": tuple(full[0]), "features": FEATURES, "concepts": CODES}
    tcr.save(tmp_path / "inputs.safetensors", inputs | {"teacher": fields[:6]})
    # The number of devices is fixed when JAX starts, so this needs a process of its own.
    command = [sys.executable, "-m", "tests.transfer.eight_devices", tmp_path]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, check=True)

    (value, bank), (_, slope) = slopes(full[0], FEATURES, CODES, teacher)
    term, pull = jax.jit(jax.value_and_grad(tcr.penalty))(FEATURES, CODES[:, 0])
    wanted = {"value": value + term, "rows": bank.features, "slope": slope + pull, "devices": 8}
    for way in ("jit", "axis_name"):
        with np.load(tmp_path / f"{way}.npz") as found:
            for name, array in (wanted | bank.statistics).items():
                assert_allclose(found[name], array, 1e-4, 1e-6, err_msg=f"{way}: {name}")


def test_statistics_survive_offsets_outliers_and_dying_units(teacher):
    features, concepts = rows(300 * BATCH)
    features += 1000
    features[5::200] *= 100
    features[150 * BATCH :, 2] = 0
    bank, worst = init_bank(SIZE, WIDTH, CONCEPTS), 0
    for end in range(BATCH, len(features) + 1, BATCH):
        _, bank = loss(bank, features[end - BATCH : end], concepts[end - BATCH : end], teacher)
        latest = slice(end - SIZE, end)
        if end > SIZE and end % (7 * BATCH) == 0 and np.ptp(features[latest], axis=0).max() < 100:
            wanted = scores_of(features[latest], concepts[latest])
            worst = max(worst, np.abs(bank.describe().scores - wanted).max())
    assert 0 < worst < 1e-4
    # The control: running sums in float32 lose the variance of the same stream.
    squares = features[:, 0] ** 2
    running = np.cumsum(squares - np.r_[np.zeros(SIZE, np.float32), squares[:-SIZE]])[-1]
    last = features[-SIZE:, 0].astype(float)
    assert abs(running / SIZE - last.mean() ** 2 - last.var()) > last.var()


def test_flax_serialises_a_bank(full):
    empty = init_bank(SIZE, WIDTH, CONCEPTS)
    restored = flax.serialization.from_bytes(empty, flax.serialization.to_bytes(full[0]))
    jax.tree.map(assert_array_equal, restored, full[0])


def test_a_bank_that_any_features_would_fit_is_refused(teacher):
    with pytest.raises(ValueError, match="teach nothing"):
        loss(init_bank(17, 16, CONCEPTS), np.tile(FEATURES, 4), CODES, teacher)


def test_mistakes_are_named(teacher):
    bank = init_bank(SIZE, WIDTH, CONCEPTS)
    logistic = dataclasses.replace(teacher, score=tcr.BCE())
    for arguments, message in [
        ((bank, FEATURES[:, :2], CODES, teacher), "student's width"),
        ((bank, FEATURES, CODES[:, :2], teacher), "one numeric column for each"),
        ((bank, FEATURES, CODES[:5], teacher), "one entry per row"),
        ((bank, FEATURES, {"other": CODES[:, 0]}, teacher), "Pass the same"),
        ((init_bank(SIZE, WIDTH, 2), FEATURES, CODES, teacher), "bank was made for 2"),
        ((bank, FEATURES, CODES, logistic), "only `MSE`"),
        ((bank, FEATURES, CODES, teacher.diagram), "result of `describe"),
        ((FEATURES, bank, CODES, teacher), "result of `init_bank`"),
    ]:
        with pytest.raises(ValueError, match=message):
            loss(*arguments)
    with pytest.raises(ValueError, match="`size` must be"):
        init_bank(1, WIDTH, CONCEPTS)
