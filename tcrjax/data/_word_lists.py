"""Columns that hold a list for each text: its words, or their labels."""

import ast
import json
from typing import Any

import numpy as np
import pyarrow as pa

from tcrjax.core import CellError

from ._cells import as_labels, as_numpy, is_text, plain_arrow
from ._table import Table


def word_lists(table: Table, name: str) -> list[list[Any]] | None:
    """The column's lists, also as CSV holds them; `None` if it is not a column of lists."""
    cells = plain_arrow(table.file_of[name].cells(name))
    if hasattr(cells.type, "value_type"):
        return [own or [] for own in cells.to_pylist()]
    if not is_text(cells) or not len(cells) or _parsed(cells[0].as_py()) is None:
        return None
    lists: list[Any] = [_parsed(text) for text in cells.to_pylist()]
    if None in lists:
        with table.locating(name):
            raise CellError(lists.index(None), "no list, as the first row has,")
    return lists


def _parsed(text: str | None) -> list[Any] | None:
    for read in (json.loads, ast.literal_eval) if (text or "").lstrip().startswith("[") else ():
        try:
            if isinstance(found := read(str(text).strip()), list):
                return found
        except (ValueError, SyntaxError, RecursionError):
            continue
    return None


def word_labels(table: Table, name: str, lists: list[list[Any]], kind: Any) -> list[np.ndarray]:
    """Each word's label as other label columns are read, and `None` where it has none."""
    ends = np.cumsum([len(own) for own in lists])
    flat = [label for own in lists for label in own]
    with table.locating(name):
        try:
            labels = as_labels(as_numpy(pa.array(flat)), name, kind, skip=True)
        except CellError as error:
            error.row = int(ends.searchsorted(error.row, "right")) if error.row >= 0 else -1
            raise
        except (pa.ArrowException, TypeError) as error:
            raise CellError(
                -1, "labels of several types", "Give all text or all numbers."
            ) from error
    return np.split(labels.decoded(), ends[:-1])
