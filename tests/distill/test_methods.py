"""The baselines' terms."""

import dataclasses

import gudhi
import jax
import numpy as np
import pytest
from gudhi.representations import PersistenceImage
from numpy.testing import assert_allclose
from scipy.special import rel_entr, softmax
from sklearn.preprocessing import normalize

from tcrjax import distill
from tcrjax.distill._layers import conv_norm
from tcrjax.distill._methods import spkd_loss
from tcrjax.distill._topkd import RESOLUTION, bar_lengths, persistence_profiles

RANDOM = np.random.default_rng(0)
STUDENT, TEACHER = RANDOM.normal(size=(2, 6, 4)).astype(np.float32) * 3


def test_kd_is_the_divergence_from_the_teacher():
    own, wanted = (softmax(logits / 4, axis=1) for logits in (STUDENT, TEACHER))
    found = jax.jit(distill.kd_loss)(STUDENT, TEACHER)
    assert_allclose(found, 16 * rel_entr(wanted, own).sum(axis=1).mean(), rtol=1e-5)
    assert abs(found - 16 * rel_entr(own, wanted).sum(axis=1).mean()) > 0.01
    with pytest.raises(ValueError, match="same rows and classes"):
        distill.kd_loss(STUDENT, TEACHER[:1])


def test_spkd_compares_similarities_normalised_by_row():
    own, wanted = (normalize(rows @ rows.T) for rows in (STUDENT, TEACHER))
    found = jax.jit(spkd_loss)(STUDENT.reshape(6, 2, 2), TEACHER)
    assert_allclose(found, ((own - wanted) ** 2).sum() / 36, rtol=1e-5)


@pytest.mark.pytorch
def test_fitnets_regressor_doubles_a_map_as_pytorch_does():
    import torch

    maps, kernel = (RANDOM.normal(size=s).astype(np.float32) for s in [(2, 3, 3, 5), (4, 4, 5, 6)])
    layer = jax.eval_shape(lambda: conv_norm(("hint", "hint"), 5, 6, 4, 2, "transposed"))
    found = dataclasses.replace(layer, kernel=kernel)._convolve(maps)
    flipped = torch.tensor(kernel).permute(2, 3, 0, 1).flip(2, 3)
    wanted = torch.conv_transpose2d(torch.tensor(maps).movedim(3, 1), flipped, stride=2, padding=1)
    assert_allclose(found, wanted.movedim(1, 3), atol=1e-5)


def test_topkds_targets_are_gudhis_persistence_images():
    clouds = RANDOM.normal(size=(64, 16, 8)).astype(np.float32)
    diagrams = []
    for cloud in clouds:
        rips = gudhi.RipsComplex(points=cloud).create_simplex_tree(max_dimension=1)
        rips.compute_persistence()
        diagrams.append(rips.persistence_intervals_in_dimension(0)[:-1])
    bars = np.sort(bar_lengths(clouds), axis=1)
    assert_allclose(bars, np.sort(np.array(diagrams)[..., 1], axis=1), rtol=1e-4)

    gaps = np.abs(np.subtract.outer(bars.ravel()[:200], bars.ravel()[:200]))
    images = PersistenceImage(
        np.quantile(gaps[gaps > 1e-5], 0.2),
        lambda point: 10 * np.tanh(point[1]),
        [RESOLUTION] * 2,
        [0, 0, bars.min(), bars.max()],
    ).fit_transform(diagrams)
    wanted = images.reshape(-1, RESOLUTION, RESOLUTION)[..., 0] / images.max()
    assert_allclose(persistence_profiles(bars), wanted, atol=1e-3)
