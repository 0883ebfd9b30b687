"""Scores from rows of other sources than those that fitted the probe."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from tcrjax.core import (
    Layout,
    Sample,
    closed_form,
    in_turn,
    is_traced,
    map_rows,
    safe_divide,
    safe_sqrt,
    xp,
)
from tcrjax.numerics import Moments, sample_moments, source_places

from ._interactions import Overlap, overlap
from ._mse import MSE
from ._record import TCR, assemble
from ._score import Measurement

Folds = Sequence[Moments | None]  # `None` for a fold that has no rows

FOLDS = 5
PENALTIES = 1e-4, 1e-2, 1.0, 1e2  # on standardised columns, beside the mean squared error


def source_folds(sources: Int[np.ndarray, "n"], weights: Float[Array, "n"]) -> Int[Array, "n"]:
    """Whole sources, dealt in a fixed random order."""
    if not is_traced(sources, weights):
        count = len(np.unique(sources[np.asarray(weights) != 0]))
        if count < FOLDS:
            raise ValueError(
                f"Held-out scores need at least {FOLDS} sources, but there are {count}. Add rows "
                "of others, or name a finer `source`."
            )
        sources = np.unique(np.where(weights != 0, sources, sources.max()), return_inverse=True)[1]
        return np.random.default_rng(0).permutation(sources.max() + 1)[sources] % FOLDS
    return source_places(sources, weights, jax.random.key(0))[0] % FOLDS  # type: ignore[arg-type]


@closed_form
def describe_held_out(sample: Sample, folds: Int[Array, "n"], score: MSE) -> TCR:
    """`describe_folds` of rows, from the fold of each."""

    def by_fold(own: Sample) -> Folds:
        weights = (xp.where(folds == fold, own.weights, 0) for fold in range(FOLDS))
        return [sample_moments(Sample(own.features, own.concepts, w), True) for w in weights]

    sample = sample.clean()
    unmasked = by_fold(sample.with_concepts(dataclasses.replace(sample.concepts, known=None)))
    if sample.concepts.known is None:
        return describe_folds([unmasked], unmasked, score)
    each = (sample.with_concepts(sample.concepts.select([i])) for i in range(len(sample.layout)))
    return describe_folds(list(map(by_fold, each)), unmasked, score)


@closed_form
def describe_folds(
    labelled: Sequence[Folds],
    all_rows: Folds,
    score: MSE = MSE(),
    penalties: tuple[float, ...] = PENALTIES,
) -> TCR:
    """A TCR from ridge probes, each scored on a fold that it was not fitted on.

    Args:
        labelled: for each set of concepts that are labelled on the same rows, those rows' moments.
            A lone fold is scored by its own probe.
        all_rows: the moments of the rows on which the probes' predictions are compared.
        score: says whether to normalise.
        penalties: those among which each concept's is chosen.
    """
    gains, totals, slopes, layouts = zip(
        *(_probes(own, penalties) for own in labelled), strict=True
    )
    gained, total = xp.concatenate(gains), xp.concatenate(totals)
    layout = Layout(concept for own in layouts for concept in own)
    explained: Any = 0  # `overlap` ignores its scale
    for rows, own in zip(all_rows, xp.concatenate(slopes, axis=2), strict=True):
        if rows is not None:
            explained += rows.count * own.T @ rows.covariance @ own
    scores = Measurement(safe_divide(gained, total) if score.normalize else gained)
    return assemble(scores, Measurement(overlap(explained, layout)), layout, score, Overlap())


def _probes(
    folds: Folds, penalties: tuple[float, ...]
) -> tuple[Float[Array, "k"], Float[Array, "k"], Float[Array, "folds d m"], Layout]:
    """Each concept's explained and total variance, the slopes that score each fold, and layout."""
    present = {index: fold for index, fold in enumerate(folds) if fold is not None}
    whole = functools.reduce(Moments.merge, present.values())
    nothing = dataclasses.replace(whole, count=0 * whole.count)  # gives a fold all the classes
    unit = safe_divide(1, safe_sqrt(xp.diag(whole.covariance)))
    slopes = [xp.zeros((len(penalties), *whole.cross.shape), unit.dtype)] * len(folds)
    errors: Any = 0
    for index, fold in present.items():
        others = [own for other, own in present.items() if other != index] or [fold]
        train, test = functools.reduce(Moments.merge, [*others, nothing]), fold.merge(nothing)
        slopes[index] = _ridge_slopes(train, unit, penalties)
        errors += test.count / whole.count * _squared_errors(slopes[index], train, test)
    errors, total = whole.layout.total(errors.T), whole.layout.total(whole.concept_variance)
    best = errors.argmin(axis=1)[whole.layout.owners]
    chosen = xp.take_along_axis(xp.stack(slopes), best[None, None, None], axis=1)[:, 0]
    return xp.maximum(total - errors.min(axis=1), 0), total, chosen, whole.layout


def _ridge_slopes(
    train: Moments, unit: Float[Array, "d"], penalties: tuple[float, ...]
) -> Float[Array, "penalties d m"]:
    """The penalties apply to the features times `unit`. Without train rows the slopes are NaN."""
    covariance = train.covariance * unit[None] * unit[:, None]
    cross = train.cross * unit[:, None] + 0 / train.count
    identity, solve = xp.eye(len(unit), dtype=unit.dtype), in_turn(xp.linalg.solve)
    amounts = xp.asarray(penalties, unit.dtype)
    return map_rows(lambda own: unit[:, None] * solve(covariance + own * identity, cross), amounts)


def _squared_errors(
    slopes: Float[Array, "penalties d m"], train: Moments, test: Moments
) -> Float[Array, "penalties m"]:
    """The mean squared errors on one set of rows of the probes from another."""
    gaps = test.origin - train.origin + (test.shift - train.shift)
    feature_gap, concept_gap = xp.split(gaps, [len(train.covariance)])
    spread = (slopes * (test.covariance[None] @ slopes - 2 * test.cross[None])).sum(axis=1)
    return test.concept_variance[None] + spread + (concept_gap[None] - feature_gap @ slopes) ** 2
