"""The command line. Each command imports its workflow when it runs, so `--help` needs no JAX."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from typing import Annotated

import typer

import tcrjax

from ._apply import apply
from ._audit import audit
from ._cache import compile_quickly, keep_compiled
from ._check import check
from ._compare import compare
from ._demo import demo
from ._describe import describe
from ._distill import distill
from ._embed import embed
from ._erase import erase
from ._methods import methods
from ._sweep import sweep

RESUMING = ("compare", "distill", "sweep")
MOSTLY_COMPILING = ("demo", "erase")

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    demo,
    embed,
    describe,
    methods,
    erase,
    apply,
    check,
    compare,
    audit,
    sweep,
    distill,
):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tcrjax {tcrjax.__version__}")
        raise typer.Exit


@app.callback()
def _overview(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Measure, edit and erase the concepts in a neural representation."""
    keep_compiled()
    if context.invoked_subcommand in MOSTLY_COMPILING:
        compile_quickly()
    context.with_resource(_explaining_interruption(context.invoked_subcommand))


@contextlib.contextmanager
def _explaining_interruption(command: str | None) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        resume = " Finished runs are kept: run the same command again to resume."
        _say("Interrupted. Earlier output is whole." + resume * (command in RESUMING))
        raise


def main(arguments: list[str] | None = None) -> None:
    """Run a command. A user's mistake ends in one message and exit status 2."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"Warning: {message}")
            app(arguments, prog_name="tcrjax")
    except (ValueError, OSError) as error:
        located = isinstance(error, OSError) and error.filename
        _say(f"Error: {error.filename}: {error.strerror}." if located else f"Error: {error}")  # type: ignore[union-attr]
        sys.exit(2)
    except MemoryError as error:
        _say(f"Error: out of memory. {error}".rstrip(". ") + ". Use fewer rows, or --pca.")
        sys.exit(2)


def _say(message: str) -> None:
    print(message, file=sys.stderr)
