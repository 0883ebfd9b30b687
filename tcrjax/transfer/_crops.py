"""Grids of overlapping crops, from which local concepts are discovered (Fel et al., 2023)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tcrjax.numerics import as_array, as_numbers, check_count, compiled, widen


def crops(images: Any, grid: int) -> Float[Array, "n grid*grid h w c"]:
    """`grid` × `grid` crops of each (h, w, c) image, row by row, each resized to the image's size.

    Crops are the largest that fit with a stride of 80% of their side: for 32 pixels, 18, 12 and 9
    at a `grid` of 2, 3 and 4. A `grid` of 1 gives the whole image.

    >>> tcr.transfer.crops(np.zeros((5, 32, 32, 3), np.uint8), 3).shape
    (5, 9, 32, 32, 3)
    """
    images, grid = as_numbers(images, "images"), check_count(grid, "grid")
    if images.ndim != 4 or min(images.shape[1:3]) <= grid:
        raise ValueError(
            f"`images` must have shape (n, height, width, channels) with sides above `grid`, "
            f"which is {grid}, but has {images.shape}."
        )
    return _crops(images, grid)


def _spans(length: int, grid: int) -> list[slice]:
    side = max(
        side for side in range(1, length + 1) if side + (grid - 1) * (4 * side // 5) <= length
    )
    return [slice(start, start + side) for start in 4 * side // 5 * np.arange(grid)]


@compiled
def _crops(images: Float[Array, "n h w c"], grid: int) -> Float[Array, "n grid*grid h w c"]:
    count, height, width, channels = images.shape
    cut = [
        images[:, down, across] for down in _spans(height, grid) for across in _spans(width, grid)
    ]
    shape = count, grid**2, height, width, channels
    return jax.image.resize(widen(jnp.stack(cut, axis=1)), shape, "bilinear")


def top_crops(images: Any, codes: Any, count: int = 8) -> Float[np.ndarray, "k count h w c"]:
    """For each concept, the crops with its largest codes, strongest first and one per image.

    `codes` has shape (n, grid², k): the codes of the teacher's features of `crops(images, grid)`.

    >>> images, codes = np.zeros((5, 32, 32, 3)), np.ones((5, 9, 2))
    >>> tcr.transfer.top_crops(images, codes, 4).shape
    (2, 4, 32, 32, 3)
    """
    images, codes = as_array(images), np.asarray(as_numbers(codes, "codes"))
    grid = round(codes.shape[1] ** 0.5) if codes.ndim == 3 else 0
    if codes.ndim != 3 or codes.shape[:2] != (len(images), grid**2):
        raise ValueError(
            f"`codes` must have shape ({len(images)}, grid², k), with a row for each crop of each "
            f"image, but has {codes.shape}."
        )
    best = np.argsort(-codes.max(axis=1), axis=0, kind="stable")[: check_count(count, "count")].T
    places = np.take_along_axis(codes.argmax(axis=1).T, best, axis=1)
    chosen = np.asarray(crops(images[best.ravel()], grid))[np.arange(best.size), places.ravel()]
    return chosen.reshape(*best.shape, *chosen.shape[1:])
