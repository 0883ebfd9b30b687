"""Which rows belong together: those of one source, such as a video or an author, and copies."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy
from jaxtyping import Float, Int, UInt64

from ._compile import is_traced
from ._inputs import as_array, first_row, spread_over

HASHED_AT_ONCE = 2**18  # values
FEW_COPIES = 10


def source_codes(groups: Any, rows: tuple[int, ...], name: str = "groups") -> Int[np.ndarray, "n"]:
    """A number below the row count for each row's source. By default, its first index.

    The tokens of one sequence are thus one source.
    """
    array = np.arange(rows[0]) if groups is None else as_array(groups)
    if not is_traced(array):
        array = np.asarray(array)
        if array.dtype.kind in "Of":
            array = array.astype(str)
            missing = np.isin(array, ("None", "nan", "<NA>"))
            if missing.any():
                raise ValueError(f"`{name}` is missing in {first_row(missing)}. Name its source.")
        array = np.unique(array, return_inverse=True)[1].astype(np.int32)
    array = spread_over(array, rows, name).reshape(-1)
    if is_traced(array):
        return array.__array_namespace__().searchsorted(array.sort(), array)
    return array


def row_identities(table: Float[Any, "n d"]) -> UInt64[np.ndarray, "n"]:
    """A hash of each row, which is equal for rows that are equal in float32."""
    width = table.shape[1]
    mixers = np.random.default_rng(0).integers(2**63, size=width, dtype=np.uint64) * 2 + 1
    hashes, size = np.empty(len(table), np.uint64), max(HASHED_AT_ONCE // max(width, 1), 1)
    for start in range(0, len(table), size):
        rows = np.asarray(table[start : start + size], np.float32) + 0  # which makes -0 into 0
        hashes[start : start + size] = rows.view(np.uint32) @ mixers
    return hashes


def equal_rows(features: Float[Any, "n d"], labels: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
    """The first row of each kind, each row's kind, the kinds' sizes, and whose `labels` agree."""
    _, first, kind, sizes = np.unique(
        row_identities(features), return_index=True, return_inverse=True, return_counts=True
    )
    marks = row_identities(np.column_stack([np.zeros(len(features)), *labels]))
    return first, kind, sizes, np.bincount(kind, marks != marks[first][kind]) == 0


def with_copies(
    sources: Int[np.ndarray, "n"] | None,
    features: Float[Any, "n d"],
    labels: Sequence[np.ndarray],
) -> Int[np.ndarray, "n"]:
    """The sources, joined wherever they share a copy of a row. `None` is a source for each row.

    Many equal rows that disagree on `labels` are not copies, but a cell of a coarse table. A few
    are kept together in any case: parted, they would teach an attacker the wrong answer.
    """
    count = len(features)
    sources = np.arange(count) if sources is None else np.unique(sources, return_inverse=True)[1]
    first, kind, sizes, agrees = equal_rows(features, labels)
    if len(first) == count:
        return sources
    copies = np.flatnonzero((agrees | (sizes < FEW_COPIES))[kind])
    links = np.ones(len(copies)), (sources[copies], sources[first[kind[copies]]])
    graph = scipy.sparse.coo_array(links, shape=(sources.max() + 1,) * 2)
    return scipy.sparse.csgraph.connected_components(graph, directed=False)[1][sources]
