"""Recognise an encoder again: by its weights, and by its rows for a few fixed inputs."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tcrjax.erasers import Recipe

# Saved erasers hold the rows of these, so they must never change. They differ in length, to be
# padded in a batch, and have capitals, digits, accents and spaces, on which tokenizers differ.
PROBE_TEXTS = (
    "Rain",
    "She paid $12.50 for the Café's  last two tickets, didn't she?",
    "The ferry leaves at dawn. " * 8 + "Nobody on the quay knows when it will return.",
)


def modality_of(item: Any) -> str:
    return "text" if isinstance(item, str) else "image"


def probe_inputs(modality: str) -> list[Any]:
    if modality == "text":
        return list(PROBE_TEXTS)
    from PIL import Image

    # Of unlike shapes, to be resized and cropped.
    grids = (np.indices((height, 96, 3)).prod(axis=0) % 251 for height in (64, 96, 160))
    return [Image.fromarray(grid.astype(np.uint8)) for grid in grids]


def unit_rows(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-12)


def fingerprint(
    network: Any, encode: Callable[[Sequence[Any]], np.ndarray], recipe: Recipe
) -> tuple[str, np.ndarray]:
    """A digest of the weights that `encode` uses, and its row for each probe, taken alone.

    The weights' names, order and float type do not count, since each library has its own. Nor does
    a pooler, which is drawn at random where a checkpoint lacks it.
    """
    used: set[Any] = set()
    hooks = [
        module.register_forward_pre_hook(lambda own, _: used.update(own.parameters(recurse=False)))
        for name, module in network.named_modules()
        if name and "pooler" not in name
    ]
    try:
        rows = np.concatenate([encode([item]) for item in probe_inputs(recipe.modality)])
    finally:
        for hook in hooks:
            hook.remove()
    arrays = (weight.detach().float().cpu().contiguous().numpy() for weight in used)
    digests = b"".join(sorted({hashlib.sha256(array).digest() for array in arrays}))
    return hashlib.sha256(digests).hexdigest(), unit_rows(rows) if recipe.normalize else rows
