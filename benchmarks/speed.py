"""Each job beside its fastest peers: warm time, compile time, peak memory, and equal answers.

Every contender runs alone in a new process, so that none inherits another's threads, memory or
compiled code. They take turns, so that a busy moment of the machine slows all alike. Inputs are
already in each library's own arrays where it has any.
"""

import contextlib
import functools
import os
import sys
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import peers
from common import load, machine, new_process, parser, peak_gigabytes, seconds

import tcrjax as tcr

DIS_STEPS, UNROLLED_STEPS, COMPARED_STEPS = 200, 40, 5
RLACE_STEPS, INLP_ROUNDS, SEEDS = 5000, 35, 256
SECONDS_A_TURN = 0.7
SOLVERS = ("newton-cholesky", "lbfgs", "newton-cg")


class Entry(NamedTuple):
    """`run` is timed, and does `units` of work. The answer is its result, unless given apart."""

    run: Callable
    units: int = 1
    answer: Callable | None = None


def train_rows(data):
    *columns, split = load(data, "waterbirds")
    return [column[split == "train"] for column in columns]


def tcr_dis(who, data):
    features, concept, task = train_rows(data)
    key, labels = jax.random.key(0), np.stack([concept, task], axis=1)
    rows = (features - features.mean(0)) / features.std()
    network = tcr.mlp(rows.shape[1], key=key)

    def first_losses():
        target = tcr.disentangle(0, 1) + tcr.preserve(0, 1)
        how = {"score": tcr.BCE(), "interaction": tcr.Interference(), "transform": network}
        return tcr.edit(rows, labels, target, key=key, steps=COMPARED_STEPS, **how).history

    @jax.jit
    def network_alone(network, rows):
        def step(network, _):
            gradient = jax.grad(lambda n: (n.apply(rows) ** 2).mean())(network)
            return jax.tree.map(lambda w, slope: w - 1e-3 * slope, network, gradient), None

        return jax.lax.scan(step, network, length=DIS_STEPS)[0]

    if who == "tcrjax":
        # The whole call is timed, so its checks, scaling and first probes count against the step.
        fit = functools.partial(tcr.erasers.tcr_dis, features, concept, task=task, then=None)
        return Entry(lambda: fit(key=key, steps=DIS_STEPS), DIS_STEPS, first_losses)
    if who == "its MLP alone":
        return Entry(lambda: network_alone(network, rows), DIS_STEPS, lambda: None)
    layers = [(np.asarray(layer.matrix), np.asarray(layer.bias)) for layer in network.layers]
    train = functools.partial(peers.tcr_dis_losses, rows, labels, layers, unrolled="unroll" in who)
    return Entry(
        lambda: train(UNROLLED_STEPS, 0.35), UNROLLED_STEPS, lambda: train(COMPARED_STEPS, 0)
    )


def leace(count, width, who, data):
    random = np.random.default_rng(0)
    concept = random.integers(0, 2, count)
    features = random.standard_normal((count, width), np.float32)
    features[:, :8] += concept[:, None]
    if who == "tcrjax":
        rows, fit = jnp.asarray(features), tcr.erasers.leace
    else:
        import torch
        from concept_erasure import LeaceEraser

        rows, concept = torch.from_numpy(features), torch.from_numpy(concept).float()
        fit = functools.partial(LeaceEraser.fit, shrinkage=False, constrain_cov_trace=False)
    return Entry(lambda: fit(rows, concept), answer=lambda: fit(rows, concept)(rows[:100]))


def mse_gradient(who, data):
    warnings.filterwarnings("ignore", "With 1024 columns")
    rows, noise = (jax.random.normal(jax.random.key(width), (2048, width)) for width in (1024, 20))
    concepts = rows[:, :20] + noise
    if who == "tcrjax":
        work = jax.jit(jax.value_and_grad(lambda x: tcr.describe(x, concepts).scores.sum()))
        return Entry(lambda: work(rows), answer=lambda: work(rows)[0])

    def summed_r_squared():
        x, c = (np.float64(part - part.mean(0)) for part in (rows, concepts))
        return (1 - np.linalg.lstsq(x, c)[1] / (c**2).sum(0)).sum()

    gram = jax.jit(lambda x: x.T @ x)
    return Entry(lambda: gram(rows), answer=summed_r_squared)


def persistence(count, who, data):
    random = np.random.default_rng(0)
    scores = np.sort(random.random(count, np.float32))
    shared = np.triu(random.random((count, count), np.float32) ** 4 * 0.99, 1)
    saddles = (shared + shared.T) * np.minimum.outer(scores, scores)
    if who == "GUDHI":
        return Entry(lambda: peers.diagram(scores, saddles))
    inputs = jnp.asarray(scores), jnp.asarray(saddles)
    return Entry(lambda: tcr.topology.persistence(*inputs).diagram)


def evaluate(who, data):
    features, concept, task, split = load(data, "waterbirds")
    if who != "tcrjax":
        return Entry(lambda: peers.evaluation(features, concept, task, split, who.split()[-1]))

    def figures():
        found = tcr.evaluation.evaluate(features, concept, task=task, split=split)
        return np.array([found.accuracy, found.wga, found.leakage])

    return Entry(figures)


def inlp(who, data):
    features, concept, _ = train_rows(data)

    def project(rounds):
        if who == "tcrjax":
            return tcr.erasers.inlp(features, concept, rounds=rounds).matrix
        return peers.inlp_projection(features, concept, rounds, who.split()[-1])

    # Each round inherits the last one's error, so solvers can be compared only over the first few.
    return Entry(lambda: project(INLP_ROUNDS), answer=lambda: project(2))


def rlace(who, data):
    features, concept, _ = train_rows(data)

    def removed():
        if who == "PyTorch":
            direction = peers.rlace_direction(features, concept, RLACE_STEPS)
            return np.outer(direction, direction)
        how = {"key": jax.random.key(0), "steps": RLACE_STEPS, "tolerance": 0}
        return np.eye(features.shape[1]) - tcr.erasers.rlace(features, concept, **how).matrix

    return Entry(removed)


def many_seeds(who, data):
    rows = jax.random.normal(jax.random.key(0), (500, 16))
    concepts, keys = rows[:, :2] > 0, jax.random.split(jax.random.key(1), SEEDS)

    def runner(optimizer):
        def fit(key):
            target = tcr.erase(0) + tcr.preserve(1)
            return tcr.edit(rows, concepts, target, key=key, steps=20, optimizer=optimizer).history

        one, together = jax.jit(fit), jax.jit(jax.vmap(fit))
        if who == "tcrjax":
            return lambda: together(keys)
        return lambda: jnp.stack([one(key) for key in keys])

    # Adam turns a gradient that is only rounding into a full step, so answers are compared by SGD.
    return Entry(runner(None), answer=runner(optax.sgd(0.1)))


class Job(NamedTuple):
    """`tolerance` bounds the largest difference of answers, as a share of their largest entry."""

    title: str
    prepare: Callable
    peers: list[str]
    tolerance: float


SCIKIT_LEARN = [f"scikit-learn {solver}" for solver in SOLVERS]
JOBS = {
    "tcr-dis": Job(
        "TCR-DIS step, 4795 × 128",
        tcr_dis,
        ["its MLP alone", "PyTorch, unrolled probes", "PyTorch, warm implicit probes"],
        0.02,
    ),
    **{
        f"leace-{width}": Job(
            f"LEACE fit, {count} × {width}",
            functools.partial(leace, count, width),
            ["concept-erasure"],
            1e-4,
        )
        for count, width in [(4795, 128), (20_000, 768), (20_000, 2048)]
    },
    "mse": Job(
        "MSE scores and gradient, 2048 × 1024", mse_gradient, ["the Gram product alone"], 1e-4
    ),
    **{
        f"persistence-{count}": Job(
            f"Persistence, {count} concepts", functools.partial(persistence, count), ["GUDHI"], 0
        )
        for count in (200, 2000)
    },
    "evaluate": Job("`evaluate`, Waterbirds", evaluate, SCIKIT_LEARN, 0.01),
    "inlp": Job(f"INLP, {INLP_ROUNDS} rounds", inlp, SCIKIT_LEARN, 0.02),
    "rlace": Job(f"RLACE, {RLACE_STEPS} steps", rlace, ["PyTorch"], 0.1),
    "seeds": Job(f"{SEEDS} seeds of `edit` by `vmap`", many_seeds, ["a loop over `jit`"], 1e-3),
}


@functools.cache
def prepared(job, who, data):
    jax.config.update("jax_enable_compilation_cache", False)
    return JOBS[job].prepare(who, data)


def take_turn(contender, patience):
    """The seconds of each call, of as many as fit in `patience` and at least one."""
    run, times = prepared(*contender).run, []
    while sum(times) <= patience:
        times.append(seconds(run))
    time.sleep(0.2)  # a library's idle threads spin for a while, on the next contender's cores
    return times


def conclude(contender, first, warm):
    """Seconds to compile, warm seconds for a unit of work, peak gigabytes, and the answer."""
    entry, median, peak = prepared(*contender), np.median(warm), peak_gigabytes()
    answer = jax.tree.map(np.asarray, (entry.answer or entry.run)())
    return max(first - median, 0), median / entry.units, peak, answer


def measure(job, data, turns):
    """What `conclude` gives for tcrjax and for each peer."""
    contenders = [(job, who, data) for who in ["tcrjax", *JOBS[job].peers]]
    with contextlib.ExitStack() as stack:
        homes = {contender: stack.enter_context(new_process()) for contender in contenders}
        times = {contender: [] for contender in contenders}
        for patience in [0] + [SECONDS_A_TURN] * turns:
            for contender, home in homes.items():
                times[contender] += home.submit(take_turn, contender, patience).result()
        return [
            homes[contender].submit(conclude, contender, first, warm).result()
            for contender, (first, *warm) in times.items()
        ]


def main():
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the processes share one card
    arguments = parser(__doc__)
    arguments.add_argument("--jobs", nargs="+", choices=list(JOBS), default=list(JOBS))
    arguments.add_argument("--turns", type=int, default=5, help="of warm calls, for each")
    arguments = arguments.parse_args()
    print(machine(), end="\n\n")
    print(
        "| Job | Run by | Warm (ms) | Peer ÷ ours | First call adds (s) | Peak (GB) | Differs by |"
    )
    print("|---|---|--:|--:|--:|--:|--:|")
    disagreeing = []
    for name in arguments.jobs:
        job, results = JOBS[name], measure(name, arguments.data, arguments.turns)
        _, ours, _, expected = results[0]
        for who, (compiling, warm, peak, answer) in zip(
            ["tcrjax", *job.peers], results, strict=True
        ):
            title, ratio, gap = job.title, "", ""
            if who != "tcrjax":
                title, ratio = "", f"{warm / ours:.2f}"
            if who != "tcrjax" and answer is not None:
                difference = np.abs(answer - expected).max() / np.abs(expected).max()
                gap = f"{difference:.0e}" if difference else "0"
                if not difference <= job.tolerance:
                    disagreeing.append(f"{name} with {who}")
            cells = title, who, f"{warm * 1e3:,.1f}", ratio, f"{compiling:.1f}", f"{peak:.2f}", gap
            print("|", " | ".join(cells), "|", flush=True)
    sys.exit(f"Answers differ: {', '.join(disagreeing)}." if disagreeing else 0)


if __name__ == "__main__":
    main()
