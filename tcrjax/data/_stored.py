"""Columns that stay in their file until they are asked for, whole or in batches."""

import abc
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ._cells import Cells, as_numpy

Batch = dict[str, Cells]


class Stored(Mapping[str, np.ndarray]):
    """One subclass for each format. An unused column is never read, so it cannot get in the way."""

    ragged = True  # whether its columns can differ in length
    nameless = False  # whether it is one array, whose name is not the file's own
    headerless = False  # whether it is a text file whose columns are only numbered
    parts: Sequence[str] = ()  # the values of a `split` column that stands for its folders
    row_numbers: range | None = None  # pandas' index, if it was saved as a range and no column
    faults: tuple[type[Exception], ...] = ()  # what the format's library raises for a damaged file
    mend = "It is cut short, damaged or of another format than its name says. Save it again."

    def __init__(self, origin: Path | str, names: Sequence[str]) -> None:
        self.origin, self.names = origin, dict.fromkeys(names)
        # For each name that several unequal columns have, the names that they are read by.
        self.duplicates: dict[str, list[str]] = {}

    @abc.abstractmethod
    def cells(self, name: str) -> Cells:
        """A whole column."""

    def count(self, name: str) -> int:
        """The rows of a column."""
        return len(self.cells(name))

    def rough_count(self, name: str) -> int:
        """`count`, or an estimate if counting means reading the file."""
        return self.count(name)

    def row_reader(self, name: str) -> Callable[[slice], Cells]:
        """A function from a range of rows to their cells."""
        return self.cells(name).__getitem__

    def batches(self, names: Sequence[str], size: int) -> Iterator[Batch]:
        """The columns, `size` rows at a time. Only the last batch is shorter."""
        self.fetch(names)
        readers, count = {name: self.row_reader(name) for name in names}, self.count(names[0])
        for start in range(0, count, size):
            rows = slice(start, min(start + size, count))
            yield {name: read(rows) for name, read in readers.items()}

    def first_row(self, names: Sequence[str]) -> Batch:
        return next(self.batches(names, 1))

    def fetch(self, names: Sequence[str]) -> None:
        """Say that these columns will be needed whole, so that one pass can read them all."""

    def types(self, names: Sequence[str]) -> dict[str, Any]:
        """The Arrow types of those columns that a format without types holds as text."""
        return {}

    def subject(self, name: str) -> str:
        """A column as a message names it."""
        return str(self.origin) if self.nameless else f"{self.origin}: column {name!r}"

    def place(self, row: int) -> str:
        """A row as a message names it."""
        return f"row {row} (counting from 0)"

    @contextlib.contextmanager
    def reading(self, column: str | None = None) -> Iterator[None]:
        try:
            yield
        except self.faults as error:
            cause = " ".join(str(error).split())[:200].rstrip(".")
            subject = self.subject(column) if column else self.origin
            raise ValueError(f"{subject} cannot be read ({cause}). {self.mend}") from error

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self:
            raise KeyError(name)
        return as_numpy(self.cells(name))

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


class InMemory(Stored):
    def __init__(self, origin: str, columns: Mapping[str, np.ndarray]) -> None:
        super().__init__(origin, list(columns))
        self.columns = columns

    def cells(self, name: str) -> Cells:
        return np.atleast_1d(self.columns[name])
