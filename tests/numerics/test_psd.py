import jax
import numpy as np
from numpy.testing import assert_allclose

from tcrjax.numerics import inverse_root, whitener


def covariance(rows, seed=0):
    random = np.random.default_rng(seed)
    return np.cov((random.normal(size=(rows, 40)) * random.uniform(0.2, 5, 40)).T)


def test_inverse_root_is_choleskys_and_nan_for_an_indefinite_matrix():
    matrix, root = covariance(200), jax.jit(inverse_root)
    assert_allclose(root(matrix), np.linalg.inv(np.linalg.cholesky(matrix)).T, atol=1e-5)
    assert np.isnan(root(matrix - 2 * np.eye(40))).any()


def test_whitener_gives_the_pseudoinverse_at_every_rank():
    matrices = np.array([covariance(rows, rows) for rows in (4, 10, 30, 39, 40, 200)])
    roots = np.asarray(jax.jit(jax.vmap(whitener))(matrices), float)
    for root, matrix in zip(roots, matrices, strict=True):
        expected = np.linalg.pinv(matrix, 1e-10)
        assert np.abs(root @ root.T - expected).max() < 5e-3 * np.abs(expected).max()
