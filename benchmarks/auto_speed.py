"""`tcrjax erase` with no options, from the start of a process to its report, with no cache.

With `--against`, another checkout of tcrjax takes turns with this one.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import DATA_SETS, machine, parser

WIDTH = 768


def write_rows(path, count):
    """Eight directions hold the concept in their means and spreads, and the variances decay."""
    random = np.random.default_rng(0)
    task = random.integers(0, 2, count)
    concept = task ^ (random.random(count) > 0.7)
    rows = random.standard_normal((count, WIDTH), np.float32)
    rows[:, 1] += 3 * task
    rows[:, ::96] = rows[:, ::96] * (1 + 0.5 * concept[:, None]) + concept[:, None]
    rotation = np.linalg.qr(random.normal(size=(WIDTH, WIDTH)))[0]
    mixing = rotation / np.sqrt(np.arange(1, WIDTH + 1))[:, None]
    np.savez(path, features=rows @ mixing.astype(np.float32), concept=concept, task=task)
    return path


def timed(checkout, folder, words):
    """The command's seconds, its peak gigabytes and its summary."""
    settings = {"PYTHONPATH": str(checkout), "JAX_COMPILATION_CACHE_DIR": ""}
    with tempfile.TemporaryDirectory(dir=folder) as own, Path(own, "printed").open("w+") as printed:
        line = [sys.executable, "-m", "tcrjax", *map(str, words), "--json", "--out", "out"]
        start = time.perf_counter()
        process = subprocess.Popen(line, cwd=own, env=os.environ | settings, stdout=printed)
        usage = os.wait4(process.pid, 0)[2]
        seconds = time.perf_counter() - start
        printed.seek(0)
        return seconds, usage.ru_maxrss * 1024 / 1e9, json.load(printed)


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--against", type=Path, help="another checkout")
    arguments.add_argument("--jobs", nargs="+", default=["demo", "waterbirds", "10000", "100000"])
    given = arguments.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        for job in given.jobs:
            words = ["demo"]
            if job != "demo":
                file = given.data / DATA_SETS[job] if job in DATA_SETS else None
                file = file or write_rows(Path(folder, "rows.npz"), int(job))
                words = ["erase", file.resolve(), "--concept", "concept", "--task", "task"]
                words += ["--method", "auto", "--max-leakage", 0.1]
            for checkout in filter(None, [Path(__file__).parent.parent, given.against]):
                seconds, peak, found = timed(checkout.resolve(), folder, words)
                card = found["scorecard"]
                cells = f"{seconds:.1f} s", f"{peak:.2f} GB", found["method"], found["settings"]
                cells += found["verdicts"], found["strongest_leakage"], f"{card['retained']:.3f}"
                print(job, checkout.name, *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
