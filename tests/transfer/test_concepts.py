"""Discovery and recoverability."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.decomposition import DictionaryLearning
from sklearn.linear_model import Lasso, LinearRegression

import tcrjax as tcr
from tcrjax.transfer import discover, recoverability
from tests.oracles import directional_slope

KEY = jax.random.key(0)
RANDOM = np.random.default_rng(0)
ATOMS = np.array([[2, 1, 0, 0], [0, 2, 1, 0], [0, 0, 1, 2]]) / 5**0.5
PLANTED = RANDOM.exponential(size=(200, 3)) * (RANDOM.random((200, 3)) < 0.4)
ROWS = (PLANTED @ ATOMS + 0.02 * RANDOM.normal(size=(200, 4))).astype(np.float32)


@pytest.fixture(scope="module")
def dictionary():
    return discover(ROWS, 3, key=KEY)


def lasso_codes(rows, atoms, alpha):
    atoms = np.asarray(atoms, float)
    lasso = Lasso(alpha / atoms.shape[1], fit_intercept=False, positive=True, tol=1e-12)
    return lasso.fit(atoms.T, np.asarray(rows, float).T).coef_


def objective(atoms, alpha):
    codes = lasso_codes(ROWS, atoms, alpha)
    return (((ROWS - codes @ atoms) ** 2).sum() / 2 + alpha * codes.sum()) / len(ROWS)


def test_discovery_finds_planted_atoms_at_scikit_learns_objective(dictionary):
    alpha, atoms = float(dictionary.alpha), np.asarray(dictionary.atoms)
    peer = DictionaryLearning(
        3, alpha=alpha, fit_algorithm="cd", positive_code=True, tol=1e-4, random_state=0
    )
    best = objective(peer.fit(ROWS.astype(float)).components_, alpha)
    assert objective(atoms, alpha) < 1.01 * best < objective(np.eye(3, 4), alpha)
    assert_allclose(dictionary.objective, objective(atoms, alpha), rtol=1e-2)
    assert (atoms @ ATOMS.T).max(axis=0).min() > 0.98 and dictionary.status == 0


def test_codes_and_their_slopes_are_the_lassos(dictionary):
    def wanted(rows):
        return lasso_codes(rows, dictionary.atoms, float(dictionary.alpha))

    assert_allclose(dictionary.encode(ROWS), wanted(ROWS), atol=1e-4)
    assert 0.2 < (wanted(ROWS) == 0).mean() < 0.8
    direction = RANDOM.normal(size=ROWS.shape)
    slope = jax.jit(jax.grad(lambda rows: (dictionary.encode(rows) ** 2).sum()))(ROWS)
    measured = directional_slope(lambda rows: (wanted(rows) ** 2).sum(), ROWS, direction)
    assert_allclose(np.vdot(slope, direction), measured, rtol=1e-3)


def test_discovery_ignores_units_and_masked_rows(dictionary):
    assert_allclose(discover(1024 * ROWS, 3, key=KEY).atoms, dictionary.atoms, atol=1e-4)
    weights = np.float32(np.arange(200) >= 20)
    masked = discover(np.where(weights[:, None], ROWS, np.nan), 3, key=KEY, weights=weights)
    assert (masked.atoms @ ATOMS.T).max(axis=0).min() > 0.98
    assert not discover(0 * ROWS, 3, key=KEY).encode(ROWS).any()
    with pytest.raises(ValueError, match="`teacher_features` has NaN or infinity in row 0"):
        discover(ROWS * np.nan, 3, key=KEY)


def test_a_dictionary_is_saved_and_loaded(dictionary, tmp_path):
    tcr.save(tmp_path / "concepts.safetensors", dictionary)
    loaded = tcr.load(tmp_path / "concepts.safetensors")
    assert_array_equal(loaded.encode(ROWS), dictionary.encode(ROWS))


def test_recoverability_is_r_squared_against_the_train_mean():
    concepts = np.float32(PLANTED[:, :2] ** 2)
    concepts[100:] += 1  # so that the test mean would give another answer
    guess = LinearRegression().fit(ROWS[:100], concepts[:100]).predict(ROWS[100:])
    errors = ((concepts[100:] - guess) ** 2).mean(axis=0)
    wanted = np.mean(1 - errors / ((concepts[100:] - concepts[:100].mean(0)) ** 2).mean(axis=0))
    found = recoverability(ROWS[:100] + 100, concepts[:100], ROWS[100:] + 100, concepts[100:])
    assert_allclose(found, wanted, atol=1e-4)
    assert abs(wanted - np.mean(1 - errors / concepts[100:].var(axis=0))) > 0.01

    concepts[:, 1] = 0  # a concept that never occurs has no R², and is left out
    found = recoverability(ROWS[:100], concepts[:100], ROWS[100:], concepts[100:])
    total = ((concepts[100:, 0] - concepts[:100, 0].mean()) ** 2).mean()
    assert_allclose(found, 1 - errors[0] / total, atol=1e-4)
    with pytest.raises(ValueError, match="same columns"):
        recoverability(ROWS, concepts, ROWS[:, :2], concepts)
