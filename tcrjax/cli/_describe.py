import enum
from pathlib import Path
from typing import Annotated

import typer

from ._job import JUDGING_FLAGS, Inputs, Summary, job
from ._printing import print_lines, print_table


class Score(enum.StrEnum):
    mse = enum.auto()
    adjusted = enum.auto()
    bce = enum.auto()


def _show(summary: Summary) -> None:
    from tcrjax import report

    print_lines(summary["notes"])
    print_table(report.description_table(summary))


@job(_show, without=(*JUDGING_FLAGS, "seed"))
def describe(
    inputs: Inputs,
    concept: Annotated[
        list[str],
        typer.Option(
            "--concepts",
            metavar="A,B,...",
            help="The concepts' columns. NAME:classes or NAME:continuous says how to read one.",
        ),
    ],
    source: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Score on held-out values of this column, such as texts."
        ),
    ] = None,
    score: Annotated[
        Score | None,
        typer.Option(
            case_sensitive=False,
            help="Plain R², adjusted R², or the logistic score in nats. By default, an R² that "
            "noise does not inflate.",
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also write a report here.")
    ] = None,
) -> Summary:
    """Score concepts, and show which are entangled."""
    from tcrjax import workflows

    return workflows.describe(inputs.table, inputs.columns, score, out)
