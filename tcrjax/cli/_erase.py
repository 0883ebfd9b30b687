from pathlib import Path
from typing import Annotated, Any

import typer

from . import _options as option
from ._printing import print_json, print_lines, print_scorecard, progress_bar


def erase(
    file: option.File,
    concept: option.Concept,
    out: option.Out,
    task: option.Task = None,
    split: option.Split = None,
    method: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="leace, leace-given, tcr-guard, splince, inlp, rlace, leopard, kram or "
            "obliviator, alone or after 'tcr-dis+'; or tcr-era. By default tcr-dis+leace with "
            "--task, and leace without it or with --given.",
        ),
    ] = None,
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
    """Erase a concept, and report what was and was not removed."""
    with progress_bar() as progress:
        from tcrjax import data, workflows

        workflows.refuse_other_output(out, "erase")
        columns = workflows.Columns(
            concept, features, task, split, source, intersect, given, skip_missing=missing == "skip"
        )
        options = workflows.Options(seed, limit, pca, option.parse_settings(settings))
        rows = workflows.load_dataset(data.read_table(file, labels), columns, seed)
        summary = workflows.erase(rows, method, options, out, progress)
    print_erasure(summary, out, json)


def print_erasure(summary: dict[str, Any], out: Path, json: bool) -> None:
    from tcrjax import report

    if json:
        print_json(summary)
        return
    method = ", ".join(filter(None, [summary["method"], report.settings_text(summary["settings"])]))
    print_scorecard(summary)
    print_lines(["", *summary["notes"], f"Method: {method}."])
    print_lines([f"Wrote eraser.safetensors, metrics.json and report.html in {out}"])
