from pathlib import Path
from typing import Annotated

import typer

from . import _options as option
from ._job import Inputs, Summary, job
from ._printing import print_lines, print_table


def _show(summary: Summary) -> None:
    from tcrjax import report

    print_table(report.verdicts_table(summary))
    print_lines(["The TCR paper's protocol, which decides no verdict:"])
    print_table(report.comparison_table(summary))
    print_lines(["Test rows, in percent, as mean ± standard deviation.", *summary["notes"]])
    print_lines(summary["warnings"], "Warning: ")


def _failure(summary: Summary) -> str | None:
    methods = summary["table"][1:]
    return None if any(row["runs"] for row in methods) else f"Every method {methods[0]['error']}"


@job(_show, _failure)
def compare(
    inputs: Inputs,
    progress: option.Progress,
    methods: Annotated[
        list[str] | None,
        typer.Option(
            metavar="A,B,...",
            help="Methods as for erase. By default the usual few that suit the columns.",
        ),
    ] = None,
    seeds: Annotated[int, typer.Option(metavar="N", min=1, help="Runs of each random method.")] = 1,
    out: option.Out = Path("tcrjax-compare"),
    pca: option.Pca = None,
    settings: option.Set = None,
) -> Summary:
    """Compare erasers over seeds. Run it again to resume."""
    from tcrjax import workflows

    return workflows.compare(
        inputs.load(), option.comma_list(methods), seeds, inputs.options, out, progress
    )
