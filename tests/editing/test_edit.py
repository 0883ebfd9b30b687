import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import tcrjax as tcr
from tests.oracles import logistic_gain, r_squared
from tests.rows import correlated, three_classes

FEATURES, CONCEPT, TASK, _ = correlated()
UNRELATED = FEATURES[:, 2] + np.random.default_rng(0).normal(size=200) / 2
PAIR = {"concept": CONCEPT, "other": UNRELATED}
TARGET = tcr.erase("concept") + tcr.preserve("other")
KEY = jax.random.key(0)


def assert_met(fit, features):
    edited = fit.transform(features)
    assert r_squared(edited, CONCEPT) < 0.06 < 0.6 < r_squared(features, CONCEPT)
    assert abs(r_squared(edited, UNRELATED) - r_squared(features, UNRELATED)) < 0.03
    assert_allclose(fit.after.scores, [r_squared(edited, c) for c in PAIR.values()], atol=1e-3)
    assert fit.history[-1] < fit.history[0] / 20 and fit.status == tcr.Status.OK


@pytest.mark.parametrize("units", [1, 1e-6, 1e6, (1e4, 1, 1e-4, 1)], ids=str)
def test_the_default_transform_meets_its_target_in_any_units(units):
    features = ((FEATURES + 10) * units).astype("f4")
    assert_met(tcr.edit(features, PAIR, TARGET, key=KEY), features)


def test_a_users_module_with_dropout_and_another_width_saves_and_loads(tmp_path):
    def build(key):
        return eqx.nn.Sequential([eqx.nn.MLP(4, 2, 16, 1, key=key), eqx.nn.Dropout(0.001)])

    fit = tcr.edit(
        FEATURES, PAIR, TARGET, key=KEY, transform=build(KEY), optimizer=optax.adamw(2e-2)
    )
    assert_met(fit, FEATURES)
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(fit))
    tcr.save(tmp_path / "fit", fit.transform)
    with pytest.raises(ValueError, match="like="):
        tcr.load(tmp_path / "fit")
    with pytest.raises(ValueError, match="does not match"):
        tcr.load(tmp_path / "fit", like=eqx.nn.Linear(4, 2, key=KEY))
    loaded = tcr.load(tmp_path / "fit", like=build(jax.random.key(1)))
    assert (loaded(FEATURES) == fit.transform(FEATURES)).all()


def test_rough_softmax_probes_follow_the_exact_score_and_lower_it():
    kinds, start = three_classes(FEATURES), tcr.linear(4, 1, key=KEY)
    how = {"key": KEY, "transform": start, "score": tcr.BCE(), "learning_rate": 0.05, "q": 1}
    fit = tcr.edit(FEATURES, kinds, tcr.erase(0), **how)
    before, after = (logistic_gain(f(FEATURES), kinds) for f in (start, fit.transform))
    assert_allclose(fit.history[np.array([0, -1])], [before, after], atol=1e-4)
    assert after < before / 20


def test_an_optimiser_with_a_line_search():
    start = tcr.linear(4, 1, key=KEY)
    fit = tcr.edit(
        FEATURES, PAIR, TARGET, key=KEY, steps=20, transform=start, optimizer=optax.lbfgs()
    )
    assert_met(fit, FEATURES)


def test_vmap_over_learning_rates_with_masked_rows():
    padded = np.where(np.arange(200)[:, None] < 190, FEATURES, np.nan)

    def fit(rate):
        return tcr.edit(
            padded,
            PAIR,
            TARGET,
            key=KEY,
            steps=30,
            learning_rate=rate,
            weights=np.isfinite(padded[:, 0]),
        )

    batch = jax.jit(jax.vmap(fit))(np.array([0, 1e-2, np.nan]))
    assert batch.status.tolist() == [0, 0, tcr.Status.NON_FINITE]
    assert_allclose(batch.before.scores[0, 0], r_squared(FEATURES[:190], CONCEPT[:190]), 1e-5)
    assert_allclose(batch.after.scores[0], batch.before.scores[0], atol=1e-5)
    assert batch.after.scores[1, 0] < batch.before.scores[1, 0] / 2
    with pytest.raises(ValueError, match="batch"):
        batch.transform(FEATURES)


def test_a_rate_inside_the_users_optimiser_is_mapped_and_differentiated():
    start = tcr.linear(4, 1, key=KEY)

    def last_loss(rate):
        how = {"key": KEY, "steps": 3, "transform": start, "optimizer": optax.sgd(rate)}
        return tcr.edit(FEATURES, CONCEPT, tcr.erase(0), **how).history[-1]

    losses, slopes = jax.vmap(jax.value_and_grad(last_loss))(np.float32([0.09, 0.1, 0.11]))
    assert slopes[1] < 0
    assert_allclose(slopes[1], (losses[2] - losses[0]) / 0.02, rtol=0.02)


@pytest.mark.parametrize(
    "arguments",
    [
        {"key": 0},
        {"steps": 0},
        {"learning_rate": -1},
        {"noise": np.ones(3)},
        {"transform": "mlp"},
        {"transform": tcr.linear(3, key=KEY)},
    ],
)
def test_bad_settings_are_named(arguments):
    with pytest.raises(ValueError, match=f"`{next(iter(arguments))}`"):
        tcr.edit(FEATURES, PAIR, TARGET, **{"key": KEY} | arguments)
