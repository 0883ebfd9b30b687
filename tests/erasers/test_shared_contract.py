"""What every one of the six published baselines promises."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tcrjax as tcr
from tests.erasers.methods import CONCEPT, FEATURES, KEY, TASK, matrix_of

OPTIONS = {
    "splince": {},
    "inlp": {"rounds": 2},
    "rlace": {},
    "leopard": {"steps": 20},
    "kram": {"steps": 20},
    "obliviator": {"rounds": 2, "random_features": 64},
}
RANDOM = ["rlace", "leopard", "kram", "obliviator"]


def fit(name, features=FEATURES, concept=CONCEPT, **options):
    options = {"task": TASK, "key": KEY} | OPTIONS[name] | options
    return getattr(tcr.erasers, name)(features, concept, **options)


@pytest.mark.parametrize("name", OPTIONS)
def test_saves_and_loads(name, tmp_path):
    eraser = fit(name)
    assert (eraser.method, eraser.status) == (name, tcr.Status.OK)
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(eraser))
    tcr.save(tmp_path / "eraser.safetensors", eraser)
    assert_array_equal(tcr.load(tmp_path / "eraser.safetensors")(FEATURES), eraser(FEATURES))


@pytest.mark.parametrize("name", OPTIONS)
def test_a_weight_of_zero_masks_even_nan(name):
    weights = (np.arange(200) % 5 != 0).astype(np.float32)
    spoiled = np.where(weights[:, None] == 0, np.float32("nan"), FEATURES)
    flipped = np.where(weights == 0, 1 - CONCEPT, CONCEPT)
    masked = fit(name, spoiled, flipped, weights=weights)
    assert masked.status == tcr.Status.OK
    assert_array_equal(masked(FEATURES), fit(name, weights=weights)(FEATURES))
    assert not np.array_equal(masked(FEATURES), fit(name)(FEATURES))


@pytest.mark.parametrize("name", OPTIONS)
def test_token_axes_are_rows(name):
    labels = {"concept": CONCEPT.reshape(50, 4), "task": TASK.reshape(50, 4)}
    assert_array_equal(
        fit(name, FEATURES.reshape(50, 4, 4), **labels)(FEATURES), fit(name)(FEATURES)
    )


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("scale", [2.0**-20, 2.0**20])
def test_scale_and_offset_need_no_tuning(name, scale):
    # On this grid the moved features are exact, so the fits may differ only by rounding.
    features = np.round(FEATURES * 64) / 64
    moved = scale * (features + 1024)
    plain, other = fit(name, features), fit(name, moved)
    if name in ("kram", "obliviator"):
        assert_allclose(other.history[:5], plain.history[:5], rtol=0.02, atol=1e-3)
    else:
        assert_allclose(
            other.stages[0].read @ other.stages[0].write, np.eye(4) - matrix_of(plain).T, atol=1e-3
        )


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.slow
def test_follows_tcr_dis(name):
    then = functools.partial(getattr(tcr.erasers, name), **OPTIONS[name])
    eraser = tcr.erasers.tcr_dis(FEATURES, CONCEPT, task=TASK, key=KEY, steps=20, then=then)
    assert (eraser.method, eraser.status) == (f"tcr-dis+{name}", tcr.Status.OK)
    if "rounds" in OPTIONS[name]:
        shorter = tcr.erasers.first_rounds(eraser, 1)
        assert shorter.settings[f"{name}.rounds"] == 1
        assert not np.array_equal(shorter(FEATURES), eraser(FEATURES))


@pytest.mark.parametrize("name", [name for name in OPTIONS if name != "obliviator"])
@pytest.mark.slow
def test_vmap_over_keys_and_data_isolates_nan(name):
    spoiled = FEATURES.copy()
    spoiled[7, 2] = np.nan
    keys = jax.random.split(KEY, 3)
    batched = jax.jit(jax.vmap(lambda features, key: fit(name, features, key=key)))
    erasers = batched(np.stack([FEATURES, FEATURES, spoiled]), keys)
    assert erasers.status.tolist() == [0, 0, tcr.Status.NON_FINITE]
    second = jax.tree.map(lambda leaf: np.asarray(leaf)[1], erasers)
    alone = fit(name, key=keys[1])
    if name == "kram":  # long training amplifies rounding
        assert_allclose(second.history[:5], alone.history[:5], rtol=1e-3)
    else:
        assert_allclose(second(FEATURES), alone(FEATURES), atol=0.01)


@pytest.mark.parametrize("name", RANDOM)
def test_a_new_learning_rate_does_not_recompile(name, caplog):
    usual = fit(name)
    with jax.log_compiles():
        other = fit(name, learning_rate=2e-3)
    # Obliviator's widths follow the data, and only gathering its stages depends on them.
    compilations = [text for text in caplog.messages if text.startswith("Compiling")]
    assert [text for text in compilations if "make_eraser" not in text] == []
    assert not np.array_equal(other.history, usual.history)


@pytest.mark.parametrize("name", RANDOM)
def test_needs_a_key(name):
    with pytest.raises(ValueError, match=f"`{name}` is random"):
        fit(name, key=None)


@pytest.mark.parametrize("name", ["rlace", "leopard"])
def test_refuses_a_continuous_concept(name):
    with pytest.raises(ValueError, match="needs classes"):
        fit(name, concept=FEATURES[:, 0])


def test_first_rounds_refuses_what_it_cannot_cut():
    with pytest.raises(ValueError, match="ends in `inlp` or `obliviator`"):
        tcr.erasers.first_rounds(fit("splince"), 1)
    with pytest.raises(ValueError, match="has only 2"):
        tcr.erasers.first_rounds(fit("inlp"), 3)
