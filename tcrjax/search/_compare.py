"""Run several methods over seeds, and tabulate them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray

from tcrjax.core import Progress, plain, quiet, seed_of
from tcrjax.datasets import Dataset, as_dataset, as_limit, check_keywords
from tcrjax.erasers import (
    CATALOGUE,
    Comparison,
    Plan,
    check_options,
    comparison_table,
    plan_of,
    verdicts_table,
)
from tcrjax.evaluation import (
    evaluate_rows,
    group_warnings,
    leakage_utility_curve,
    panel_figures,
    paper_figures,
    verdict_fields,
)
from tcrjax.judging import VERDICTS, Judge
from tcrjax.wording import negative_note

from ._search import Search, edited_rows, plan_for, reduce_width

UNEDITED = "unedited"
FIGURES = (
    *("wga", "balanced_wga", "accuracy", "tpr_gap", "leakage", "conditional_leakage"),
    *("mlp_leakage", "fresh_linear", "fresh_nonlinear", "retained", "cka", "seconds"),
    *("neighbours", "recall"),
)

Run = dict[str, Any]


def compare(
    methods: Sequence[str] | None,
    features: Any,
    concept: Any = None,
    *,
    seeds: int | Mapping[str, int] = 1,
    key: PRNGKeyArray | None = None,
    max_leakage: float = 0.1,
    options: Mapping[str, Any] | None = None,
    pca: int | None = None,
    progress: Progress = quiet,
    remember: Callable[[str, int, Callable[[], Run]], Run] = lambda name, seed, run: run(),
    **labels: Any,
) -> Comparison:
    """`fit` each method on one split, and judge all on its test rows, as `tcrjax compare` does.

    A method that fails is reported with its message, and the others still run.

    Args:
        methods: names as for `fit`. `None` is the usual few that suit the labels.
        seeds: the number of runs of every random method, or of each by name.
        remember: called with a method, a seed and a function that makes their run. It may return
            a run that it kept earlier instead.
        labels: `task`, `given`, `split`, `source`, `weights`, `copies` and `pairs`, as for `fit`.

    >>> len(tcr.compare(["leace", "inlp"], features, concept, split=split).runs)
    3
    """
    check_keywords(compare, labels)
    first, limit, options = (
        seed_of(key, "compare"),
        as_limit(max_leakage, "max_leakage"),
        options or {},
    )
    data = as_dataset(features, concept, **labels).for_fitting(first)
    names = [methods] if isinstance(methods, str) else methods or _usual(data)
    plans = {plan.name: plan for plan in (plan_for(name, data) for name in names)}
    check_options(options, [method for plan in plans.values() for method in plan])
    for name in (name for name, plan in plans.items() if plan[-1].needs_label):
        raise ValueError(
            f"{name} takes each row's concept when it is applied, so it cannot be ranked beside "
            "methods that do not. Run it alone, with `erase` or `tcr.fit`."
        )
    unable = [name for name, plan in plans.items() if not plan.conditional]
    if data.given is not None and unable:
        data = data.with_notes(f"These methods do not use the given label: {', '.join(unable)}.")
    for name in (name for name in names if plan_of(name).name not in plans):
        data = data.with_notes(f"With a given label, {name} is run in its conditional form.")
    data, _ = reduce_width(data.with_validation(first), pca)
    counts = dict.fromkeys([UNEDITED, *plans], 1)
    for name in (name for name, plan in plans.items() if any(own.needs_key for own in plan)):
        counts[name] = seeds if isinstance(seeds, int) else seeds[name]
    # Most methods choose on validation rows, and all are to be judged on the same ones.
    judge = Judge(data, key=key, limit=limit, score_val=False)
    runs: list[Run] = []
    for index in range(max(counts.values())):

        def show(doing: str, done: int, total: int, seed: int = first + index) -> None:
            progress(f"seed {seed}: {doing}", len(runs), sum(counts.values()))

        search = Search(data, first + index, limit, options, show)
        for name in (name for name, count in counts.items() if index < count):
            show(name, 0, 1)
            run = functools.partial(_run, name, plans.get(name), search, judge)
            runs.append(remember(name, search.seed, run))
    table = plain([_row(name, [run for run in runs if run["method"] == name]) for name in counts])
    warnings = runs[0]["scorecard"]["warnings"] + group_warnings(runs[0]) + _missed(table, limit)
    below = negative_note(verdicts_table({"table": table}), comparison_table({"table": table}))
    return Comparison(table, runs, data.counts(), [*data.notes, *below], warnings)


def _usual(data: Dataset) -> list[str]:
    given_other = data.other_given is not None
    usual = sorted(
        (own for own in CATALOGUE.values() if own.compared), key=lambda m: m.compared or 0
    )
    return [
        own.name
        for own in usual
        if not ((own.needs_task or own.conditional) and data.task is None)
        and not (own.conditional and given_other and "given" not in own.defaults)
    ]


def _run(name: str, plan: Plan | None, search: Search, judge: Judge) -> Run:
    data, run = search.data, {"method": name, "seed": search.seed}

    def figures(rows: np.ndarray, evaluation: Any) -> Run:
        card, paper = judge.scorecard(rows), paper_figures(rows, data, evaluation, search.seed)
        paper |= {"neighbours": card.neighbours, "recall": card.recall}
        return run | verdict_fields(card) | paper | panel_figures(card, "after")

    if plan is None:
        return plain(figures(data.features, evaluate_rows(data.features, data)))
    try:
        candidates, chosen, feasible, _ = search.run(plan)
        run = figures(edited_rows(chosen.eraser, data), chosen.evaluation)
    except Exception as error:  # whatever one method does, the others must still run
        return run | {"error": str(error) if isinstance(error, ValueError) else repr(error)}
    run |= {"feasible": feasible, "settings": chosen.settings, "seconds": chosen.seconds.running}
    return plain(run | {"curve": leakage_utility_curve([own.judged for own in candidates])})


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


def _missed(table: list[dict[str, Any]], limit: float) -> list[str]:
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
