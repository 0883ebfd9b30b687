from pathlib import Path
from typing import Annotated

import typer

from . import _options as option
from ._job import JUDGING_FLAGS, Inputs, Summary, job
from ._printing import print_lines, print_table


def _show(summary: Summary) -> None:
    from tcrjax import report

    print_lines([*summary["notes"], f"Procedure: {summary['procedure']}."])
    print_lines((f"{name}: {text}" for name, text in summary["specification"].items()), "  ")
    print_table(report.sweep_table(summary))
    print_lines(summary["verdict"], "- ")


@job(_show, without=(*JUDGING_FLAGS, "given"))
def sweep(
    inputs: Inputs,
    progress: option.Progress,
    file: Annotated[
        Path | None,
        typer.Argument(metavar="FILE", help="Your own rows. By default, the paper's construction."),
    ] = None,
    concept: option.Concept = [],  # noqa: B006
    shears: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B,...", help="The strengths. By default seven from 0 to 2."),
    ] = None,
    random_maps: Annotated[
        bool, typer.Option("--random-maps", help="Read --shears as random maps' condition numbers.")
    ] = False,
    seeds: Annotated[int, typer.Option(metavar="N", min=1, help="Runs of each shear.")] = 20,
    count: Annotated[
        int | None,
        typer.Option("--rows", metavar="N", min=10, help="Rows to draw without FILE; 4000."),
    ] = None,
    procedure: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="paper, adam-qr, euclidean, covariance or logistic. By default paper, or with "
            "FILE euclidean with transport=neither and max_steps=32.",
        ),
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="NAME=VALUE",
            help="Change the procedure, as in transport=neither or batch=64. May be repeated.",
        ),
    ] = None,
    chunk: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, help="Seeds between saves. By default, 1,000 runs' worth."
        ),
    ] = None,
    out: option.Out = Path("tcrjax-sweep"),
) -> Summary:
    """Show how an erasure count changes when features are sheared. Run it again to resume."""
    try:
        strengths = [float(text) for text in option.comma_list(shears)]
    except ValueError as error:
        raise ValueError(f"--shears must be numbers, such as 0,0.5,1, but {error}.") from error
    from tcrjax import workflows

    table, columns, options = inputs
    return workflows.sweep(
        table,
        columns,
        options,
        strengths,
        random_maps,
        seeds,
        count,
        procedure,
        out,
        progress,
        chunk,
    )
