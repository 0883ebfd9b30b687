import numpy as np
from numpy.testing import assert_allclose
from scipy.linalg import orth

import tcrjax as tcr
from tests.erasers.methods import FEATURES, THREE, cross_covariance


def test_it_projects_out_the_differences_of_the_class_means():
    features = FEATURES @ np.random.default_rng(0).normal(size=(4, 4)).astype("f4")
    means = np.array([features[label == THREE].mean(axis=0, dtype=float) for label in range(3)])
    basis = orth((means[1:] - means[0]).T)
    expected = features - (features - features.mean(axis=0)) @ basis @ basis.T
    edited, least = (fit(features, THREE)(features) for fit in (tcr.erasers.sal, tcr.erasers.leace))
    assert_allclose(edited, expected, atol=1e-4)
    assert np.abs(cross_covariance(edited, np.eye(3)[THREE])).max() < 1e-5
    assert np.linalg.norm(edited - features) > 1.1 * np.linalg.norm(least - features)
