from pathlib import Path
from typing import Annotated

import typer

from . import _options as option
from ._printing import print_json, print_lines, print_table, progress_bar


def compare(
    file: option.File,
    concept: option.Concept,
    task: option.Task = None,
    split: option.Split = None,
    methods: Annotated[
        list[str] | None,
        typer.Option(
            "--methods",
            "--method",
            metavar="A,B,...",
            help="Methods as for erase. By default leace, splince, inlp, tcr-dis+leace, "
            "tcr-era, leace-given and tcr-guard, or those of them that need no task.",
        ),
    ] = None,
    seeds: Annotated[int, typer.Option(metavar="N", min=1, help="Runs of each random method.")] = 1,
    out: option.Out = Path("tcrjax-compare"),
    given: option.Given = None,
    features: option.Features = "features",
    labels: option.Labels = None,
    missing: option.Missing = option.Gaps.error,
    source: option.Source = None,
    intersect: option.Intersect = False,
    pca: option.Pca = None,
    limit: option.Limit = 0.1,
    settings: option.Set = None,
    seed: option.Seed = 0,
    json: option.Json = False,
) -> None:
    """Compare erasers over seeds. Run it again to resume."""
    with progress_bar() as progress:
        from tcrjax import data, report, workflows

        workflows.refuse_other_output(out, "compare")
        columns = workflows.Columns(
            concept, features, task, split, source, intersect, given, skip_missing=missing == "skip"
        )
        options = workflows.Options(seed, limit, pca, option.parse_settings(settings))
        rows = workflows.load_dataset(data.read_table(file, labels), columns, seed)
        summary = workflows.compare(rows, option.comma_list(methods), seeds, options, out, progress)
    if json:
        print_json(summary)
    else:
        print_table(report.verdicts_table(summary))
        print_lines(["The TCR paper's protocol, which decides no verdict:"])
        print_table(report.comparison_table(summary))
        print_lines(["Test rows, in percent, as mean ± standard deviation.", *summary["notes"]])
        print_lines(summary["warnings"], "Warning: ")
        print_lines([f"Wrote results.csv, results.json and report.html in {out}"])
    if not any(row["runs"] for row in summary["table"][1:]):
        raise ValueError(f"Every method {summary['table'][1]['error']}")
