"""Note the rows that fitted a saved eraser in its header, and recognise them again."""

import base64
import hashlib
from typing import Any

import numpy as np

from tcrjax.evaluation import TEST, TRAIN, VAL, Dataset

from ._dataset import digest

MOST_HASHED = 1_000_000  # a safetensors header holds at most 100 MB


def fitting_notes(data: Dataset) -> dict[str, Any]:
    """What `apply` and `audit` need to know of the rows behind a saved eraser."""
    train = data.features[data.split == TRAIN]
    return {
        "feature_columns": data.names.columns,
        "concepts": list(data.concepts),
        "task": data.names.task,
        "given": data.names.given,
        "features_digest": digest(data.features),
        "train_rows": _packed(np.packbits(data.split == TRAIN)),
        "val_rows": _packed(np.packbits(data.split == VAL)),
        # By these a row is recognised in any other file.
        "train_hashes": _packed(np.sort(row_hashes(train))) if len(train) <= MOST_HASHED else None,
    }


def row_hashes(features: np.ndarray) -> np.ndarray:
    """Saved files hold these, so the method must never change."""
    rows = np.ascontiguousarray(features, "<f4")
    digests = (hashlib.blake2b(row.tobytes(), digest_size=8).digest() for row in rows)
    return np.frombuffer(b"".join(digests), "<u8")


def _packed(array: np.ndarray) -> str:
    return base64.b64encode(array.tobytes()).decode()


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
    return np.where(np.isin(row_hashes(features), known), TRAIN, TEST)
