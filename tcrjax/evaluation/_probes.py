"""The TCR paper's probes of one concept, the rows that they learn from, and their tallies."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tcrjax.attackers import Z, wilson
from tcrjax.core import Sample, gram_rows, safe_divide, standardise
from tcrjax.datasets import Splits
from tcrjax.judging import PENALTY_GRID
from tcrjax.numerics import (
    Probe,
    cold_start,
    least_squares,
    logits,
    predicted_class,
    random_order,
    refit_logistic,
)

MOST_ROWS = 8192  # of one task class, for a probe that is fitted to each of them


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


class Labelled(NamedTuple):
    """One split's rows with one concept. Rows without its label have weight 0."""

    features: Float[Array, "n d"]
    columns: Float[Array, "n m"]
    weights: Float[Array, "n"]

    @property
    def class_count(self) -> int:
        return max(self.columns.shape[1], 2)

    @property
    def classes(self) -> Int[Array, "n"]:
        return predicted_class(self.columns.T - 0.5)

    def right(self, scores: Float[Array, "m n"]) -> Float[Array, "n"]:
        """1 where the scores pick the true class, 0 where not, and NaN if either is NaN."""
        hits = (predicted_class(scores) == self.classes).astype(scores.dtype)
        return hits + 0 * (scores.sum(axis=0) + self.columns.sum(axis=1))

    def recalls(self, right: Float[Array, "n"]) -> Tally:
        return tally(right, self.classes, self.class_count, self.weights)

    def take(self, rows: Int[Array, "b"]) -> "Labelled":
        return Labelled(*(part[rows] for part in self))


def some_rows(part: Labelled) -> Labelled:
    """At most `MOST_ROWS` rows: the unmasked ones, or a fixed random choice of them."""
    if len(part.weights) <= MOST_ROWS:
        return part
    return part.take(random_order(part.weights != 0, jax.random.key(0))[:MOST_ROWS])


def class_balanced(part: Labelled) -> Float[Array, "n"]:
    totals = part.recalls(part.weights).total
    present = (totals > 0).sum().astype(totals.dtype)
    return part.weights * safe_divide(totals.sum() / present, totals)[part.classes]


def labelled(sample: Sample, index: int) -> Labelled:
    one = sample.concepts.select([index])
    weights = sample.weights if one.known is None else jnp.where(one.known[:, 0], sample.weights, 0)
    return Labelled(sample.features, one.columns, weights)


def labelled_splits(splits: Splits, index: int) -> list[Labelled]:
    return [labelled(part, index) for part in splits]


def standardised(parts: list[Labelled]) -> list[Labelled]:
    """Every split in the units of the first."""
    inputs, mean, factor = standardise(parts[0].features, parts[0].weights)
    others = [p._replace(features=(p.features - mean[None]) * factor[None]) for p in parts[1:]]
    return [parts[0]._replace(features=inputs), *others]


def overall_accuracy(recalls: Tally) -> Float[Array, ""]:
    return recalls.pooled().rate


def logistic_probe(
    parts: list[Labelled], merit: Callable[[Tally], Array] = overall_accuracy
) -> tuple[list[Float[Array, "n"]], Bool[Array, ""]]:
    """Which rows of each split the probe gets right, and whether its fit converged.

    It takes `standardised` parts. Ties go to the strongest penalty; without validation rows C is 1.
    """
    train, val, _ = parts

    def fit(start: Probe, C: Array) -> tuple[Probe, tuple[Array, Array, Array]]:
        probe, converged = refit_logistic(*train, C, start)
        right = val.right(logits(probe.coefficients, val.features))
        return probe, (probe.coefficients, converged, merit(val.recalls(right)))

    cold = cold_start(train.features, train.columns)
    _, fits = jax.lax.scan(fit, cold, jnp.array(PENALTY_GRID, train.features.dtype))
    probes, converged, merits = fits
    best = jnp.where(jnp.isnan(merits).all(), PENALTY_GRID.index(1), merits.argmax())
    return [part.right(logits(probes[best], part.features)) for part in parts], converged[best]


def standardised_targets(parts: list[Labelled]) -> list[Labelled]:
    """`standardised`, for a continuous concept and its features alike."""
    _, mean, factor = standardise(parts[0].columns, parts[0].weights)
    return [
        p._replace(columns=(p.columns - mean[None]) * factor[None]) for p in standardised(parts)
    ]


def explained_share(part: Labelled, predictions: Float[Array, "n m"]) -> Float[Array, ""]:
    """R² against the train mean, for `standardised_targets`."""
    errors = ((part.columns - predictions) ** 2).sum(axis=1)
    return 1 - part.weights @ errors / (part.weights @ (part.columns**2).sum(axis=1))


def least_squares_probe(parts: list[Labelled]) -> list[Float[Array, ""]]:
    """The R² on each split of a probe fitted on the first."""
    train, *_ = parts = standardised_targets(parts)
    slopes = least_squares(*(gram_rows(x, train.weights) for x in (train.features, train.columns)))
    return [explained_share(part, part.features @ slopes) for part in parts]
