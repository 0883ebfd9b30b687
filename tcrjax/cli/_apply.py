from typing import Annotated

import typer

from . import _options as option
from ._job import Summary, job
from ._printing import print_rows_written


@job(print_rows_written)
def apply(
    progress: option.Progress,
    eraser: option.Eraser,
    file: option.File,
    out: option.OutFile,
    keep: Annotated[
        list[str] | None,
        typer.Option(
            metavar="A,B,...",
            help="Columns or patterns to write unedited, beside the edit, the key and the split.",
        ),
    ] = None,
    accept_leakage: option.AcceptLeakage = False,
    features: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The features' column or pattern, if not as in the fit."),
    ] = None,
    labels: option.Labels = None,
    on: option.On = None,
) -> Summary:
    """Apply a saved eraser to the features in a file."""
    from tcrjax import data, workflows

    workflows.check_arguments(eraser, file)
    table = data.read_table(file, labels or (), on)
    return workflows.apply(eraser, table, out, features, progress, keep or (), accept_leakage)
