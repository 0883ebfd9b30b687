"""What the text in a cell means, and how to complain of one, in files and data frames alike."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

NUMBER = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"
LONGEST_SHOWN = 40
MISSING_TEXT = ("", "nan")  # "nan" is what NumPy makes of a NaN among strings
# What spreadsheets, R and Python write for a gap.
GAP_WORDS = ("na", "n/a", "#n/a", "<na>", "null", "?")
ANSWERS = {
    **dict.fromkeys(["no", "n", "false", "0", "0.0"], "no"),
    **dict.fromkeys(["yes", "y", "true", "1", "1.0"], "yes"),
}
TYPED = str.maketrans("‘’“”‐–—", "''\"\"---")  # what a word processor makes of quotes and dashes


class CellError(ValueError):
    """What a row holds, or with row -1 the column, and the mend. The table adds their names."""

    def __init__(self, row: Any, found: str, mend: str = "Mend or drop that row.") -> None:
        super().__init__(f"A column has {found}. {mend}")
        self.row, self.found, self.mend = int(row), found, mend


def shown(cell: Any) -> str:
    text = str(cell)
    return repr(text if len(text) <= LONGEST_SHOWN else text[:LONGEST_SHOWN] + "…")


def folded(text: str) -> str:
    """Text without differences of case, padding or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def class_key(text: str) -> str:
    """What all spellings of one class share. The Adult census's test file ends each with a stop."""
    return re.sub(r"(?<=[^\W_]{2})\.$", "", folded(text).translate(TYPED))


def is_number(text: str) -> bool:
    return re.fullmatch(NUMBER, text.strip(), re.ASCII) is not None


def is_gap(text: str) -> bool:
    return folded(text) in (*MISSING_TEXT, *GAP_WORDS) or text.strip() == "None"


def unfloated(text: str) -> str:
    """7 for 7.0, as pandas writes a column of whole numbers once it has a gap."""
    return re.sub(r"^(-?\d+)\.0$", r"\1", text)


def parse_cells(
    cells: Sequence[str], answers: bool = False
) -> tuple[Float[np.ndarray, "n"], Bool[np.ndarray, "n"]]:
    """Each cell's number or else NaN, and which cells hold text: neither a number nor a gap.

    With `answers`, yes and no in any of their spellings are 1 and 0.
    """
    numbers, is_text = np.full(len(cells), np.nan), np.zeros(len(cells), bool)
    for index, cell in enumerate(cells):
        if is_number(cell):
            numbers[index] = float(cell)
        elif answers and folded(cell) in ANSWERS:
            numbers[index] = ANSWERS[folded(cell)] == "yes"
        else:
            is_text[index] = not is_gap(cell)
    return numbers, is_text
