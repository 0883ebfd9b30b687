import jax
import numpy as np
import pytest

from tcrjax.audit import Procedure, shear_sweep
from tcrjax.audit._sweep import CHUNK_BYTES, _chunk_shape
from tests.rows import correlated

KEYS = jax.random.split(jax.random.key(0), 2)
FEATURES, CONCEPT, *_ = correlated()


@pytest.mark.slow
def test_the_papers_calibration():
    keys = jax.numpy.concatenate([KEYS, jax.random.split(jax.random.key(1), 6)])
    swept = shear_sweep([0, 1], keys, chunk=4)
    assert swept.counts.shape == swept.r2_after_first_edit.shape == (2, 8)
    assert (swept.counts[0] == 1).all()
    assert (swept.counts[1] >= 2).all()
    assert swept.counts[1].mean() > 4
    assert (swept.ranks == np.array([[2], [4]])).all()
    # In the population the R² is a² / (a² + (1 + a²)²).
    np.testing.assert_allclose(np.mean(swept.r2_after_first_edit, axis=1), [0, 0.2], atol=0.02)
    assert swept.angle_after_first_edit[1].mean() == pytest.approx(59.5, abs=2)
    np.testing.assert_array_equal(shear_sweep([0, 1], KEYS).counts, swept.counts[:, :2])


def test_adam_reaches_least_squares_on_rows_after_any_matrix():
    matrices = np.stack([np.eye(4), np.diag([1, 2, 3, 4.0]), np.tri(4)])
    procedure = Procedure.preset("adam-qr", batch=24, learning_rate=3e-3, holdout=0, max_steps=1)
    rows = {"features": FEATURES + 1000, "concept": CONCEPT}
    swept = shear_sweep(matrices, KEYS, **rows, procedure=procedure)
    _, (residual,), *_ = np.linalg.lstsq(np.column_stack([FEATURES, np.ones(200)]), CONCEPT)
    np.testing.assert_allclose(swept.r2_before, 1 - residual / 200 / CONCEPT.var(), atol=0.02)
    assert np.ptp(swept.r2_after_first_edit, axis=0).min() > 0.01


def test_random_maps_change_nothing_once_the_metric_is_transported():
    rows = {"features": FEATURES, "concept": CONCEPT}
    swept = shear_sweep([1, 1000], KEYS, **rows, procedure="euclidean", maps="random")
    np.testing.assert_array_equal(*swept.counts)
    np.testing.assert_allclose(*swept.r2_after_first_edit, atol=1e-5)


def test_wide_maps_are_taken_a_few_at_a_time():
    shears, keys = _chunk_shape(1000, 5000, 768, 1, Procedure.preset("euclidean"), None)
    assert shears * keys * 768**2 * 8 < CHUNK_BYTES / 10


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"keys": KEYS[0]}, "batch of random keys"),
        ({"shears": []}, "`shears` must be a list"),
        ({"shears": [0, np.nan]}, "NaN or infinity in row 1"),
        ({"shears": [1e9]}, "at most 1000"),
        ({"shears": np.stack([np.eye(4), np.ones((4, 4))])}, r"`shears\[1\]` is singular"),
        ({"shears": np.eye(3)[None]}, "width 4"),
        ({"concept": CONCEPT}, "describe `features`"),
        ({"features": FEATURES}, "`concept` is missing"),
        ({"n": 3}, "too few"),
    ],
)
def test_bad_sweeps_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        shear_sweep(**{"shears": [0, 1], "keys": KEYS} | change)
