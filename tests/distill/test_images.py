"""Crops, and the augmentation that all methods share."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

from tcrjax.distill import crops, top_crops
from tcrjax.distill._images import augmented_batches
from tcrjax.distill._settings import Settings

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("grid", "side", "stride"), [(1, 32, 0), (2, 18, 14), (3, 12, 9), (4, 9, 7)]
)
def test_crops_are_the_papers(grid, side, stride):
    images = np.random.default_rng(0).integers(0, 256, (5, 32, 32, 3), np.uint8)
    found = np.asarray(crops(images, grid))
    for place, (down, across) in enumerate(np.ndindex(grid, grid)):
        cut = images[1, down * stride :, across * stride :][:side, :side].astype(float)
        wanted = ndimage.zoom(
            cut, (32 / side, 32 / side, 1), order=1, mode="nearest", grid_mode=True
        )
        assert_allclose(found[1, place], wanted, atol=0.01)


def test_top_crops_are_the_strongest_of_each_image():
    images = np.random.default_rng(0).integers(0, 256, (5, 32, 32, 3), np.uint8)
    codes = np.zeros((5, 9, 1))
    codes[[3, 3, 1], [7, 2, 4], 0] = 9, 8, 7
    wanted = np.asarray(crops(images, 3))[[3, 1], [7, 4]]
    assert_array_equal(top_crops(images, codes, 5)[0, :2], wanted)
    with pytest.raises(ValueError, match="a row for each crop"):
        top_crops(images, codes[:, :8])


def test_augmented_images_are_shifted_and_mirrored_copies():
    images = RANDOM.integers(1, 256, (205, 4, 5, 3), np.uint8)
    batches = list(
        augmented_batches(images, np.arange(3, 205), Settings(batch=50, shift=1), RANDOM)
    )
    rows, moved = (np.concatenate(parts) for parts in zip(*batches, strict=True))
    assert len(set(rows)) == 200 and rows.min() >= 3
    seen = set()
    for padded, own in zip(np.pad(images[rows], [(0,), (1,), (1,), (0,)]), moved, strict=True):
        (way,) = [
            (down, across, mirrored)
            for down, across, mirrored in np.ndindex(3, 3, 2)
            if (padded[down : down + 4, across : across + 5][:, :: 1 - 2 * mirrored] == own).all()
        ]
        seen.add(way)
    assert len(seen) == 18
