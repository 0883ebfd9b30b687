from pathlib import Path
from typing import Annotated, Any

import typer

from . import _options as option
from ._job import Inputs, Summary, job
from ._printing import print_lines, print_table


def _show(summary: Summary) -> None:
    from tcrjax import search

    print_lines(summary["headlines"])
    print_table(search.discovery_table(summary))
    print_lines(summary["notes"])


def _read_rows(
    file: option.File,
    features: option.Features = "features",
    drop: option.Drop = None,
    labels: option.Labels = None,
    on: option.On = None,
    seed: option.Seed = 0,
    **own: Any,
) -> Inputs:
    from tcrjax import data, workflows

    columns = workflows.Columns((), features, drop=drop or ())
    return Inputs(data.read_table(file, labels or (), on), columns, workflows.Options(seed))


@job(_show, read=_read_rows)
def discover(
    inputs: Inputs,
    progress: option.Progress,
    count: Annotated[int, typer.Option(metavar="K", min=1, help="How many concepts to find.")],
    show: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="The texts or pictures by which to show top rows."),
    ] = None,
    out: option.Out = Path("tcrjax-discover"),
    top: Annotated[int, typer.Option(metavar="N", min=1, help="Rows to show of each concept.")] = 8,
    folder: Annotated[
        str | None,
        typer.Option(
            metavar="DIR", help="Where the pictures' paths start. By default their table's folder."
        ),
    ] = None,
) -> Summary:
    """Find concepts without labels, and write each row's codes."""
    from tcrjax import workflows

    how = show, Path(folder) if folder else None, top, inputs.options.seed, progress
    return workflows.discover(inputs.table, inputs.columns, count, out, *how)
