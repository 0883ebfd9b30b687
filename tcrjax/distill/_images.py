"""The experiment's labelled images, their augmentation, and crops for discovering concepts."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt8
from numpy.lib.stride_tricks import sliding_window_view

from tcrjax.core import as_array, as_numbers, check_count, compiled, widen

from ._settings import Settings

MOST_CLASSES = 100_000  # a larger label is an id, and would ask for a vast classifier


class Images(NamedTuple):
    """RGB images, and their classes numbered from 0. `origin` names them in messages."""

    origin: str
    train_images: UInt8[np.ndarray, "n h w 3"]
    train_labels: Int[np.ndarray, "n"]
    test_images: UInt8[np.ndarray, "m h w 3"]
    test_labels: Int[np.ndarray, "m"]

    @property
    def num_classes(self) -> int:
        return int(max(self.train_labels.max(), self.test_labels.max())) + 1


def checked_images(origin: str, *arrays: Any) -> Images:
    """`arrays` are the other fields of `Images`, in order."""
    parts = [np.asarray(as_array(array)) for array in arrays]
    train, test = _split(f"{origin}: train", *parts[:2]), _split(f"{origin}: test", *parts[2:])
    if train[0].shape[1:] != test[0].shape[1:]:
        raise ValueError(
            f"{origin}: train images are {train[0].shape[1:]}, but test images are "
            f"{test[0].shape[1:]}. Resize them alike."
        )
    return Images(origin, *train, *test)


def _split(name: str, images: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if images.dtype != np.uint8 or images.ndim != 4 or images.shape[-1] != 3 or not images.size:
        raise ValueError(
            f"{name}_images is {images.dtype} of shape {images.shape}. Save RGB images as uint8 "
            "of shape (n, height, width, 3)."
        )
    if labels.shape not in ((len(images),), (len(images), 1)) or labels.dtype.kind not in "iu":
        raise ValueError(
            f"{name}_labels is {labels.dtype} of shape {labels.shape}. Save one integer for each "
            f"of the {len(images)} images."
        )
    labels = labels.ravel()
    if (wrong := (labels < 0) | (labels >= MOST_CLASSES)).any():
        raise ValueError(
            f"{name}_labels has {labels[wrong][0]} in row {wrong.argmax()}. Number the classes "
            "from 0."
        )
    return images, labels.astype(np.int32)


def augmented_batches(
    images: UInt8[np.ndarray, "n h w 3"],
    rows: Int[np.ndarray, "m"],
    settings: Settings,
    random: np.random.Generator,
) -> Iterator[tuple[Int[np.ndarray, "batch"], UInt8[np.ndarray, "batch h w 3"]]]:
    """An epoch of whole batches of `rows`, each image shifted on black and perhaps mirrored."""
    batch, shift = settings.batch, settings.shift
    order = random.permutation(rows)[: len(rows) // batch * batch]
    margin = (0, 0), (shift, shift), (shift, shift), (0, 0)
    for chosen in order.reshape(-1, batch):
        windows = sliding_window_view(np.pad(images[chosen], margin), images.shape[1:], (1, 2, 3))
        down, across = random.integers(2 * shift + 1, size=(2, batch))
        moved, mirrored = windows[np.arange(batch), down, across, 0], random.random(batch) < 0.5
        moved[mirrored] = moved[mirrored, :, ::-1]
        yield chosen, moved


def crops(images: Any, grid: int) -> Float[Array, "n grid*grid h w c"]:
    """`grid` × `grid` crops of each (h, w, c) image, row by row, each resized to the image's size.

    Crops are the largest that fit with a stride of 80% of their side: for 32 pixels, 18, 12 and 9
    at a `grid` of 2, 3 and 4. A `grid` of 1 gives the whole image (Fel et al., 2023).

    >>> tcr.distill.crops(np.zeros((5, 32, 32, 3), np.uint8), 3).shape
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
    >>> tcr.distill.top_crops(images, codes, 4).shape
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
