"""Choose and read the rows that a job holds, when its features stay in their file."""

import numpy as np
from jaxtyping import Int

from tcrjax.attackers import MOST_ROWS, at_most
from tcrjax.core import row_identities
from tcrjax.datasets import TEST, TRAIN, Dataset, class_codes, crossed, known_rows

TRAIN_ENTRIES, ROWS_PER_COLUMN = 2**24, 8  # the train rows of a sample reach both
MOST_GROUPS = 2000
FEWEST_SOURCES = 100  # or pieces of them, in a sample that fits or chooses


def sample_sizes(width: int) -> tuple[int, int, int]:
    """The train, validation and test rows of a sample. Attackers would use no more than these."""
    train = max(MOST_ROWS, TRAIN_ENTRIES // width, ROWS_PER_COLUMN * width)
    return train, MOST_ROWS // 2, MOST_ROWS


def sampled(data: Dataset, seed: int) -> Dataset:
    """The data set in memory. If it has a `stream`, that is only a sample of each split.

    The largest groups are thinned first, as for the attackers, and weights restore their shares.
    The weights have a mean of 1, since whatever counts rows by them has only these to count.
    """
    if data.stream is None:
        return data
    groups, units = _groups(data), data.inseparable()
    sizes = sample_sizes(data.width)
    if TRAIN not in data.split:  # the test rows then serve the task's classifiers too
        sizes = 0, sizes[1], sum(sizes)
    stands_for = np.zeros(len(groups))
    for code, most in enumerate(sizes):
        rows = np.flatnonzero(data.split == code)
        owners = None if units is None or len(rows) <= most else units[rows]
        if owners is not None and code != TEST:
            owners = _in_pieces(owners, max(most // FEWEST_SOURCES, 1), seed)
        chosen, counts = at_most(groups[rows], most, seed, owners)
        stands_for[rows[chosen]] = counts
    # A held-out row is not new if the eraser saw its source or a copy, and the sample must show it.
    for alike in (data.source, row_identities(data.features)):
        if alike is not None:
            seen = _seen_before(alike, data.split, np.flatnonzero(stands_for))
            stands_for[seen] = np.maximum(stands_for[seen], 1)
    sample, stands_for = data.take(stands_for > 0), stands_for[stands_for > 0]
    if len(stands_for) < len(groups):
        parts = np.unique(sample.split, return_inverse=True)[1]
        weights = stands_for / (np.bincount(parts, stands_for) / np.bincount(parts))[parts]
        weights *= 1 if sample.weights is None else sample.weights
        listed = ", ".join(f"{own:,} {name}" for name, own in sample.counts().items() if own)
        sample = sample.replace(weights=weights.astype(data.stream.dtype)).with_notes(
            f"The features are large, so the figures are from a sample of the rows ({listed}). It "
            "keeps rare groups, and is weighted to stand for all rows."
        )
    return sample.replace(features=np.asarray(sample.stream), stream=None).with_carriers()


def _groups(data: Dataset) -> Int[np.ndarray, "n"]:
    """The combinations of classes, of as many labels as leave each a fair number of rows."""
    first, *others = (
        class_codes(own) if own.classes else known_rows(own)
        for own in (*data.concepts.values(), data.given, data.task)
        if own is not None
    )
    groups = first.astype(int)
    for codes in others:
        finer = crossed(groups, codes)
        groups = finer if finer.max() < MOST_GROUPS else groups
    return groups


def _in_pieces(units: Int[np.ndarray, "n"], size: int, seed: int) -> Int[np.ndarray, "n"]:
    """The units, with larger ones dealt into pieces of about `size`, lest a few fill the sample."""
    pieces = np.ceil(np.bincount(units) / size).astype(int)
    return crossed(units, np.random.default_rng(seed).integers(pieces[units]))


def _seen_before(
    alike: np.ndarray, split: Int[np.ndarray, "n"], rows: Int[np.ndarray, "m"]
) -> Int[np.ndarray, "k"]:
    """For each of these rows that is `alike` to rows of an earlier split, one of those."""
    order = np.argsort(split, kind="stable")
    kinds, first = np.unique(alike[order], return_index=True)
    earliest = order[first[np.searchsorted(kinds, alike[rows])]]
    return earliest[split[earliest] < split[rows]]
