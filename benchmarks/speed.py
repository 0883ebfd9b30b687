"""What the user waits for, cold and then warm, beside the peers and with equal answers.

It prints the tables of docs/speed.md. Every contender runs alone in a new process, so that none
inherits another's threads, memory or compiled code. They take turns, so that a busy moment of the
machine slows all alike. Inputs are already in each library's own arrays where it has any.

Under `taskset -c 0` the second table is in CPU time, which a busy machine changes little.
"""

import contextlib
import functools
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from common import DATA_SETS, command, machine, new_process, parser, peak_gigabytes
from speed_jobs import JOBS, LARGE_JOBS, PLAIN_LEACE, made_up

SECONDS_A_TURN, ENOUGH_SECONDS = 0.4, 3.0  # of one contender's warm calls
ALL_JOBS = JOBS | LARGE_JOBS
ONE_CORE = sys.platform == "linux" and len(os.sched_getaffinity(0)) == 1

SCRIPT = """import json, sys, numpy as np
x, c = (np.load(f"{{sys.argv[1]}}/{{name}}.npy") for name in "xc")
{}
print(json.dumps(np.asarray(edited)[:10].tolist()))
"""
SCRIPTS = {
    "tcrjax": "import tcrjax as tcr; edited = tcr.erasers.leace(x, c)(x)",
    "concept-erasure": "import torch, concept_erasure; x, c = map(torch.from_numpy, (x, c))\n"
    f"edited = concept_erasure.LeaceEraser.fit(x, c, **{PLAIN_LEACE})(x)",
    "importing JAX alone": "import jax; edited = []",
}
COLUMNS = "--concept", "concept", "--task", "task", "--split", "split"
COMMANDS = "erase", "demo", "audit"


class Timing(NamedTuple):
    """Seconds for the first call, and for a unit of work when warm. Peak memory is in GB."""

    cold: float
    warm: float | None
    peak: float | None
    answer: Any


def clock():
    children = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    return time.process_time() + children if ONE_CORE else time.perf_counter()


@functools.cache
def prepared(job, who, data):
    jax.config.update("jax_enable_compilation_cache", False)
    return ALL_JOBS[job].prepare(who, data)


_results = []


def take_turn(contender, patience):
    """The seconds of each call, of as many as fit in `patience` and at least one."""
    run, times = prepared(*contender).run, []

    while sum(times) <= patience:
        start = clock()
        _results[:] = [jax.block_until_ready(run())]
        times.append(clock() - start)
    time.sleep(0.15)  # a library's idle threads spin for a while, on the next contender's cores
    return times


def conclude(contender, first, warm):
    entry, peak = prepared(*contender), peak_gigabytes()
    answer = jax.tree.map(np.asarray, entry.answer() if entry.answer else _results[0])
    return Timing(first, np.median(warm) / entry.units, peak, answer)


def time_job(job, data, turns):
    contenders = {who: (job, who, data) for who in ["tcrjax", *ALL_JOBS[job].peers]}
    with contextlib.ExitStack() as stack:
        homes = {who: stack.enter_context(new_process()) for who in contenders}
        for starting in [homes[who].submit(peak_gigabytes) for who in homes]:  # side by side
            starting.result()
        times = {who: [] for who in contenders}
        for patience in [0] + [SECONDS_A_TURN] * turns:
            for who, home in homes.items():
                if sum(times[who][1:]) < ENOUGH_SECONDS:
                    times[who] += home.submit(take_turn, contenders[who], patience).result()
        return {
            who: homes[who].submit(conclude, contenders[who], first, warm).result()
            for who, (first, *warm) in times.items()
        }


def time_scripts(folder, turns):
    """The whole of a new process, with its imports. Bytecode is cached, as `pip` leaves it."""
    for name, rows in zip("xc", made_up(20_000, 768), strict=True):
        np.save(folder / f"{name}.npy", rows)
    times, answers = {who: [] for who in SCRIPTS}, {}
    for _ in range(1 + turns):  # the first reads the disk, and may write that bytecode
        for who, work in SCRIPTS.items():
            line, start = [sys.executable, "-c", SCRIPT.format(work), folder], clock()
            printed = subprocess.run(line, check=True, stdout=subprocess.PIPE).stdout
            times[who].append(clock() - start)
            answers[who] = np.array(own) if (own := json.loads(printed)) else None
    return {who: Timing(np.median(times[who][1:]), None, None, answers[who]) for who in SCRIPTS}


def print_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def print_job(title, timings, tolerance):
    """Prints a row for each contender, and returns the peers whose answers differ from ours."""
    ours, differing = timings["tcrjax"], []
    for who, own in timings.items():
        ratios, gap = ["", ""], ""
        if own is not ours:
            ratios = [
                f"{theirs / our:.2f}" if our else ""
                for theirs, our in zip(own[:2], ours[:2], strict=True)
            ]
        if own is not ours and own.answer is not None:
            difference = np.abs(own.answer - ours.answer).max() / np.abs(ours.answer).max()
            gap = f"{difference:.0e}" if difference else "0"
            differing += [] if difference <= tolerance else [f"{title} with {who}"]
        warm = f"{own.warm * 1e3:,.{3 if own.warm < 1e-3 else 1}f}" if own.warm else ""
        peak = f"{own.peak:.2f}" if own.peak else ""
        print_row(title if own is ours else "", who, f"{own.cold:.3f}", warm, *ratios, peak, gap)
    return differing


def time_command(name, data, folder):
    """Prints its rows, and returns its name if the cache changed its answer."""
    file, out = data / DATA_SETS["waterbirds"], ("--out", folder / name)

    def run(cache, *words):
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder / f"{cache}-cache")
        return command(*words)

    if name == "demo":
        print_row("`tcrjax demo`", f"{run(name, name, *out)[1]:.1f}", "", "")
    elif name == "audit":
        _, made = run("guard", "erase", file, *COLUMNS, "--method", "tcr-guard", *out)
        print_row("`tcrjax erase --method tcr-guard`", f"{made:.1f}", "", "")
        _, audited = run(name, name, file, *COLUMNS, "--eraser", out[1], "--out", folder / "found")
        ratio = f"{audited / made:.2f} times that `erase`"
        print_row("`tcrjax audit` of that guard", f"{audited:.1f}", "", ratio)
    else:
        print_row("`tcrjax erase`", f"{run('auto', name, file, *COLUMNS, *out)[1]:.1f}", "", "")
        words = name, file, *COLUMNS, "--method", "leace", *out
        (first, cold), (again, warm) = run(name, *words), run(name, *words)
        ratio = f"{cold / warm:.2f} times warm"
        print_row("`tcrjax erase --method leace`", f"{cold:.1f}", f"{warm:.1f}", ratio)
        return [] if first["strongest_leakage"] == again["strongest_leakage"] else [name]
    return []


def main():
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the processes share one card
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # `pip` leaves every package with its bytecode
    usual = ["script", *JOBS, *COMMANDS]
    arguments = parser(__doc__)
    arguments.add_argument("--jobs", nargs="+", choices=[*usual, *LARGE_JOBS], default=usual)
    arguments.add_argument("--turns", type=int, default=3, help="of warm calls, for each")
    arguments = arguments.parse_args()
    jobs, turns, differing = arguments.jobs, arguments.turns, []
    print(machine() + (", in CPU time on one" if ONE_CORE else ""))
    with tempfile.TemporaryDirectory() as folder:
        if set(jobs) - set(COMMANDS):
            print()
            ratios = "Peer ÷ ours, cold", "Peer ÷ ours, warm"
            print_row("Job", "Run by", "Cold (s)", "Warm (ms)", *ratios, "Peak (GB)", "Differs by")
            print("|---|---|--:|--:|--:|--:|--:|--:|")
        if "script" in jobs:
            title = "A script that imports, fits and applies LEACE, 20000 × 768"
            differing += print_job(title, time_scripts(Path(folder), turns), 1e-4)
        for name in filter(ALL_JOBS.__contains__, jobs):
            job = ALL_JOBS[name]
            differing += print_job(job.title, time_job(name, arguments.data, turns), job.tolerance)
        if set(jobs) & set(COMMANDS):
            print(
                "\n| Command | Empty cache (s) | Warm cache (s) | With an empty cache, it takes |"
            )
            print("|---|--:|--:|---|")
        for name in filter(COMMANDS.__contains__, jobs):
            differing += time_command(name, arguments.data, Path(folder))
    sys.exit(f"Answers differ: {', '.join(differing)}." if differing else 0)


if __name__ == "__main__":
    main()
