"""A TCR from the moments of each fold of documents, as `describe(held_out=True)` is from rows."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.linalg
from jaxtyping import Float, Int

from tcrjax.concepts import MSE, PENALTIES, TCR, Measurement, Overlap, assemble, overlap
from tcrjax.core import Layout, closed_form
from tcrjax.numerics import Moments

from ._moments import RunningMoments, merged, require_labels

# Beside a massive first token, the others vary by a tiny share of a column's variance.
LEAST_PENALTY = 1e-10


def deal(documents: Int[np.ndarray, "n"], folds: int) -> Int[np.ndarray, "n"]:
    """Each document's fold. Every round of the deal has its own order, since labels may cycle."""
    rounds, places = np.divmod(documents, folds)
    orders = {own: np.random.default_rng(own).permutation(folds) for own in set(rounds.tolist())}
    return np.array([orders[own][at] for own, at in zip(rounds, places, strict=True)], int)


def describe_folds(tallies: Sequence[RunningMoments]) -> TCR:
    """With one fold, the probes are scored on the rows that they were fitted on."""
    probes = (_probe(name, [own.of(name) for own in tallies]) for name in tallies[0].layout.names)
    scores, slopes, layouts = zip(*probes, strict=True)
    # How the probes' guesses covary, over all rows.
    explained: Any = 0.0
    count = 0.0
    for fold, tally in enumerate(tallies):
        if rows := tally.all_rows():
            side_by_side, share = np.hstack([own[fold] for own in slopes]), float(rows.count)
            explained += share * side_by_side.T @ rows.covariance @ side_by_side
            count += share
    return _record(np.array(scores), explained / count, Layout(layouts))


@closed_form
def _record(scores: Any, explained: Any, layout: Layout) -> TCR:
    pairs = Measurement(overlap(explained, layout))
    return assemble(Measurement(scores), pairs, layout, MSE(), Overlap())


def _probe(name: str, folds: Sequence[Moments | None]) -> tuple[float, list[np.ndarray], Any]:
    """One concept's R², the slopes that score each fold, and its place in a layout."""
    present = {index: own for index, own in enumerate(folds) if own}
    total = require_labels(name, merged(folds))
    if len(present) == 1 < len(folds):
        raise ValueError(
            f"The labels of {name!r} lie in too few documents to hold any out. Label others."
        )
    penalties = (LEAST_PENALTY, *PENALTIES) if len(folds) > 1 else (LEAST_PENALTY,)
    nothing = dataclasses.replace(total, count=0 * total.count)  # gives a fold all the classes
    slopes = np.zeros((len(penalties), len(folds), *total.cross.shape))
    errors = np.zeros(len(penalties))
    for index, fold in present.items():
        others = [own for other, own in present.items() if other != index] or [fold]
        train, test = merged([*others, nothing]), merged([fold, nothing])
        slopes[:, index] = [_ridge(train, penalty) for penalty in penalties]
        errors += [fold.count * _error(own, train, test) for own in slopes[:, index]]
    share = errors.min() / float(total.count * total.concept_variance.sum())
    return max(1 - share, 0.0), list(slopes[errors.argmin()]), total.layout[0]


def _ridge(train: Any, penalty: float) -> Float[np.ndarray, "d m"]:
    variance = np.diag(train.covariance)
    ridge = np.diag(np.where(variance > 0, penalty * variance, 1))
    return scipy.linalg.cho_solve(scipy.linalg.cho_factor(train.covariance + ridge), train.cross)


def _error(slopes: Float[np.ndarray, "d m"], train: Any, test: Any) -> float:
    """The mean squared error on one set of rows of the probe from another."""
    gaps = test.origin - train.origin + (test.shift - train.shift)
    bias = gaps[len(slopes) :] - gaps[: len(slopes)] @ slopes
    spread = (slopes * (test.covariance @ slopes - 2 * test.cross)).sum()
    return test.concept_variance.sum() + spread + bias @ bias
