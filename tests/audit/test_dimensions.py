import jax
import numpy as np
import pytest
from scipy import stats

from tcrjax.audit import dimensions
from tests.rows import correlated

KEY = jax.random.key(0)
FEATURES, CONCEPT, *_ = correlated()


@pytest.mark.parametrize("test", ["split", "largest-root"])
def test_the_bound_reaches_the_true_rank_and_seldom_passes_it(test):
    random = np.random.default_rng(0)
    for rank in (0, 2):
        found = []
        for key in jax.random.split(KEY, 40):
            features, noise = random.normal(size=(2, 200, 4))
            concept = features * (np.arange(4) < rank) + 0.5 * noise
            result = dimensions(features, concept, key=key, test=test, draws=37)
            found.append(int(result.cross_covariance_rank))
        assert min(found) == rank
        assert np.mean(np.array(found) > rank) <= 0.15


def test_the_largest_root_test_of_one_column_is_the_f_test():
    concept = np.random.default_rng(3).random(200) < 0.5
    _, (residual,), *_ = np.linalg.lstsq(np.column_stack([FEATURES, np.ones(200)]), concept)
    r2 = 1 - residual / 200 / concept.var()
    found = dimensions(FEATURES, concept, key=KEY, test="largest-root")
    assert found.correlations[0] ** 2 == pytest.approx(r2, abs=1e-5)
    assert found.p_values[0] == pytest.approx(stats.beta.sf(r2, 4 / 2, 195 / 2), abs=0.05)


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
    with pytest.raises(ValueError, match="needs over 6 rows"):
        dimensions(FEATURES[:6], np.arange(6) % 2, key=KEY, test="largest-root")
    with pytest.raises(ValueError, match="never reject"):
        dimensions(FEATURES, CONCEPT, key=KEY, draws=5)
