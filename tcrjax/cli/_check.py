from pathlib import Path
from typing import Annotated

import typer

from . import _options as option
from ._job import Inputs, Summary, job
from ._printing import print_headlines


def _missed(summary: Summary) -> bool:
    return set(summary["verdicts"].values()) != {"removed"}


@job(print_headlines, missed=_missed)
def check(
    inputs: Inputs,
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
    score_val: Annotated[
        bool,
        typer.Option(
            "--score-val",
            help="Score the validation rows too. They must not have fitted or chosen the eraser.",
        ),
    ] = False,
    unseen: option.Unseen = False,
) -> Summary:
    """Say whether an edit from any library removed a concept."""
    from tcrjax import data, workflows

    return workflows.check(
        *inputs, data.read_table(edited), out, edited_features, score_val, progress, unseen
    )
