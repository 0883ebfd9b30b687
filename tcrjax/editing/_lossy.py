"""Stages that lose information on purpose: noise that a row fixes, and a few cells."""

from typing import Any

import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from tcrjax.core import xp

from ._transforms import Affine, Transform

# Saved erasers rely on these, and on `row_noise`, so none may ever change.
PRIME = 46_337  # the largest whose square fits in an int32
DIGIT = 2.0**15
PLACES = 2.0**-20, 2.0**-5, 2.0**10, 2.0**25  # with a digit each, the bits from 2⁻⁴⁰ to 2²⁰
ROUNDS = 6


class NoisyLinear(Transform):
    """`x @ matrix + cos(x @ frequencies + phases) @ mixing`. The last three are the secret."""

    matrix: Float[Array, "d e"]
    frequencies: Float[Array, "d m"]
    phases: Float[Array, "m"]
    mixing: Float[Array, "m e"]
    portable = True

    @property
    def widths(self) -> tuple[int, ...]:
        return self.matrix.shape[:-1]

    def apply(self, rows: Float[Array, "n d"], key: PRNGKeyArray | None = None) -> Array:
        noise = xp.cos(rows @ self.frequencies + self.phases[None]) @ self.mixing
        return rows @ self.matrix + noise


class Noise(Transform):
    """The noise of format 2: a hash of the row that entered the whole eraser, with a public seed.

    Nothing makes one any more. It is here so that saved erasers give their outputs.
    """

    spread: Float[Array, "d"]
    seed: Int[Array, "2"]
    portable = True

    @property
    def widths(self) -> tuple[int, ...]:
        return self.spread.shape

    def apply(self, rows: Float[Array, "n d"], key: PRNGKeyArray | None = None) -> Array:
        return self.continued(rows, rows)

    def continued(self, rows: Array, original: Array, key: PRNGKeyArray | None = None) -> Array:
        return rows + self.spread[None] * row_noise(original, self.seed, len(self.spread))


class Cells(Transform):
    """Replaces a row by the centre of the cell that `scores` ranks first."""

    scores: Affine
    centres: Float[Array, "cells e"]
    portable = True

    @property
    def widths(self) -> tuple[int, ...]:
        return self.scores.widths

    def apply(self, rows: Float[Array, "n d"], key: PRNGKeyArray | None = None) -> Array:
        scores = self.scores.apply(rows)
        chosen = scores.argmax(axis=1)[:, None] == np.arange(len(self.centres))[None]
        return (chosen + 0 * scores) @ self.centres  # NaN gets no cell


def row_noise(rows: Float[Array, "n d"], seed: Int[Array, "2"], count: int) -> Array:
    """`count` standard normal values for each row, from a hash of it. It is not cryptographic.

    The hash takes only exact steps that NumPy, JAX, PyTorch and ONNX all have.
    """
    codes, sizes = (rows < 0).astype(np.int32), xp.abs(rows)
    for place in PLACES:
        digits = xp.floor(sizes * (place * DIGIT)) - DIGIT * xp.floor(sizes * place)
        codes = (codes * 40_503 + digits.astype(np.int32)) % PRIME
    factors = _mixed(seed[0] + np.arange(rows.shape[1], dtype=np.int32), seed[1])
    offsets = _mixed(seed[1] + np.arange(count, dtype=np.int32), seed[0])
    lanes = [
        ((codes * factor[None]) % PRIME).sum(axis=1, dtype=np.int32)[:, None] % PRIME + offset[None]
        for factor, offset in zip(factors, offsets, strict=True)
    ]
    radius, angle = ((lane.astype(rows.dtype) + 0.5) / PRIME for lane in _mixed(*lanes))
    return xp.sqrt(-2 * xp.log(radius)) * xp.cos(2 * np.pi * angle)


def _mixed(left: Any, right: Any) -> tuple[Any, Any]:
    """A permutation of pairs of residues, after which near pairs are unrelated."""
    left, right = left % PRIME, right % PRIME
    for step in range(ROUNDS):
        left, right = right, (left + right * right + (1 + 7_919 * step)) % PRIME
    return left, right
