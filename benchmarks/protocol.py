"""The TCR paper's erasure protocol without the scorecard, which would take most of the time."""

import json
import sys

import numpy as np

from tcrjax.core import plain, quiet
from tcrjax.datasets import as_dataset
from tcrjax.erasers import CATALOGUE
from tcrjax.evaluation import evaluate_rows, leakage_utility_curve, paper_figures
from tcrjax.search import plan_for
from tcrjax.search._search import Search, edited_rows

LIMIT = 0.1
BASELINES = ["inlp", "leace", "rlace", "splince", "leopard", "kram", "obliviator"]


def dataset(features, concept, task, split):
    return as_dataset(features, concept, task=task, split=split).for_fitting(0)


def runs_of(data, methods, seeds, out, details=True):
    """Each method's runs, one for each seed if it is random. Those kept in `out` are reused."""
    out.mkdir(parents=True, exist_ok=True)
    found = {name: [] for name in ["unedited", *methods]}
    for seed in range(seeds):
        search = Search(data, seed, LIMIT, {}, quiet)  # one TCR-DIS network serves all followers
        for name, runs in found.items():
            first = CATALOGUE.get(name.split("+")[0])
            if seed and not (first and first.needs_key):
                continue
            path = out / f"{name}-seed{seed}.json"
            if not path.exists():
                print(out.name, name, "seed", seed, file=sys.stderr, flush=True)
                path.write_text(json.dumps(plain(_run(name, search, details))))
            runs.append(json.loads(path.read_text()))
    return found


def _run(name, search, details):
    data = search.data
    if name == "unedited":
        rows, evaluation, run = data.features, evaluate_rows(data.features, data), {}
    else:
        candidates, chosen, feasible, _ = search.run(plan_for(name, data))
        rows, evaluation = edited_rows(chosen.eraser, data), chosen.evaluation
        run = {"feasible": feasible, "settings": chosen.settings, "seconds": chosen.seconds.running}
        run["curve"] = leakage_utility_curve([own.judged for own in candidates])
    figures = paper_figures(rows, data, evaluation, search.seed) if details else {}
    return run | figures | {"wga": evaluation.wga}


def percent(runs, figure):
    return 100 * np.array([run[figure] for run in runs], float)


def mean_and_spread(values):
    return f"{np.mean(values):.1f}" + (f" ±{np.std(values, ddof=1):.1f}" if len(values) > 1 else "")


def print_table(header, rows):
    print(f"\n| {' | '.join(header)} |\n|---{'|--:' * (len(header) - 1)}|")
    print(*(f"| {' | '.join(map(str, row))} |" for row in rows), sep="\n", flush=True)
