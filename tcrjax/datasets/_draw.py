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
    stratum = np.zeros_like(first)
    for labels in strata:
        stratum = crossed(stratum, np.asarray(labels)[first])
    # Each unit, in random order within its stratum, goes to the split furthest below its share.
    # Lists are several times faster than arrays at this size.
    filled = [[0] * len(shares) for _ in range(stratum.max() + 1)]
    order, parts = np.random.default_rng(seed).permutation(len(first)), []
    for code, size in zip(stratum[order].tolist(), sizes[order].tolist(), strict=True):
        own, total = filled[code], sum(filled[code]) + size
        gaps = [share * total - own[part] for part, share in enumerate(shares)]
        parts.append(gaps.index(max(gaps)))
        own[parts[-1]] += size
    return np.array(parts)[np.argsort(order)][unit_of]


def crossed(codes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A code from 0 for each combination of a code and a label that occurs."""
    own = np.unique(labels, return_inverse=True)[1]
    return np.unique(codes * (own.max() + 1) + own, return_inverse=True)[1]
