"""Compare methods on a file, keeping each finished run, and write the table with its report."""

import csv
import io
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tcrjax
from tcrjax import report, search
from tcrjax.core import Progress, quiet
from tcrjax.datasets import Dataset

from ._output import (
    Options,
    about,
    fingerprint,
    prepare_folder,
    read_finished,
    write_finished,
    write_outputs,
)

RUN_FORMAT = 4  # a kept run of another is done again


def compare(
    data: Dataset,
    methods: Sequence[str],
    seeds: int | Mapping[str, int],
    options: Options,
    out: Path,
    progress: Progress = quiet,
) -> dict[str, Any]:
    """Write `results.json`, `results.csv` and `report.html`, and return the results.

    Finished runs are kept in `out/runs`, and reused while the data and options are the same.
    """
    prepare_folder(out / "runs")
    setup = json.dumps([vars(options), tcrjax.__version__, RUN_FORMAT], sort_keys=True)
    labels = data.concepts, data.task, data.given, data.split, data.source, data.pairs
    setup += f"copies={data.copies}"
    tag, reused = fingerprint((data.features, labels), setup)[:12], []

    def remember(name: str, seed: int, make: Callable[[], Any]) -> Any:
        path = out / "runs" / f"{name}-seed{seed}-{tag}.json"
        if run := read_finished(path):
            reused.append(path)
        elif "error" not in (run := make()):
            write_finished(path, run)
        return run

    how = options.arguments()
    found = search.compare(methods, data, seeds=seeds, progress=progress, remember=remember, **how)
    summary = about(data, options) | vars(found)
    if reused:
        summary["notes"] += [f"Reused {len(reused)} finished runs."]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(found.table[0]))
    writer.writeheader()
    writer.writerows(found.table)
    files = {"results.csv": text.getvalue().encode()}
    return write_outputs(out, "results.json", summary, report.comparison_page(summary), files)
