"""What each eraser keeps against what it leaks."""

from pathlib import Path

import jax
import numpy as np
from common import DATA_SETS, load, machine, parser
from matplotlib.figure import Figure

import tcrjax as tcr

STRENGTHS = 0.125, 0.25, 0.5, 1, 2, 4


def figures(card):
    return 100 * np.array([card.leakage["concept"], card.retained, card.wga, card.balanced_wga])


def frontier(folder, names, path):
    """Each eraser is fitted on the train and validation rows."""
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    panels, key = figure.subplots(1, len(names), sharey=True, squeeze=False)[0], jax.random.key(0)
    for name, axes in zip(names, panels, strict=True):
        features, concept, task, split = load(folder, name)
        x, c, y = (column[split != "test"] for column in (features, concept, task))
        judge = tcr.evaluation.Judge(features, concept, task=task, split=split)
        erasers = {
            "LEACE given the task": [tcr.erasers.leace(x, c, given=y)],
            "TCR-GUARD": [tcr.erasers.tcr_guard(x, c, task=y, key=key, strength=s) for s in (1, 4)],
            "BLUR": [tcr.erasers.blur(x, c, task=y, strength=s) for s in STRENGTHS],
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
    arguments.add_argument("--sets", nargs="+", default=list(DATA_SETS), choices=list(DATA_SETS))
    arguments.add_argument("--plot", type=Path, required=True, help="the picture to write")
    arguments = arguments.parse_args()
    print(machine())
    frontier(arguments.data, arguments.sets, arguments.plot)


if __name__ == "__main__":
    main()
