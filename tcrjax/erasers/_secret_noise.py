"""Draw the secret weights of a noise that is smooth in the row, and unrelated between rows."""

import hashlib
import secrets
from typing import Any

import numpy as np
import scipy
from jaxtyping import Float, UInt32

from tcrjax.core import as_array, row_identities

Secret = UInt32[np.ndarray, "4"]

# A frequency is in radians for a change as large as a typical row.
LOWEST_FREQUENCY = 10.0
HIGHEST_FREQUENCY = 300.0  # at which float32's rounding moves the noise by 1e-4 of its size
NEIGHBOUR_PHASE = 8.0  # radians between nearest rows, which leaves room for far denser ones
COSINES_PER_OUTPUT, FEWEST_COSINES = 4, 256
QUERIES, MOST_SEARCHED = 500, 20_000  # rows, in the search for nearest neighbours


def as_secret(secret: Any) -> Secret:
    """The caller's four words, or 128 new bits from the operating system."""
    if secret is None:
        return np.frombuffer(secrets.token_bytes(16), "<u4")
    words = np.asarray(as_array(secret))
    if words.shape != (4,) or words.dtype.kind not in "iu" or (words != words.astype("<u4")).any():
        raise ValueError(
            "`secret` must be four integers from 0 to 2**32 - 1. Leave it out to draw a new one."
        )
    return words.astype("<u4")


def column_frequencies(
    centred: Float[np.ndarray, "n d"], sizes: Float[np.ndarray, "d"]
) -> Float[np.ndarray, "d"]:
    """How fast the noise varies with each column: enough to part neighbours, but not roundings.

    Rounding is relative to `sizes`, which are those of the columns before any centring.
    """
    root = np.sqrt(max(int(np.count_nonzero(sizes)), 1))
    sizes = np.where(sizes > 0, sizes, np.inf) * root
    # A column that varies by little more than its rounding must not count as much as the others.
    units = np.maximum(centred.std(axis=0) * root, sizes / HIGHEST_FREQUENCY)
    distances = neighbour_distances(centred / units)
    wanted = NEIGHBOUR_PHASE / max(float(np.median(distances)), 1e-9)
    return np.minimum(max(float(wanted), LOWEST_FREQUENCY) / units, HIGHEST_FREQUENCY / sizes)


def neighbour_distances(rows: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "queries"]:
    """From some of the distinct rows to the nearest other."""
    distinct = np.unique(row_identities(rows), return_index=True)[1]  # in no order of the file's
    rows = rows[distinct[:MOST_SEARCHED]]
    lengths = (rows**2).sum(axis=1)
    squares = lengths[:QUERIES, None] + lengths - 2 * rows[:QUERIES] @ rows.T
    np.fill_diagonal(squares, np.inf)
    return np.sqrt(np.maximum(squares.min(axis=1), 0))


def noise_weights(
    secret: Secret, frequencies: Float[np.ndarray, "d"], outputs: int
) -> tuple[Float[np.ndarray, "d m"], Float[np.ndarray, "m"], Float[np.ndarray, "m outputs"]]:
    """`cos(x @ first + second) @ third` is then close to standard normal, for any fixed `x`."""
    width, cosines = len(frequencies), max(COSINES_PER_OUTPUT * outputs, FEWEST_COSINES)
    # A cryptographic stream, so that no part of the weights gives away the rest.
    stream = hashlib.shake_256(secret.tobytes()).digest(4 * cosines * (width + 1 + outputs))
    uniform = (np.frombuffer(stream, "<u4").reshape(-1, cosines) + 0.5) / 2**32
    normal = scipy.special.ndtri(uniform[1:])
    mixing = scipy.linalg.polar(normal[width:].T)[0]
    return frequencies[:, None] * normal[:width], 2 * np.pi * uniform[0], np.sqrt(2) * mixing
