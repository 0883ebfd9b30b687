"""The TCR paper's Figure 2 on HateXplain: worst-group accuracy as the train rows change."""

import dataclasses
import json
import sys
from pathlib import Path

import numpy as np
from common import DATA_SETS, parser
from matplotlib.figure import Figure

import tcrjax as tcr
from tcrjax import data, workflows

METHODS = ["leace", "leace-given", "tcr-dis+leace"]
SEEDS = 3
# Each sweep keeps one number of train rows, which its scarcest group allows at every value.
SWEEPS = {
    "imbalance": ("Label imbalance P(y = 0)", [0.5, 0.6, 0.7, 0.8], 1600),
    "agreement": ("Spurious correlation P(y = c)", [0.5, 0.65, 0.8, 0.9], 800),
}


def resampled(table, **regime):
    """The table with its train rows resampled. Validation and test rows stay as they are."""
    columns = {name: np.asarray(values) for name, values in table.columns.items()}
    train = np.flatnonzero(columns["split"] == "train")
    chosen = tcr.evaluation.resample(columns["concept"][train], columns["task"][train], **regime)
    rows = np.concatenate([train[chosen], np.flatnonzero(columns["split"] != "train")])
    return dataclasses.replace(table, columns={name: v[rows] for name, v in columns.items()})


def draw(axes, values, tables):
    for index, rows in enumerate(zip(*tables, strict=True)):
        colour = f"C{index - 1}" if index else "grey"
        mean, spread = 100 * np.array([(row["wga"], row["wga_sd"] or 0) for row in rows]).T
        axes.errorbar(values, mean, spread, marker="o", color=colour, label=rows[0]["method"])
        missed = np.array([row["feasible"] not in (None, row["runs"]) for row in rows])
        axes.plot(np.array(values)[missed], mean[missed], "o", color=colour, mfc="white", zorder=3)


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--out", type=Path, default=Path("runs/regimes"))
    arguments = arguments.parse_args()
    table = data.read_table(arguments.data / DATA_SETS["hatexplain"])
    columns = workflows.Columns(["concept"], task="task")

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    panels = figure.subplots(1, 2)
    for axes, (name, (title, values, size)) in zip(panels, SWEEPS.items(), strict=True):
        tables = []
        for value in values:
            rows = workflows.load_dataset(resampled(table, size=size, **{name: value}), columns, 0)
            out = arguments.out / f"{name}-{value}"
            tables.append(
                workflows.compare(rows, METHODS, SEEDS, workflows.Options(), out)["table"]
            )
            found = {row["method"]: (round(row["wga"], 3), row["feasible"]) for row in tables[-1]}
            print(name, value, json.dumps(found), file=sys.stderr, flush=True)
        draw(axes, values, tables)
        axes.set(xlabel=f"{title}, {size} train rows", ylabel="Test worst-group accuracy (%)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(arguments.out / "regimes.png", dpi=110)


if __name__ == "__main__":
    main()
