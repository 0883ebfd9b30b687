"""The TCR paper's Figure 3 at a small scale: TCR's gain by crop grid and set of concepts.

One teacher and its baselines serve all grids. Networks are kept in --out, so the command resumes.
"""

from pathlib import Path

import numpy as np
from common import machine, parser
from protocol import print_table

from tcrjax import data, report, workflows

CONCEPTS = 2, 5, 10, 20
# The paper's mean gain over SPKD for each grid: over all pairs of sets, and over unequal ones.
PAPER = {1: ("-0.35", "–"), 2: ("+1.05", "+0.48"), 3: ("+1.78", "+1.16"), 4: ("+1.88", "+1.39")}


def gains(table, baseline):
    """In points, with a row for each set trained on and a column for each set scored on."""

    def recovered(method):
        rows = (row["recoverability"] for row in table if row["method"] == method)
        return 100 * np.array([[row[str(count)] for count in CONCEPTS] for row in rows], float)

    return recovered("tcr") - recovered(baseline)


def main(argv=None):
    arguments = parser(__doc__)
    arguments.add_argument("--out", type=Path, default=Path("runs/scales"))
    arguments.add_argument("--grids", nargs="+", type=int, choices=list(PAPER), default=list(PAPER))
    arguments.add_argument("--teacher-epochs", type=int, default=30)
    arguments.add_argument("--epochs", type=int, default=16)
    arguments.add_argument("--seeds", type=int, default=1)
    arguments = arguments.parse_args(argv)

    print(machine())
    images, rows = data.read_images(arguments.data / "cifar100_subset.npz"), []
    settings = {"teacher_epochs": arguments.teacher_epochs, "epochs": arguments.epochs}
    settings |= {"concepts": CONCEPTS, "tcr_beta": "paper"}
    methods, seeds = ["kd", "spkd", "tcr"], range(arguments.seeds)
    equal = np.eye(len(CONCEPTS), dtype=bool)
    for grid in arguments.grids:
        own = settings | {"grid": grid}
        summary = workflows.distill(images, "small", own, methods, seeds, None, arguments.out)
        print(f"\n### Grid {grid}")
        for table in (report.distill_table(summary), report.gains_table(summary)):
            print_table(table.header, table.rows)
        kd, spkd = (gains(summary["table"], name) for name in methods[:2])
        means = (f"{part.mean():+.1f}" for part in (kd[equal], kd[~equal], spkd, spkd[~equal]))
        same, other, *over_spkd = means
        beside = (f"{ours} ({theirs})" for ours, theirs in zip(over_spkd, PAPER[grid], strict=True))
        rows.append([f"{grid} × {grid}", same, other, *beside])
    titles = "Over KD, same set", "Other sets", "Over SPKD, all sets", "Other sets"
    print_table(["Grid", *titles], rows)


if __name__ == "__main__":
    main()
