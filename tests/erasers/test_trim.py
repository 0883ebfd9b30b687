"""The eraser that drops the directions of a concept's means and spreads."""

import numpy as np
import pytest
import scipy

import tcrjax as tcr
from tests.erasers.methods import cross_covariance
from tests.rows import planted


@pytest.mark.parametrize("kind", ["two classes", "three classes", "continuous"])
def test_it_drops_the_planted_directions_and_no_other(kind):
    features, concept, rotation = planted(8000, kind)
    eraser = tcr.erasers.trim(features, concept)
    rows, sizes, _ = np.linalg.svd(np.asarray(eraser.matrix))
    assert (sizes < 1e-4).sum() == 3
    assert scipy.linalg.subspace_angles(rows[:, -3:], rotation[:3].T).max() < 0.25
    assert np.abs(cross_covariance(eraser(features), concept)).max() < 1e-5
    # The control: LEACE leaves a planted direction whole.
    assert (
        np.linalg.svd(rotation[:3] @ np.asarray(tcr.erasers.leace(features, concept).matrix))[1][0]
        > 0.9
    )


@pytest.mark.parametrize("seed", range(5))
def test_sampling_noise_drops_nothing_even_with_heavy_tails(seed):
    random = np.random.default_rng(seed)
    features, concept = random.standard_t(5, (3000, 24)), random.random(3000) < 0.3
    assert tcr.erasers.trim(features, concept).settings["drop"] == 0


def test_blur_lets_nothing_of_the_dropped_directions_through():
    features, concept, rotation = planted(8000)

    def passed(drop):
        *_, scale, noisy, _ = tcr.erasers.blur(features, concept, strength=0.01, drop=drop).stages
        return np.linalg.norm(rotation[:3] @ (np.asarray(noisy.matrix).T * scale.factor).T, 2)

    assert passed(2) < 0.2 < 0.5 < passed(0)
