"""From `--features` and `--drop` to the columns that are features, and their encoding."""

import dataclasses
import re
from collections.abc import Collection, Sequence
from shlex import quote
from typing import NamedTuple

import numpy as np

from tcrjax.core import CellError, folded, parse_cells
from tcrjax.frames import Column, Encoding, holds_text, learn_encoding, no_feature

from ._cells import Cells, as_matrix, holds_vectors
from ._names import listed, matching, unnumbered
from ._stored import Batch
from ._table import BATCH_ROWS, Table

DEFAULT_FEATURES = "features"
SAMPLED_ROWS, FEWEST_FOR_IDENTIFIER = 1000, 20
SERIAL = 10**6  # whole numbers above it that never repeat may well be serial numbers
EMBEDDING = 100  # numbered columns
ROW_NUMBERS, LIKE_IDENTIFIERS = "row numbers", "whole numbers that never repeat, like identifiers"


class Features(NamedTuple):
    """A file's columns, in the order of the encoding's inputs. One array has no encoding."""

    names: list[str]
    encoding: Encoding | None


@dataclasses.dataclass(frozen=True)
class FeatureRequest:
    """What a user asked for as features, by the flag `option`, which the messages name.

    `wanted` and each of `drop` list names and patterns. A pattern never takes one of the `labels`.
    """

    table: Table
    wanted: str = DEFAULT_FEATURES
    labels: Collection[str] = ()
    drop: Sequence[str] = ()
    option: str = "--features"

    def choose(self) -> Features:
        """The columns and their encoding. All that cannot be features are refused together."""
        table, (names, classes, exact) = self.table, self._candidates()
        if self._takes_all() and not self.drop and _stand_beside_embedding(table, names):
            table.require(DEFAULT_FEATURES, self.option, names)
        sample, numbers = _first_rows(table, names)
        unnamed = {name: own for name, own in numbers.items() if name not in exact | classes}
        faults = {n: CellError(-1, own, "") for n, own in _identifiers(table, unnamed).items()}
        others = table.values({name: sample[name] for name in names if numbers[name] is None})
        fills = not _is_embedding(numbers, others)
        textual = classes or any(holds_text(own) or no_feature(own) for own in others.values())
        encoding: Encoding | None = None
        if textual or (fills and not _all_numbers(table, names)):
            cells = table.values(next(table.batches(names, table.count(names[0]))))
            encoding, more = learn_encoding(cells, classes, fills)
            faults |= more
        else:
            sizes = {name: 1 if own is None else own.shape[1] for name, own in numbers.items()}
            if len(names) > 1 or (sizes[names[0]] == 1 and names[0] != DEFAULT_FEATURES):
                encoding = Encoding(tuple(Column(name, size=sizes[name]) for name in names))
        if faults:
            raise ValueError(self._refusal({own: faults[own] for own in names if own in faults}))
        return Features(names, encoding)

    def unusable(self) -> dict[str, str]:
        """The columns that nobody named and that cannot be features, each with what it holds."""
        table, (names, classes, exact) = self.table, self._candidates()
        if not (unnamed := [name for name in names if name not in exact | classes]):
            return {}
        sample, numbers = _first_rows(table, unnamed)
        found = {n: own for n, own in _identifiers(table, numbers).items() if own == ROW_NUMBERS}
        others = [own for own in unnamed if numbers[own] is None and not holds_vectors(sample[own])]
        table.fetch(others)
        for name in others:
            cells = table.values({name: table.file_of[name].cells(name)})[name]
            if holds := no_feature(cells, asked_for=False):
                found[name] = holds
        # If nothing would be left, `choose` says why.
        return {} if len(found) == len(names) else {n: found[n] for n in names if n in found}

    def named(self) -> tuple[list[str], set[str], set[str]]:
        """The columns that are wanted, those declared `:classes`, and those named exactly."""
        table, names, classes, exact = self.table, list[str](), set[str](), set[str]()
        drops = [part for text in self.drop for part in table.split_list(text)]
        dropped = {name for part in drops for name in _find(table, part, "--drop")}
        for text in table.split_list(self.wanted):
            part = text if table.find(text) else re.sub(r"(?i):\s*classes$", "", text)
            found = [name for name in _find(table, part, self.option) if name not in dropped]
            if found and table.find(part):
                if found[0] in self.labels:
                    raise ValueError(
                        f"{table.origin}: column {found[0]!r} is both a label and a feature. Leave "
                        f"it out of {self.option}."
                    )
                exact.add(found[0])
            found = [name for name in found if name not in self.labels]
            names += found
            classes.update(found if part != text else ())
        if not names:
            raise ValueError(
                f"{table.origin} has no features left: all that {self.wanted!r} matches is a label "
                f"or is dropped. Name other columns with {self.option}."
            )
        return list(dict.fromkeys(names)), classes, exact

    def _takes_all(self) -> bool:
        """By default, a table without the column `features` gives all that are not labels."""
        return self.wanted == DEFAULT_FEATURES and not _matches(self.table, DEFAULT_FEATURES)

    def _candidates(self) -> tuple[list[str], set[str], set[str]]:
        if not self._takes_all():
            return self.named()
        if set(matching(self.table.columns, "*")) <= set(self.labels):
            self.table.require(DEFAULT_FEATURES, self.option, [])
        return dataclasses.replace(self, wanted="*").named()

    def _refusal(self, faults: dict[str, CellError]) -> str:
        """Each fault, and options that mend them all."""
        first, *later = faults
        lines = [self.table.complaint(first, faults[first])]
        lines += [self.table.complaint(n, faults[n], subject=f"Column {n!r}") for n in later]
        if self.option == "--features":  # --drop goes with no other
            groups = list(faults) if any("," in name for name in faults) else [",".join(faults)]
            drops = " ".join(f"--drop {quote(group)}" for group in groups)
            lines.append(f"Leave {'them' if later else 'it'} out with {drops}.")
        kept = {
            name: f"{name}:classes" if error.row >= 0 else name
            for name, error in faults.items()
            if error.row >= 0 or error.found in (ROW_NUMBERS, LIKE_IDENTIFIERS)
        }
        if kept:
            parts = ",".join(["*" if self._takes_all() else self.wanted, *kept.values()])
            as_what = ", with text as categories" if [*kept] != [*kept.values()] else ""
            lines.append(f"To keep {listed(kept)}{as_what}, use {self.option} {quote(parts)}.")
        if any("free text" in error.found for error in faults.values()):
            lines.append("Free text needs `tcrjax embed` first.")
        return " ".join(lines)


def _matches(table: Table, part: str) -> list[str]:
    if exact := table.find(part):
        return [exact]
    # A list column that was written to CSV has become NAME_0, NAME_1 and so on.
    found = matching(table.columns, part) or matching(table.columns, f"{part}_[0-9]*")
    return found or table.stored.duplicates.get(folded(part), [])


def _find(table: Table, part: str, option: str) -> list[str]:
    return _matches(table, part) or [table.require(part, option)]


def _stand_beside_embedding(table: Table, names: list[str]) -> bool:
    """Beside an embedding, the other columns are more likely to be labels than features."""
    pattern = table.family(names)
    numbered = len(matching(names, pattern)) if pattern else 0
    return EMBEDDING <= numbered < len(names) or (len(names) > 1 and bool(table.vectors(names)))


def _first_rows(table: Table, names: list[str]) -> tuple[Batch, dict[str, np.ndarray | None]]:
    """The first cells of these columns, and their numbers, or `None` where they are not numbers."""
    if (sample := next(table.batches(names, SAMPLED_ROWS), None)) is None:
        raise ValueError(f"{table.origin} has no rows.")
    return sample, {name: _as_numbers(cells) for name, cells in sample.items()}


def _as_numbers(cells: Cells) -> np.ndarray | None:
    try:
        return as_matrix(cells)
    except CellError:
        return None


def _all_numbers(table: Table, names: list[str]) -> bool:
    batches = table.batches(names, BATCH_ROWS)
    return all(_as_numbers(cells) is not None for batch in batches for cells in batch.values())


def _is_embedding(numbers: dict[str, np.ndarray | None], others: dict[str, np.ndarray]) -> bool:
    """Whether the columns are vectors, or numbered columns of fractions. A gap is then an error."""
    vectors = any(own is not None and own.shape[1] > 1 for own in numbers.values())
    if vectors or DEFAULT_FEATURES in numbers:
        return True
    integer = [*map(_is_integer, numbers.values()), *map(_is_integer_text, others.values())]
    return not (any(integer) or unnumbered(list(numbers)))


def _is_integer(values: np.ndarray | None) -> bool:
    """Whether it is one column of whole numbers that vary."""
    if values is None or values.shape[1] > 1:
        return False
    return bool(np.ptp(values) and not (values % 1).any())


def _is_integer_text(cells: np.ndarray) -> bool:
    """`_is_integer` of the numbers in a column that also has gaps or text."""
    numbers = parse_cells(list(set(map(str, cells.tolist()))))[0]
    return not np.isnan(numbers).all() and _is_integer(numbers[~np.isnan(numbers), None])


def _identifiers(table: Table, sample: dict[str, np.ndarray | None]) -> dict[str, str]:
    """The columns whose whole numbers number the rows, and those that may."""
    names = [name for name, values in sample.items() if _never_repeats(values)]
    table.fetch(names)
    found = {}
    for name in names:
        values = _as_numbers(table.file_of[name].cells(name))
        if values is None or not _never_repeats(values):
            continue
        numbers = values[:, 0].astype(float)
        if np.ptp(numbers) < 2 * len(numbers):
            found[name] = ROW_NUMBERS
        elif (np.diff(numbers) > 0).all() or numbers.min() >= SERIAL:
            found[name] = LIKE_IDENTIFIERS
    return found


def _never_repeats(values: np.ndarray | None) -> bool:
    if values is None or not _is_integer(values):
        return False
    return len(np.unique(values)) == len(values) >= FEWEST_FOR_IDENTIFIER
