"""Show progress and results. Names from a user's file are printed as text, never as markup."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import rich.progress
from rich.console import Console
from rich.text import Text

if TYPE_CHECKING:
    from tcrjax.core import Grid


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """A workflow's `Progress`, drawn on stderr if that is a terminal."""
    console = Console(stderr=True)
    with rich.progress.Progress(
        rich.progress.SpinnerColumn(),
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeElapsedColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    ) as bar:
        task = bar.add_task("starting", total=None)
        yield lambda doing, done, total: bar.update(
            task, description=doing, completed=done, total=total
        )


def print_lines(lines: Iterable[str], prefix: str = "") -> None:
    console = Console()
    for line in lines:
        console.print(Text(prefix + line), soft_wrap=not console.is_terminal)


def print_headlines(summary: dict[str, Any]) -> None:
    """Five sentences, which say where the rest is."""
    print_lines(summary["headlines"])


def print_rows_written(summary: dict[str, Any]) -> None:
    rows, width = summary["shape"]
    print_lines([*summary["notes"], f"Wrote {rows} rows of width {width} to {summary['out']}"])


def print_table(grid: "Grid") -> None:
    console = Console()
    for line in ["", *grid.lines(console.width if console.is_terminal else math.inf), ""]:
        console.print(Text(line), soft_wrap=True)
