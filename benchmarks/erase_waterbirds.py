"""The TCR paper's method on Waterbirds, as a user runs it: a new process for each seed.

The first seed starts with an empty compilation cache, which later seeds reuse.
"""

import os
import tempfile
from pathlib import Path

import numpy as np
from common import DATA_SETS, command, load, machine, parser

import tcrjax as tcr


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--seeds", type=int, default=5)
    arguments = arguments.parse_args()
    file = arguments.data / DATA_SETS["waterbirds"]
    _, concept, task, split = load(arguments.data, "waterbirds")
    print(machine())
    figures = []
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "erased"
        os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{folder}/cache"
        for seed in range(arguments.seeds):
            columns = "--concept", "concept", "--task", "task", "--method", "tcr-dis+leace"
            summary, seconds = command("erase", file, *columns, "--seed", seed, "--out", out)
            after = summary["after"]
            figures.append(after["wga"])
            print(
                f"seed {seed}: {seconds:.0f} s, worst group {after['wga']:.1%}, leakage "
                f"{after['train']['leakage']:.1%} (train), {after['val']['leakage']:.1%} (val)",
                flush=True,
            )
        command("apply", out / "eraser.safetensors", file, "--out", out / "edited.npy")
        again = tcr.evaluation.evaluate(
            np.load(out / "edited.npy"), concept, task=task, split=split
        )
        assert again.wga == figures[-1] and again.accuracy == after["accuracy"]
        print(f"mean worst group {np.mean(figures):.1%}; `apply` reproduces the last run")


if __name__ == "__main__":
    main()
