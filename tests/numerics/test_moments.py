import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tcrjax as tcr
from tcrjax.core import _inputs
from tests.oracles import leace_map, logistic_gain, r_squared
from tests.rows import correlated, three_classes


def streamed(features, concepts):
    batches = [slice(start, start + 50) for start in range(0, 200, 50)]
    parts = [tcr.moments(features[b], {k: v[b] for k, v in concepts.items()}) for b in batches]
    return functools.reduce(tcr.Moments.merge, parts)


def test_sorted_batches_with_a_large_offset_merge_to_the_whole():
    features = correlated().features
    classes = three_classes(features)
    order = np.argsort(classes)  # so that batches lack classes
    features, classes = features[order] + np.float32(1e5), classes[order]
    merged = streamed(features, {"kind": classes})
    assert_allclose(merged.covariance, np.cov(features.T.astype(float), bias=True), atol=1e-5)
    one_hot = np.eye(3)[classes]
    assert_allclose(tcr.describe(merged).scores, [r_squared(features, one_hot)], atol=1e-5)
    erased = tcr.erasers.leace(merged)(features)
    assert_allclose(erased, leace_map(features, one_hot)(features), atol=0.02)
    assert np.abs(erased - features).max() > 1


def test_unlike_moments_are_refused():
    features, concept, *_ = correlated()
    first = tcr.moments(features, concept)
    with pytest.raises(ValueError, match="same concepts"):
        first.merge(tcr.moments(features, concept.astype(float)))
    with pytest.raises(ValueError, match="MSE"):
        tcr.describe(first, score=tcr.BCE())


def test_what_is_passed_in_place_of_rows_is_named():
    features, concept, *_ = correlated()
    with pytest.raises(ValueError, match="is a path"):
        tcr.moments("rows.npy", concept)
    with pytest.raises(ValueError, match="is an iterator"):
        tcr.moments(iter([features]), concept)
    with pytest.raises(ValueError, match="cannot be Moments here"):
        tcr.erasers.inlp(tcr.moments(features, concept), concept)


def test_many_rows_are_taken_in_runs_that_count_each_row_once():
    random = np.random.default_rng(0)
    concept, weights = random.integers(0, 2, 8195), random.integers(0, 3, 8195)
    weights[:2100] = 0  # a whole run is masked, and the last overlaps the one before
    features = np.float32(random.normal(size=(8195, 4)) + concept[:, None] + 1e3)
    kept = np.repeat(np.arange(8195), weights)
    masked = np.where(weights[:, None] == 0, np.float32("nan"), features)

    summary = tcr.moments(masked, concept, weights=weights)
    assert summary.count == weights.sum()
    assert_allclose(summary.covariance, np.cov(features[kept].T.astype(float), ddof=0), atol=1e-5)
    erased = tcr.erasers.leace(masked, concept, weights=weights)(features)
    assert_allclose(erased, leace_map(features[kept], concept[kept, None])(features), atol=1e-3)


def test_runs_lose_no_digits_to_a_drift_an_outlier_or_a_constant_column():
    random = np.random.default_rng(0)
    concept, features = random.integers(0, 2, 8195), random.normal(size=(8195, 4))
    features[:, 0] += np.linspace(0, 1e3, 8195)
    features[0, 1], features[:, 2] = 1e4, 0.1
    features = np.float32(features)

    summary = tcr.moments(features, concept, weights=np.ones(8195))
    assert_allclose(np.diag(summary.covariance), features.astype(float).var(axis=0), rtol=1e-5)
    assert_allclose(summary.mean, features.mean(axis=0, dtype=float), rtol=1e-5, atol=1e-6)
    padding = jax.jit(tcr.moments)(features * np.nan, concept == 1, weights=np.zeros(8195))
    assert_allclose(summary.merge(padding).covariance, summary.covariance)


def test_means_and_scores_do_not_drift_over_many_rows():
    random = np.random.default_rng(0)
    kinds = random.choice(3, 200_000, p=[0.6, 0.3, 0.1])
    one_hot = np.eye(3)[kinds]
    features = np.float32(random.normal(size=(len(kinds), 2)) + one_hot[:, :2])

    cross = np.cov(features.T, one_hot.T, ddof=0)[:2, 2:]
    summary = tcr.moments(features, kinds)
    assert_allclose((summary.origin + summary.shift)[2:], one_hot.mean(axis=0), atol=1e-6)
    assert_allclose(summary.cross, cross, atol=2e-6)
    score = tcr.describe(features, kinds, score=tcr.BCE()).scores
    assert_allclose(score, [logistic_gain(features, kinds)], atol=1e-5)


def test_rounding_in_the_label_mean_does_not_reach_the_cross_covariance():
    random = np.random.default_rng(0)
    concept = random.integers(0, 2, 20_000)
    features = random.standard_normal((len(concept), 64), np.float32)
    weights = np.where(concept, 0.3, 0.7)  # with equal weights the mean is exact

    cross = np.cov(features.T, concept, aweights=weights, ddof=0)[:-1, -1:]
    assert_allclose(tcr.moments(features, concept, weights=weights).cross, cross, atol=5e-8)


def test_one_nan_in_a_large_jax_array_is_refused():
    features = np.ones((64, 64), np.float32)  # enough for XLA's `max` to pass over a NaN
    features[30, 3] = np.nan
    with pytest.raises(ValueError, match="row 30"):
        tcr.moments(jnp.asarray(features))
    assert np.isnan(_inputs._device_peak(features))  # which sharded rows and accelerators use
