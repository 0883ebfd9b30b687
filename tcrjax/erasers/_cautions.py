"""Notice when applying a projection does not do what its fit promised."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tcrjax.core import warn, widen
from tcrjax.editing import Chain, Projection, Transform, apply_on_host

ROWS_SEEN = 1024
# What their last projection reads has variance 1 on the fitting rows, or less.
UNIT_READERS = "leace", "splince", "tcr-guard", "blur"
FAR_LARGER = 10.0  # times the root mean square edit of the fitting rows
RESTORED, CHANCE = 0.02, 25  # a squared correlation, and what is added to it for one over the rows


def check_edit(method: str, stages: Sequence[Transform], rows: Any, edited: Any) -> None:
    """Warn of an edit that is far too large, or that rounding undid. All arrays are NumPy's."""
    narrow, scaled = edited.dtype.itemsize < 4, method.endswith(UNIT_READERS)
    places = [index for index, stage in enumerate(stages) if type(stage) is Projection]
    if not places or not (narrow or scaled):
        return
    last: Any = stages[places[-1]]
    step = len(rows) // ROWS_SEEN | 1  # odd, so as not to keep time with the sequences
    inputs: Any = widen(rows[::step])
    rows = inputs
    if places[-1]:
        rows = apply_on_host(Chain(tuple(stages[: places[-1]])), rows)
    if scaled:
        _check_size(np.dot(rows, last.read) - np.dot(last.mean, last.read), last.write)
    if narrow and edited.shape[1] == len(last.mean):
        rounding = widen(edited[::step]) - apply_on_host(Chain(tuple(stages)), inputs)
        before, after = np.dot(rows - last.mean, last.read), np.dot(rounding, last.read)
        _check_rounding(before, after, edited.dtype)


def _check_size(read: np.ndarray, write: Any) -> None:
    if np.vdot(read, read) <= FAR_LARGER**2 * len(read):
        return
    lengths = (write.astype(float) ** 2).sum(axis=1)
    moved = (read.astype(float) ** 2).mean(axis=0) @ lengths
    if moved > FAR_LARGER**2 * lengths.sum():
        warn(
            f"The eraser moves these rows over {FAR_LARGER:g} times as far as those that it was "
            "fitted on, so they are unlike those, and may be damaged. Fit it on rows like these, "
            "or restrain `leace` with its options `shrinkage=True` and `max_norm`.",
        )


def _check_rounding(before: np.ndarray, after: np.ndarray, dtype: np.dtype) -> None:
    """What was read should be gone. Rounding that undoes the edit leaves a copy of it."""
    before, after = (part - part.mean(axis=0, dtype=float) for part in (before, after))
    shared, whole = (before * after).sum(axis=0) ** 2, (before**2).sum(0) * (after**2).sum(0)
    if (shared > (RESTORED + CHANCE / len(before)) * whole).any():
        warn(
            f"Rounding the edited rows to {dtype} put part of the concept back, since the edit is "
            "small beside that type's steps in some columns. Pass the rows as float32, and keep "
            "the result so.",
        )
