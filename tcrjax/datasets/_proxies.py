"""Which of a table's columns go with a concept, each taken alone."""

import numpy as np
import scipy
from jaxtyping import Float, Int

from tcrjax.frames import Column, Encoding

BINS, MOST_ROWS = 10, 20_000
LEAST_SHARE, FALSE_ALARMS = 0.01, 0.01  # the latter is the chance of naming any column by luck


def proxy_shares(
    encoding: Encoding,
    features: Float[np.ndarray, "n d"],
    concept: Float[np.ndarray, "n m"],
    within: Int[np.ndarray, "n"],
    weights: Float[np.ndarray, "n"],
) -> dict[str, float]:
    """For each column that beats chance, the share of the concept's variance that it explains.

    The share is an adjusted R², beyond the classes `within`. The largest comes first.
    """
    total, classes = _unexplained(concept, within, weights)
    found = {}
    for column, block in encoding.blocks(features):
        if column.size > 1:
            continue
        levels = _levels(column, block)
        left, cells = _unexplained(concept, within * (levels.max() + 1) + levels, weights)
        gained, free = cells - classes, len(concept) - cells
        if min(gained, free, total) <= 0:
            continue
        share = 1 - (left / free) / (total / (len(concept) - classes))
        ratio = (total - left) / gained / max(left / free, 1e-300)
        chance = scipy.special.fdtrc(gained, free, max(ratio, 0))
        if share >= LEAST_SHARE and chance * len(encoding.columns) < FALSE_ALARMS:
            found[column.name] = float(share)
    return dict(sorted(found.items(), key=lambda item: -item[1]))


def _levels(column: Column, block: np.ndarray) -> Int[np.ndarray, "n"]:
    """Categories, or bins of numbers, which also show a concept that changes only their spread."""
    if column.categories is not None:
        return (block @ np.arange(1, block.shape[1] + 1)).astype(int)
    edges = np.quantile(block[:, 0], np.linspace(0, 1, BINS + 1)[1:-1])
    # A value that many rows share, such as 0, gets a bin of its own.
    levels = np.searchsorted(edges, block[:, 0]) + np.searchsorted(edges, block[:, 0], "right")
    return np.where(block[:, 1:].any(axis=1), 2 * BINS, levels)


def _unexplained(concept: np.ndarray, cells: np.ndarray, weights: np.ndarray) -> tuple[float, int]:
    """The sum of squares about each cell's mean, and the number of cells."""
    cells = np.unique(cells, return_inverse=True)[1]
    members = scipy.sparse.csr_array((weights, (cells, np.arange(len(cells)))))
    means = members @ concept / members.sum(axis=1)[:, None]
    return float(weights @ ((concept - means[cells]) ** 2).sum(axis=1)), len(means)
