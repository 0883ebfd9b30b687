"""A user's file as named columns, and the features and labels in it."""

import contextlib
import dataclasses
import difflib
import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from shlex import quote
from typing import Any

import numpy as np

from tcrjax.core import CellError, Kind, Labels, as_numbers, folded, origin_of
from tcrjax.frames import Encoding

from ._cells import (
    as_labels,
    as_matrix,
    as_numpy,
    as_texts,
    as_values,
    check_gaps,
    holds_vectors,
    label_values,
)
from ._names import family_pattern, listed, matching
from ._stored import Batch, InMemory, Stored

BATCH_VALUES = 2**22
BATCH_ROWS = 2**13  # an eraser may be far wider inside than its input
FEWEST_FOR_EMBEDDING = 4  # numbered columns


@dataclasses.dataclass(frozen=True)
class Table:
    """Columns by name. `origin` names the file in messages, and `label_files` add columns.

    `key` is the column by which their rows were matched, if any. `takes_labels` is whether the
    command has --labels.
    """

    origin: str
    columns: Mapping[str, np.ndarray]
    label_files: tuple["Table", ...] = ()
    key: str | None = None
    takes_labels: bool = True

    @functools.cached_property
    def stored(self) -> Stored:
        own = self.columns
        return own if isinstance(own, Stored) else InMemory(self.origin, own)

    @functools.cached_property
    def file_of(self) -> dict[str, Stored]:
        """Every column's name, with its file. Of two with one name, the earlier file's counts."""
        file_of = dict.fromkeys(self.columns, self.stored)
        for other in self.label_files:
            taken = set(map(folded, file_of))
            file_of |= {name: other.stored for name in other.columns if folded(name) not in taken}
        return file_of

    def find(self, name: str) -> str | None:
        """The column of that name, or else the only one that differs in case or padding."""
        if name in self.file_of:
            return name
        close = [own for own in self.file_of if folded(own) == folded(name)]
        if len(close) > 1:
            raise ValueError(f"{self.origin}: {name!r} could be any of {close}. Name one exactly.")
        if close:
            return close[0]
        # Without a header, `column_N` also names a column of numbers alone.
        place = re.fullmatch(r"column_(\d+)", folded(name))
        if place and self.stored.headerless and int(place[1]) < len(self.stored):
            return list(self.stored)[int(place[1])]
        return None

    def require(self, name: str, option: str, among: Sequence[str] | None = None) -> str:
        """The column of that name, or a message that offers those that would suit the option."""
        if (found := self.find(name)) is not None:
            return found
        for file in (self.stored, *(other.stored for other in self.label_files)):
            if duplicates := file.duplicates.get(folded(name)):
                raise ValueError(
                    f"{file.origin} has several columns named {name!r}, whose cells differ. They "
                    f"are read as {listed(duplicates)}. For {option}, name one of those."
                )
        names = matching(self.file_of, "*") if among is None else list(among)
        names, mend = self._offers(option, names)
        close = difflib.get_close_matches(folded(name), {folded(own): 0 for own in names}, 1, 0.75)
        hint = f"Did you mean {self.find(close[0])!r}? " if close else ""
        lack = "has"
        if not self.label_files and (self.stored.nameless or self.stored.headerless):
            lack = "is one array, with" if self.stored.nameless else "has no header, so"
        raise ValueError(f"{self.origin} {lack} no column {name!r}. {hint}{mend}".strip())

    def _offers(self, option: str, names: list[str]) -> tuple[list[str], str]:
        """Those of these columns that would suit an option, and the advice to give."""
        vectors, pattern = self.vectors(names), self.family(names)
        if option.endswith("features") and (vectors or pattern):
            offers = [*vectors, *filter(None, [pattern])][:3]
            examples = " or ".join(f"{option} {quote(own)}" for own in offers)
            rest = "" if vectors else f" For every column that is no label, use {option} '*'."
            return names, f"Name the features, as in {examples}.{rest}"
        numbered = matching(names, pattern) if pattern else []
        embedding = {*vectors, *(numbered if len(numbered) >= FEWEST_FOR_EMBEDDING else ())}
        names = names if option == "--drop" else [own for own in names if own not in embedding]
        if names:
            mend = f"For {option}, name one of: {listed(names)}."
            if self.takes_labels and self.stored.headerless and not self.label_files:
                mend += " Labels in another file need --labels FILE."
        elif not self.takes_labels:
            mend = "Save that column in the file."
        elif option == "--features":
            mend = "It holds only labels. Name the file of features, and this one with --labels."
        elif option == "--on":
            mend = "Name a file of its rows' keys as the first --labels FILE, or save them with it."
        else:
            mend = "Add the file that holds the labels with --labels FILE."
        return names, mend

    def split_list(self, text: str) -> list[str]:
        """The names or patterns in a list with commas. A column's own name may hold a comma."""
        parts = [text] if self.find(text) else map(str.strip, text.split(","))
        return list(filter(None, parts))

    def family(self, names: Sequence[str]) -> str | None:
        """A pattern for those of these columns that are numbered as an embedding's are."""
        return None if self.stored.headerless else family_pattern(names)

    def vectors(self, names: Sequence[str]) -> list[str]:
        """Those of these columns whose cells hold several values."""
        found = []
        for file, own in self._by_file(names):
            # A damaged column is reported if it is used, and not here.
            with contextlib.suppress(ValueError, StopIteration):
                row = file.first_row(own)
                found += [name for name in own if holds_vectors(row[name])]
        return found

    def shape(self, names: Sequence[str], encoding: Encoding | None = None) -> tuple[int, int]:
        """The rows and the width of these features, without reading them. The rows may be rough."""
        count = self.file_of[names[0]].rough_count(names[0])
        if not count:
            raise ValueError(f"{self.origin} has no rows.")
        if encoding and encoding.has_text:
            return count, len(encoding.outputs)
        width = 0
        for file, own in self._by_file(names):
            width += sum(self._matrix(*pair, 0).shape[1] for pair in file.first_row(own).items())
        return count, width

    def count(self, name: str) -> int:
        return self.file_of[name].count(name)

    def batches(self, names: Sequence[str], size: int) -> Iterator[Batch]:
        """The cells of the named columns, `size` rows at a time."""
        groups = self._by_file(names)
        if len(groups) > 1 or groups[0][0].ragged:
            for name in names:
                self.check_count(name, self.count(names[0]))
        for parts in zip(*(file.batches(own, size) for file, own in groups), strict=True):
            yield {name: cells for part in parts for name, cells in part.items()}

    def feature_batches(
        self,
        names: Sequence[str],
        others: Sequence[str] = (),
        encoding: Encoding | None = None,
    ) -> Iterator[tuple[np.ndarray, Batch]]:
        """Checked features in float32 or wider, each batch with the cells of `others`.

        Text needs the `encoding` whose inputs these are.
        """
        size = min(max(BATCH_VALUES // self.shape(names, encoding)[1], 1), BATCH_ROWS)
        widths: dict[str, int] = {}
        for index, batch in enumerate(self.batches([*names, *others], size)):
            own, start = {name: batch.pop(name) for name in names}, index * size
            if encoding and encoding.has_text:
                yield self._encoded(own, start, encoding), batch
            else:
                blocks = [self._matrix(*pair, start, widths) for pair in own.items()]
                yield blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis=1), batch

    def features(self, names: Sequence[str], encoding: Encoding | None = None) -> np.ndarray:
        """The named columns side by side, in float32 unless that would blur one."""
        rows, start = np.empty(0), 0
        for block, _ in self.feature_batches(names, (), encoding):
            if not start:
                rows = np.empty((self.count(names[0]), block.shape[1]), block.dtype)
            rows[start : start + len(block)] = block
            start += len(block)
        return as_numbers(rows, "features", keep_wide=origin_of(rows) is not None)

    def values(self, batch: Batch, start: int = 0) -> dict[str, np.ndarray]:
        """A batch's cells as an `Encoding` reads them."""
        values = {}
        for name, cells in batch.items():
            with self.locating(name, start):
                values[name] = as_values(cells)
        return values

    def _encoded(self, batch: Batch, start: int, encoding: Encoding) -> np.ndarray:
        own, values = dict(zip(encoding.inputs, batch, strict=True)), self.values(batch, start)
        cells = {name: values[column] for name, column in own.items()}
        return encoding.encode(cells, lambda name: self.locating(own[name], start))

    def _matrix(
        self, name: str, cells: object, start: int, widths: dict[str, int] | None = None
    ) -> np.ndarray:
        with self.locating(name, start):
            matrix = as_matrix(cells)
            width = matrix.shape[1]
            if widths is not None and widths.setdefault(name, width) != width:
                raise CellError(0, f"{width} values, where earlier rows have {widths[name]},")
            return matrix

    def fetch(self, names: Sequence[str]) -> None:
        """Read these columns in one pass over each file, ahead of their use."""
        for file, own in self._by_file(names):
            file.fetch(own)

    def types(self, names: Sequence[str]) -> dict[str, object]:
        """The Arrow types of those of these columns that are numbers held as text."""
        found = (file.types(own) for file, own in self._by_file(names))
        return {name: kind for kinds in found for name, kind in kinds.items()}

    def column(self, name: str, count: int | None = None) -> np.ndarray:
        """A whole column, which must have `count` rows."""
        self.check_count(name, count)
        with self.locating(name):
            values = np.atleast_1d(as_numpy(self.file_of[name].cells(name)))
        return values[:, 0] if values.shape[1:] == (1,) else values

    def labels(self, name: str, count: int, kind: Kind | None = None, skip: Any = None) -> Labels:
        """A label column. Where `skip` is true, a missing label is masked and not refused."""
        with self.locating(name):
            return as_labels(self.column(name, count), name, kind, skip)

    def texts(
        self, name: str, size: int, others: Sequence[str] = ()
    ) -> Iterator[tuple[list[str], Batch]]:
        """A column of text without gaps, `size` rows at a time, with the cells of `others`."""
        for index, batch in enumerate(self.batches(list(dict.fromkeys([name, *others])), size)):
            with self.locating(name, index * size):
                texts = as_texts(batch[name])
            yield texts, {other: batch[other] for other in others}

    def keys(self, name: str, count: int, skip: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """A column that groups rows, such as a split or a source, and where it has no value."""
        raw = self.column(name, count)
        with self.locating(name):
            if raw.ndim > 1:
                raise CellError(0, f"shape {raw.shape[1:]}", "Give one value per row.")
            values, missing = label_values(raw, name, "classes")
            check_gaps(raw, missing, name, skip)
        return np.where(missing, values[missing.argmin()], values), missing

    @contextlib.contextmanager
    def locating(self, name: str, start: int = 0) -> Iterator[None]:
        """Name the file, the column and the row in a complaint about cells from `start` on."""
        try:
            yield
        except CellError as error:
            raise ValueError(self.complaint(name, error, start)) from error

    def complaint(self, name: str, error: CellError, start: int = 0, subject: str = "") -> str:
        file = self.file_of[name]
        place = f" in {file.place(start + error.row)}" if error.row >= 0 else ""
        return f"{subject or file.subject(name)} has {error.found}{place}. {error.mend}".strip()

    def _by_file(self, names: Sequence[str]) -> list[tuple[Stored, list[str]]]:
        runs = [list(run) for _, run in itertools.groupby(names, lambda n: id(self.file_of[n]))]
        return [(self.file_of[run[0]], run) for run in runs]

    def check_count(self, name: str, count: int | None, file: Stored | None = None) -> None:
        file = self.file_of[name] if file is None else file
        if count is not None and file.count(name) != count:
            raise ValueError(
                f"{file.subject(name)} has {file.count(name)} rows, but the features in "
                f"{self.origin} have {count}. Give it one entry per row."
            )
