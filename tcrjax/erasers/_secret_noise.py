"""Draw the secret weights of a noise that is smooth in the row, and unrelated between rows."""

import secrets
from typing import Any

import jax
import numpy as np
import scipy
from jaxtyping import Array, Float, UInt32

from tcrjax.core import (
    as_array,
    by_backend,
    closed_step,
    in_turn,
    is_traced,
    iterate,
    safe_sqrt,
    shares,
    xp,
)

from ._white import Matrix, Whitened

Secret = UInt32[Array | np.ndarray, "4"]

# A frequency is in radians for a change as large as a typical row.
LOWEST_FREQUENCY = 10.0
HIGHEST_FREQUENCY = 300.0  # at which float32's rounding moves the noise by 1e-4 of its size
NEIGHBOUR_PHASE = 8.0  # radians between nearest rows, which leaves room for far denser ones
COSINES_PER_OUTPUT, FEWEST_COSINES = 4, 256
QUERIES, MOST_SEARCHED = 500, 20_000  # rows, in the search for nearest neighbours


def as_secret(secret: Any, *arguments: Any) -> Secret:
    """The caller's four words, or 128 new bits from the operating system."""
    if secret is None:
        # Inside `jit` even a new array is traced.
        if is_traced(arguments, jax.device_put(0)):
            raise ValueError(
                "Under `jit` or `vmap`, a drawn secret would be compiled in and shared. Pass "
                "`secret=` as an argument of the traced function, with four random uint32 words "
                "for each eraser, as from `np.frombuffer(os.urandom(16), np.uint32)`."
            )
        return np.frombuffer(secrets.token_bytes(16), "<u4")
    words = secret if is_traced(secret) else np.asarray(as_array(secret))
    valid = getattr(words, "shape", None) == (4,) and words.dtype.kind in "iu"
    if not valid or not (is_traced(words) or (words == words.astype(np.uint32)).all()):
        raise ValueError(
            "`secret` must be four integers from 0 to 2**32 - 1. Leave it out to draw a new one."
        )
    return words.astype(np.uint32)


def noise_frequencies(white: Whitened) -> Float[Array, "d"]:
    """How fast the noise varies with each column: enough to part neighbours, but not roundings."""
    centred, weights = _searched(white)
    root = xp.sqrt(xp.maximum((white.sizes > 0).sum(), 1))
    sizes = xp.where(white.sizes > 0, white.sizes, xp.inf) * root
    # A column that varies by little more than its rounding must not count as much as the others.
    units = xp.maximum(safe_sqrt(shares(weights) @ centred**2) * root, sizes / HIGHEST_FREQUENCY)
    distances = _neighbour_distances(centred / units[None], weights)
    wanted = NEIGHBOUR_PHASE / xp.maximum(xp.nanmedian(distances), 1e-9)
    return xp.minimum(xp.fmax(wanted, LOWEST_FREQUENCY) / units, HIGHEST_FREQUENCY / sizes)


@closed_step
def crowded_share(white: Whitened, features: Matrix) -> Float[Array, ""]:
    """The share of these rows that get nearly the noise of another, which differs from them."""
    rows = white.scale.apply(white.linear.apply(features[:MOST_SEARCHED]).astype(white.rows.dtype))
    distances = _neighbour_distances(rows * noise_frequencies(white)[None], xp.ones(len(rows)))
    return (distances < 1).mean()


def _searched(white: Whitened) -> tuple[Matrix, Float[Array, "n"]]:
    """Some of the rows as `scale` gives them, in no order of the file's, and their weights."""
    some = np.random.default_rng(0).permutation(len(white.rows))[:MOST_SEARCHED]
    return white.rows[some] @ white.write, white.sample.weights[some]


def _neighbour_distances(rows: Matrix, weights: Float[Array, "n"]) -> Float[Array, "queries"]:
    """From each of the first rows to the nearest that differs from it. NaN if it is masked."""
    lengths = (rows**2).sum(axis=1)
    both = lengths[:QUERIES, None] + lengths[None]
    # In float32, products would take near copies for equal rows.
    squares = by_backend(
        rows,
        numpy=lambda own: both - 2 * own[:QUERIES] @ own.T,
        default=lambda own: jax.lax.map(lambda row: ((own - row[None]) ** 2).sum(1), own[:QUERIES]),
    )
    differ = (squares > 1e-13 * both) & (weights[None] != 0)
    nearest = xp.sqrt(xp.where(differ, squares, xp.inf).min(axis=1))
    return xp.where(weights[:QUERIES] == 0, xp.nan, nearest)


def noise_weights(
    secret: Secret, frequencies: Float[Array, "d"], outputs: int
) -> tuple[Float[Array, "d m"], Float[Array, "m"], Float[Array, "m outputs"]]:
    """`cos(x @ first + second) @ third` is then close to standard normal, for any fixed `x`.

    An output's noise does not depend on how many outputs follow it.
    """
    width = len(frequencies)
    ends = np.maximum(COSINES_PER_OUTPUT * np.arange(1, outputs + 1), FEWEST_COSINES)
    # A cryptographic stream for each cosine, so that no part of the weights gives away the rest.
    words = chacha20(secret, int(ends[-1]), 1 + width + outputs)
    uniform = ((words >> 9).astype(frequencies.dtype) + 0.5) / 2**23
    normal = by_backend(uniform[:, 1:], numpy=scipy.special.ndtri, default=jax.scipy.special.ndtri)
    draws = normal[:, width:] * (np.arange(ends[-1])[:, None] < ends[None])
    mixing, triangle = in_turn(lambda matrix: tuple(xp.linalg.qr(matrix)))(draws)
    mixing = 2**0.5 * mixing * xp.sign(xp.diag(triangle))[None]
    return frequencies[:, None] * normal[:, :width].T, 2 * np.pi * uniform[:, 0], mixing


def chacha20(secret: Secret, streams: int, length: int) -> UInt32[Array, "streams length"]:
    """Bernstein's ChaCha20 with a 128-bit key, and each stream's number as its nonce.

    JAX's own generator has a key of only 64 bits.
    """
    nonce, block = np.mgrid[:streams, : -(-length // 16)].astype(np.uint32)
    fixed = np.frombuffer(b"expand 16-byte k", "<u4"), secret, secret
    start = xp.stack(
        [own[:, None, None] + 0 * block[None] for own in fixed]
        + [np.stack([block, 0 * block, nonce, 0 * nonce])]
    )

    def mixed(first: Array, second: Array, third: Array, bits: int) -> tuple[Array, Array]:
        first = first + second
        return first, ((third ^ first) << bits) | ((third ^ first) >> (32 - bits))

    def double_round(state: Array, _: Any) -> tuple[Array, int]:
        a, b, c, d = state
        for turn in (-1, 1):  # the columns, and then the diagonals
            for high, low in ((16, 12), (8, 7)):
                a, d = mixed(a, b, d, high)
                c, b = mixed(c, d, b, low)
            b, c, d = (xp.roll(own, turn * by, axis=0) for by, own in enumerate((b, c, d), 1))
        return xp.stack([a, b, c, d]), 0

    blocks = (iterate(double_round, start, 10)[0] + start).reshape(16, streams, -1)
    return xp.moveaxis(blocks, 0, 2).reshape(streams, -1)[:, :length]
