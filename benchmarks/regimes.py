"""The TCR paper's Figure 2 on HateXplain: worst-group accuracy as the train rows change.

Finished runs are kept in --out, so the same command resumes. Delete them after changing the code.
"""

from pathlib import Path

import numpy as np
from common import load, parser
from matplotlib.figure import Figure
from protocol import BASELINES, dataset, mean_and_spread, percent, print_table, runs_of

import tcrjax as tcr

METHODS = [*BASELINES, "tcr-era", "tcr-dis+leace", "leace-given"]
ROWS = 800  # as many as the scarcest group allows at every value
USUAL = {"imbalance": 0.5, "agreement": 0.9}
SWEEPS = {
    "imbalance": ("Label imbalance P(y = 0)", [0.5, 0.6, 0.75]),
    "agreement": ("Spurious correlation P(y = c)", [0.5, 0.7, 0.9]),
}


def resampled(features, concept, task, split, **regime):
    """The set with its train rows resampled. Validation and test rows stay as they are."""
    train = np.flatnonzero(split == "train")
    chosen = tcr.evaluation.resample(concept[train], task[train], size=ROWS, **regime)
    rows = np.concatenate([train[chosen], np.flatnonzero(split != "train")])
    return dataset(features[rows], concept[rows], task[rows], split[rows])


def draw(axes, values, results):
    """A hollow point missed the leakage limit in some run."""
    rows = []
    for method in results[0]:
        colour = f"C{METHODS.index(method)}" if method in METHODS else "black"
        runs = [found[method] for found in results]
        mean = np.array([percent(own, "wga").mean() for own in runs])
        missed = np.array([any(run.get("feasible") is False for run in own) for own in runs])
        line = ":" if method == "unedited" else "-"
        axes.plot(values, mean, f"o{line}", color=colour, label=method)
        axes.plot(np.array(values)[missed], mean[missed], "o", color=colour, mfc="white", zorder=3)
        cells = zip(runs, missed, strict=True)
        rows.append(
            [method, *(mean_and_spread(percent(r, "wga")) + "*" * int(m) for r, m in cells)]
        )
    print_table([axes.get_xlabel(), *map(str, values)], rows)


def main(argv=None):
    arguments = parser(__doc__)
    arguments.add_argument("--out", type=Path, default=Path("runs/regimes"))
    arguments.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    arguments.add_argument("--seeds", type=int, default=3)
    arguments = arguments.parse_args(argv)
    rows = load(arguments.data, "hatexplain")

    def runs(regime):
        out = arguments.out / "imbalance-{imbalance}-agreement-{agreement}".format(**regime)
        data = resampled(*rows, **regime)
        return runs_of(data, arguments.methods, arguments.seeds, out, details=False)

    figure = Figure(figsize=(9, 3.8), layout="constrained")
    panels = figure.subplots(1, 2)
    for axes, (name, (title, values)) in zip(panels, SWEEPS.items(), strict=True):
        axes.set(xlabel=title, ylabel="Test worst-group accuracy (%)")
        draw(axes, values, [runs(USUAL | {name: value}) for value in values])
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(arguments.out / "regimes.png", dpi=110)


if __name__ == "__main__":
    main()
