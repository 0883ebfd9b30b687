import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose
from sklearn.decomposition import PCA

import tcrjax as tcr
from tcrjax.numerics import gram, inverse_root, principal_axes, whitener
from tests.rows import correlated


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


def test_a_wide_whitener_keeps_weak_directions_and_drops_null_ones():
    random, whiten = np.random.default_rng(0), jax.jit(whitener)
    rotation = np.linalg.qr(random.normal(size=(211, 211)))[0]
    for rank in (211, 210, 100):
        matrix = rotation[:, :rank] * np.logspace(0, -4, rank) @ rotation[:, :rank].T
        root = np.asarray(whiten(matrix), float)
        expected = np.arange(211) >= 211 - rank
        assert_allclose(np.linalg.eigvalsh(root.T @ matrix @ root), expected, atol=5e-3)


def test_principal_axes_have_scikit_learns_order_and_signs():
    rows = np.random.default_rng(0).normal(size=(200, 8)) * np.arange(1, 9)
    expected, (values, axes) = PCA().fit(rows), jax.jit(principal_axes)(np.cov(rows.T))
    assert_allclose(values, expected.explained_variance_, rtol=1e-4)
    assert_allclose(axes.T, expected.components_, atol=1e-4)
    assert not np.allclose(axes, np.linalg.eigh(np.cov(rows.T))[1][:, ::-1], atol=1e-4)


def test_a_wide_gram_matrix_is_the_plain_product():
    rows = np.random.default_rng(0).normal(size=(20, 515)).astype(np.float32)
    assert_allclose(jax.jit(gram)(rows), rows.T @ rows, atol=1e-4)


def batched_lapack_calls(function):
    program = jax.jit(jax.vmap(function)).trace(jax.random.split(jax.random.key(0), 7))
    text = program.lower(lowering_platforms=("cpu",)).as_text()
    return re.findall(r"custom_call @lapack.* : \(tensor<7x", text)


def test_many_seeds_make_no_batched_lapack_call_since_two_at_once_can_deadlock():
    features, concept, task, _ = correlated()

    def fit(key, score):
        return tcr.edit(features, np.c_[concept, task], tcr.erase(0), key=key, score=score).history

    for score in (tcr.MSE(), tcr.RateDistortion()):
        assert not batched_lapack_calls(functools.partial(fit, score=score))
    assert batched_lapack_calls(lambda key: jnp.linalg.cholesky(jax.random.normal(key, (3, 3))))
