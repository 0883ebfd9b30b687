"""How a table's named columns become features, at the fit and ever after."""

import collections
import contextlib
import dataclasses
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from tcrjax.core import CellError, few, folded

from ._column import Column, holds_text, learn_column

Cells = Mapping[str, np.ndarray]
# From a column's name to a context that says where a `CellError` is.
ErrorContext = Callable[[str], contextlib.AbstractContextManager[None]]


@dataclasses.dataclass(frozen=True, repr=False)
class Encoding:
    """The columns that an eraser was fitted on, as `eraser.encoding`. Call it on a data frame.

    It gives the unedited features: numbers as they are, and a 0/1 column for each category.

    >>> import pandas as pd
    >>> table = pd.DataFrame({"age": features[:, 0], "job": np.array(["cook", "vet"])[task]})
    >>> encoding = tcr.erasers.leace(table, concept).encoding
    >>> encoding.inputs, encoding.outputs, encoding(table).shape
    (['age', 'job'], ['age', 'job=cook', 'job=vet'], (200, 3))
    """

    columns: tuple[Column, ...]

    @property
    def inputs(self) -> list[str]:
        """The names of the table's columns."""
        return [column.name for column in self.columns]

    @property
    def outputs(self) -> list[str]:
        """The names of the features, and of the output of an eraser that keeps their width."""
        return [name for column in self.columns for name in column.outputs]

    @property
    def has_text(self) -> bool:
        """Whether the table held more than plain numbers."""
        return any(own.categories is not None or own.fill is not None for own in self.columns)

    def __repr__(self) -> str:
        return f"Encoding of {few(self.inputs)} as {len(self.outputs)} features"

    def __call__(self, frame: Any) -> Float[np.ndarray, "n d"]:
        if not is_frame(frame):
            raise ValueError(f"An encoding takes a data frame with the columns {few(self.inputs)}.")
        own = _labels_of(frame, self.inputs)
        found = self.among(list(own))
        if not len(frame):
            raise ValueError("`features` has no rows.")
        if not self.has_text:
            # Only pandas is quick here.
            whole = found == _names_of(frame) or not hasattr(frame, "loc")
            numbers = _numbers_of(frame if whole else frame[[own[name] for name in found]])
            if numbers is not None:
                return numbers
        cells = {
            new: np.asarray(frame[own[old]]) for new, old in zip(self.inputs, found, strict=True)
        }
        return self.encode(cells, _in_frame)

    def among(self, names: Sequence[str], origin: str = "`features`") -> list[str]:
        """Which of a table's columns is each of the inputs. Mere numbering matches any names."""
        inputs, exact = self.inputs, set(names)
        spellings: dict[str, list[str]] = {}
        for name in names:
            spellings.setdefault(folded(name), []).append(name)
        found = [[name] if name in exact else spellings.get(folded(name), []) for name in inputs]
        if all(len(own) == 1 for own in found) and len({own[0] for own in found}) == len(found):
            return [own[0] for own in found]
        nameless = _is_numbering(names) or _is_numbering(inputs)
        if nameless and len(names) == len(inputs) and not any(found):
            return list(names)
        lacking = [name for name, own in zip(inputs, found, strict=True) if len(own) != 1]
        raise ValueError(
            f"{origin} lacks the columns {few(lacking or inputs)}, which the fit had. It has "
            f"{few(names)}. Columns are matched by name: add or rename them."
        )

    def encode(self, cells: Cells, in_column: ErrorContext) -> Float[np.ndarray, "n d"]:
        """The features of the inputs' cells."""
        blocks = []
        for column in self.columns:
            with in_column(column.name):
                blocks.append(column.encode(cells[column.name]))
        return np.hstack(blocks)

    def blocks(self, rows: np.ndarray) -> Iterator[tuple[Column, np.ndarray]]:
        """Each column with its part of the encoded rows."""
        ends = np.cumsum([len(column.outputs) for column in self.columns])
        return zip(self.columns, np.split(rows, ends[:-1], axis=1), strict=True)

    def narrowed(self, rows: np.ndarray, used: Bool[np.ndarray, "n"]) -> tuple["Encoding", Any]:
        """The encoding that the `used` rows alone would have given, and all `rows` in it."""
        columns, blocks = zip(*(c.narrowed(own, used) for c, own in self.blocks(rows)), strict=True)
        return Encoding(columns), np.hstack(blocks, dtype=rows.dtype)

    def notes(self) -> list[str]:
        """What was decided of text and of empty cells."""
        texts = {own.name: own.categories for own in self.columns if own.categories is not None}
        counts = ", ".join(f"{name} ({len(own)})" for name, own in texts.items())
        lines = []
        if texts:
            lines.append(f"Text became a 0/1 column for each category: {counts}.")
        if gaps := [name for name, own in texts.items() if "" in own]:
            lines.append(f"An empty cell is a category of its own in {few(gaps)}.")
        if marked := [column.name for column in self.columns if column.marked]:
            lines.append(
                f"Empty cells in {few(marked)} took the column's median, and a 0/1 column marks "
                "them."
            )
        return lines


def learn_encoding(
    cells: Cells, classes: Collection[str], fills: bool
) -> tuple[Encoding, dict[str, CellError]]:
    """The encoding of the columns that can be features, and what is wrong with each other one.

    Gaps are filled if it `fills` or has text. In an embedding, a NaN is a fault.
    """
    fills = fills or bool(classes) or any(map(holds_text, cells.values()))
    columns, faults = [], {}
    for name, own in cells.items():
        try:
            columns.append(learn_column(name, own, fills, name in classes))
        except CellError as error:
            faults[name] = error
    return Encoding(tuple(columns)), faults


def is_frame(value: Any) -> bool:
    """Whether it is a table of pandas, Polars or Arrow."""
    return hasattr(value, "columns") and hasattr(value, "shape")


def from_frame(frame: Any, encoding: Encoding | None = None) -> tuple[Any, Encoding | None]:
    """The features of a data frame and their encoding, which is learnt unless it is given.

    With an encoding, a Series is one row of such a frame. Anything else is returned as it is.
    """
    if encoding is not None and _is_one_row(frame):
        return encoding(frame.to_frame().T.infer_objects())[0], encoding
    if not is_frame(frame) or 0 in frame.shape:
        return frame, encoding
    if encoding is not None:
        return encoding(frame), encoding
    if (numbers := _numbers_of(frame)) is not None:
        names = _names_of(frame)
        unique = len(set(names)) == len(names)  # or else they identify nothing
        return numbers, Encoding(tuple(map(Column, names))) if unique else None
    series = {name: frame[label] for name, label in _labels_of(frame, _names_of(frame)).items()}
    cells = {name: np.asarray(own) for name, own in series.items()}
    declared = [name for name, own in series.items() if getattr(own, "dtype", "") == "category"]
    encoding, faults = learn_encoding(cells, declared, fills=False)
    if faults:
        raise ValueError(
            f"`features`: {' '.join(_message(*pair) for pair in faults.items())} Leave such "
            f"columns out with `.drop(columns={list(faults)})`. If one holds categories, use "
            "`.astype('category')`."
        )
    return encoding.encode(cells, _in_frame), encoding


def _is_one_row(value: Any) -> bool:
    """Whether it is a Series of single values, as from `frame.iloc[0]`, and not one of vectors."""
    return hasattr(value, "iloc") and value.ndim == 1 and not all(map(np.ndim, value))


def _names_of(frame: Any) -> list[str]:
    return list(map(str, getattr(frame, "column_names", frame.columns)))


def _labels_of(frame: Any, used: Collection[str]) -> dict[str, Any]:
    """The frame's own label for each column, by its name as text."""
    counts, wanted = collections.Counter(_names_of(frame)), set(map(folded, used))
    if twice := [name for name, count in counts.items() if count > 1 and folded(name) in wanted]:
        raise ValueError(
            f"`features` has several columns named {few(twice)}. Rename them, or keep the first "
            "of each with `frame.loc[:, ~frame.columns.duplicated()]`."
        )
    return {str(label): label for label in getattr(frame, "column_names", frame.columns)}


def _numbers_of(frame: Any) -> np.ndarray | None:
    """A frame of numbers alone as one array, in their own type."""
    kinds = {getattr(dtype, "kind", "O") for dtype in getattr(frame, "dtypes", [None])}
    array = np.ascontiguousarray(frame) if kinds <= set("biuf") else None
    return None if array is None or array.dtype == object else array


def _is_numbering(names: Sequence[str]) -> bool:
    """Whether these are the names that columns get when nobody names them."""
    return all(re.fullmatch(f"(features_)?{index}", name) for index, name in enumerate(names))


@contextlib.contextmanager
def _in_frame(name: str) -> Iterator[None]:
    try:
        yield
    except CellError as error:
        raise ValueError(f"`features`: {_message(name, error)}") from error


def _message(name: str, error: CellError) -> str:
    place = f" in row {error.row}" if error.row >= 0 else ""
    return f"Column {name!r} has {error.found}{place}. {error.mend}".strip()
