"""What `auto` keeps at each budget, whether test rows bear out its promises, and the frontier."""

import collections
from pathlib import Path

import jax
import numpy as np
from common import DATA_SETS, load, machine, parser
from matplotlib.figure import Figure
from tables import census

import tcrjax as tcr

BUDGETS = {"waterbirds": [0.15, 0.3], "bios": [0.15], "hatexplain": [0.15]}
BUDGETS |= {"binary table": [0.2], "mixed table": [0.2]}
STRENGTHS = 0.125, 0.25, 0.5, 1, 2, 4
TITLES = "Leakage", "Retained", "Worst group", "Worst group, balanced head"


def rows_of(folder, name, seed):
    """A simulated table is drawn anew for each seed."""
    if name in DATA_SETS:
        return load(folder, name)
    features, concept, task = census(seed, name == "mixed table")
    return features, concept, task, np.resize(["train"] * 3 + ["val", "test"], len(task))


def figures(card):
    return 100 * np.array([card.leakage["concept"], card.retained, card.wga, card.balanced_wga])


def budgets(folder, names, seeds):
    lines = []
    for name in names:
        for budget in BUDGETS[name]:
            runs, counts = [], collections.Counter()
            for seed in seeds:
                features, concept, task, split = rows_of(folder, name, seed)
                how = {"task": task, "split": split, "key": jax.random.key(seed)}
                found = tcr.fit("auto", features, concept, max_leakage=budget, **how)
                finding = found.scorecard.findings["concept"]
                runs.append(figures(found.scorecard))
                # `met` has seen the test rows, so it is `feasible` that makes a prediction.
                counts["promised"] += found.feasible
                counts["borne out"] += found.feasible and finding.after.low <= budget
                counts["met"] += found.met
                counts["removed"] += finding.verdict == "removed"
                outcome = found.feasible, found.met, finding.verdict, finding.obstacle
                choice = found.method, found.settings, len(found.candidates), finding.after.attacker
                print(name, budget, seed, runs[-1].round(1), *outcome, *choice, flush=True)
            cells = map("{:.1f} ±{:.1f}".format, np.mean(runs, 0), np.std(runs, 0))
            lines.append(" | ".join(map(str, [name, budget, *cells, *counts.values()])))
    print(" | ".join(["Rows", "Budget", *TITLES, *counts]), *lines, sep="\n")


def frontier(folder, names, path):
    """Each eraser is fitted on the train and validation rows, as `auto`'s choice is."""
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    panels, key = figure.subplots(1, len(names), sharey=True, squeeze=False)[0], jax.random.key(0)
    for name, axes in zip(names, panels, strict=True):
        features, concept, task, split = load(folder, name)
        x, c, y = (column[split != "test"] for column in (features, concept, task))
        judge = tcr.evaluation.Judge(features, concept, task=task, split=split, score_val=False)
        erasers = {
            "LEACE given the task": [tcr.erasers.leace(x, c, given=y)],
            "TCR-GUARD": [tcr.erasers.tcr_guard(x, c, task=y, key=key, strength=s) for s in (1, 4)],
            "BLUR": [tcr.erasers.blur(x, c, task=y, key=key, strength=s) for s in STRENGTHS],
            "CELLS": [tcr.erasers.cells(x, c, task=y)],
        }
        for title, own in erasers.items():
            points = np.array([figures(judge.scorecard(eraser(features))) for eraser in own])
            print(name, title, points.round(1).tolist(), flush=True)
            axes.plot(*points.T[:2], "o-", label=title)
        print(name, "bound", judge.bounds(np.asarray(erasers["CELLS"][0](features))))
        axes.set(title=name, xlabel="Strongest attacker's leakage (%)", xlim=(0, None))
    panels[0].set(ylabel="Variance retained (%)", ylim=(0, 100))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=110)


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--sets", nargs="+", default=list(BUDGETS), choices=list(BUDGETS))
    arguments.add_argument("--seeds", nargs="+", type=int, default=range(5))
    arguments.add_argument("--plot", type=Path, help="draw the frontier here, and do no more")
    arguments = arguments.parse_args()
    print(machine())
    if arguments.plot:
        frontier(
            arguments.data, [own for own in arguments.sets if own in DATA_SETS], arguments.plot
        )
    else:
        budgets(arguments.data, arguments.sets, arguments.seeds)


if __name__ == "__main__":
    main()
