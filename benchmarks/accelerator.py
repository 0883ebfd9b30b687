"""On a GPU: the numerical tests, then the time of each main job, within ten minutes.

It needs the extras `test` and `bench`, with JAX and PyTorch built for the card. Each job has
its own process and no compilation cache. One that fails or runs out of time is reported, the others
still run, and the exit status is 1.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import speed_jobs
from common import machine

import tcrjax as tcr

SECONDS, SECONDS_FOR_TESTS = 570, 270
TESTS = [
    *("tests/numerics", "tests/concepts", "tests/topology", "tests/editing"),
    *("tests/erasers/test_leace.py", "tests/erasers/test_rounding.py"),
    *("tests/erasers/test_blur.py", "tests/erasers/test_align.py", "tests/audit/test_sweep.py"),
]


def labelled_rows(count, width):
    """A concept in the first 8 columns, a task that goes with it in the last, and a split."""
    features, concept = speed_jobs.made_up(count, width)
    task = concept ^ (np.random.default_rng(1).random(count) < 0.3)
    features[:, -1] += 3 * task
    return features, concept, task, np.resize(["train", "train", "val", "test"], count)


def auto(count, width):
    features, concept, task, split = labelled_rows(count, width)
    return lambda: tcr.fit("auto", features, concept, task=task, split=split).scorecard.retained


def scorecard(count, width):
    features, concept, task, split = labelled_rows(count, width)
    edited = tcr.erasers.leace(features[split == "train"], concept[split == "train"])(features)
    how = {"task": task, "split": split}
    return lambda: tcr.scorecard(features, edited, concept, **how).leakage["concept"]


def penalty(count, width):
    features, concept, task, _ = labelled_rows(count, width)
    step = jax.jit(jax.value_and_grad(lambda x: tcr.penalty(x, concept == 1, given=task == 1)))
    rows = jax.device_put(features)
    return lambda: jax.block_until_ready(step(rows))[0]


def align(count, width):
    features, concept, *_ = labelled_rows(count, width)
    rows = jax.device_put(features)

    def run():
        edited = tcr.erasers.align(rows, concept, key=jax.random.key(0))(rows, concept)
        return (edited - rows).std()

    return run


def sweep(count, seeds):
    keys, shears = jax.random.split(jax.random.key(0), seeds), np.linspace(0, 2, 8)
    return lambda: tcr.audit.shear_sweep(shears, keys, count).counts.mean()


def leace(count, width, who="tcrjax"):
    entry = speed_jobs.leace(count, width, who, None)
    return entry.run, lambda: abs(entry.answer()).mean()


def peer(count, width):
    return leace(count, width, "concept-erasure")


# For each: its title, a figure by which to compare machines, its size and its tiny size.
JOBS = {
    leace: ("LEACE fit, {} × {}", "mean magnitude", (100_000, 768), (400, 12)),
    peer: ("The same by `concept-erasure`", "mean magnitude", (100_000, 768), (400, 12)),
    penalty: ("`penalty` and its gradient, {} × {}", "penalty", (1024, 768), (64, 12)),
    align: ("`align` fitted and applied, {} × {}", "spread of the move", (50_000, 256), (400, 12)),
    sweep: ("`shear_sweep`, {} rows, 8 shears × {} seeds", "mean count", (4000, 128), (400, 1)),
    scorecard: ("The scorecard, {} × {}", "leakage", (10_000, 768), (400, 12)),
    auto: ("`auto`, {} × {}", "variance retained", (10_000, 768), (400, 12)),
}


def time_job(job, tiny):
    title, figure, *sizes = JOBS[job]
    made = job(*sizes[tiny])
    (run, answer), times = made if isinstance(made, tuple) else (made, None), []
    while len(times) < 2 or (len(times) < 10 and sum(times[1:]) < 1):
        start = time.perf_counter()
        result = jax.block_until_ready(run())
        times.append(time.perf_counter() - start)
    value = float(answer() if answer else result)
    cells = f"{times[0]:.2f} | {np.median(times[1:]):.4f} | {figure} {value:.4f}"
    print(f"| {title.format(*sizes[tiny])} | {cells} |")
    return np.isfinite(value)


def finished(words, seconds):
    """Whether Python ran these words in time. If not, it is stopped with its workers."""
    root = Path(__file__).parent.parent
    with subprocess.Popen([sys.executable, *words], cwd=root, start_new_session=True) as process:
        try:
            return process.wait(max(seconds, 0)) == 0
        except subprocess.TimeoutExpired:
            print("Out of time:", *words, file=sys.stderr)
            return False
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def main():
    end, names = time.monotonic() + SECONDS, {job.__name__: job for job in JOBS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only try this script, on any machine")
    parser.add_argument("--job", choices=names, help="time this one alone, with no tests")
    arguments = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the processes share one card
    if jax.default_backend() != "gpu" and not arguments.tiny:
        parser.error("JAX finds no GPU. Install it for your card, or pass --tiny.")
    if arguments.job:
        jax.config.update("jax_enable_compilation_cache", False)
        sys.exit(not time_job(names[arguments.job], arguments.tiny))

    print(machine(), flush=True)
    workers = ["-n", str(min(os.cpu_count(), 8)), "--optimised", *TESTS]
    tests = ["tests/numerics/test_psd.py"] if arguments.tiny else workers
    failed = [] if finished(["-m", "pytest", "-q", *tests], SECONDS_FOR_TESTS) else ["the tests"]
    print("\n| Job | First call (s) | Warm (s) | Result |\n|---|--:|--:|---|", flush=True)
    for name in names:
        words = ["benchmarks/accelerator.py", "--job", name, *sys.argv[1:]]
        if not finished(words, end - time.monotonic()):
            failed.append(name)
    sys.exit(f"Failed or ran out of time: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
