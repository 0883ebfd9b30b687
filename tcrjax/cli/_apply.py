from pathlib import Path
from typing import Annotated

import typer

from . import _options as option
from ._printing import print_json, print_lines


def apply(
    eraser: Annotated[
        Path, typer.Argument(metavar="ERASER", help="A saved eraser, or its folder.")
    ],
    file: option.File,
    out: Annotated[Path, typer.Option(metavar="FILE.npy", help="The file to write.")],
    features: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The features' column or pattern, if not as in the fit."),
    ] = None,
    json: option.Json = False,
) -> None:
    """Apply a saved eraser to the features in a file."""
    from tcrjax import workflows

    summary = workflows.apply(eraser, file, out, features)
    if json:
        print_json(summary)
        return
    rows, width = summary["shape"]
    print_lines([*summary["notes"], f"Wrote {rows} rows of width {width} to {out}"])
