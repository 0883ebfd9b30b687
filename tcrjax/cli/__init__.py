"""The command line. Each command imports its workflow when it runs, so `--help` needs no JAX."""

import contextlib
import re
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Annotated, Any

import typer

import tcrjax

from ._apply import apply
from ._audit import audit
from ._cache import compile_quickly, keep_compiled, repaired
from ._check import check
from ._compare import compare
from ._demo import demo
from ._describe import describe
from ._discover import discover
from ._distill import distill
from ._embed import embed
from ._erase import erase
from ._export import export
from ._interrupt import interruptible
from ._methods import methods
from ._models import scrub, steer, trace
from ._sweep import sweep

OWN_PROCESS = "own process"
OUT_OF_MEMORY = re.compile("RESOURCE_EXHAUSTED|[Oo]ut of memory|can't allocate memory")
SAVING_MEMORY = "--pca", "--batch-size", "--chunk"
MOSTLY_COMPILING = ("audit", "demo", "erase")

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
    discover,
    methods,
    erase,
    apply,
    check,
    compare,
    audit,
    sweep,
    distill,
    trace,
    scrub,
    steer,
    export,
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
    context.with_resource(_explaining_failure(context))
    context.with_resource(interruptible(context.invoked_subcommand, context.obj == OWN_PROCESS))


@contextlib.contextmanager
def _explaining_failure(context: Any) -> Iterator[None]:
    """A user's mistake ends in one message and exit status 2."""

    def warn(message: object, *_: Any, **__: Any) -> None:
        if not repaired(message):
            print(f"Warning: {message}", file=sys.stderr)

    try:
        with warnings.catch_warnings():
            warnings.showwarning = warn
            yield
    except Exception as error:
        command = context.command.commands[context.invoked_subcommand]
        if (message := _message(error, command)) is None:
            raise
        print(f"Error: {message}", file=sys.stderr)
        sys.exit(2)


def _message(error: Exception, command: Any) -> str | None:
    """The message for a user's mistake or a full machine. `None` for a fault of ours."""
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    if isinstance(error, ValueError | OSError) and "RESOURCE_EXHAUSTED" not in str(error):
        return str(error)
    # JAX and PyTorch have no type of their own for this.
    if isinstance(error, MemoryError) or OUT_OF_MEMORY.search(str(error)):
        cause = f"out of memory. {error}".splitlines()[0].rstrip(". ")
        flags = [flag for own in command.params for flag in own.opts if flag in SAVING_MEMORY]
        lower = "".join(f", or a low {flag}" for flag in flags)
        return f"{cause}. Use fewer rows, columns or classes{lower}."
    return None


def main(arguments: list[str] | None = None) -> None:
    """Run a command, by default the one that started this process."""
    own = arguments is None and threading.current_thread() is threading.main_thread()
    app(arguments, prog_name="tcrjax", obj=OWN_PROCESS if own else None)
