import jax
import numpy as np
import pytest

from tcrjax.audit import dimensions
from tests.rows import correlated

KEY = jax.random.key(0)
FEATURES, CONCEPT, *_ = correlated()


def test_the_bound_reaches_the_true_rank_and_seldom_passes_it():
    random = np.random.default_rng(0)
    for rank in (0, 2):
        found = []
        for key in jax.random.split(KEY, 40):
            features, noise = random.normal(size=(2, 200, 4))
            concept = features * (np.arange(4) < rank) + 0.5 * noise
            result = dimensions(features, concept, key=key, draws=37)
            found.append(int(result.cross_covariance_rank))
        assert min(found) == rank
        assert np.mean(np.array(found) > rank) <= 0.15


def test_the_canonical_correlation_of_one_column_is_the_multiple_correlation():
    _, (residual,), *_ = np.linalg.lstsq(np.column_stack([FEATURES, np.ones(200)]), CONCEPT)
    found = dimensions(FEATURES, CONCEPT, key=KEY)
    assert found.correlations[0] ** 2 == pytest.approx(1 - residual / 200 / CONCEPT.var(), abs=1e-5)


def test_the_four_dimensions_are_kept_apart():
    # The label uses two latents, and has no covariance with either.
    features = np.random.default_rng(0).normal(size=(200, 4))
    concept = (features[:, 0] * features[:, 1] > 0).astype(int)
    found = dimensions(features, concept, key=KEY)
    assert (found.cross_covariance_rank, found.guarding_rank) == (0, 0)
    assert (found.generating_dimension, found.sufficient_dimension) == (None, None)
    assert str(found).count("Unknown") == 2
    declared = dimensions(FEATURES, CONCEPT, key=KEY, generating=2, gaussian=True)
    assert (declared.generating_dimension, declared.sufficient_dimension) == (2, 1)


def test_copies_of_a_source_are_not_evidence():
    random, sources = np.random.default_rng(0), np.arange(200) // 10

    def false_alarms(groups):
        alarms = 0
        for key in jax.random.split(KEY, 20):
            features, concept = random.normal(size=(20, 4)), random.permutation(20) % 2
            found = dimensions(features[sources], concept[sources], key=key, groups=groups)
            alarms += int(found.cross_covariance_rank)
        return alarms

    assert false_alarms(sources) <= 5 < 12 <= false_alarms(None)


def test_tests_that_cannot_hold_are_refused():
    with pytest.raises(ValueError, match="at least 10 rows"):
        dimensions(FEATURES[:6], np.arange(6) % 2, key=KEY)
    with pytest.raises(ValueError, match="never reject"):
        dimensions(FEATURES, CONCEPT, key=KEY, draws=5)
