"""What `tcrjax erase` and `tcrjax apply` give with no options, as judged by outside attackers.

real: the three public sets. kinds: synthetic rows, against ten times as many. attacks: on the noise
itself. demo: its verdict over seeds.
"""

import argparse
import contextlib
import io
import json
import tempfile
from pathlib import Path

import numpy as np
import outside
from common import DATA_SETS, load, machine
from kinds import KINDS

import tcrjax as tcr
from tcrjax.cli import main as command_line
from tcrjax.editing import Chain

ROWS, SCORED = 10_000, 20_000


def run(*words):
    """A command's exit status and summary. In one process, the commands share compiled code."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            command_line([*map(str, words), "--json", "--overwrite"])
        except SystemExit as stop:
            status = stop.code
    return status, json.loads(printed.getvalue())


def erased(folder, file, columns, seed, rows=None):
    """The exit status and summary of `erase`, and what `apply` makes of `rows` or of `file`."""
    flags = [word for name in columns for word in (f"--{name}", name)]
    status, summary = run("erase", file, *flags, "--seed", seed, "--out", folder / "erased")
    accept = ["--accept-leakage"] if status else []
    run("apply", folder / "erased", rows or file, *accept, "--out", folder / "edited.npy")
    return status, summary, np.load(folder / "edited.npy")


def line(name, seed, status, summary, *more):
    card = summary["scorecard"]
    (found,) = card["findings"].values()
    worst = card["after"]["balanced"]["wga"]["value"] if card["after"] else np.nan
    figures = found["after"]["value"], found["after"]["high"], card["retained"], worst
    choice = f"{summary['method']} {summary['settings'].get('strength', '')}"
    cells = name, seed, choice, f"exit {status}", found["verdict"], found["obstacle"]
    print(*cells, *(f"{100 * own:.1f}" for own in figures), *more, sep=" | ", flush=True)
    if status:
        print("   ", *summary["headlines"][2::2], flush=True)


def strongest(found):
    name = max(found, key=found.get)
    return f"{100 * found[name]:.1f} ({name})"


def cross_validated(edited, concept, task, split, only=None):
    """Each half of the test rows is scored by attackers who learnt from all other rows."""
    halves = np.random.default_rng(0).integers(0, 2, len(split))
    readings = []
    for used in (np.ones(len(split), bool), split != "train"):
        parts = [
            outside.leakages(
                edited[used], concept[used], task[used], ((split == "test") & own)[used], only=only
            )
            for own in (halves == 0, halves == 1)
        ]
        readings.append({name: (parts[0][name] + parts[1][name]) / 2 for name in parts[0]})
    return {name: max(own[name] for own in readings) for name in readings[0]}


def real(folder, given):
    for name in given.names or DATA_SETS:
        _, concept, task, split = load(given.data, name)
        for seed in given.seeds:
            file = given.data / DATA_SETS[name]
            *outcome, edited = erased(folder, file, ["concept", "task"], seed)
            line(name, seed, *outcome, strongest(cross_validated(edited, concept, task, split)))


def kinds(folder, given):
    for name in given.names or KINDS:
        for seed in given.seeds:
            random = np.random.default_rng(seed)
            own, more = KINDS[name](random, ROWS), KINDS[name](random, 10 * ROWS + SCORED)
            np.savez(folder / "rows.npz", **own)
            np.savez(folder / "more.npz", **more)
            files = folder / "rows.npz", [*own][1:], seed, folder / "more.npz"
            *outcome, edited = erased(folder, *files)
            labels = more["concept"], more.get("task"), np.arange(len(edited)) < SCORED
            after = outside.leakages(edited, *labels, more.get("source"))
            before = outside.leakages(more["features"], *labels, more.get("source"), ["network"])
            line(name, seed, *outcome, strongest(before), strongest(after))


def attacks(folder, given):
    features, concept, task, split = load(given.data, "waterbirds")
    train, random = split == "train", np.random.default_rng(0)
    eraser, guess = (
        tcr.erasers.blur(features[train], concept[train], task=task[train], strength=4)
        for _ in range(2)
    )
    for change in (0, 1e-6, 1e-5, 0.3):
        copies = (features * (1 + change * random.normal(size=features.shape)) for _ in range(32))
        mean = np.mean([eraser(own.astype("f4")) for own in copies], axis=0)
        found = cross_validated(mean, concept, task, split, ["kernel"])
        print(f"The mean of 32 copies, changed by {change:g}: {strongest(found)}", flush=True)

    # With 500 raw rows and their outputs, take a guess at the noise off and invert the rest.
    outputs = np.asarray(eraser(features), float)
    for title, own in (("the secret", eraser), ("all but the secret", guess)):
        *first, noisy, last = own.stages
        rows = np.asarray(Chain(tuple(first))(features))
        noise = (np.asarray(noisy(rows)) - rows @ np.asarray(noisy.matrix)) @ np.asarray(
            last.matrix
        )
        design = np.c_[features, np.ones(len(features))]
        left = outputs - noise - design @ np.linalg.lstsq(design[:500], (outputs - noise)[:500])[0]
        exact = np.linalg.norm(left[500:], axis=1) < 0.01 * np.linalg.norm(outputs.std(axis=0))
        print(f"With {title}, the noise comes off {exact.sum()} of {len(exact)} other rows")


def demo(folder, given):
    for seed in given.seeds:
        line("demo", seed, *run("demo", "--seed", seed, "--out", folder / "demo"))


def main():
    parts = {part.__name__: part for part in (real, kinds, attacks, demo)}
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("part", choices=parts)
    arguments.add_argument("--data", type=Path, help="folder of the .npz files")
    arguments.add_argument("--names", nargs="+", help="only these sets or kinds")
    arguments.add_argument("--seeds", nargs="+", type=int, default=[0])
    given = arguments.parse_args()
    if given.part in ("real", "attacks") and not given.data:
        arguments.error(f"{given.part} needs --data")
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        parts[given.part](Path(folder), given)


if __name__ == "__main__":
    main()
