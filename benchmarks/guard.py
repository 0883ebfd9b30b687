"""The scorecard of LEACE, LEACE given the task and TCR-GUARD on test rows, and their frontier."""

from pathlib import Path

import jax
import numpy as np
from common import DATA_SETS, load, machine, parser, seconds
from matplotlib.figure import Figure

import tcrjax as tcr

SEEDS = 5
STRENGTHS = np.array([0.25, 0.5, 1.5, 2.5], np.float32)  # beside the default, for the plot
TITLES = ["Worst group", "Linear leakage", "Fresh linear", "Fresh nonlinear", "Retained"]


def measure(features, concept, task, split):
    """Each method's figures in percent, as (runs, titles), and the guard's by strength."""
    x, c, y = (column[split == "train"] for column in (features, concept, task))
    keys = jax.random.split(jax.random.key(0), SEEDS)

    def figures(rows, key):
        found = tcr.evaluation.evaluate(
            rows, concept, task=task, split=split, key=key, original=features
        )
        return 100 * np.array([found.wga, found.leakage, *found.fresh[:2], found.retained])

    def guard(key, strength=1.0):
        return tcr.erasers.tcr_guard(x, c, task=y, key=key, strength=strength)(features)

    first, warm = (seconds(lambda: guard(keys[0])) for _ in range(2))
    print(f"TCR-GUARD fits in {warm:.1f} s, after {first - warm:.1f} s of compiling")
    fixed = {
        "unedited": features,
        "LEACE": tcr.erasers.leace(x, c)(features),
        "LEACE given the task": tcr.erasers.leace(x, c, given=y)(features),
    }
    # For a closed form, the seeds vary only the attacker.
    table = {name: np.array([figures(rows, key) for key in keys]) for name, rows in fixed.items()}
    table["TCR-GUARD"] = np.array([figures(guard(key), key) for key in keys])
    curve = {s: figures(guard(keys[0], s), keys[0]) for s in STRENGTHS}
    curve |= {0: table["LEACE given the task"].mean(0), 1: table["TCR-GUARD"].mean(0)}
    return table, dict(sorted(curve.items()))


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--plot", type=Path, default=Path("frontier.png"))
    arguments = arguments.parse_args()
    print(machine())
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    panels = figure.subplots(1, 2)
    for name in DATA_SETS:
        print(f"\n### {name}\n")
        table, curve = measure(*load(arguments.data, name))
        print(f"\n| Method | {' | '.join(TITLES)} |\n|---{'|--:' * len(TITLES)}|")
        for method, runs in table.items():
            cells = (
                f"{m:.1f} ±{s:.1f}" for m, s in zip(runs.mean(0), runs.std(0, ddof=1), strict=True)
            )
            print(f"| {method} | {' | '.join(cells).replace(' ±0.0', '')} |", flush=True)
        points = np.array(list(curve.values()))
        for axes, column in zip(panels, (4, 0), strict=True):
            axes.plot(points[:, 3], points[:, column], "o-", label=name)
            axes.set(xlabel="Fresh nonlinear leakage (%)", ylabel=f"{TITLES[column]} (%)")
        for strength, point in curve.items():
            panels[0].annotate(f"{strength:g}", point[[3, 4]], (5, -9), textcoords="offset points")
    panels[0].legend(frameon=False, title="Points are marked by strength")
    figure.savefig(arguments.plot, dpi=110)


if __name__ == "__main__":
    main()
