"""How one column of a table becomes numbers."""

import dataclasses
import difflib
import re
import unicodedata
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from tcrjax.core import (
    ANSWERS,
    NUMBER,
    CellError,
    class_key,
    folded,
    is_gap,
    is_number,
    parse_cells,
    shown,
    unfloated,
    warn,
)

MOST_CATEGORIES, MANY_CATEGORIES, FEW_CATEGORIES = 1000, 50, 20
SINGLE_SHARE = 0.25  # of a column's values. If more occur only once, it has no fixed list
# New rows may hold this many times the expected share of new values, and this many more by chance.
MARGIN, CHANCE_ROWS = 3, 10
MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
DATE = re.compile(
    rf"(\d{{1,4}}([-/.])\d\d?\2\d{{1,4}}|\d\d?[- ]{MONTH}[- ]\d{{2,4}}|{MONTH} \d\d?, \d{{4}})"
    r"([t ].*)?"
)
# Quantities that a spreadsheet has dressed up. As categories they would lose their order.
QUANTITY = re.compile(
    rf"{NUMBER}|[+-]?inf(inity)?|[(+\-−]?[$€£¥]? ?[+\-−]?\d[\d,.' ]*(e[+-]?\d+)? ?[$€£¥%]?[)-]?"
)

Counts = dict[str, int]  # how many rows hold each value


@dataclasses.dataclass(frozen=True)
class Column:
    """One column of an `Encoding`.

    Attributes:
        categories: those of a text column, with "" for an empty cell. `None` for numbers.
        size: how many numbers a cell holds.
        fill: what stands in for a missing number. `None` if none may be missing.
        marked: whether a 0/1 column follows, which says that the number was missing.
        answers: whether the cells were yes and no, so that no number but 1 and 0 has a meaning.
        new_share: the share of rows in which the fit expects a category that it never saw, or an
            unmarked gap. Those get 0 for every category, or `fill`. Far more are refused. It is
            `None` in files of formats 1 and 2, whose categories also match in any spelling.
    """

    name: str
    categories: tuple[str, ...] | None = None
    size: int = 1
    fill: float | None = None
    marked: bool = False
    answers: bool = False
    new_share: float | None = None

    @property
    def outputs(self) -> list[str]:
        if self.categories is not None:
            return [f"{self.name}={category or '(empty)'}" for category in self.categories]
        if self.size > 1:
            return [f"{self.name}_{index}" for index in range(self.size)]
        return [self.name, f"{self.name}=(empty)"] if self.marked else [self.name]

    def encode(self, cells: np.ndarray) -> Float[np.ndarray, "n outputs"]:
        if self.categories is not None:
            return self._indicators(cells, self.categories)
        numbers = _numbers(cells)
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
        filled = np.where(gaps, self.fill, numbers)
        if self.marked:
            return np.hstack([filled, gaps])
        self._check_new(gaps[:, 0], "an empty cell", "Fill such cells")
        return filled

    def _indicators(self, cells: np.ndarray, categories: tuple[str, ...]) -> np.ndarray:
        words, rows = _distinct(cells)
        key = _any_spelling if self.new_share is None else unfloated
        known = {key(category): code for code, category in enumerate(categories)}
        empty = known.get("", -1)
        codes = np.array([known.get(key(word), empty if is_gap(word) else -1) for word in words])
        if (codes < 0).any():
            commonest = np.where(codes < 0, np.bincount(rows), 0).argmax()
            found = shown(words[commonest]) if words[commonest] else "an empty cell"
            close = difflib.get_close_matches(words[commonest], categories, 3, 0)
            mend = f"Write them as the fit's categories, such as {', '.join(map(shown, close))}"
            self._check_new(codes[rows] < 0, found, mend)
        return (codes[rows, None] == np.arange(len(categories))).astype(np.float32)

    def _check_new(self, new: Bool[np.ndarray, "n"], example: str, mend: str) -> None:
        """Rows unlike any that were judged can give the concept away, as a renamed `Wife` does."""
        if not new.any():
            return
        mend += ", or fit again on rows that have them."
        if self.new_share is None:
            warn(f"Column {self.name!r} has values that the fit never saw, which may leak. {mend}")
        elif not self.new_share or new.sum() > MARGIN * self.new_share * len(new) + CHANCE_ROWS:
            found = f"what the fit never saw in {new.sum()} of {len(new)} rows, such as {example}"
            raise CellError(-1, found, mend)

    def narrowed(self, block: np.ndarray, used: np.ndarray) -> tuple["Column", np.ndarray]:
        """What the `used` rows alone would have taught, and the encoded `block` in its terms.

        New values are then expected as often as the other rows, which are judged, hold them.
        """
        if self.categories is not None:
            counts = block[used].sum(axis=0)
            kept = tuple(own for own, count in zip(self.categories, counts, strict=True) if count)
            block = block[:, counts > 0]
            share = max(_unseen_share(counts), _share(~block[~used].any(axis=1)))
            return dataclasses.replace(self, categories=kept, new_share=share), block
        if self.fill is None:
            return self, block
        gaps = block[:, 1:].sum(axis=1) > 0
        cells = np.where(gaps, np.nan, block[:, 0])
        column = _filled(self.name, cells[used], self.answers)
        column = dataclasses.replace(column, new_share=_share(gaps[~used]))
        return column, column.encode(cells)


def holds_text(cells: np.ndarray) -> bool:
    """Whether some cell is neither a number nor a gap."""
    if cells.dtype.kind not in "OSUT" or _holds_vectors(cells):
        return False
    words = (cell for cell in dict.fromkeys(cells.tolist()) if isinstance(cell, str | bytes))
    return not all(is_number(word) or is_gap(word) for word in map(_word, words))


def no_feature(cells: np.ndarray, asked_for: bool = True) -> str | None:
    """What a column holds, if by its values it can be neither numbers nor categories.

    Descriptions, of which many occur once, are categories only if they are `asked_for`.
    """
    if cells.dtype.kind in "mM":
        return "dates"
    if cells.dtype.kind in "biuc" or _holds_vectors(cells):
        return None
    if cells.dtype.kind not in "OSUT":
        return "no values" if np.isnan(cells).all() else None
    counts = _counts(cells)
    filled = {word: count for word, count in counts.items() if not is_gap(word)}
    if not filled:
        return "no values"
    texts = [word for word in filled if not is_number(word)]
    if 2 * sum(filled[word] for word in texts if DATE.fullmatch(folded(word))) > _total(filled):
        return "dates"
    if sum(not QUANTITY.fullmatch(folded(word)) for word in texts) <= FEW_CATEGORIES:
        return None
    if len(counts) > min(MOST_CATEGORIES, _total(filled) / 2):
        return "identifiers or free text"
    single = sum(count == 1 for count in counts.values())
    open_ended = len(counts) > MANY_CATEGORIES and single > SINGLE_SHARE * len(counts)
    return "text with many rare values" if open_ended and not asked_for else None


def learn_column(name: str, cells: np.ndarray, fills: bool, classes: bool) -> Column:
    """Numbers or categories, by its values, unless it is declared to be `classes`."""
    if _holds_vectors(cells):
        return Column(name, size=_numbers(cells).shape[1])
    if not classes and (found := no_feature(cells)):
        raise CellError(-1, found, "")
    answers = False
    if classes or holds_text(cells):
        counts = _counts(cells)
        filled = {word: count for word, count in counts.items() if not is_gap(word)}
        answers = all(folded(word) in ANSWERS for word in filled)
        if classes or not (answers or _are_quantities(filled)):
            return _categorical(name, counts)
    numbers = _numbers(cells)
    return _filled(name, numbers, answers) if fills else Column(name)


def _are_quantities(counts: Counts) -> bool:
    """Whether most cells or most values are. A few that all recur, as 2, 4 and more, are not."""
    found = {word: count for word, count in counts.items() if QUANTITY.fullmatch(folded(word))}
    if len(found) < len(counts) <= FEW_CATEGORIES and min(counts.values()) > 1:
        return False
    return 2 * len(found) >= len(counts) or 2 * _total(found) >= _total(counts)


def _filled(name: str, numbers: np.ndarray, answers: bool) -> Column:
    gaps = np.isnan(numbers)
    middle = 0 if gaps.all() else np.median(numbers[~gaps])
    return Column(name, fill=float(middle), marked=bool(gaps.any()), answers=answers, new_share=0.0)


def _categorical(name: str, counts: Counts) -> Column:
    """Each spelling is a category, since AA and Aa, or None and NA, may be meant to differ."""
    if len(counts) > MOST_CATEGORIES:
        found = f"{len(counts):,} categories, and the limit is {MOST_CATEGORIES:,}"
        raise CellError(-1, found, "Merge rare ones.")
    several_gaps = sum(map(is_gap, counts)) > 1
    words = ["" if is_gap(word) and not several_gaps else word for word in counts]
    categories = tuple(sorted(words, key=lambda word: (folded(word), word)))
    return Column(name, categories, new_share=_unseen_share(np.array([*counts.values()])))


def _unseen_share(counts: np.ndarray) -> float:
    """The Good-Turing estimate of the chance that the next row has a new category."""
    return float((counts == 1).sum() / max(counts.sum(), 1))


def _share(rows: np.ndarray) -> float:
    return float(rows.sum() / max(len(rows), 1))


def _any_spelling(word: str) -> str:
    return "" if is_gap(word) else unfloated(class_key(word))


def _word(cell: Any) -> str:
    if isinstance(cell, bytes):
        cell = cell.decode(errors="backslashreplace")
    text = unicodedata.normalize("NFC", str(cell).strip())  # macOS stores é as two characters
    return "" if not isinstance(cell, str) and is_gap(text) else text


def _counts(cells: np.ndarray) -> Counts:
    words, rows = _distinct(cells)
    counts: Counts = {}
    for word, count in zip(map(unfloated, words), np.bincount(rows).tolist(), strict=True):
        counts[word] = counts.get(word, 0) + count
    return counts


def _total(counts: Counts) -> int:
    return sum(counts.values())


def _distinct(cells: np.ndarray) -> tuple[list[str], Int[np.ndarray, "n"]]:
    """The different cells as text, and which of them each row has."""
    if _holds_vectors(cells):
        raise CellError(0, "a vector in place of a category", "Give one value per row.")
    found: dict[str, int] = {}
    rows = [found.setdefault(_word(cell), len(found)) for cell in cells.tolist()]
    return list(found), np.array(rows, int)


def _holds_vectors(cells: np.ndarray) -> bool:
    return cells.ndim > 1 or (cells.dtype == object and np.ndim(cells[0]) > 0)


def _numbers(cells: np.ndarray) -> Float[np.ndarray, "n size"]:
    """With NaN for a gap, and 1 and 0 for yes and no."""
    if cells.dtype.kind in "cmM":
        raise CellError(-1, f"values of type {cells.dtype}", "Give real numbers.")
    if cells.dtype == object and _holds_vectors(cells):
        if (odd := np.array([np.shape(cell) != np.shape(cells[0]) for cell in cells])).any():
            raise CellError(odd.argmax(), "a vector of another length than the first")
        cells = np.stack(cells.tolist())
    if cells.dtype.kind not in "OSUT":
        return cells.reshape(len(cells), -1).astype(float)
    words, rows = _distinct(cells)
    numbers, is_text = parse_cells(words, answers=True)
    if is_text.any():
        answers = any(folded(own) in ANSWERS and not is_number(own) for own in words)
        wanted = "yes or no" if answers else "a number"
        found = f"the text {shown(words[is_text.argmax()])} in place of {wanted}"
        mend = "Write one of those, or leave it empty." if answers else "Write plain numbers."
        raise CellError(is_text[rows].argmax(), found, mend)
    return numbers[rows, None]
