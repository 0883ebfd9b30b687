"""How one column of a table becomes numbers."""

import collections
import dataclasses
import re
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from ._warn import warn
from ._words import (
    ANSWERS,
    NUMBER,
    CellError,
    class_key,
    folded,
    is_gap,
    is_number,
    shown,
    unfloated,
)

MOST_CATEGORIES, FEW_CATEGORIES = 1000, 20
# Quantities that a spreadsheet has dressed up. As categories they would lose their order.
QUANTITY = re.compile(
    rf"{NUMBER}|[+-]?inf(inity)?|[(+\-−]?[$€£¥]? ?[+\-−]?\d[\d,.' ]*(e[+-]?\d+)? ?[$€£¥%]?[)-]?"
    r"|\d{1,4}[-/]\d{1,2}[-/]\d{1,4}([t ].*)?"
)

Tally = collections.Counter[tuple[str, str]]  # cells unlike any of the fit, by column and text


class ColumnError(CellError):
    """The column cannot be a feature. The table adds how to drop it."""


class UnclearColumnError(ColumnError):
    """The column is neither numbers nor categories. The table also adds how to declare it."""


@dataclasses.dataclass(frozen=True)
class Column:
    """One column of an `Encoding`.

    Attributes:
        categories: those of a text column, with "" for an empty cell. `None` for numbers.
        size: how many numbers a cell holds.
        fill: what stands in for a missing number. `None` if none may be missing.
        marked: whether a 0/1 column follows, which says that the number was missing.
        answers: whether the cells were yes and no, so that no number but 1 and 0 has a meaning.
    """

    name: str
    categories: tuple[str, ...] | None = None
    size: int = 1
    fill: float | None = None
    marked: bool = False
    answers: bool = False

    @property
    def outputs(self) -> list[str]:
        if self.categories is not None:
            return [f"{self.name}={category or '(empty)'}" for category in self.categories]
        if self.size > 1:
            return [f"{self.name}_{index}" for index in range(self.size)]
        return [self.name, *[f"{self.name}=(empty)"] * self.marked]

    def encode(self, cells: np.ndarray, tally: Tally) -> Float[np.ndarray, "n outputs"]:
        if self.categories is not None:
            return self._indicators(cells, self.categories, tally)
        numbers = _numbers(cells, CellError)  # after the fit it can be neither dropped nor declared
        if numbers.shape[1] != self.size:
            found = f"{numbers.shape[1]} values in a cell, where the fit had {self.size}"
            raise CellError(-1, found, "Give it features from the same encoder.")
        if self.answers and (odd := np.nan_to_num(numbers * (numbers - 1)) != 0).any():
            found = f"the number {numbers[odd][0]:g} in place of yes or no"
            raise CellError(odd.argmax(), found, "Write one of those, or 1 and 0.")
        if self.fill is None:
            return numbers
        if np.isinf(numbers).any():
            raise CellError(np.isinf(numbers).argmax(), "infinity")
        gaps = np.isnan(numbers)
        if gaps.any() and not self.marked:
            tally[self.name, ""] += int(gaps.sum())
        return np.hstack([np.where(gaps, self.fill, numbers), *[gaps] * self.marked])

    def _indicators(self, cells: np.ndarray, categories: tuple[str, ...], tally: Tally) -> Any:
        from sklearn.preprocessing import OneHotEncoder

        words, rows = _distinct(cells)
        known, keys = list(map(_key, categories)), list(map(_key, words))
        for word, key, count in zip(words, keys, np.bincount(rows).tolist(), strict=True):
            if key not in known:
                tally[self.name, key and word] += count
        encoder = OneHotEncoder(categories=[known], handle_unknown="ignore", sparse_output=False)
        encoder.set_output(transform="default")  # whatever the user has set for all of scikit-learn
        table = encoder.fit_transform(np.array(keys, object)[:, None])
        return table.astype(np.float32)[rows]

    def narrowed(self, block: np.ndarray, used: np.ndarray) -> tuple["Column", np.ndarray]:
        """What the `used` rows alone would have taught, and the encoded `block` in its terms."""
        if self.categories is not None:
            seen = block[used].any(axis=0)
            kept = tuple(own for own, found in zip(self.categories, seen, strict=True) if found)
            return dataclasses.replace(self, categories=kept), block[:, seen]
        if self.fill is None:
            return self, block
        cells = np.where(block[:, 1:].any(axis=1), np.nan, block[:, 0])
        column = _filled(self.name, cells[used], self.answers)
        return column, column.encode(cells, Tally())


def holds_text(cells: np.ndarray) -> bool:
    """Whether some cell is neither a number nor a gap."""
    if cells.dtype.kind not in "OSUT" or _holds_vectors(cells):
        return False
    words = (cell for cell in dict.fromkeys(cells.tolist()) if isinstance(cell, str | bytes))
    return not all(is_number(word) or is_gap(word) for word in map(_word, words))


def learn_column(name: str, cells: np.ndarray, fills: bool, classes: bool) -> Column:
    """Numbers, unless most cells and most values are text, or are declared to be `classes`."""
    if _holds_vectors(cells):
        return Column(name, size=_numbers(cells).shape[1])
    answers = False
    if classes or holds_text(cells):
        words, rows = _distinct(cells)
        counts = np.bincount(rows) * [not is_gap(word) for word in words]
        answers = all(is_gap(word) or folded(word) in ANSWERS for word in words)
        quantities = [QUANTITY.fullmatch(folded(word)) is not None for word in words]
        numeric = any(2 * own[quantities].sum() >= own.sum() for own in (counts, counts > 0))
        if classes or not (answers or numeric):
            categories = _categories(words, counts, classes)
            _warn_of_spellings(name, words)
            return Column(name, categories)
    numbers = _numbers(cells)
    if fills and np.isnan(numbers).all():
        raise ColumnError(-1, "no values", "Fill it.")
    return _filled(name, numbers, answers) if fills else Column(name)


def _filled(name: str, numbers: np.ndarray, answers: bool) -> Column:
    gaps = np.isnan(numbers)
    middle = 0 if gaps.all() else np.median(numbers[~gaps])
    return Column(name, fill=float(middle), marked=bool(gaps.any()), answers=answers)


def _categories(words: list[str], counts: np.ndarray, declared: bool) -> Any:
    """Each in its commonest spelling, in an order that no spelling changes."""
    spelling: dict[str, str] = {}
    for _, word in sorted(zip(-counts, words, strict=True)):
        key = _key(word)
        spelling.setdefault(key, key and word)
    if len(spelling) > MOST_CATEGORIES:
        found = f"{len(spelling):,} different values, and the limit is {MOST_CATEGORIES:,}"
        raise ColumnError(-1, found, "Merge rare ones, or `tcrjax embed` free text.")
    if not declared and len(spelling) > max(FEW_CATEGORIES, counts.sum() / 2):
        found = f"{len(spelling)} different values in {counts.sum()} rows, like an identifier"
        raise UnclearColumnError(-1, found, "Free text needs `tcrjax embed` first.")
    return tuple(spelling[key] for key in sorted(spelling))


def _warn_of_spellings(name: str, words: list[str]) -> None:
    """Spellings may differ for a reason, as the genotypes AA and Aa do."""
    spellings = collections.defaultdict(set)
    for word in words:
        spellings[_key(word)].add(unfloated(word))
    if merged := [sorted(own) for own in spellings.values() if len(own) > 1]:
        warn(
            f"Column {name!r} has several spellings that were read as one category, such as "
            f"{' and '.join(map(shown, merged[0][:2]))}. If they mean different things, rename "
            "them, since no figure or verdict sees the difference."
        )


def _key(word: str) -> str:
    """What all spellings of one category share."""
    return "" if is_gap(word) else unfloated(class_key(word))


def _word(cell: Any) -> str:
    return (cell.decode() if isinstance(cell, bytes) else str(cell)).strip()


def _distinct(cells: np.ndarray) -> tuple[list[str], Int[np.ndarray, "n"]]:
    """The different cells as text, and which of them each row has."""
    if _holds_vectors(cells):
        raise CellError(0, "a vector in place of a category", "Give one value per row.")
    found: dict[str, int] = {}
    rows = [found.setdefault(_word(cell), len(found)) for cell in cells.tolist()]
    return list(found), np.array(rows, int)


def _holds_vectors(cells: np.ndarray) -> bool:
    return cells.ndim > 1 or (cells.dtype == object and np.ndim(cells[0]) > 0)


def _numbers(
    cells: np.ndarray, unclear: type[CellError] = UnclearColumnError
) -> Float[np.ndarray, "n size"]:
    """With NaN for a gap, and 1 and 0 for yes and no."""
    if cells.dtype.kind in "cmM":
        raise unclear(-1, f"values of type {cells.dtype}", "Give real numbers.")
    if cells.dtype == object and _holds_vectors(cells):
        if (odd := np.array([np.shape(cell) != np.shape(cells[0]) for cell in cells])).any():
            raise CellError(odd.argmax(), "a vector of another length than the first")
        cells = np.stack(cells.tolist())
    if cells.dtype.kind not in "OSUT":
        return cells.reshape(len(cells), -1).astype(float)
    words, rows = _distinct(cells)
    values = []
    for index, word in enumerate(words):
        if is_number(word):
            values.append(float(word))
        elif is_gap(word) or folded(word) in ANSWERS:
            values.append(np.nan if is_gap(word) else ANSWERS[folded(word)] == "yes")
        else:
            answers = any(folded(own) in ANSWERS and not is_number(own) for own in words)
            wanted = "yes or no" if answers else "a number"
            found = f"the text {shown(word)} in place of {wanted}"
            mend = "Write one of those, or leave it empty." if answers else "Write plain numbers."
            raise unclear((rows == index).argmax(), found, mend)
    return np.array(values, float)[rows, None]
