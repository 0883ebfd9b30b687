"""Accuracies, leakage and their 95% intervals, from counts of right answers."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

Z = 1.959964  # the normal quantile of a 95% interval


class Estimate(NamedTuple):
    """A figure and the ends of its interval.

    >>> tcr.evaluation.Estimate(0.5, 0.4, 0.6).high
    0.6
    """

    value: Any
    low: Any
    high: Any


def wilson(rate: Any, count: Any, z: float = Z) -> tuple[Any, Any]:
    """The ends of Wilson's interval for a rate among `count` rows, in NumPy or JAX."""
    middle = (rate * count + z**2 / 2) / (count + z**2)
    half = z * abs(count * rate * (1 - rate) + z**2 / 4) ** 0.5 / (count + z**2)
    return middle - half, middle + half


class Tally(NamedTuple):
    """The weight of the rows in each group, and of those that were predicted correctly."""

    correct: Float[Array, "..."]
    total: Float[Array, "..."]

    @property
    def rate(self) -> Float[Array, "..."]:
        """NaN for an empty group."""
        return self.correct / self.total

    def pooled(self) -> "Tally":
        return Tally(self.correct.sum(), self.total.sum())

    def interval(self) -> Float[Array, "... 2"]:
        """Wilson's interval for each rate."""
        return jnp.stack(wilson(self.rate, self.total), axis=-1)

    def leakage(self) -> tuple[Float[Array, ""], Float[Array, "2"]]:
        """Balanced accuracy over the non-empty groups, with chance at 0, and its interval."""
        classes = (self.total > 0).sum().astype(self.total.dtype)
        spare = jnp.where(classes > 1, classes - 1, jnp.nan)
        value = (jnp.where(self.total == 0, 0, self.rate).sum() - 1) / spare
        # Agresti and Caffo's added successes and failures keep the interval open at 0 and 1.
        rate = (self.correct + 1) / (self.total + 2)
        variance = jnp.where(self.total == 0, 0, rate * (1 - rate) / (self.total + 2)).sum()
        half = Z * jnp.sqrt(variance) / spare
        return value, jnp.clip(jnp.stack([value - half, value + half]), -1 / spare, 1)


def tally(
    right: Bool[Array, "n"] | Float[Array, "n"],
    groups: Int[Array, "n"],
    count: int,
    weights: Float[Array, "n"],
) -> Tally:
    correct = jnp.where(weights == 0, 0, right.astype(weights.dtype) * weights)
    return Tally(*(jax.ops.segment_sum(part, groups, count) for part in (correct, weights)))
