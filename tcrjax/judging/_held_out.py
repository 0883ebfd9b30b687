"""Which of a data set's rows may score the attackers, and which rows belong together."""

from typing import Any

import numpy as np
import scipy

from tcrjax.attackers import Trial, make_trial, sum_by
from tcrjax.core import MOST_ATTACKED_CLASSES, with_copies
from tcrjax.datasets import TEST, TRAIN, VAL, Dataset, class_codes, known_rows


class HeldOut:
    """Of the `rows` that are held out, some are `copied` and some share a source that was `seen`.

    `split` serves the heads, and `task` holds the classes within which leakage is measured.
    """

    def __init__(self, data: Dataset, score_val: bool, copies: bool, seed: int) -> None:
        count = len(data.features)
        split = np.full(count, TEST) if data.split is None else data.split
        if TEST not in split:
            raise ValueError("`split` has no 'test' rows. Mark those that the eraser never saw.")
        self.owners = self.sources = np.arange(count) if data.source is None else data.source
        if copies:
            labels = [np.nan_to_num(own.values) for own in data.concepts.values()]
            self.sources = with_copies(self.owners, data.features, labels)
        first = np.unique(self.owners, return_index=True)[1]
        self.copied = np.bincount(self.sources[first])[self.sources] > 1
        self.rows = (split == TEST) | ((split == VAL) & score_val)
        self.seen = self.rows & np.isin(self.sources, self.sources[~self.rows])
        # If leaving out the seen rows would leave too few, they must serve.
        self.mostly_seen = 2 * self.seen.sum() > self.rows.sum()
        self.split = split if TRAIN in split else data.draw(seed)
        self.weights = np.ones(count) if data.weights is None else data.weights.astype(float)
        self.data, self.task = data, class_codes(data.within, count)

    def attacked_classes(self, name: str) -> dict[int, Any]:
        """The concept's classes by their codes: all, or the largest if they are very many."""
        concept = self.data.concepts[name]
        classes = concept.classes or ()
        codes = class_codes(concept) if classes else np.zeros(0, int)
        sizes = np.bincount(codes[codes >= 0], minlength=len(classes))
        largest = np.sort(np.argsort(-sizes, kind="stable")[:MOST_ATTACKED_CLASSES])
        return {code: classes[code] for code in largest.tolist()}

    def trial(self, name: str, seed: int) -> Trial | None:
        concept = self.data.concepts[name]
        labelled, values = known_rows(concept) & (self.task >= 0), np.asarray(concept.values)
        if codes := list(self.attacked_classes(name)):
            labelled &= np.isin(values, codes)
            values = np.searchsorted(codes, values)
        scored = labelled & self.rows & (self.mostly_seen | ~self.seen)
        if not scored.any():
            return None
        rows = np.flatnonzero(scored | labelled & ~np.isin(self.sources, self.sources[scored]))
        parts = self.task[rows], self.weights[rows], self.sources[rows], self.owners[rows]
        return make_trial(rows, scored[rows], values[rows], len(codes) or None, *parts, seed)

    def task_reveals(self, name: str) -> float | None:
        """The leakage of an attacker who knows only each held-out row's task class."""
        concept = self.data.concepts[name]
        rows = np.flatnonzero(self.rows & known_rows(concept) & (self.task >= 0))
        if self.data.within is None or len(rows) < 2:
            return None
        task, values, weights = (
            self.task[rows],
            np.asarray(concept.values)[rows],
            self.weights[rows],
        )
        # Each half is guessed from the other, or many small classes would seem to tell a lot.
        half = np.random.default_rng(0).permutation(self.sources.max() + 1)[self.sources[rows]] % 2
        guess = _from_task_class if concept.classes else _from_task_mean
        return float(np.clip(guess(2 * task + half, 2 * task + 1 - half, values, weights), 0, 1))


def _from_task_class(
    own: np.ndarray, other: np.ndarray, classes: np.ndarray, weights: np.ndarray
) -> float:
    """Scaled balanced accuracy, if a row is given the likeliest class of its `other` group."""
    classes = np.unique(classes, return_inverse=True)[1]
    shares, count = weights / np.bincount(classes, weights)[classes], classes.max() + 1
    table = scipy.sparse.csr_array((shares, (own, classes)), shape=(own.max() + 2, count))
    right = table.argmax(axis=1)[other] == classes
    return (shares @ right - 1) / max(count - 1, 1)


def _from_task_mean(
    own: np.ndarray, other: np.ndarray, values: np.ndarray, weights: np.ndarray
) -> float:
    """R², if a row is given the mean of its `other` group."""
    values = values.reshape(len(values), -1).astype(float)
    values = values - np.average(values, 0, weights)
    totals = np.maximum(np.bincount(own, weights, own.max() + 2), 1e-300)
    means = sum_by(own, values * weights[:, None], len(totals)) / totals[:, None]
    errors, spread = (weights @ part**2 for part in (values - means[other], values))
    return 1 - np.mean(errors / np.maximum(spread, 1e-300)) if spread.any() else 0
