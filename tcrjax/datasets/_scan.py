"""The first pass over features that stay in their file: check every row, and find the copies."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from jaxtyping import Int, UInt16

from tcrjax.core import (
    Origin,
    as_numbers,
    check_range,
    is_wide,
    less,
    origin_of,
    row_identities,
    widen,
)
from tcrjax.numerics import Stream

MOST_HELD = 2**26  # values of a file, beyond which a job that can stream them does
ORIGIN_ROWS = 2048

Read = Callable[[], Iterable[np.ndarray]]


def is_large(shape: tuple[int, ...]) -> bool:
    return math.prod(shape) > MOST_HELD


def scanned(
    read: Read, shape: tuple[int, ...], places: Int[np.ndarray, "n"], name: str
) -> tuple[Stream, UInt16[np.ndarray, "n 8"], Origin | None]:
    """The checked rows at `places` among those of `shape`, their hashes, and what was subtracted.

    Each half of the columns has its own hash, so the hashes repeat as the rows and their halves do.
    """
    used = np.zeros(shape, bool)
    used.flat[places] = True
    origin = _origin(read, shape[0])

    def convert(rows: np.ndarray) -> Any:
        return widen(as_numbers(rows, name)) if origin is None else less(rows, origin)

    hashes, start = [], 0
    for batch in read():
        rows, own = convert(batch), used[start : start + len(batch)]
        check_range(rows, name, own, start)
        halves = np.array_split(rows.reshape(own.size, -1), 2, axis=1)
        hashes.append(np.column_stack([row_identities(half) for half in halves])[own.ravel()])
        start += len(batch)
    stream = Stream(read, convert, places, rows.shape[-1], rows.dtype)
    return stream, np.concatenate(hashes).view(np.uint16), origin  # which float32 holds exactly


def _origin(read: Read, count: int) -> Origin | None:
    """`origin_of` rows from all over the file. Only float64 and long integers cost a pass."""
    some = []
    for batch in read():
        if not is_wide(batch):
            return None
        rows = batch.reshape(-1, batch.shape[-1])
        wanted = math.ceil(ORIGIN_ROWS * len(batch) / count)
        some.append(np.array(rows[:: len(rows) // wanted | 1]))
    return origin_of(np.concatenate(some))
