"""Probes of one concept, and the rows that they learn from."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tcrjax.core import Sample, gram_rows, safe_divide, standardise
from tcrjax.datasets import Splits
from tcrjax.numerics import (
    Probe,
    cold_start,
    least_squares,
    logits,
    predicted_class,
    refit_logistic,
)

from ._counts import Tally, tally

PENALTY_GRID = (0.01, 0.1, 1.0, 10.0, 100.0)
MOST_ROWS = 8192  # of one task class, for a probe that is fitted to each of them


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


def some_rows(part: Labelled, most: int = MOST_ROWS) -> Labelled:
    """At most `most` and `MOST_ROWS` rows: the unmasked ones, or a fixed random choice of them."""
    most = min(most, MOST_ROWS)
    if len(part.weights) <= most:
        return part
    lots = jax.random.uniform(jax.random.key(0), part.weights.shape)
    return part.take(jnp.argsort(jnp.where(part.weights == 0, 2, lots))[:most])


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
