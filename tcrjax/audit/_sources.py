"""Which rows come from the same source, such as one video, patient or author."""

from typing import Any

import numpy as np
from jaxtyping import Int

from tcrjax.numerics import as_array, first_row, is_traced, spread_over


def source_codes(groups: Any, rows: tuple[int, ...]) -> Int[np.ndarray, "n"]:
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
                raise ValueError(f"`groups` is missing in {first_row(missing)}. Name its source.")
        array = np.unique(array, return_inverse=True)[1].astype(np.int32)
    array = spread_over(array, rows, "groups").reshape(-1)
    if is_traced(array):
        return array.__array_namespace__().searchsorted(array.sort(), array)
    return array
