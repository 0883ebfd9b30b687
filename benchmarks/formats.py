"""Waterbirds in each file format: whether `tcrjax erase` gives one result, and the time to read."""

import json
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from common import load, machine, parser

from tcrjax import data, workflows


def write(folder, features, concept, task, split):
    """For each format: the file, its label files, and the features' name."""
    np.savez(folder / "rows.npz", features=features, concept=concept, task=task, split=split)
    np.save(folder / "rows.npy", features)
    labels = pd.DataFrame({"concept": concept, "task": task, "split": split})
    labels.to_csv(folder / "labels.csv", index=False)
    labels.assign(features=list(features)).to_parquet(folder / "rows.parquet")
    wide = pd.concat([pd.DataFrame(features).add_prefix("f_"), labels], axis=1)
    wide.to_csv(folder / "rows.csv")
    wide = wide.astype({"concept": float}).replace({"split": {"val": "Validation"}})
    wide.to_csv(folder / "excel.csv", sep=";", decimal=",", encoding="utf-8-sig", index=False)
    return {
        ".npz": ("rows.npz", [], "features"),
        "Parquet, a list column": ("rows.parquet", [], "features"),
        "CSV, 128 columns": ("rows.csv", [], "f_*"),
        "CSV, semicolons and decimal commas": ("excel.csv", [], "f_*"),
        ".npy and a label file": ("rows.npy", [folder / "labels.csv"], "features"),
    }


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--method", default="leace")
    arguments = arguments.parse_args()
    print(machine(), end="\n\n")
    print("| Format | Read (s) | Worst group before | After | Same eraser | Same metrics |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        folder, first, same = Path(name), None, []
        files = write(folder, *load(arguments.data, "waterbirds"))
        for title, (file, labels, features) in files.items():
            start = time.perf_counter()
            columns = workflows.Columns(["concept"], features, "task")
            rows = workflows.load_dataset(data.read_table(folder / file, labels), columns, 0)
            seconds = time.perf_counter() - start
            found = workflows.erase(rows, arguments.method, workflows.Options(), folder / "out")
            edited = np.asarray(data.load(folder / "out")(rows.features))
            result = edited.tobytes(), json.dumps([found["before"], found["after"]])
            first = first or result
            same += [own == other for own, other in zip(result, first, strict=True)]
            figures = (f"{found[when]['wga']:.2%}" for when in ("before", "after"))
            print("|", " | ".join([title, f"{seconds:.2f}", *figures, *map(str, same[-2:])]), "|")
    raise SystemExit(not all(same))


if __name__ == "__main__":
    main()
