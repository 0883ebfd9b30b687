"""The labelled rows of one concept, in folds, as every attacker is given them."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from tcrjax.core import row_identities

from ._views import clipped, sum_by

FOLDS = 6
RARE = 0.4  # of an even share of the rows
REPEATED = 0.02  # of the rows
MOST_ROWS = 20_000  # of the held-out rows, of the others that attackers learn from, and of a head's
FITTED = -1  # the fold of the rows that are never scored, as they made the eraser


class Trial(NamedTuple):
    """Labelled rows of the task classes in which the concept varies.

    Attributes:
        rows: their positions in the features.
        targets: a column for each class, or the standardised values less their task class's mean.
        classes: each row's class, or 0 if the concept is `continuous`.
        task: each row's task class.
        weights: how many rows each stands for.
        sources: the rows that stay in one fold, which are those of one owner and their copies.
        owners: the sources that the user named, whose rows an attacker may pool.
        folds: each is scored by attackers that learnt from all other rows.
    """

    rows: Int[np.ndarray, "n"]
    targets: Float[np.ndarray, "n k"]
    classes: Int[np.ndarray, "n"]
    task: Int[np.ndarray, "n"]
    weights: Float[np.ndarray, "n"]
    sources: Int[np.ndarray, "n"]
    owners: Int[np.ndarray, "n"]
    folds: Int[np.ndarray, "n"]
    continuous: bool

    def take(self, rows: np.ndarray) -> "Trial":
        return Trial(*(part[rows] for part in self[:-1]), self.continuous)  # type: ignore[call-arg, arg-type, index]

    @property
    def scored(self) -> Bool[np.ndarray, "n"]:
        return self.folds >= 0

    @property
    def held_out(self) -> "Trial":
        return self.take(self.scored)

    def thinned(self, most: int, seed: int) -> "Trial":
        """With at most so many held-out rows, and so many others."""
        parts = []
        for rows in map(np.flatnonzero, (self.scored, ~self.scored)):
            fewer, stands_for = at_most(self.cells[rows], most, seed, self.owners[rows])
            parts.append((rows[fewer], stands_for))
        rows, stands_for = map(np.concatenate, zip(*parts, strict=True))
        return self.take(rows)._replace(weights=self.weights[rows] * stands_for)

    def with_draws(self, count: int) -> "Trial":
        """These rows and then the held-out ones again, for `count` draws of an eraser's noise."""
        again = np.flatnonzero(self.scored)
        whole = self.take(np.concatenate([np.arange(len(self.rows)), *[again] * (count - 1)]))
        # A real attacker gets one draw of each row, so the draws must not be pooled.
        draw = np.repeat(np.arange(count), [len(self.rows), *[len(again)] * (count - 1)])
        return whole._replace(owners=whole.owners + draw * (self.owners.max() + 1))

    @property
    def cells(self) -> Int[np.ndarray, "n"]:
        return self.task * self.targets.shape[1] + self.classes

    def in_quarters(self) -> "Trial":
        """A continuous concept of one number, as four classes."""
        values = self.targets[:, 0]
        classes = np.searchsorted(np.quantile(values, [0.25, 0.5, 0.75]), values)
        return self._replace(targets=np.eye(4)[classes], classes=classes, continuous=False)

    def kinds(self, features: Float[np.ndarray, "n d"]) -> Int[np.ndarray, "n"]:
        """A number for each distinct row of each task class."""
        distinct = np.unique(row_identities(features), return_inverse=True)[1]
        return np.unique(distinct * (self.task.max() + 1) + self.task, return_inverse=True)[1]

    def repeats(self, features: Float[np.ndarray, "n d"]) -> bool:
        """Whether enough rows have an equal in another fold for an attacker to look them up."""
        kinds = self.kinds(features)
        folds = np.bincount(np.unique([kinds, self.folds], axis=1)[0])
        return bool((folds[kinds[self.scored]] > 1).mean() > REPEATED)

    def totals(self, values: np.ndarray) -> Float[np.ndarray, "tasks k"]:
        """The sum of `values` for each task class and concept class."""
        shape = self.task.max() + 1, self.targets.shape[1]
        return np.bincount(self.cells, values, shape[0] * shape[1]).reshape(shape)

    def balanced(self, used: Bool[np.ndarray, "n"]) -> Float[np.ndarray, "n"]:
        """Weights of mean 1 for the `used` rows, under which the task says nothing of the concept.

        A task class counts by its classes' harmonic mean size, which is how much it can teach.
        """
        weights = self.weights * used
        if not self.continuous:
            totals = self.totals(weights)
            present = (totals > 0).sum(axis=1, keepdims=True)
            inverse = np.divide(1, totals, out=np.zeros_like(totals), where=totals > 0)
            each = (present > 1) * present / np.maximum(inverse.sum(axis=1, keepdims=True), 1e-300)
            weights = weights * (each * inverse)[self.task, self.classes]
        return weights / weights[weights > 0].mean() if weights.any() else weights

    def beyond_task(self, values: np.ndarray, weights: Float[np.ndarray, "n"]) -> np.ndarray:
        """Columns less their weighted mean in each task class."""
        totals = np.maximum(np.bincount(self.task, weights), 1e-300)[:, None]
        return values - (sum_by(self.task, values * weights[:, None]) / totals)[self.task]


def make_trial(
    rows: Int[np.ndarray, "n"],
    held_out: Bool[np.ndarray, "n"],
    labels: np.ndarray,
    class_count: int | None,
    task: Int[np.ndarray, "n"],
    weights: Float[np.ndarray, "n"],
    sources: Int[np.ndarray, "n"],
    owners: Int[np.ndarray, "n"],
    seed: int,
) -> Trial | None:
    """`labels` are classes, or columns if `class_count` is `None`.

    The result is `None` if they vary in no task class of the rows that are `held_out`.
    """
    continuous, columns = class_count is None, labels.reshape(len(rows), -1)
    names, first, own = np.unique(task[held_out], return_index=True, return_inverse=True)
    values = columns[held_out]
    varies = np.isin(task, names[np.bincount(own, (values != values[first][own]).any(axis=1)) > 0])
    if not varies.any():
        return None
    classes = np.zeros(len(rows), int) if continuous else labels
    cells = np.unique(task * (class_count or 1) + classes, return_inverse=True)[1]
    scored, others = np.flatnonzero(varies & held_out), np.flatnonzero(varies & ~held_out)
    fewer, stands_for = at_most(cells[scored], MOST_ROWS, seed, owners[scored])
    scored, others = (
        scored[fewer],
        others[at_most(cells[others], MOST_ROWS, seed, owners[others])[0]],
    )
    # The other rows are never counted, so each teaches as much as a held-out row of its cell.
    per_cell = np.ones(cells.max() + 1)
    per_cell[cells[scored]] = stands_for
    chosen = np.concatenate([scored, others])
    sources, owners = (np.unique(own[chosen], return_inverse=True)[1] for own in (sources, owners))
    folds = np.full(len(chosen), FITTED)
    folds[: len(scored)] = _folds(cells[scored], sources[: len(scored)], seed)
    trial = Trial(
        rows[chosen],
        clipped(columns[chosen]) if continuous else np.eye(class_count or 1)[labels[chosen]],
        classes[chosen],
        task[chosen],
        weights[chosen] * per_cell[cells[chosen]],
        sources,
        owners,
        folds,
        continuous,
    )
    if not continuous:
        return trial
    left = trial.beyond_task(trial.targets, trial.weights * trial.scored)
    spread = left[trial.scored].std(axis=0)
    varying = spread > 1e-9 * np.abs(trial.targets).max(axis=0)
    return trial._replace(targets=left[:, varying] / spread[varying]) if varying.any() else None


def at_most(
    cells: Int[np.ndarray, "n"], most: int, seed: int, owners: Int[np.ndarray, "n"] | None = None
) -> tuple[Int[np.ndarray, "m"], Float[np.ndarray, "m"]]:
    """A random choice of rows that thins the largest cells first, and how many each stands for.

    It takes the rows of one of the `owners` together, so that they can still be pooled.
    """
    if len(cells) <= most:
        return np.arange(len(cells)), np.ones(len(cells))
    _, own, sizes = np.unique(cells, return_inverse=True, return_counts=True)
    shuffled = np.random.default_rng(seed).permutation(len(cells))
    if owners is not None:
        shuffled = np.argsort(shuffled[np.unique(owners, return_inverse=True)[1]], kind="stable")
    order = shuffled[np.argsort(own[shuffled], kind="stable")]
    places = np.arange(len(cells)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    chosen = np.sort(order[np.argsort(places, kind="stable")[:most]])
    return chosen, sizes[own[chosen]] / np.bincount(own[chosen])[own[chosen]]


def _folds(cells: Int[np.ndarray, "n"], sources: Int[np.ndarray, "n"], seed: int) -> np.ndarray:
    """Whole sources, dealt in turn within each cell, so that small cells also spread evenly."""
    _, first, sources = np.unique(sources, return_index=True, return_inverse=True)
    shuffled = np.random.default_rng(seed).permutation(len(first))
    order = shuffled[np.argsort(cells[first][shuffled], kind="stable")]
    return (np.argsort(order) % FOLDS)[sources]
