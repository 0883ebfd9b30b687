"""Results as text and as the plain values that JSON holds, for printing and for reports."""

import math
from typing import Any, NamedTuple

MOST_PRINTED = 30


class Grid(NamedTuple):
    """A table of text. As a string it is aligned, and cut short if it is long."""

    header: list[str]
    rows: list[list[str]]

    def __str__(self) -> str:
        rows = [self.header, *self.rows[:MOST_PRINTED]]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])
            for first, *rest in rows
        ]
        hidden = len(self.rows) - MOST_PRINTED
        return "\n".join(lines + [f"and {hidden} more"] * (hidden > 0))


def percent(fraction: float | None, sign: str = "%") -> str:
    # Adding 0.0 turns a rounded -0.0 into 0.0.
    return "–" if fraction is None else f"{round(100 * fraction, 1) + 0.0:.1f}{sign}"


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
