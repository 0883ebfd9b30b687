"""What the benchmarks share: the data sets, the command line and timing."""

import argparse
import json
import multiprocessing
import os
import resource
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np

DATA_SETS = {
    "waterbirds": "waterbirds.npz",
    "bios": "bios_surgeon_nurse.npz",
    "hatexplain": "hatexplain_gender.npz",
}


def parser(description):
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--data", type=Path, required=True, help="folder of the .npz files")
    return arguments


def load(folder, name):
    """`features`, `concept`, `task` and `split` of one erasure set."""
    with np.load(folder / DATA_SETS[name]) as data:
        return data["features"].astype(np.float32), data["concept"], data["task"], data["split"]


def seconds(function):
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def command(*words):
    """What a command prints as JSON, and its seconds, in a new process."""
    start = time.perf_counter()
    line = [sys.executable, "-m", "tcrjax", *map(str, words), "--json", "--overwrite"]
    result = subprocess.run(line, check=False, stdout=subprocess.PIPE)
    if result.returncode != 1 or not result.stdout:  # with a summary, 1 is an answer
        result.check_returncode()
    return json.loads(result.stdout), time.perf_counter() - start


def race(contenders, rounds):
    """For each function, its first call's extra time (compiling) and its median warm time.

    The calls are interleaved, so that a busy moment slows all contenders alike.
    """
    first = {name: seconds(function) for name, function in contenders.items()}
    warm = np.median([[seconds(f) for f in contenders.values()] for _ in range(rounds)], axis=0)
    return {name: (max(first[name] - t, 0), t) for name, t in zip(first, warm, strict=True)}


def peak_gigabytes():
    """The most memory that this process has held."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1e9 if sys.platform == "darwin" else 1e9 / 1024)


def new_process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def in_new_process(function, *arguments):
    with new_process() as process:
        return process.submit(function, *arguments).result()


def machine():
    return f"JAX {jax.__version__}, {jax.devices()[0].device_kind}, {os.cpu_count()} cores"
