"""Run several methods over seeds, keeping each finished run, and tabulate them."""

import csv
import dataclasses
import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tcrjax
from tcrjax import report
from tcrjax.data import write_files
from tcrjax.evaluation import VERDICTS, Judge, leakage_utility_curve
from tcrjax.report import plain

from ._dataset import Dataset, fingerprint
from ._methods import Method, check_settings, method_name, parse_method
from ._output import Progress, as_json, prepare_folder, quiet, read_finished
from ._pca import reduce_width
from ._scorecard import group_warnings, judge_of, panel_figures, paper_figures, verdict_fields
from ._search import Options, Search, edited_rows, evaluate_rows

DEFAULT_METHODS = (
    "leace",
    "splince",
    "inlp",
    "tcr-dis+leace",
    "tcr-era",
    "leace-given",
    "tcr-guard",
)
TASKLESS_METHODS = ("leace", "inlp")
UNEDITED = "unedited"
FIGURES = (
    "wga",
    "balanced_wga",
    "accuracy",
    "tpr_gap",
    "leakage",
    "conditional_leakage",
    "mlp_leakage",
    "fresh_linear",
    "fresh_nonlinear",
    "retained",
    "cka",
    "seconds",
)

Run = dict[str, Any]


def compare(
    data: Dataset,
    methods: Sequence[str],
    seeds: int | Mapping[str, int],
    options: Options,
    out: Path,
    progress: Progress = quiet,
) -> dict[str, Any]:
    """Write `results.json`, `results.csv` and `report.html`, and return the results.

    `seeds` is the number of runs of every random method, or of each by name. Finished runs are
    kept in `out/runs`, and reused while the data and options are the same.
    """
    if not methods:
        guards = data.given_name in (None, data.task_name)
        usual = TASKLESS_METHODS if data.task is None else DEFAULT_METHODS
        methods = [name for name in usual if guards or name != "tcr-guard"]
    chains = {method_name(c): c for c in (parse_method(name, data) for name in methods)}
    check_settings(options.settings, [method for chain in chains.values() for method in chain])
    if data.given is not None and (
        unable := [n for n, c in chains.items() if not c[-1].conditional]
    ):
        data = data.noting(f"These methods do not use --given: {', '.join(unable)}.")
    data, _ = reduce_width(data.with_validation(options.seed), options.pca)
    prepare_folder(out / "runs")

    counts = {UNEDITED: 1} | {
        name: (seeds if isinstance(seeds, int) else seeds[name])
        if any(m.random for m in chain)
        else 1
        for name, chain in chains.items()
    }
    setup = json.dumps(
        [options.limit, options.settings, tcrjax.__version__, FIGURES], sort_keys=True
    )
    rows = data.features, data.concepts, data.task, data.given, data.split, data.source
    tag = fingerprint(rows, setup)[:12]
    # Most methods choose on validation rows, and all are to be judged on the same ones.
    judge = judge_of(data, options, score_val=False)
    runs: list[Run] = []
    reused = 0
    for index in range(max(counts.values())):
        seed = options.seed + index

        def show(doing: str, done: int, total: int, seed: int = seed) -> None:
            progress(f"seed {seed}: {doing}", len(runs), sum(counts.values()))

        search = Search(data, dataclasses.replace(options, seed=seed), show)
        for name in (name for name, count in counts.items() if index < count):
            show(name, 0, 1)
            path = out / "runs" / f"{name}-seed{seed}-{tag}.json"
            finished = read_finished(path)
            reused += finished is not None
            runs.append(finished or _run(name, chains.get(name), search, judge, path))

    table = [_row(name, [run for run in runs if run["method"] == name]) for name in counts]
    summary = plain(
        {
            "file": data.origin,
            "concepts": list(data.concepts),
            "task": data.task_name,
            "within": data.condition()[0],
            "rows": data.counts(),
            "leakage_limit": options.limit,
            "table": table,
            "runs": runs,
            "notes": [*data.notes, *([f"Reused {reused} finished runs."] if reused else [])],
            "warnings": runs[0]["scorecard"]["warnings"]
            + group_warnings(runs[0])
            + _run_warnings(table, options.limit),
        }
    )
    write_files(
        {
            out / "results.json": as_json(summary).encode(),
            out / "results.csv": _as_csv(summary["table"]).encode(),
            out / "report.html": report.comparison_page(summary).encode(),
        }
    )
    return summary


def _run(
    name: str, chain: Sequence[Method] | None, search: Search, judge: Judge, path: Path
) -> Run:
    data, seed = search.data, search.options.seed
    run: Run = {"method": name, "seed": seed}

    def figures(rows: np.ndarray, evaluation: Any) -> Run:
        card = judge.scorecard(rows)
        paper = paper_figures(rows, data, evaluation, seed)
        return verdict_fields(card) | paper | panel_figures(card, "after")

    if chain is None:
        run |= figures(data.features, evaluate_rows(data.features, data))
    else:
        try:
            outcome = search.run(chain)
            chosen = outcome.chosen
            run |= figures(edited_rows(chosen.eraser, data.features), chosen.evaluation)
        except Exception as error:  # whatever one method does, the others must still run
            return run | {"error": str(error) if isinstance(error, ValueError) else repr(error)}
        run |= {
            "feasible": outcome.feasible,
            "settings": chosen.settings,
            "seconds": chosen.seconds.running,
            "curve": leakage_utility_curve([c.judged for c in outcome.candidates]),
        }
    write_files({path: as_json(run).encode()})
    return plain(run)


def _row(name: str, runs: list[Run]) -> dict[str, Any]:
    """A method's mean and spread over all of its finished runs, feasible or not.

    Its verdict is the worst of any run and concept.
    """
    finished = [run for run in runs if "error" not in run]
    verdicts = [run.get("feasible") for run in finished]
    row: dict[str, Any] = {
        "method": name,
        "runs": len(finished),
        "feasible": None if None in verdicts else sum(verdicts),
        "failed": len(runs) - len(finished),
    }
    for figure in FIGURES:
        values = [run[figure] for run in finished if run.get(figure) is not None]
        row[figure] = (np.median if figure == "seconds" else np.mean)(values) if values else None
        row[f"{figure}_sd"] = np.std(values, ddof=1) if len(values) > 1 else None
    ends = np.array([run["test"]["wga_interval"] for run in finished], float)
    row["wga_low"], row["wga_high"] = ends.mean(axis=0) if finished else (None, None)
    said = [verdict for run in finished for verdict in run["verdicts"].values()]
    row["verdict"] = max(said, key=VERDICTS.index, default=None)
    errors = [run["error"] for run in runs if "error" in run]
    # The prefix also keeps a spreadsheet from reading a user's text in the message as a formula.
    return row | {"error": f"failed: {errors[0]}" if errors else None}


def _run_warnings(table: list[dict[str, Any]], limit: float) -> list[str]:
    warnings = []
    for row in table[1:]:
        if row["failed"]:
            warnings.append(f"{row['method']} {row['error']}")
        if row["feasible"] not in (None, row["runs"]):
            warnings.append(
                f"{row['method']}: in {row['runs'] - row['feasible']} of {row['runs']} runs no "
                f"setting met the {limit:.0%} leakage limit, and the least leaky one is counted."
            )
    return warnings


def _as_csv(table: list[dict[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(table[0]))
    writer.writeheader()
    writer.writerows(table)
    return text.getvalue()
