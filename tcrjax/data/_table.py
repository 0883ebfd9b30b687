"""A user's file as named columns, and the features and labels in it."""

import contextlib
import dataclasses
import functools
import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from tcrjax.core import CellError, Labels, folded, shown
from tcrjax.core._labels import Kind

from ._cells import as_matrix, as_numpy, as_texts
from ._label_cells import as_labels, check_gaps, tidy
from ._names import family, family_pattern, listed, matching, unnumbered
from ._stored import Batch, InMemory, Stored

BATCH_VALUES = 2**22
BATCH_ROWS = 2**13  # an eraser may be far wider inside than its input
IDENTIFIER = re.compile(r"(.*[\W_])?(id|idx|index|uid|row)")
FEWEST_FOR_IDENTIFIER = 20


@dataclasses.dataclass(frozen=True)
class Table:
    """Columns by name. `origin` names the file in messages, and `beside` are its label files."""

    origin: str
    columns: Mapping[str, np.ndarray]
    beside: tuple["Table", ...] = ()

    @functools.cached_property
    def stored(self) -> Stored:
        own = self.columns
        return own if isinstance(own, Stored) else InMemory(self.origin, own)

    @functools.cached_property
    def homes(self) -> dict[str, Stored]:
        """Where each column is. Of two with one name, the earlier file's counts."""
        homes = dict.fromkeys(self.columns, self.stored)
        for other in self.beside:
            taken = set(map(folded, homes))
            homes |= {name: other.stored for name in other.columns if folded(name) not in taken}
        return homes

    def find(self, name: str) -> str | None:
        """The column of that name, or else the only one that differs in case or padding."""
        if name in self.homes:
            return name
        close = [own for own in self.homes if folded(own) == folded(name)]
        if len(close) > 1:
            raise ValueError(f"{self.origin}: {name!r} could be any of {close}. Name one exactly.")
        return close[0] if close else None

    def require(self, name: str, option: str) -> str:
        found = self.find(name)
        if found is not None:
            return found
        mend = f"Give {option} one of: {listed(self.homes) or '(it is empty)'}."
        if option == "--features" and (pattern := family_pattern(list(self.columns))):
            mend += f" For many columns give a pattern: --features '{pattern}'."
        elif option == "--features":
            mend += " Its cells must be vectors. To make those from text, run `tcrjax embed` first."
        elif not self.beside and len(set(map(family, self.columns))) == 1:
            mend = "Add the file that holds the labels with --labels FILE."
        raise ValueError(f"{self.origin} has no column {name!r}. {mend}")

    def feature_names(self, wanted: str, labels: Collection[str] = ()) -> list[str]:
        """The columns that `wanted` names: one, a pattern, or several of either with commas."""
        parts = [wanted] if self.find(wanted) else wanted.split(",")
        names = [name for part in parts for name in self._matches(part.strip(), labels)]
        return list(dict.fromkeys(names))

    def _matches(self, part: str, labels: Collection[str]) -> list[str]:
        exact = self.find(part)
        names = [exact] if exact else matching(self.columns, part)
        # A list column that was written to CSV has become NAME_0, NAME_1 and so on.
        names = names or matching(self.columns, f"{part}_[0-9]*")
        names = names or [self.require(part, "--features")]
        doubt = {name: "is both a label and a feature" for name in names if name in labels}
        if not exact and not doubt:
            doubt = self._doubtful(names)
        for name, reason in doubt.items():
            better = family_pattern(list(self.columns))
            raise ValueError(
                f"{self.origin}: column {name!r} {reason}. Narrow --features"
                + (f", as in '{better}'" if better and better != folded(part) else "")
                + ", or list the columns with commas."
            )
        return names

    def _doubtful(self, matches: list[str]) -> dict[str, str]:
        """Those of a pattern's matches that may be labels or identifiers, with the reason."""
        lone = unnumbered(matches)
        if 0 < len(lone) < len(matches):
            return dict.fromkeys(lone, "matches too, but is not numbered as the features are")
        # In a file without a header, an identifier is numbered too, and stands at one end.
        sample = next(self.batches(lone or [matches[0], matches[-1]], 1000), {})
        return {
            name: "looks like an identifier, not a feature"
            for name, cells in sample.items()
            if IDENTIFIER.fullmatch(folded(name))
            or _counts_rows(self._matrix(name, cells, 0), in_order=not lone)
        }

    def shape(self, names: Sequence[str]) -> tuple[int, int]:
        """The rows and the width of these features, without reading them. The rows may be rough."""
        count = self.homes[names[0]].rough_count(names[0])
        if not count:
            raise ValueError(f"{self.origin} has no rows.")
        width = 0
        for home, own in self._by_home(names):
            width += sum(self._matrix(*pair, 0).shape[1] for pair in home.first_row(own).items())
        return count, width

    def count(self, name: str) -> int:
        return self.homes[name].count(name)

    def batches(self, names: Sequence[str], size: int) -> Iterator[Batch]:
        """The cells of the named columns, `size` rows at a time."""
        groups = self._by_home(names)
        if len(groups) > 1 or groups[0][0].ragged:
            for name in names:
                self._check_count(name, self.count(names[0]))
        for parts in zip(*(home.batches(own, size) for home, own in groups), strict=True):
            yield {name: cells for part in parts for name, cells in part.items()}

    def feature_batches(
        self, names: Sequence[str], others: Sequence[str] = ()
    ) -> Iterator[tuple[np.ndarray, Batch]]:
        """Checked features in float32 or wider, each batch with the cells of `others`."""
        size = min(max(BATCH_VALUES // self.shape(names)[1], 1), BATCH_ROWS)
        widths: dict[str, int] = {}
        for index, batch in enumerate(self.batches([*names, *others], size)):
            blocks = [self._matrix(name, batch.pop(name), index * size, widths) for name in names]
            yield blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis=1), batch

    def features(self, names: Sequence[str]) -> np.ndarray:
        """The named columns side by side."""
        rows, start = np.empty(0), 0
        for block, _ in self.feature_batches(names):
            if not start:
                rows = np.empty((self.count(names[0]), block.shape[1]), block.dtype)
            rows[start : start + len(block)] = block
            start += len(block)
        return rows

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
        for home, own in self._by_home(names):
            home.fetch(own)

    def types(self, names: Sequence[str]) -> dict[str, object]:
        """The Arrow types of those of these columns that are numbers held as text."""
        found = (home.types(own) for home, own in self._by_home(names))
        return {name: kind for kinds in found for name, kind in kinds.items()}

    def column(self, name: str, count: int | None = None) -> np.ndarray:
        """A whole column, which must have `count` rows."""
        self._check_count(name, count)
        with self.locating(name):
            values = np.atleast_1d(as_numpy(self.homes[name].cells(name)))
        return values[:, 0] if values.shape[1:] == (1,) else values

    def labels(self, name: str, count: int, kind: Kind | None = None, skip: bool = False) -> Labels:
        """A label column. With `skip`, a missing label is masked and not refused."""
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

    def keys(self, name: str, count: int, skip: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """A column that groups rows, such as a split or a source, and where it has no value."""
        raw = self.column(name, count)
        with self.locating(name):
            if raw.ndim > 1:
                raise CellError(0, f"shape {raw.shape[1:]}", "Give one value per row.")
            values, missing = tidy(raw, name, "classes")
            check_gaps(raw, missing, name, skip)
        return np.where(missing, values[missing.argmin()], values), missing

    def check_order(self, features: Collection[str]) -> None:
        """Refuse a label file whose rows, by a column that both files have, are other rows."""
        own = {folded(name): name for name in self.columns if name not in features}
        for other in self.beside:
            shared = {own[folded(name)]: name for name in other.columns if folded(name) in own}
            for name, twin in shared.items():
                here = self.column(name)
                self._check_count(twin, len(here), other.stored)
                there = other.column(twin)
                if here.ndim == there.ndim == 1 and (differs := _differs(here, there)).any():
                    row = differs.argmax()
                    raise ValueError(
                        f"{other.origin}: column {twin!r} has {shown(there[row])} in "
                        f"{other.stored.place(int(row))}, where {self.origin} has "
                        f"{shown(here[row])}. Rows are matched by position: sort both files in "
                        "the same way, or rename that column in one."
                    )

    @contextlib.contextmanager
    def locating(self, name: str, start: int = 0) -> Iterator[None]:
        """Name the file, the column and the row in a complaint about cells from `start` on."""
        try:
            yield
        except CellError as error:
            home = self.homes[name]
            place = f" in {home.place(start + error.row)}" if error.row >= 0 else ""
            raise ValueError(
                f"{home.origin}: column {name!r} has {error.found}{place}. {error.mend}"
            ) from error

    def _by_home(self, names: Sequence[str]) -> list[tuple[Stored, list[str]]]:
        runs = [list(run) for _, run in itertools.groupby(names, lambda n: id(self.homes[n]))]
        return [(self.homes[run[0]], run) for run in runs]

    def _check_count(self, name: str, count: int | None, home: Stored | None = None) -> None:
        home = self.homes[name] if home is None else home
        if count is not None and home.count(name) != count:
            raise ValueError(
                f"{home.origin}: column {name!r} has {home.count(name)} rows, but the features in "
                f"{self.origin} have {count}. Give it one entry per row."
            )


def _counts_rows(matrix: np.ndarray, in_order: bool) -> bool:
    """Whether it is one column of whole numbers that never repeat."""
    whole = matrix.shape[1] == 1 and (matrix == np.round(matrix)).all()
    rising = np.diff(matrix[:, 0] if in_order else np.sort(matrix[:, 0])) > 0
    return bool(whole and rising.all() and len(matrix) >= FEWEST_FOR_IDENTIFIER)


def _differs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    (a, a_missing), (b, b_missing) = (tidy(values, "", "classes") for values in (first, second))
    if "U" in (a.dtype.kind, b.dtype.kind):
        same = np.strings.lower(a.astype(str)) == np.strings.lower(b.astype(str))
    elif "f" in (a.dtype.kind, b.dtype.kind):
        same = a.astype(np.float32) == b.astype(np.float32)
    else:
        same = a == b
    return ~(same | a_missing | b_missing)
