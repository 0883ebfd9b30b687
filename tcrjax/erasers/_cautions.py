"""Notice when a projection meets rows that are unlike those of its fit."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tcrjax.core import warn
from tcrjax.editing import Chain, Projection, Transform, apply_on_host

ROWS_CHECKED = 1024
# What their last projection reads has variance 1 on the fitting rows, or less.
UNIT_READERS = "leace", "splince", "tcr-guard", "blur"
FAR_LARGER = 10.0  # times the root mean square edit of the fitting rows


def check_edit(method: str, stages: Sequence[Transform], rows: Any) -> None:
    """Warn of an edit that is far too large. All arrays are NumPy's."""
    places = [index for index, stage in enumerate(stages) if type(stage) is Projection]
    if not places or not method.endswith(UNIT_READERS):
        return
    last: Any = stages[places[-1]]
    rows = rows[:: len(rows) // ROWS_CHECKED | 1]  # odd, so as not to keep time with the sequences
    if places[-1]:
        rows = apply_on_host(Chain(tuple(stages[: places[-1]])), rows)
    read = np.dot(rows, last.read) - np.dot(last.mean, last.read)
    if np.vdot(read, read) <= FAR_LARGER**2 * len(read):
        return
    lengths = (last.write.astype(float) ** 2).sum(axis=1)
    moved = (read.astype(float) ** 2).mean(axis=0) @ lengths
    if moved > FAR_LARGER**2 * lengths.sum():
        warn(
            f"The eraser moves these rows over {FAR_LARGER:g} times as far as those that it was "
            "fitted on, so they are unlike those, and may be damaged. Fit it on rows like these, "
            "or regularise `leace` with its options `shrinkage=True` and `max_norm`.",
        )
