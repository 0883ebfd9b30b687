"""Results as text and as the plain values that JSON holds, for printing and for reports."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from rich.cells import cell_len

MOST_PRINTED = 30


class Grid(NamedTuple):
    """A table of text. As a string it is aligned, and cut short if it is long."""

    header: list[str]
    rows: list[list[str]]

    def __str__(self) -> str:
        lines = Grid(self.header, self.rows[:MOST_PRINTED]).lines()
        if (hidden := len(self.rows) - MOST_PRINTED) > 0:
            lines.append(f"and {hidden} more")
        return "\n".join(lines)

    def lines(self, width: float = math.inf) -> list[str]:
        """All rows, aligned. A table over `width` is cut into parts, each with the first column."""
        names, *columns = zip(self.header, *self.rows, strict=True)
        first = [name + padding for name, padding in zip(names, _paddings(names), strict=True)]
        parts = [first]
        for column in columns:
            cells = [f"  {pad}{cell}" for cell, pad in zip(column, _paddings(column), strict=True)]
            if parts[-1] is not first and cell_len(parts[-1][0] + cells[0]) > width:
                parts.append(first)
            parts[-1] = [line + cell for line, cell in zip(parts[-1], cells, strict=True)]
        return [line for part in parts for line in ("", *part)][1:]


def _paddings(cells: tuple[str, ...]) -> list[str]:
    """The spaces that make the cells equally wide in a terminal."""
    widths = list(map(cell_len, cells))
    widest = max(widths)
    return [" " * (widest - width) for width in widths]


def percent(fraction: float | None, sign: str = "%") -> str:
    # Adding 0.0 turns a rounded -0.0 into 0.0.
    return "–" if fraction is None else f"{round(100 * fraction, 1) + 0.0:.1f}{sign}"


def few(names: Sequence[str], most: int = 8) -> str:
    """The first names, and how many more there are."""
    more = len(names) - most
    return ", ".join(names[:most]) + (f" and {more} more" if more > 0 else "")


def settings_text(settings: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items())


def plain(value: Any) -> Any:
    """Arrays as lists, records by field, and `None` for what is not finite, as JSON needs."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def fields(result: Any, *names: str) -> dict[str, Any]:
    return plain({name: getattr(result, name) for name in names})


def rounded_up(count: float) -> int:
    """A count of rows as it is printed, with two digits."""
    step = 10 ** max(len(str(math.ceil(count))) - 2, 0)
    return math.ceil(count / step) * step
