"""Concepts without labels, on rows in which they were planted."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Lasso

import tcrjax as tcr
from tests.oracles import r_squared

RANDOM = np.random.default_rng(0)
WIDTH = 16
ATOMS = np.linalg.qr(RANDOM.normal(size=(WIDTH, 3)))[0].T
NOISE = RANDOM.normal(size=(200, WIDTH))
SPARSE = RANDOM.exponential(size=(200, 3)) * (RANDOM.random((200, 3)) < 0.25)
CLUSTERS = np.eye(3)[RANDOM.integers(3, size=200)]


def rows_of(codes, offset=0.0):
    return np.float32(codes @ ATOMS + 0.03 * NOISE + offset)


def worst_match(planted, codes):
    return np.corrcoef(planted.T, codes.T)[: planted.shape[1], -3:].max(axis=1).min()


@pytest.mark.parametrize("planted", [SPARSE, CLUSTERS], ids=["sparse", "clusters"])
@pytest.mark.parametrize("offset", [0, 1000])
def test_planted_concepts_are_found_from_any_start_and_origin(planted, offset):
    rows = rows_of(planted, offset)
    for seed in range(3):
        found = tcr.discover(rows, 3, key=jax.random.key(seed))
        assert worst_match(planted, found.codes) > 0.95 and found.stability.min() > 0.9
        assert (found.dictionary.origin is not None) == bool(offset)
    if offset:
        # The control. Without centring, rounding decides whether a start succeeds.
        keys = map(jax.random.key, range(6))
        uncentred = (tcr.transfer.discover(rows, 3, key=key).encode(rows) for key in keys)
        assert not all(worst_match(planted, np.asarray(own)) > 0.9 for own in uncentred)


def test_codes_are_the_lassos_and_figures_are_of_those_codes(tmp_path):
    rows = rows_of(SPARSE, 5)
    found = tcr.discover(rows, 3)
    atoms, centred = np.asarray(found.dictionary.atoms, float), rows - found.dictionary.origin
    alpha = float(found.dictionary.alpha) / WIDTH
    codes = (
        Lasso(alpha, fit_intercept=False, positive=True, tol=1e-12).fit(atoms.T, centred.T).coef_
    )
    assert_allclose(found.codes, codes, atol=1e-4)
    rest = ((centred - codes @ atoms) ** 2).sum() / rows.var(axis=0).sum() / len(rows)
    assert_allclose(found.explained, 1 - rest, atol=1e-4)
    adjusted = [1 - (1 - r_squared(rows, own)) * 199 / (199 - WIDTH) for own in codes.T]
    assert_allclose(found.described.scores, adjusted, atol=1e-3)
    assert_array_equal(found.top_rows(4)["concept_1"], np.argsort(-codes[:, 1])[:4])
    assert len(found.top_rows(200)["concept_1"]) == (found.codes[:, 1] > 0).sum() < 200
    tcr.save(tmp_path / "concepts.safetensors", found.dictionary)
    assert_array_equal(tcr.load(tmp_path / "concepts.safetensors").encode(rows), found.codes)


def test_concepts_in_noise_are_said_to_be_arbitrary():
    found = tcr.discover(np.float32(NOISE), 3)
    assert found.stability.max() < 0.8
    assert "perhaps arbitrary: concept_0, concept_1, concept_2." in str(found)
    assert "Each is found again" in str(tcr.discover(rows_of(SPARSE), 3))


def test_the_two_ends_of_one_axis_merge_as_opposites():
    signed = SPARSE * [0, 1, 0] + np.outer(RANDOM.normal(size=200), [1, 0, 0])
    found = tcr.discover(rows_of(signed), 3)
    ends = np.flatnonzero(np.abs(found.dictionary.atoms @ ATOMS[0]) > 0.9)
    assert "half: concept_{} against concept_{}.".format(*ends) in str(found)
    assert "No two overlap much" in str(tcr.discover(rows_of(SPARSE), 3))
    assert found.plot().axes


def test_frames_go_by_name_and_masked_rows_count_for_nothing():
    frame = pd.DataFrame(rows_of(CLUSTERS)).add_prefix("f_")
    found = tcr.discover(frame, 3)
    assert_array_equal(found.dictionary.encode(frame.iloc[:, ::-1]), found.codes)
    weights = np.arange(200) >= 5
    masked = tcr.discover(np.where(weights[:, None], frame, np.nan), 3, weights=weights)
    assert not masked.codes[:5].any() and worst_match(CLUSTERS[5:], masked.codes[5:]) > 0.95
    assert set(masked.labels()["strongest"][:5]) == {"none"}


@pytest.mark.parametrize(
    ("rows", "count", "message"),
    [
        (NOISE, 41, "need at least 205 rows"),
        (NOISE, 0, "`count`"),
        (NOISE * 0 + 0.1, 3, "all the same"),
        (NOISE * np.nan, 3, "NaN or infinity in row 0"),
        (np.eye(WIDTH)[np.arange(200) % 2], 3, "Only 2 of 3 concepts"),
    ],
)
def test_what_holds_no_such_concepts_is_refused(rows, count, message):
    with pytest.raises(ValueError, match=message):
        tcr.discover(rows, count)
