from pathlib import Path
from typing import Annotated

import typer

from . import _options as option
from ._job import Rows, Summary, job
from ._printing import print_headlines


def _missed(summary: Summary) -> bool:
    return set(summary["verdicts"].values()) != {"removed"}


@job(print_headlines, missed=_missed)
def check(
    rows: Rows,
    progress: option.Progress,
    edited: Annotated[
        Path,
        typer.Option(metavar="FILE", help="The same rows after any eraser, in order or by --on."),
    ],
    out: option.Out = Path("tcrjax-check"),
    edited_features: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The edited column or pattern, if not as in FILE."),
    ] = None,
    test_only: Annotated[
        bool,
        typer.Option(
            "--test-only/--score-val",
            help="Score the validation rows too only if they neither fitted nor chose the eraser.",
        ),
    ] = True,
    unseen: option.Unseen = False,
) -> Summary:
    """Say whether an edit from any library removed a concept."""
    from tcrjax import data, workflows

    return workflows.check(
        *rows, data.read_table(edited), out, edited_features, test_only, progress, unseen
    )
