"""Recognise the rows that fitted a saved eraser, from the notes in its header."""

import base64
import hashlib
from typing import Any

import numpy as np

from ._dataset import TEST, TRAIN, VAL, digest

MOST_HASHED = 1_000_000  # a safetensors header holds at most 100 MB


def _hashes(features: np.ndarray) -> np.ndarray:
    rows = np.ascontiguousarray(features, "<f4")
    digests = (hashlib.blake2b(row.tobytes(), digest_size=8).digest() for row in rows)
    return np.frombuffer(b"".join(digests), "<u8")


def packed_hashes(features: np.ndarray) -> str | None:
    """A hash of each row, by which it is recognised in any other file."""
    if len(features) > MOST_HASHED:
        return None
    return base64.b64encode(np.sort(_hashes(features)).tobytes()).decode()


def _unpacked(text: str) -> np.ndarray:
    return np.unpackbits(np.frombuffer(base64.b64decode(text), np.uint8)).astype(bool)


def fitting_count(notes: dict[str, Any]) -> int | None:
    return int(_unpacked(notes["train_rows"]).sum()) if "train_rows" in notes else None


def recorded_split(notes: dict[str, Any], features: np.ndarray) -> np.ndarray | None:
    """What each row was to the eraser, with `TEST` for one that it never saw. `None` if unknown."""
    if notes.get("features_digest") == digest(features):
        train, val = (
            _unpacked(notes[name])[: len(features)] for name in ("train_rows", "val_rows")
        )
        return np.select([train, val], [TRAIN, VAL], TEST)
    if not notes.get("train_hashes"):
        return None
    known = np.frombuffer(base64.b64decode(notes["train_hashes"]), "<u8")
    return np.where(np.isin(_hashes(features), known), TRAIN, TEST)
