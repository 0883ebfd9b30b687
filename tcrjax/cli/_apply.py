from pathlib import Path
from typing import Annotated

import typer

from . import _options as option
from ._printing import print_rows_written, progress_bar


def apply(
    eraser: Annotated[
        Path, typer.Argument(metavar="ERASER", help="A saved eraser, or its folder.")
    ],
    file: option.File,
    out: option.OutFile,
    features: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The features' column or pattern, if not as in the fit."),
    ] = None,
    labels: option.Labels = None,
    json: option.Json = False,
) -> None:
    """Apply a saved eraser to the features in a file."""
    with progress_bar() as progress:
        from tcrjax import data, workflows

        summary = workflows.apply(eraser, data.read_table(file, labels), out, features, progress)
    print_rows_written(summary, json)
