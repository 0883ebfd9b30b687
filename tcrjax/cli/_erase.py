from typing import Annotated

import typer

from . import _options as option
from ._job import Inputs, Summary, job
from ._printing import print_headlines


def missed_budget(summary: Summary) -> bool:
    """A method that was asked for by name promised no budget."""
    return summary["auto"] and not summary["met"]


@job(print_headlines, missed=missed_budget)
def erase(
    inputs: Inputs,
    progress: option.Progress,
    out: option.Out,
    method: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="auto finds the eraser that keeps most within --max-leakage. align mixes the "
            "classes for search or clustering, and hides nothing. Or name one of `tcrjax methods`, "
            "alone or after 'tcr-dis+', which then promises no budget.",
        ),
    ] = "auto",
    pca: option.Pca = None,
    settings: option.Set = None,
) -> Summary:
    """Erase a concept, and report what was and was not removed."""
    from tcrjax import workflows

    data = inputs.load(streams=True)
    return workflows.erase(data, method, inputs.options, out, progress, inputs.table)
