"""All 16 rows of the TCR paper's Table 1 on three data sets, as Markdown.

Finished runs are kept in --out, so the same command resumes, and several can share the work.
"""

import sys
from pathlib import Path

import jax
from common import DATA_SETS, machine, parser

from tcrjax import data, report, workflows

BASELINES = ["inlp", "leace", "rlace", "splince", "leopard", "kram", "obliviator"]
SEEDS = dict.fromkeys(BASELINES + [f"tcr-dis+{name}" for name in BASELINES], 3)
SEEDS |= {"tcr-dis+leace": 10, "tcr-era": 10}

# The paper's test worst-group accuracy in the order of the rows, on its version of each set.
PAPER = {
    "waterbirds": "56.5 27.9 13.7 14.6 13.7 13.7 9.1 18.7 66.0 74.5 74.7 74.2 74.5 55.6 69.3 71.2",
    "bios": "78.8 59.5 59.5 59.5 59.0 59.5 44.0 58.2 81.1 81.6 81.6 81.5 81.5 57.5 83.5 86.5",
    "hatexplain": "53.3 55.6 52.6 53.3 52.6 52.6 53.1 52.6 56.7 60.6 61.1 60.6 60.6 56.9 60.0 57.4",
}
SHOWN = [
    "Method",
    "Feasible",
    "Worst group",
    "Paper",
    "Accuracy",
    "Linear leak",
    "Given task",
    "MLP leak",
    "Fit (s)",
]


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--out", type=Path, default=Path("runs/table1"))
    arguments.add_argument("--sets", nargs="+", choices=list(DATA_SETS), default=list(DATA_SETS))
    arguments.add_argument("--methods", nargs="+", choices=list(SEEDS), default=list(SEEDS))
    arguments = arguments.parse_args()

    print(machine())
    for name in arguments.sets:
        jax.clear_caches()  # or the programs of three sets would pass Linux's limit on memory maps
        columns = workflows.Columns(["concept"], task="task")
        rows = workflows.load_dataset(data.read_table(arguments.data / DATA_SETS[name]), columns, 0)
        summary = workflows.compare(
            rows,
            arguments.methods,
            SEEDS,
            workflows.Options(),
            arguments.out / name,
            lambda doing, *_, name=name: print(name, doing, file=sys.stderr, flush=True),
        )
        paper = dict(zip(["unedited", *SEEDS], PAPER[name].split(), strict=True))
        table = report.comparison_table(summary)
        print(f"\n### {name}\n\n| {' | '.join(SHOWN)} |\n|---{'|--:' * (len(SHOWN) - 1)}|")
        for row in table.rows:
            cells = dict(zip(table.header, row, strict=True), Paper=paper[row[0]])
            print(f"| {' | '.join(cells[column] for column in SHOWN)} |")
        print("", *summary["warnings"], sep="\n", flush=True)


if __name__ == "__main__":
    main()
