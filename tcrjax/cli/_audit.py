from pathlib import Path
from typing import Annotated

import typer

from . import _options as option
from ._job import Inputs, Summary, job
from ._printing import print_lines, print_table


def _show(summary: Summary) -> None:
    """The headlines, and below them the rest."""
    from tcrjax import report

    print_lines(summary["headlines"])
    print_lines(summary["warnings"], "Warning: ")
    if card := summary["scorecard"]:
        for table in (report.leakage_table(card), report.utility_table(card)):
            if table.rows:
                print_table(table)
    print_lines([line for line in summary["verdict"] if line not in summary["headlines"]], "- ")
    print_lines(["", *summary["notes"]])
    print_table(report.attack_table(summary))


@job(_show)
def audit(
    inputs: Inputs,
    progress: option.Progress,
    eraser: Annotated[
        Path | None, typer.Option(metavar="SAVED", help="A saved eraser, or its folder.")
    ] = None,
    method: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Without --eraser, the method to fit. By default leace."),
    ] = None,
    unseen: option.Unseen = False,
    procedure: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="How to count erasures: euclidean, covariance, logistic or adam-qr.",
        ),
    ] = "euclidean",
    maps: Annotated[
        int, typer.Option(metavar="N", min=1, help="Random maps for each condition number.")
    ] = 2,
    out: option.Out = Path("tcrjax-audit"),
    settings: option.Set = None,
) -> Summary:
    """Check an erasure with fresh rows and other coordinates."""
    from tcrjax import workflows

    return workflows.audit(*inputs, eraser, method, procedure, maps, out, progress, unseen)
