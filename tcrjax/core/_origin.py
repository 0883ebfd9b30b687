"""Centre float64 and integer columns in their own precision, where float32 would blur them.

Times in seconds since 1970 are such a column: near 1.7e9, float32 has steps of 128.
"""

from typing import Any

import jax
import numpy as np
from jaxtyping import Float

Origin = Float[np.ndarray, "d"]

ROWS_SEEN, MOST_ROWS = 64, 2**16
# Beyond this ratio of size to detail, float32's steps pass an eighth of a normal column's spread.
FARTHEST = 2.0**22
ENTRIES_AT_ONCE = 2**20


def is_wide(array: Any) -> bool:
    """Whether it is a NumPy array with more digits than JAX would keep."""
    if not isinstance(array, np.ndarray) or jax.dtypes.canonicalize_dtype(float) == np.float64:
        return False
    return array.dtype == np.float64 or (array.dtype.kind in "iu" and array.itemsize >= 4)


def origin_of(array: Any) -> Origin | None:
    """What to subtract from each column of `(..., d)` before narrowing, or `None` if nothing.

    It is 0 for any column that float32 holds well, so ordinary features stay as they are.
    """
    if not is_wide(array) or array.ndim < 2 or not array.size:
        return None
    rows = array.reshape(-1, array.shape[-1])
    some = rows[:: len(rows) // ROWS_SEEN | 1].astype(float)
    with np.errstate(all="ignore"):
        # A column that needs it has neighbours in order that agree in many leading digits.
        ordered = np.sort(some, axis=0)
        close = np.diff(ordered, axis=0) * (FARTHEST / 16) < np.abs(ordered[1:])
        inexact = (ordered != ordered.astype(np.float32)) | (np.abs(ordered) >= 2**24)
        suspects = np.flatnonzero((close & inexact[1:]).sum(axis=0) > len(some) // 8)
        origin = np.zeros(rows.shape[1])
        for column in suspects:
            origin[column] = _column_origin(rows[:: len(rows) // MOST_ROWS | 1, column])
    return origin if origin.any() else None


def _column_origin(column: np.ndarray) -> float:
    values = column[np.isfinite(column) & (column != 0)]  # padding is usually 0 or NaN
    if not len(values) or (values.astype(np.float32).astype(values.dtype) == values).all():
        return 0
    middle = np.partition(values, len(values) // 2)[len(values) // 2]
    distances = (np.maximum(values, middle) - np.minimum(values, middle)).astype(float)
    if distances.max() <= float64_error(float(middle)):
        return 0
    detail = np.quantile(distances[distances > 0], 0.25)
    if abs(float(middle)) < FARTHEST * detail:
        return 0
    step = 2.0 ** np.ceil(np.log2(16 * detail))  # a round number, which is no row's own value
    return float(np.round(middle / step) * step)


def float64_error(size: Any) -> Any:
    """How far a constant that was computed in float64 may stray. A whole step is never rounding."""
    return np.minimum(256 * np.spacing(np.abs(size)), 0.1)


def less(array: Any, origin: Origin) -> Float[np.ndarray, "... d"]:
    """`array - origin`, rounded only afterwards to the float type that JAX keeps."""
    rows = np.asarray(array).reshape(-1, len(origin))
    found = np.empty(rows.shape, jax.dtypes.canonicalize_dtype(float))
    exact = np.longdouble if rows.dtype.kind in "iu" else float  # int64 has more digits
    size = max(ENTRIES_AT_ONCE // len(origin), 1)
    with np.errstate(all="ignore"):
        for start in range(0, len(rows), size):
            found[start : start + size] = rows[start : start + size].astype(exact) - origin[None]
    return found.reshape(np.shape(array))


def check_narrowing(array: Any, name: str) -> None:
    """For a call that cannot move the origin, as one that sees only a batch."""
    if (origin := origin_of(array)) is not None:
        column = int(np.abs(origin).argmax())
        raise ValueError(
            f"Column {column} of `{name}` lies near {origin[column]:.1e}, where float32 cannot "
            "tell its values apart. Subtract one such value from all of its rows first."
        )
