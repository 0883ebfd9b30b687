"""Apply a transform to concrete rows on a CPU, without a program for each number of rows."""

import math
import weakref
from typing import Any

import jax
import numpy as np

from tcrjax.core import (
    compiled,
    fits_host,
    is_traced,
    padded,
    stays_on_host,
    to_numpy,
    using_numpy,
    widen,
)

ENTRIES_AT_ONCE, FEWEST_ROWS = 2**17, 256  # of a run that NumPy edits; it should stay in the cache
BLOCKS = 1, 32, 512  # the only numbers of rows that are compiled for

_views: dict[int, tuple[Any, tuple[tuple[int, ...], ...]]] = {}  # and the shapes to `serve`


@compiled
def apply_compiled(transform: Any, features: Any) -> Any:
    rows = transform.apply(widen(features).reshape(-1, features.shape[-1]))
    return rows.reshape(*features.shape[:-1], rows.shape[-1]).astype(features.dtype)


def runs_on_host(transform: Any, features: Any) -> bool:
    alone = jax.device_count() == 1 and not is_traced(transform)
    return stays_on_host(features) if alone else fits_host(transform, features)


def numpy_view(transform: Any) -> Any:
    """A concrete transform with NumPy's arrays. Making it anew would take longer than one row."""
    if id(transform) not in _views:
        view = to_numpy(transform)
        serves = view.portable and len(view.widths) == 1 and fits_host(transform)
        _views[id(transform)] = view, (view.widths, (1, *view.widths)) if serves else ()
        weakref.finalize(transform, _views.pop, id(transform), None)
    return _views[id(transform)][0]


def apply_on_host(transform: Any, rows: np.ndarray) -> np.ndarray:
    """The edit of a matrix of rows, in their type."""
    if transform.portable:
        view = numpy_view(transform)
        # On its way a row may be wider than it came, as with a column for each of many classes.
        widest = max(rows.shape[1], 1, *(n for own in jax.tree.leaves(view) for n in np.shape(own)))
        size = max(ENTRIES_AT_ONCE // widest, FEWEST_ROWS)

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


def serve(transform: Any, row: Any) -> jax.Array | None:
    """The edit of one sound row, by a transform that NumPy has run before. Otherwise `None`.

    For a server, the general checks and `jax.device_put` would cost several times the edit.
    """
    view, shapes = _views.get(id(transform), (None, ()))
    if type(row) is not np.ndarray or row.shape not in shapes or row.dtype != np.float32:
        return None
    rows = row.reshape(1, -1)
    with using_numpy():
        if not math.isfinite(np.vdot(row, row)):
            return None
        edited = view.apply(rows).astype(np.float32, copy=False)
        transform._inspect(rows)
    return _unchanged(edited if row.ndim == 2 else edited[0])


@jax.jit
def _unchanged(row: Any) -> jax.Array:
    return row


def _aligned(shape: tuple[int, int], dtype: np.dtype) -> np.ndarray:
    """An empty array that starts at a multiple of 64 bytes, which JAX takes without a copy."""
    size = shape[0] * shape[1] * dtype.itemsize
    memory = np.empty(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)
