from pathlib import Path
from typing import Annotated

import typer

from . import _options as option
from ._printing import print_json, print_lines, print_scorecard, progress_bar


def check(
    file: option.File,
    edited: Annotated[
        Path,
        typer.Option(metavar="FILE", help="The same rows in the same order, after any eraser."),
    ],
    concept: option.Concept,
    task: option.Task = None,
    split: option.Split = None,
    out: option.Out = Path("tcrjax-check"),
    given: option.Given = None,
    features: option.Features = "features",
    edited_features: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The edited column or pattern, if not as in FILE."),
    ] = None,
    labels: option.Labels = None,
    missing: option.Missing = option.Gaps.error,
    source: option.Source = None,
    intersect: option.Intersect = False,
    test_only: Annotated[
        bool, typer.Option("--test-only", help="The validation rows chose the eraser: skip them.")
    ] = False,
    limit: option.Limit = 0.1,
    seed: option.Seed = 0,
    json: option.Json = False,
) -> None:
    """Say whether an edit from any library removed a concept."""
    with progress_bar() as progress:
        from tcrjax import data, workflows

        workflows.refuse_other_output(out, "check")
        columns = workflows.Columns(
            concept, features, task, split, source, intersect, given, skip_missing=missing == "skip"
        )
        tables = data.read_table(file, labels), data.read_table(edited)
        options = workflows.Options(seed, limit)
        summary = workflows.check(
            *tables, columns, options, out, edited_features, test_only, progress
        )
    if json:
        print_json(summary)
        return
    print_scorecard(summary)
    print_lines(["", *summary["notes"], f"Wrote metrics.json and report.html in {out}"])
