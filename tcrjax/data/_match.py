"""Pair the rows of two files: by a key, or by position if nothing in them speaks against it."""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from shlex import quote
from typing import Any

import numpy as np
import pyarrow as pa

from tcrjax.core import CellError, folded, is_gap, shown, unfloated

from ._cells import Cells, as_numpy, holds_vectors, label_values, plain_arrow
from ._names import ROW_INDEX
from ._stored import Batch, Stored
from ._table import Table

# The search for keys that nobody named stays small beside the job.
SAMPLED_ROWS, MOST_COLUMNS, LONGEST_KEY = 200, 20, 200
FEWEST_KEYS = 20
FORMULA_GUARD = re.compile(r"^'(?=[=+\-@])")  # written before text that a spreadsheet would run


class Reordered(Stored):
    """Another file's columns, with its row `rows[i]` as row i. Row -1 has empty cells."""

    def __init__(self, source: Stored, rows: np.ndarray, length: int) -> None:
        super().__init__(source.origin, list(source))
        self.source, self.rows, self.length = source, rows, length

    def cells(self, name: str) -> Cells:
        cells = self.source.cells(name)
        if self.source.count(name) != self.length:
            return cells  # no column, so its length is refused if it is used
        if isinstance(cells, np.ndarray) and (self.rows >= 0).all():
            return cells[self.rows]
        return plain_arrow(cells).take(pa.array(self.rows, mask=self.rows < 0))

    def count(self, name: str) -> int:
        count = self.source.count(name)
        return len(self.rows) if count == self.length else count

    def batches(self, names: Sequence[str], size: int) -> Iterator[Batch]:
        """Rows in another order are read whole."""
        in_order = np.array_equal(self.rows, np.arange(self.length))
        return self.source.batches(names, size) if in_order else super().batches(names, size)

    def fetch(self, names: Sequence[str]) -> None:
        self.source.fetch(names)

    def types(self, names: Sequence[str]) -> dict[str, Any]:
        return self.source.types(names)

    def place(self, row: int) -> str:
        return self.source.place(int(self.rows[row]))


def joined(table: Table, on: str, skip: bool | None = None) -> Table:
    """The table with its label files matched to it by a key.

    The key is the first file's that has it, so an array may be followed by a file of its keys.
    """
    files = [dataclasses.replace(table, label_files=()), *table.label_files]
    first = next((at for at, own in enumerate(files) if own.find(on)), 0)
    # Else the one file with the key would be paired by position, and seem to have been matched.
    keyed = files[first if first < len(files) - 1 else 0]
    key = keyed.require(on, "--on")
    keyed = dataclasses.replace(keyed, key=key)
    later = (matched(keyed, other, skip) for other in files[first + 1 :])
    return dataclasses.replace(table, label_files=(*files[1 : first + 1], *later), key=key)


def matched(table: Table, other: Table, skip: bool | None = None) -> Table:
    """`other`, with a row for each of `table`'s by its key. With `skip` some may be empty."""
    assert table.key is not None
    name = other.require(table.key, "--on")
    wanted, found = _keys(table, table.key), _keys(other, name)
    places: dict[str, int] = {}
    for row, key in enumerate(found):
        if places.setdefault(key, row) != row:
            with other.locating(name):
                raise CellError(row, f"{shown(key)} again", "A key must name one row.")
    rows = np.array([places.get(key, -1) for key in wanted], int)
    if (lacking := rows < 0).all() or (lacking.any() and not skip):
        mend = "Add them."
        if skip is not None and not lacking.all():
            mend += " If they are only labels, leave those rows out with --missing skip."
        raise ValueError(
            f"{other.origin} has no row whose {name!r} is {shown(wanted[lacking.argmax()])}, and "
            f"lacks {lacking.sum()} of the {len(rows)} keys of {table.origin}. {mend}"
        )
    return Table(other.origin, Reordered(other.stored, rows, len(found)))


def _keys(table: Table, name: str) -> list[str]:
    values = table.column(name)
    with table.locating(name):
        if values.ndim > 1:
            raise CellError(0, f"shape {values.shape[1:]}", "Give one key per row.")
        keys = [unfloated(FORMULA_GUARD.sub("", str(key).strip())) for key in values.tolist()]
        if blank := [row for row, key in enumerate(keys) if key in ("", "nan")]:
            raise CellError(blank[0], "no key")
    return keys


def check_order(table: Table, features: Collection[str]) -> None:
    """Refuse two files that disagree in a column that both have, since their rows do not match."""
    for one, other in itertools.combinations([table, *table.label_files], 2):
        own = {_identity(name): name for name in one.columns if name not in features}
        if not table.key and own.keys().isdisjoint(map(_identity, other.columns)):
            _check_unshared_keys(one, other, features)
        for other_name in other.columns:
            name = own.get(_identity(other_name))
            # Rows that were matched by a key have kept their old numbers.
            if name is None or other_name in features or (table.key and not _identity(name)):
                continue
            here = one.column(name)
            table.check_count(other_name, len(here), other.stored)
            there = other.column(other_name)
            if here.ndim == there.ndim == 1 and (differs := _differs(here, there)).any():
                row = int(differs.argmax())
                mend = "" if table.key else "Rows are matched by position: sort both files alike. "
                if mend and len(np.unique(there)) == len(there) and name == other_name:
                    mend += f"To match them by that column, add --on {quote(name)}. "
                raise ValueError(
                    f"{other.origin}: column {other_name!r} has {shown(there[row])} in "
                    f"{other.stored.place(row)}, where {one.origin} has {shown(here[row])}. "
                    f"{mend}If the columns only share a name, rename one."
                )


def _check_unshared_keys(one: Table, other: Table, features: Collection[str]) -> None:
    """Refuse files whose differently named keys hold the same values in different orders."""
    theirs = _possible_keys(other, features)
    ours = _possible_keys(one, features) if theirs else {}
    for (name, here), (other_name, there) in itertools.product(ours.items(), theirs.items()):
        if here != there and len(here) == len(there) and set(here) == set(there):
            raise ValueError(
                f"Rows are matched by position, but {name} in {one.origin} and {other_name} in "
                f"{other.origin} hold the same values in different orders. If those identify the "
                "rows, save both as columns of one name, and give it to --on. If position is "
                "right, give both files a column of one name with the row's number."
            )


def _possible_keys(table: Table, features: Collection[str]) -> dict[str, list[str]]:
    """The columns whose every value is different, by what a message calls them."""
    found, numbers = {}, table.stored.row_numbers
    if numbers is not None and len(numbers) >= FEWEST_KEYS:
        found["pandas' index"] = list(map(str, numbers))
    for name in [own for own in table.columns if own not in features][:MOST_COLUMNS]:
        with contextlib.suppress(ValueError, StopIteration):  # an unused column stops nothing
            cells = next(table.stored.batches([name], SAMPLED_ROWS))[name]
            first = [] if holds_vectors(cells) else list(map(str, as_numpy(cells).tolist()))
            distinct = FEWEST_KEYS <= len(set(first)) == len(first)
            if distinct and max(map(len, first)) <= LONGEST_KEY:
                title = f"column {name!r}" if _identity(name) else "pandas' index"
                found[title] = _keys(table, name)
    return found


def _identity(name: str) -> str:
    """Empty for pandas' index, which each format names in its own way."""
    return "" if ROW_INDEX.fullmatch(folded(name)) else folded(name)


def _differs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    (a, a_missing), (b, b_missing) = (
        label_values(values, "", "classes") for values in (first, second)
    )
    if "U" in (a.dtype.kind, b.dtype.kind):
        # `apply` writes an apostrophe before text that a spreadsheet would run.
        a, b = (np.strings.lstrip(np.strings.lower(own.astype(str)), "'") for own in (a, b))
        same = a == b
        same[~same] = [is_gap(x) or is_gap(y) for x, y in zip(a[~same], b[~same], strict=True)]
    elif a.dtype.kind == b.dtype.kind == "f":
        same = a.astype(np.float32) == b.astype(np.float32)
    else:
        same = a == b
    return ~(same | a_missing | b_missing)
