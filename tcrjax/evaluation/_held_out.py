"""Which of a data set's rows the attackers may use, and which of those belong together."""

import numpy as np

from tcrjax.core import with_copies

from ._dataset import TEST, TRAIN, VAL, Dataset, class_codes, known_rows
from ._trial import Trial, make_trial


class HeldOut:
    """Of the `rows` that are held out, some are `copied` and some share a source that was `seen`.

    `split` serves the heads, and `task` holds the classes within which leakage is measured.
    """

    def __init__(self, data: Dataset, score_val: bool, copies: bool, seed: int) -> None:
        count = len(data.features)
        split = np.full(count, TEST) if data.split is None else data.split
        if TEST not in split:
            raise ValueError("`split` has no 'test' rows. Mark those that the eraser never saw.")
        alone = self.sources = np.arange(count) if data.source is None else data.source
        if copies:
            labels = [np.nan_to_num(own.values) for own in data.concepts.values()]
            self.sources = with_copies(alone, data.features, labels)
        first = np.unique(alone, return_index=True)[1]
        self.copied = np.bincount(self.sources[first])[self.sources] > 1
        self.rows = (split == TEST) | ((split == VAL) & score_val)
        self.seen = self.rows & np.isin(self.sources, self.sources[~self.rows])
        # If leaving out the seen rows would leave too few, they must serve.
        self.mostly_seen = 2 * self.seen.sum() > self.rows.sum()
        self.split = split if TRAIN in split else data.draw(seed)
        self.weights = np.ones(count) if data.weights is None else data.weights.astype(float)
        self.data, self.task = data, class_codes(data.within, count)

    def trial(self, name: str, seed: int) -> Trial | None:
        concept = self.data.concepts[name]
        used = self.rows & known_rows(concept) & (self.task >= 0)
        rows = np.flatnonzero(used if self.mostly_seen else used & ~self.seen)
        if not len(rows):
            return None
        count = None if concept.classes is None else len(concept.classes)
        parts = self.task[rows], self.weights[rows], self.sources[rows]
        return make_trial(rows, np.asarray(concept.values)[rows], count, *parts, seed)
