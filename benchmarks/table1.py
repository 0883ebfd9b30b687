"""The TCR paper's erasure tables (1 and 8 to 11) as Markdown, and its Figures 2a, 4a, 4b and 5.

Finished runs are kept in --out, so the same command resumes. Delete them after changing the code.
"""

from pathlib import Path

import jax
import numpy as np
from common import DATA_SETS, load, machine, parser
from matplotlib.figure import Figure
from protocol import BASELINES, dataset, mean_and_spread, percent, print_table, runs_of

METHODS = [*BASELINES, *(f"tcr-dis+{name}" for name in BASELINES), "tcr-era"]
FIGURES = {
    "wga": "Worst group",
    "accuracy": "Accuracy",
    "conditional_leakage": "Given task",
    "mlp_leakage": "MLP leak",
    "seconds": "Fit (s)",
}
# Its Tables 1, 9, 10, 11 and 8, each from the unedited features through `METHODS`.
PAPER = {
    "waterbirds": """
        56.5 27.9 13.7 14.6 13.7 13.7 9.1 18.7 66.0 74.5 74.7 74.2 74.5 55.6 69.3 71.2
        89.0 85.2 85.7 85.6 85.7 85.7 78.4 84.7 88.6 88.5 89.0 88.6 88.9 85.1 88.1 89.7
        85.7 60.6 72.4 72.4 72.1 72.6 44.6 63.3 56.4 60.8 59.6 61.0 59.0 53.0 59.6 51.9
        79.8 71.0 74.6 74.5 75.1 74.1 40.7 68.4 76.8 78.6 78.4 74.3 78.6 63.5 75.0 65.8
        – 1.4 0.03 39 0.03 11 5.4 1.7 48 47 85 47 57 52 49 4.1""",
    "bios": """
        78.8 59.5 59.5 59.5 59.0 59.5 44.0 58.2 81.1 81.6 81.6 81.5 81.5 57.5 83.5 86.5
        96.8 71.7 76.6 76.6 76.5 76.6 68.2 75.1 87.2 94.7 94.6 94.6 94.6 74.4 89.1 92.7
        98.6 77.6 95.1 95.0 94.6 95.0 58.7 86.4 89.2 95.8 95.8 96.0 95.7 65.5 96.5 91.8
        98.9 93.6 98.1 98.0 97.5 98.0 76.6 93.4 98.3 98.6 98.6 98.6 98.6 76.4 98.5 97.8
        – 5.6 0.03 65 0.15 47 37 93 42 41 189 41 89 56 53 10""",
    "hatexplain": """
        53.3 55.6 52.6 53.3 52.6 52.6 53.1 52.6 56.7 60.6 61.1 60.6 60.6 56.9 60.0 57.4
        71.6 65.8 67.6 67.3 67.5 67.6 62.2 64.4 59.3 65.0 65.2 64.9 65.0 62.4 64.8 67.7
        51.9 30.0 33.4 33.6 33.3 33.3 22.9 24.3 5.5 10.2 10.3 10.0 10.4 11.4 12.9 24.8
        42.8 31.4 36.0 36.4 36.9 35.4 11.4 21.5 32.6 37.8 38.2 37.5 38.2 15.7 33.6 28.7
        – 3.1 0.02 97 0.10 53 45 12 36 33 113 33 87 52 54 8.2""",
}


def row(method, runs, published):
    def ours(figure):
        if figure not in runs[0]:
            return "–"
        if figure == "seconds":
            return f"{np.median([run[figure] for run in runs]):.2f}"
        values = percent(runs, figure)
        return mean_and_spread(values) if figure == "wga" else f"{values.mean():.1f}"

    met = f"{sum(run['feasible'] for run in runs)}/{len(runs)}" if "feasible" in runs[0] else "–"
    beside = (f"{ours(name)} ({theirs})" for name, theirs in zip(FIGURES, published, strict=True))
    return [method, met, ours("leakage"), *beside]


def draw(trade_off, similarity, found):
    for index, method in enumerate(BASELINES):
        for name, marker in ((method, "o"), (f"tcr-dis+{method}", "^")):
            plot(trade_off, similarity, found.get(name), name, f"C{index}", marker)
    plot(trade_off, similarity, found.get("tcr-era"), "tcr-era", "black", "*")
    trade_off.set_xlabel("Test linear leakage (%)")
    similarity.set_xlabel("Linear CKA with the unedited features (%)")


def plot(trade_off, similarity, runs, name, colour, marker):
    if not runs:
        return
    if "+" not in name:
        curves = np.ma.masked_invalid(percent(runs, "curve")).mean(axis=0)
        trade_off.plot(curves[:, 1], curves[:, 2], color=colour, marker=marker)
    point = percent(runs, "cka").mean(), percent(runs, "wga").mean()
    similarity.plot(*point, marker, color=colour, label=name)


def main(argv=None):
    arguments = parser(__doc__)
    arguments.add_argument("--out", type=Path, default=Path("runs/table1"))
    arguments.add_argument("--sets", nargs="+", choices=list(DATA_SETS), default=list(DATA_SETS))
    arguments.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    arguments.add_argument("--seeds", type=int, default=3, help="the paper has 10")
    arguments = arguments.parse_args(argv)

    print(machine(), "The paper's figures are in parentheses.", sep="\n")
    figure = Figure(figsize=(3.4 * len(arguments.sets) + 2, 6.4), layout="constrained")
    panels = figure.subplots(2, len(arguments.sets), squeeze=False, sharey="col")
    for name, (trade_off, similarity) in zip(arguments.sets, panels.T, strict=True):
        jax.clear_caches()  # or the programs of three sets would pass Linux's limit on memory maps
        data = dataset(*load(arguments.data, name))
        found = runs_of(data, arguments.methods, arguments.seeds, arguments.out / name)
        columns = np.reshape(PAPER[name].split(), (len(FIGURES), -1))
        published = dict(zip(["unedited", *METHODS], columns.T, strict=True))
        print(f"\n### {name}")
        rows = [row(method, runs, published[method]) for method, runs in found.items()]
        print_table(["Method", "Feasible", "Linear leak", *FIGURES.values()], rows)
        draw(trade_off, similarity, found)
        trade_off.set_title(name)
    for axes in panels[:, 0]:
        axes.set_ylabel("Test worst-group accuracy (%)")
    figure.legend(*similarity.get_legend_handles_labels(), loc="outside right", frameon=False)
    figure.savefig(arguments.out / "trade-offs.png", dpi=90)


if __name__ == "__main__":
    main()
