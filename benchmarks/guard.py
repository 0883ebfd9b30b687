"""The scorecard of LEACE, LEACE given the task and TCR-GUARD on test rows, and their frontier."""

import collections
from pathlib import Path

import jax
import numpy as np
from common import DATA_SETS, load, machine, parser, seconds
from matplotlib.figure import Figure

import tcrjax as tcr

SEEDS = 3
STRENGTHS = np.array([0.5, 2, 4], np.float32)  # beside the default, for the plot
TITLES = ["Leakage", "Upper end", "Linear", "Retained", "Worst group", "Worst group, balanced head"]


def measure(features, concept, task, split):
    """Each method's figures in percent, as (runs, titles), and the guard's by strength."""
    x, c, y = (column[split == "train"] for column in (features, concept, task))
    keys = jax.random.split(jax.random.key(0), SEEDS)

    def figures(rows, key):
        card = tcr.scorecard(
            features, rows, concept, task=task, split=split, key=key, score_val=True
        )
        found = card.findings["concept"]
        leakage = found.after.value, found.after.high, found.after.attackers["linear"]
        return 100 * np.array([*leakage, card.retained, card.wga, card.balanced_wga]), card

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
    runs = {name: [figures(rows, key) for key in keys] for name, rows in fixed.items()}
    runs["TCR-GUARD"] = [figures(guard(key), key) for key in keys]
    table = {name: np.array([numbers for numbers, _ in own]) for name, own in runs.items()}
    curve = {s: figures(guard(keys[0], s), keys[0])[0] for s in STRENGTHS}
    curve |= {0: table["LEACE given the task"].mean(0), 1: table["TCR-GUARD"].mean(0)}
    for name, own in runs.items():
        found = [card.findings["concept"] for _, card in own]
        print(name, collections.Counter((one.verdict, one.after.attacker) for one in found))
    print("Group-balanced head:", runs["unedited"][0][1].alternative.wga)
    for strength, numbers in sorted(curve.items()):
        print(f"strength {strength:g}:", numbers.round(1))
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
        for axes, column in zip(panels, (3, 5), strict=True):
            axes.plot(points[:, 0], points[:, column], "o-", label=name)
            axes.set(xlabel="The strongest attacker's leakage (%)", ylabel=f"{TITLES[column]} (%)")
        for strength, point in curve.items():
            panels[0].annotate(f"{strength:g}", point[[0, 3]], (5, -9), textcoords="offset points")
    panels[0].legend(frameon=False, title="Points are marked by strength")
    figure.savefig(arguments.plot, dpi=110)


if __name__ == "__main__":
    main()
