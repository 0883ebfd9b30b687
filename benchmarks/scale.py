"""Time and peak memory on large made-up data. Each measurement runs in a new process."""

import argparse
import contextlib
import functools
import io
import json
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
from common import in_new_process, machine, peak_gigabytes, seconds

import tcrjax as tcr
from tcrjax import cli

WIDTH, CLASSES, BLOCK = 768, 28, 20_000


def blocks(count, width=WIDTH, classes=CLASSES):
    """Rows like Bias in Bios: uneven task classes, each with its own share of the concept."""
    random = np.random.default_rng(0)
    spreads = np.float32(np.arange(1, width + 1) ** -0.5)
    means = random.standard_normal((classes + 1, width), np.float32) * spreads / 9
    sizes, chances = 1 / np.arange(3, classes + 3), np.linspace(0.15, 0.85, classes)
    for start in range(0, count, BLOCK):
        task = random.choice(classes, min(BLOCK, count - start), p=sizes / sizes.sum())
        concept = (random.random(len(task)) < chances[task]).astype(np.int8)
        noise = random.standard_normal((len(task), width), np.float32) * spreads
        yield 1 + noise + means[task] + 1.5 * concept[:, None] * means[-1], concept, task


def made_up(*sizes):
    return [np.concatenate(parts) for parts in zip(*blocks(*sizes), strict=True)]


def write_rows(folder, count, dtype=np.float32):
    features = np.lib.format.open_memmap(folder / "rows.npy", "w+", dtype, (count, WIDTH))
    labels = []
    for index, (rows, *own) in enumerate(blocks(count)):
        features[index * BLOCK : (index + 1) * BLOCK] = rows
        labels.append(own)
    concept, task = map(np.concatenate, zip(*labels, strict=True))
    np.savez(folder / "labels.npz", concept=concept, task=task)


def fit_closed_forms(folder, streamed):
    features, labels = np.load(folder / "rows.npy", "r"), dict(np.load(folder / "labels.npz"))
    rows, first = features if streamed else np.array(features), np.array(features[:100])
    found = {}

    def fit_all():
        summary = tcr.moments(rows, labels)
        found["describe"] = tcr.describe(summary).diagram
        found["leace"] = tcr.erasers.leace(summary, "concept")(first)
        found["splince"] = tcr.erasers.splince(summary, "concept", task="task")(first)
        found["pca"] = np.abs(tcr.erasers.pca(summary, 8)(first))

    return seconds(fit_all), peak_gigabytes(), jax.tree.map(np.asarray, found)


def command(*words):
    def run():
        try:
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                cli.main([*map(str, words), "--overwrite", "--json"])
        except SystemExit:
            assert printed.getvalue()  # with a summary, a status of 1 is an answer

    return seconds(run), peak_gigabytes(), f"{time.process_time():.0f} s of CPU"


def show(title, taken, peak, remark=""):
    print(f"| {title} | {taken:.1f} s | {peak:.2f} GB | {remark} |", flush=True)


def streaming(folder):
    for count in (200_000, 2_000_000):
        in_new_process(write_rows, folder, count)
        *cost, streamed = in_new_process(fit_closed_forms, folder, True)
        show(f"Closed forms from a file, {count:,} × {WIDTH}", *cost)
        *cost, held = in_new_process(fit_closed_forms, folder, False)
        gap = max(np.abs(streamed[n] - held[n]).max() / np.abs(held[n]).max() for n in held)
        show("The same in memory", *cost, f"differs by {gap:.0e}")
        assert gap < 1e-3
    in_new_process(save_eraser, folder)
    words = "apply", folder / "eraser.safetensors", folder / "rows.npy", "--out", folder / "out.npy"
    show(f"`tcrjax apply`, {count:,} × {WIDTH}", *in_new_process(command, *words))


def save_eraser(folder):
    tcr.save(folder / "eraser.safetensors", tcr.erasers.leace(*made_up(BLOCK)[:2]))


def fit_minibatches(count):
    features, concept, task = made_up(count, 128, 2)
    fit = functools.partial(tcr.erasers.tcr_dis, features, concept, task=task, batch_size=4096)
    first, warm = (seconds(lambda: fit(key=jax.random.key(0))) for _ in range(2))
    return warm, peak_gigabytes(), f"and {first - warm:.0f} s to compile"


def minibatches(folder):
    for count in (48_000, 480_000):
        show(f"`tcr_dis` in batches, {count:,} × 128", *in_new_process(fit_minibatches, count))


def match_concepts(count):
    random = np.random.default_rng(0)
    teacher = random.standard_normal((10_000, 256), np.float32)
    concepts = teacher @ random.standard_normal((256, count), np.float32) / 16
    concepts += random.standard_normal(concepts.shape, np.float32) * random.random(count)

    def describe():
        return [tcr.describe(rows, concepts) for rows in (teacher, teacher[:, :128])]

    a, b = describe()
    for title, work in {
        "described twice": describe,
        "matched by name": lambda: tcr.loss(b, tcr.match(a)),
        "matched by optimal assignment": lambda: tcr.topology.wasserstein(a.diagram, b.diagram),
    }.items():
        first, warm = (seconds(work) for _ in range(2))
        remark = f"and {max(first - warm, 0):.0f} s to compile"
        show(f"{count:,} concepts {title}", warm, peak_gigabytes(), remark)


def concepts(folder):
    in_new_process(match_concepts, 2000)


def erase(folder, method, counts):
    rows, out = folder / "rows.npy", folder / "out"
    labels = "--labels", folder / "labels.npz", "--concept", "concept", "--task", "task"
    for count in counts:
        in_new_process(write_rows, folder, count, np.float16)
        *cost, cpu = in_new_process(
            command, "erase", rows, *labels, "--method", method, "--out", out
        )
        found = json.loads((out / "metrics.json").read_bytes())
        verdict, kept = found["verdicts"]["concept"], found["scorecard"]["retained"]
        remark = f"{cpu}; {found['method']}: {verdict}, {kept:.0%} retained"
        show(f"`tcrjax erase --method {method}`, {count:,} × {WIDTH}", *cost, remark)
        words = "apply", out, rows, "--accept-leakage", "--out", folder / "edited.npy"
        show("`tcrjax apply` of that eraser", *in_new_process(command, *words))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (streaming, minibatches, concepts, erase)}
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    arguments.add_argument("--method", default="auto", help="for the part `erase`")
    arguments.add_argument("--rows", nargs="+", type=int, default=[10**5, 10**6], help="likewise")
    asked = arguments.parse_args()
    parts["erase"] = functools.partial(erase, method=asked.method, counts=asked.rows)
    print(machine(), "| Job | Time | Peak memory | |", "|---|--:|--:|---|", sep="\n")
    for name in asked.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))
