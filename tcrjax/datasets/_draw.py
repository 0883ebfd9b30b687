"""Draw train, validation and test rows for a file that names none."""

from collections.abc import Sequence

import numpy as np

from tcrjax.core import with_copies

SHARES = (0.6, 0.2, 0.2)
LARGEST_UNIT = 0.1  # of the rows


def split_units(
    source: np.ndarray | None, features: np.ndarray, labels: Sequence[np.ndarray]
) -> np.ndarray | None:
    """What a drawn split keeps together: sources and copies, unless those leave nothing to draw."""
    units = with_copies(source, features, labels)
    return units if np.bincount(units).max() <= max(LARGEST_UNIT * len(units), 2) else source


def draw_split(
    strata: Sequence[np.ndarray],
    count: int,
    seed: int,
    source: np.ndarray | None = None,
    shares: Sequence[float] = SHARES,
) -> np.ndarray:
    """A split code for each row, with every combination of `strata` divided by `shares`.

    Rows of one `source` stay together, and count for the combination of their first row.
    """
    _, first, unit_of, sizes = np.unique(
        np.arange(count) if source is None else source,
        return_index=True,
        return_inverse=True,
        return_counts=True,
    )
    codes = [np.unique(labels, return_inverse=True)[1][first] for labels in strata]
    stratum = np.unique([np.zeros_like(first), *codes], axis=1, return_inverse=True)[1]
    # Each unit, in random order within its stratum, goes to the split furthest below its share.
    wanted, place = np.asarray(shares), np.zeros(len(first), int)
    filled = np.zeros((stratum.max() + 1, len(wanted)))
    for unit in np.random.default_rng(seed).permutation(len(first)):
        own = filled[stratum[unit]]
        place[unit] = (wanted * (own.sum() + sizes[unit]) - own).argmax()
        own[place[unit]] += sizes[unit]
    return place[unit_of]
