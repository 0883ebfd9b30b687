"""Apply a transform to concrete rows on a CPU, without a program for each number of rows."""

import weakref
from typing import Any

import numpy as np

from tcrjax.core import compiled, padded, to_numpy, using_numpy, widen

ENTRIES_AT_ONCE, FEWEST_ROWS = 2**17, 256  # of a run that NumPy edits; it should stay in the cache
BLOCKS = 1, 32, 512  # the only numbers of rows that are compiled for

_views: dict[int, Any] = {}


@compiled
def apply_compiled(transform: Any, features: Any) -> Any:
    rows = transform.apply(widen(features).reshape(-1, features.shape[-1]))
    return rows.reshape(*features.shape[:-1], rows.shape[-1]).astype(features.dtype)


def numpy_view(transform: Any) -> Any:
    """A concrete transform with NumPy's arrays. Making it anew would take longer than one row."""
    if (view := _views.get(id(transform))) is None:
        view = _views[id(transform)] = to_numpy(transform)
        weakref.finalize(transform, _views.pop, id(transform), None)
    return view


def apply_on_host(transform: Any, rows: np.ndarray) -> np.ndarray:
    """The edit of a matrix of rows, in their type."""
    if transform.portable:
        size, view = max(ENTRIES_AT_ONCE // rows.shape[1], FEWEST_ROWS), numpy_view(transform)

        def edit(run: Any) -> Any:
            with using_numpy():
                return view.apply(widen(run))
    else:
        size = next((size for size in BLOCKS if size >= len(rows)), BLOCKS[-1])

        def edit(run: Any) -> Any:
            return np.asarray(apply_compiled(transform, padded(run, size)))[: len(run)]

    first = edit(rows[:size])
    if len(rows) <= size:
        return first.astype(rows.dtype, copy=False)
    edited = _aligned((len(rows), first.shape[1]), rows.dtype)
    edited[:size] = first
    for start in range(size, len(rows), size):
        edited[start : start + size] = edit(rows[start : start + size])
    return edited


def _aligned(shape: tuple[int, int], dtype: np.dtype) -> np.ndarray:
    """An empty array that starts at a multiple of 64 bytes, which JAX takes without a copy."""
    size = shape[0] * shape[1] * dtype.itemsize
    memory = np.empty(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)
