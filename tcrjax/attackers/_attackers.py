"""The panel's attackers. Each scores a held-out row with models that did not learn from its fold.

An attacker returns a few variants, such as two penalties, which the panel then blends. All but the
trees and the lookup are pure functions of the views, which work under `jit` and `vmap`.
"""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from tcrjax.core import xp

from ._models import (
    KERNEL_STOPS,
    Fold,
    discriminants,
    gaussian,
    kernel_ridge,
    probe,
    products,
    squared,
)
from ._network import BATCH, ROUNDS, STEPS, WIDTH, network_scores
from ._trees import boosted, tree_columns
from ._trial import FOLDS, Trial, at_most
from ._views import Table, Views, sum_by

Scores = Float[Any, "variants n m"]
Attacker = Callable[[Views, Trial, int], Scores]

QUADRATIC_WORK = 2**20  # the most outputs × width², which is the cost of a row
KERNEL_ROWS, KERNEL_WORK = 4096, 2**28  # the latter is outputs × rows²
MOST_HEADS = 64
NETWORK_EFFORT = (500, 0.25), (5000, 1), (8192, 2)  # up to so many rows, times the usual steps


def outputs_of(trial: Trial) -> Float[np.ndarray, "n m"]:
    """The targets, with one column for two classes."""
    two = not trial.continuous and trial.targets.shape[1] == 2
    return trial.targets[:, 1:] if two else trial.targets


def _folds(trial: Trial, count: int = FOLDS) -> list[Fold]:
    if trial.scored.mean() <= 0.5:
        count = count // 3 + 1  # most rows teach every fold, so more folds would add few
    folds = []
    for index in range(count):
        scored = trial.scored & (trial.folds % count == index)
        weights = trial.balanced(~scored)
        if scored.any() and (weights > 0).sum() > 1:
            outputs = outputs_of(trial)
            parts = weights, outputs, trial.beyond_task(outputs, weights)
            folds.append(Fold(np.flatnonzero(scored), *(own.astype("f4") for own in parts)))
    return folds


def _cross_fitted(
    trial: Trial, scores: Callable[[Fold], list[Any]], count: int = FOLDS, each: Any = map
) -> Scores:
    """Gather what each fold's models say of the rows that it scores. The others get 0."""
    if not (folds := _folds(trial, count)):
        return np.zeros((0, *outputs_of(trial).shape), np.float32)
    # With equal lengths, the folds share their compiled programs.
    length, places = max(len(fold.scored) for fold in folds), np.full(len(trial.rows), -1)
    for index, fold in enumerate(folds):
        places[fold.scored] = index * length + np.arange(len(fold.scored))
    found = each(scores, (fold._replace(scored=np.resize(fold.scored, length)) for fold in folds))
    whole = xp.concatenate([xp.stack(own) for own in found], axis=1).astype(np.float32)
    return xp.where(places[None, :, None] < 0, 0, whole[:, places])


def _task_columns(trial: Trial, most: int) -> Table:
    """Each row's indicator among the `most` largest task classes."""
    sizes = np.bincount(trial.task)
    largest = np.argsort(-sizes, kind="stable")[: min(most, np.count_nonzero(sizes))]
    return (trial.task[:, None] == largest).astype(np.float32)


def linear(views: Views, trial: Trial, seed: int) -> Scores:
    """Logistic or ridge regression, and directions whose sign and size differ by task class."""
    members = _task_columns(trial, 1024)
    members /= np.sqrt(members.sum(axis=0))

    def scores(fold: Fold) -> list[Table]:
        penalties = (views.whitened, 1.0), (views.plain, 1e3)
        found = [probe(rows, fold, trial.continuous, penalty) for rows, penalty in penalties]
        return [*found, *products(members, views.scaled, fold)]

    return _cross_fitted(trial, scores)


def rounding(views: Views, trial: Trial, seed: int) -> Scores:
    """The linear probe, on the rounding errors in the directions that an edit emptied."""
    return _cross_fitted(trial, lambda fold: [probe(views.residue, fold, trial.continuous, 1.0)])


def lookup(views: Views, trial: Trial, seed: int) -> Scores:
    """What equal rows of the same task class said. No edit that keeps rows apart hides this."""
    return remembered(views.raw, trial)


def remembered(features: Table, trial: Trial) -> Scores:
    kinds = trial.kinds(features)

    def scores(fold: Fold) -> list[Table]:
        sums = sum_by(kinds, fold.weights[:, None] * fold.targets)
        return [(sums / (np.bincount(kinds, fold.weights) + 1)[:, None])[kinds[fold.scored]]]

    return _cross_fitted(trial, scores)


def quadratic(views: Views, trial: Trial, seed: int) -> Scores:
    """Second moments, and kernel ridge regression with a polynomial kernel of degree 2."""
    unit = views.plain / xp.maximum(xp.linalg.norm(views.plain, axis=1, keepdims=True), 1e-30)
    return xp.concatenate([_moments(views, trial, seed), _kernel_ridge(squared, unit, trial, seed)])


def _moments(views: Views, trial: Trial, seed: int) -> Scores:
    """Quadratic discriminants, and products of pairs of columns."""
    width = min(int(np.sqrt(QUADRATIC_WORK / trial.targets.shape[1])), 384)
    white = views.whitened[:, :width].copy()
    columns = views.scaled if views.scaled.shape[1] <= width else white
    return _cross_fitted(
        trial,
        lambda fold: [
            *products(columns, None, fold),
            *discriminants(white, fold, trial.continuous),
        ],
    )


def kernel(views: Views, trial: Trial, seed: int) -> Scores:
    """Kernel ridge regression with Gaussian kernels, in two coordinates."""
    plain = _kernel_ridge(gaussian, _of_length(views.plain, 1.15), trial, seed)
    return xp.concatenate([plain, _white_kernel(views, trial, seed)])


def _white_kernel(views: Views, trial: Trial, seed: int) -> Scores:
    return _kernel_ridge(gaussian, _of_length(views.whitened, 1.0), trial, seed)


def _of_length(rows: Table, typical: float) -> Table:
    return rows * (typical / xp.maximum(xp.sqrt((rows**2).sum(axis=1).mean()), 1e-15))


def _kernel_ridge(similar: Callable[..., Any], rows: Table, trial: Trial, seed: int) -> Scores:
    """The scores of all folds, from one matrix of how `similar` the rows are."""
    outputs = outputs_of(trial).shape[1]
    most = min(KERNEL_ROWS, int(np.sqrt(KERNEL_WORK / outputs)))
    basis, stands_for = at_most(trial.cells, most, seed)
    part = trial.take(basis)
    if not (folds := _folds(part._replace(weights=part.weights * stands_for))):
        return np.zeros((0, len(trial.rows), outputs), np.float32)
    roots = np.repeat([np.sqrt(fold.weights) for fold in folds], outputs, axis=0)
    targets = np.concatenate([fold.targets.T for fold in folds]) * roots
    own = np.array([np.isin(trial.folds, part.folds[fold.scored]) for fold in folds], np.float32)
    rest = np.setdiff1d(np.flatnonzero(trial.scored), basis)
    places = np.zeros(len(rows), int)
    places[np.r_[basis, rest]] = np.arange(len(basis) + len(rest))
    found = kernel_ridge(similar, rows[basis], rows[rest], roots, targets)[:, places]
    return xp.einsum("vfmn,fn->vnm", found.reshape(len(KERNEL_STOPS), len(folds), outputs, -1), own)


def trees(views: Views, trial: Trial, seed: int, effort: int = 1, each: Any = map) -> Scores:
    """Gradient-boosted trees on the columns as they came, and on the task class."""
    # Among many classes, a threshold that moves with the class's mean is found only when centred.
    columns = np.c_[views.raw, views.scaled] if len(np.unique(trial.task)) > 2 else views.raw

    def scores(fold: Fold) -> list[Table]:
        return [boosted(tree_columns(columns, trial.task, fold, effort), trial, fold, seed, effort)]

    return _cross_fitted(trial, scores, FOLDS if effort > 1 else FOLDS // 2, each)


def network(views: Views, trial: Trial, seed: int) -> Scores:
    """A ReLU network with a head for each task class, at several stages of its training.

    If the edit kept the columns, a second network first learns from the unedited rows. It finds a
    pattern, such as a parity, that noise would hide from all but an attacker with far more rows.
    """
    members = _task_columns(trial, MOST_HEADS)
    task = np.where(members.any(axis=1), members.argmax(axis=1), -1).astype(np.int32)
    heads = 4 if members.shape[1] <= 4 else MOST_HEADS

    # A few sizes serve all inputs, so that little is compiled.
    count = next(size for size in (2048, 8192, 20480, 40960, len(task)) if size >= len(task))

    def both(edited: Any, unedited: Any, step: int = 1) -> Any:
        """One after the other, filled up to `2 * count` rows and a multiple of `step` columns."""
        filler = np.zeros((2 * (count - len(task)), *edited.shape[1:]), edited.dtype)
        rows = xp.concatenate([edited, unedited, filler])
        missing = -rows.shape[-1] % step
        return jax.device_put(xp.pad(rows, ((0, 0), (0, missing))) if missing else rows)

    first = views.scaled if views.unedited is None else views.unedited
    features = both(views.scaled, first, 32 if first.shape[1] <= 32 else 128)
    outputs = outputs_of(trial).astype(np.float32)
    columns, task_rows = both(outputs, outputs), both(task, task)
    effort = next((own for most, own in NETWORK_EFFORT if len(task) <= most), 4)
    schedule = ROUNDS, int(effort * STEPS), BATCH
    # Random numbers would take longer to compile than the training takes to run.
    random = np.random.default_rng(seed)
    widths = features.shape[1], WIDTH, columns.shape[1] * (1 + heads)
    start: Any = [
        tuple(random.uniform(-1, 1, shape).astype("f4") / a**0.5 for shape in ((a, b), b))
        for a, b in itertools.pairwise(widths)
    ]

    def scores(fold: Fold) -> list[Table]:
        shares = fold.weights.astype(float) / fold.weights.sum(dtype=float)
        batches: Any = random.choice(len(task), schedule, p=shares).astype(np.int32)

        def trained(batches: Any, rounds: list[int]) -> list[Table]:
            found = network_scores(
                start, features, columns, task_rows, trial.continuous, batches, count
            )
            return list(xp.asarray(found)[np.array(rounds)][:, fold.scored])

        found = trained(batches, [0, 2, -1])
        if views.unedited is not None:
            early = np.arange(ROUNDS, dtype=np.int32)[:, None, None] < ROUNDS // 2
            found += trained(batches + early * np.int32(len(task)), [ROUNDS // 2 - 1, -1])
        return found

    return _cross_fitted(trial, scores, FOLDS // 2)


ATTACKERS: dict[str, Attacker] = {
    attacker.__name__: attacker
    for attacker in (linear, quadratic, kernel, trees, network, rounding, lookup)
}


def second_order(views: Views, trial: Trial, seed: int) -> Scores:
    """The cheap attackers, of means and covariances, for other forms of the rows."""
    return xp.concatenate([linear(views, trial, seed), _moments(views, trial, seed)])


def within_class(rows: int) -> dict[str, Attacker]:
    """The attackers' parts for each large task class alone. The network has its heads for that."""
    # On many rows, more kernels cost much and find no more.
    fewer: Any = {"quadratic": _moments, "kernel": _white_kernel} if rows > KERNEL_ROWS else {}
    return {"linear": linear, "quadratic": quadratic, "kernel": kernel, "trees": trees} | fewer
