from pathlib import Path
from typing import Annotated

import typer

from . import _options as option
from ._printing import print_json, print_lines, print_scorecard, print_table, progress_bar


def audit(
    file: option.File,
    concept: option.Concept,
    eraser: Annotated[
        Path | None, typer.Option(metavar="SAVED", help="A saved eraser, or its folder.")
    ] = None,
    method: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Without --eraser, the method to fit. By default leace."),
    ] = None,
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
    task: option.Task = None,
    split: option.Split = None,
    features: option.Features = "features",
    labels: option.Labels = None,
    missing: option.Missing = option.Gaps.error,
    source: option.Source = None,
    intersect: option.Intersect = False,
    limit: option.Limit = 0.1,
    settings: option.Set = None,
    seed: option.Seed = 0,
    json: option.Json = False,
) -> None:
    """Check an erasure with fresh rows and other coordinates."""
    with progress_bar() as progress:
        from tcrjax import data, report, workflows

        workflows.refuse_other_output(out, "audit")
        columns = workflows.Columns(
            concept, features, task, split, source, intersect, skip_missing=missing == "skip"
        )
        options = workflows.Options(seed, limit, settings=option.parse_settings(settings))
        summary = workflows.audit(
            data.read_table(file, labels),
            columns,
            eraser,
            method,
            procedure,
            maps,
            options,
            out,
            progress,
        )
    if json:
        print_json(summary)
        return
    print_scorecard(summary)
    print_table(report.attack_table(summary))
    print_lines([*summary["notes"], f"Wrote audit.json and report.html in {out}"])
