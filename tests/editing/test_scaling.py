import numpy as np
from numpy.testing import assert_allclose

from tcrjax.core import as_sample, compiled
from tcrjax.editing import input_scale
from tests.rows import correlated

FEATURES, CONCEPT, _, _ = correlated()


def spreads(units):
    features = (FEATURES * units).astype("f4")
    scale = compiled(input_scale)(as_sample(features, CONCEPT))
    return features.std(0) * scale.factor, features.std(0)


def test_informative_spreads_are_kept():
    scaled, original = spreads([5, 2, 1, 0.5])
    assert_allclose(scaled, original / np.sqrt((original**2).mean()), rtol=1e-4)


def test_mixed_units_are_standardised():
    assert_allclose(spreads([0.1, 2, 1, 5])[0], 1, rtol=1e-4)
