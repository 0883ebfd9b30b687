import enum
from pathlib import Path
from typing import Annotated

import typer

from . import _options as option
from ._printing import print_json, print_lines, print_table


class Score(enum.StrEnum):
    mse = enum.auto()
    adjusted = enum.auto()
    bce = enum.auto()


def describe(
    file: option.File,
    concepts: Annotated[
        list[str],
        typer.Option("--concepts", "--concept", metavar="A,B,...", help="The concepts' columns."),
    ],
    features: option.Features = "features",
    score: Annotated[
        Score,
        typer.Option(case_sensitive=False, help="R², adjusted R², or the logistic score in nats."),
    ] = Score.mse,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also write a report here.")
    ] = None,
    json: option.Json = False,
) -> None:
    """Score concepts, and show which are entangled."""
    from tcrjax import data, report, workflows

    table = data.read_table(file)
    # A column's own name may hold a comma.
    names = [
        n for text in concepts for n in ([text] if table.find(text) else option.comma_list([text]))
    ]
    summary = workflows.describe(table, workflows.Columns(names, features), score, out)
    if json:
        print_json(summary)
        return
    print_lines(summary["notes"])
    print_table(report.description_table(summary))
    print_lines([f"Wrote metrics.json and report.html in {out}"] if out else [])
