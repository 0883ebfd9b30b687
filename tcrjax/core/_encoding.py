"""How a table's named columns become features, at the fit and ever after."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from ._column import Column, ColumnError, Tally, UnclearColumnError, holds_text, learn_column
from ._warn import warn
from ._words import CellError, folded, shown

MOST_LISTED = 8

Cells = Mapping[str, np.ndarray]
# From a column's name to a context that says where a `CellError` is.
Locating = Callable[[str], contextlib.AbstractContextManager[None]]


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
        own = _labels_of(frame)
        found = self.among(list(own))
        if not len(frame):
            raise ValueError("`features` has no rows.")
        if not self.has_text:
            whole = found == list(own) or not hasattr(frame, "loc")  # only pandas is quick here
            numbers = _numbers_of(frame if whole else frame[[own[name] for name in found]])
            if numbers is not None:
                return numbers
        cells = {
            new: np.asarray(frame[own[old]]) for new, old in zip(self.inputs, found, strict=True)
        }
        rows = self.encode(cells, _in_frame, tally := Tally())
        for message in self.surprises(tally):
            warn(message)
        return rows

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

    def encode(self, cells: Cells, locating: Locating, tally: Tally) -> Float[np.ndarray, "n d"]:
        """The features of the inputs' cells. What the fit never saw is counted in `tally`."""
        blocks = []
        for column in self.columns:
            with locating(column.name):
                blocks.append(column.encode(cells[column.name], tally))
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
        lines = [f"Text became a 0/1 column for each category: {counts}."] * bool(texts)
        if gaps := [name for name, own in texts.items() if "" in own]:
            lines.append(f"An empty cell is a category of its own in {few(gaps)}.")
        return lines + self._filled()

    def _filled(self) -> list[str]:
        names = [column.name for column in self.columns if column.marked]
        line = f"Empty cells in {few(names)} took the column's median, and a 0/1 column marks them."
        return [line] * bool(names)

    def surprises(self, tally: Tally) -> list[str]:
        """What became of cells unlike any of the fit."""
        lines = []
        for column in self.columns:
            own = {word: count for (name, word), count in tally.items() if name == column.name}
            start = f"Column {column.name!r} has, in {sum(own.values())} of its rows,"
            if own and column.categories is None:
                lines.append(
                    f"{start} an empty cell, which the fit never saw. Those took its median, "
                    f"{column.fill:g}."
                )
            elif own:
                words = few([shown(word) if word else "an empty cell" for word in own])
                lines.append(
                    f"{start} what the fit never saw: {words}. Those have 0 for every category."
                )
        return lines


def learn_encoding(cells: Cells, locating: Locating, classes: Collection[str] = ()) -> Encoding:
    """Gaps are filled only in a table with text: among numbers alone, a NaN is a fault."""
    fills = bool(classes) or any(map(holds_text, cells.values()))
    columns = []
    for name, own in cells.items():
        with locating(name):
            columns.append(learn_column(name, own, fills, name in classes))
    return Encoding(tuple(columns))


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
        names = list(map(str, getattr(frame, "column_names", frame.columns)))
        unique = len(set(names)) == len(names)  # or else they identify nothing
        return numbers, Encoding(tuple(map(Column, names))) if unique else None
    series = {name: frame[label] for name, label in _labels_of(frame).items()}
    cells = {name: np.asarray(own) for name, own in series.items()}
    declared = [name for name, own in series.items() if getattr(own, "dtype", "") == "category"]
    encoding = learn_encoding(cells, _in_frame, declared)
    for message in encoding._filled():
        warn(message)
    return encoding.encode(cells, _in_frame, Tally()), encoding


def few(names: Sequence[str]) -> str:
    more = len(names) - MOST_LISTED
    return ", ".join(names[:MOST_LISTED]) + f" and {more} more" * (more > 0)


def _is_one_row(value: Any) -> bool:
    """Whether it is a Series of single values, as from `frame.iloc[0]`, and not one of vectors."""
    return hasattr(value, "iloc") and value.ndim == 1 and not all(map(np.ndim, value))


def _labels_of(frame: Any) -> dict[str, Any]:
    """The frame's own label for each column, by its name as text."""
    labels = list(getattr(frame, "column_names", frame.columns))
    if len(named := {str(label): label for label in labels}) < len(labels):
        raise ValueError("`features` has several columns of one name. Rename them.")
    return named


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
        place = f" in row {error.row}" * (error.row >= 0)
        declare = " If it holds classes, use `.astype('category')`."
        raise ValueError(
            f"`features`: column {name!r} has {error.found}{place}. {error.mend}"
            + " Or drop the column." * isinstance(error, ColumnError)
            + declare * isinstance(error, UnclearColumnError)
        ) from error
