"""A ring of a student's latest rows, with running moments that do not drift."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tcrjax.concepts import MSE, TCR, describe
from tcrjax.core import Concept, Layout, check_count, replace_if
from tcrjax.numerics import Moments, moments

# Subtracting rows cancels digits. Once a column's sum of squares has fallen by this factor, as
# when an outlier leaves or a unit dies, the moments are computed from the rows again.
MOST_SHRINKAGE = 16


class Bank(NamedTuple):
    """The state of `transfer.loss`, from `init_bank`. It holds only arrays.

    Attributes:
        features: the latest rows, in ring order.
        concepts: their concept values.
        weights: their weights, with 0 for a place that is still empty.
        cursor: the place of the next row.
        statistics: the fields of the rows' `Moments`.
        peaks: each column's largest sum of squares since the statistics were last rebuilt.

    >>> bool(tcr.transfer.init_bank(64, 4, 2).full)
    False
    """

    features: Float[Array, "size d"]
    concepts: Float[Array, "size k"]
    weights: Float[Array, "size"]
    cursor: Int[Array, ""]
    statistics: dict[str, Array]
    peaks: Float[Array, "d+k"]

    @property
    def full(self) -> Bool[Array, ""]:
        """Whether the warm-up is over."""
        return (self.weights != 0).all(axis=-1)

    def describe(self, score: MSE = MSE()) -> TCR:
        """The TCR of the rows in the bank, from its running statistics."""
        return describe(_moments_of(self), score=score)


def init_bank(size: int, dim: int, num_concepts: int) -> Bank:
    """An empty bank for `size` rows of a student with `dim` features.

    >>> tcr.transfer.init_bank(2048, 256, 20).features.shape
    (2048, 256)
    """
    size, dim = check_count(size, "size", least=2), check_count(dim, "dim")
    count = check_count(num_concepts, "num_concepts")
    shapes = {
        "count": (),
        "origin": (dim + count,),
        "shift": (dim + count,),
        "covariance": (dim, dim),
        "cross": (dim, count),
        "concept_variance": (count,),
    }
    return Bank(
        jnp.zeros((size, dim)),
        jnp.zeros((size, count)),
        jnp.zeros(size),
        jnp.zeros((), jnp.int32),
        {name: jnp.zeros(shape) for name, shape in shapes.items()},
        jnp.zeros(dim + count),
    )


def push(
    bank: Bank,
    features: Float[Array, "n d"],
    concepts: Float[Array, "n k"],
    weights: Float[Array, "n"],
) -> tuple[Bank, Moments]:
    """The bank with these rows in place of its oldest, and its moments as a function of them."""
    bank, size = jax.lax.stop_gradient(bank), len(bank.weights)
    if len(weights) > size:
        latest = jnp.argsort(weights != 0, stable=True)[-size:]
        features, concepts, weights = features[latest], concepts[latest], weights[latest]
    used = weights != 0
    ends = bank.cursor + jnp.cumsum(used, dtype=bank.cursor.dtype)
    places = jnp.where(used, (ends - 1) % size, size)  # a masked row takes no place

    staying, peaks = _without(bank, places, lapped=ends[-1] >= size)
    merged = staying.merge(moments(features, concepts, weights=weights))
    updated = Bank(
        bank.features.at[places].set(features, mode="drop"),
        bank.concepts.at[places].set(concepts, mode="drop"),
        bank.weights.at[places].set(weights, mode="drop"),
        ends[-1] % size,
        {name: getattr(merged, name) for name in bank.statistics},
        jnp.maximum(peaks, _sums_of_squares(merged)),
    )
    return jax.lax.stop_gradient(updated), merged


def _without(
    bank: Bank, places: Int[Array, "n"], lapped: Bool[Array, ""]
) -> tuple[Moments, Float[Array, "d+k"]]:
    """The moments and peaks of the other rows. Rebuilding them once a lap bounds the drift."""
    features, concepts, weights = (
        rows.at[places].get(mode="fill", fill_value=0) for rows in bank[:3]
    )
    leaving = moments(features, concepts, weights=weights)
    staying = _moments_of(bank).merge(dataclasses.replace(leaving, count=-leaving.count))
    cancelled = (MOST_SHRINKAGE * _sums_of_squares(staying) < bank.peaks).any()

    def rebuild() -> tuple[Moments, Array]:
        others = bank.weights.at[places].set(0, mode="drop")
        return moments(bank.features, bank.concepts, weights=others), jnp.zeros_like(bank.peaks)

    return replace_if(lapped | cancelled, rebuild, (staying, bank.peaks))


def _moments_of(bank: Bank) -> Moments:
    columns = range(bank.concepts.shape[-1])
    layout = Layout(Concept(str(i), 1, None) for i in columns)
    return Moments(**bank.statistics, layout=layout, encoding=None)  # type: ignore[arg-type]


def _sums_of_squares(rows: Moments) -> Float[Array, "d+k"]:
    return rows.count * jnp.concatenate([jnp.diag(rows.covariance), rows.concept_variance])
