"""The library calls that `speed.py` times, each beside its fastest peers."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import peers
from common import load

import tcrjax as tcr

DIS_STEPS, PEER_STEPS, COMPARED_STEPS = 200, 15, 5
RLACE_STEPS, INLP_ROUNDS, SEEDS = 5000, 35, 256
BATCHES, SERVED_ROWS, DIS_SEEDS = 40, 1000, 64
PLAIN_LEACE = {"shrinkage": False, "constrain_cov_trace": False}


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
    return Entry(lambda: train(PEER_STEPS, 0.35), PEER_STEPS, lambda: train(COMPARED_STEPS, 0))


def made_up(count, width):
    random = np.random.default_rng(0)
    concept = random.integers(0, 2, count)
    features = random.standard_normal((count, width), np.float32)
    features[:, :8] += concept[:, None]
    return features, concept


def in_torch(features, concept):
    """On the card, if JAX is on one."""
    import torch

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    return torch.from_numpy(features).to(device), torch.from_numpy(concept).float().to(device)


def leace(count, width, who, data):
    features, concept = made_up(count, width)
    if who == "tcrjax":
        rows, fit = jax.block_until_ready(jnp.asarray(features)), tcr.erasers.leace
        return Entry(lambda: fit(rows, concept), answer=lambda: fit(rows, concept)(rows[:100]))
    if who == "bare NumPy, with no checks":

        def bare():
            rows = features - features.mean(0)
            return np.linalg.solve(rows.T @ rows, concept.astype(np.float32) @ rows)

        return Entry(bare, answer=lambda: None)
    from concept_erasure import LeaceEraser

    rows, concept = in_torch(features, concept)
    fit = functools.partial(LeaceEraser.fit, rows, concept, **PLAIN_LEACE)
    return Entry(lambda: fit().proj_left.cpu(), answer=lambda: fit()(rows[:100]).cpu())


def batches(lengths, width, who, data):
    """Merge each batch into the moments, fit once, and then edit each batch."""
    columns = (np.split(part, lengths.cumsum()[:-1]) for part in made_up(lengths.sum(), width))
    parts = list(zip(*columns, strict=True))

    def ours():
        summaries = (tcr.moments(*part) for part in parts)
        eraser = tcr.erasers.leace(functools.reduce(tcr.Moments.merge, summaries))
        return [eraser(rows).block_until_ready() for rows, _ in parts][-1]

    if who == "tcrjax":
        if jax.default_backend() == "gpu":  # where the peer's are
            parts = [(jax.device_put(rows), concept) for rows, concept in parts]
        return Entry(ours)
    if who == "its float64 products alone":
        wide = [rows.astype(float) for rows, _ in parts]
        return Entry(lambda: sum((rows.T @ rows)[0] for rows in wide), answer=lambda: None)
    from concept_erasure import LeaceFitter

    parts = [in_torch(*part) for part in parts]

    def theirs():
        fitter = LeaceFitter(width, 1, device=parts[0][0].device, **PLAIN_LEACE)
        for part in parts:
            fitter.update(*part)
        return [fitter.eraser(rows) for rows, _ in parts][-1].cpu()

    return Entry(theirs)


def one_row(who, data):
    features, concept = made_up(4000, 768)
    eraser = tcr.erasers.leace(features, concept)
    matrix, bias = np.array(eraser.matrix), np.array(eraser.bias)
    edit = eraser if who == "tcrjax" else lambda row: row @ matrix + bias
    return Entry(lambda: [edit(row) for row in features[:SERVED_ROWS]][-1], SERVED_ROWS)


def scorecard(who, data):
    features, concept, task, split = load(data, "waterbirds")
    train = split == "train"
    edited = np.asarray(tcr.erasers.leace(features[train], concept[train])(features))

    def ours():
        tcr.scorecard(features, edited, concept, task=task, split=split)

    def theirs():
        peers.fit_five_attackers([edited[~train], features[~train]], concept[~train])

    # They estimate different things. `scorecard.py strength` compares what each finds.
    return Entry(ours if who == "tcrjax" else theirs)


def mse_gradient(who, data):
    rows, noise = (jax.random.normal(jax.random.key(width), (2048, width)) for width in (1024, 20))
    concepts = rows[:, :20] + noise
    if who == "tcrjax":
        work = jax.jit(jax.value_and_grad(lambda x: tcr.describe(x, concepts).scores.sum()))
        return Entry(lambda: work(rows), answer=lambda: work(rows)[0])

    def summed_r_squared():
        x, c = (np.float64(part - part.mean(0)) for part in (rows, concepts))
        return (1 - np.linalg.lstsq(x, c)[1] / (c**2).sum(0)).sum()

    if who == "NumPy's symmetric Gram product":
        on_host = np.asarray(rows)
        return Entry(lambda: on_host.T @ on_host, answer=lambda: None)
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
        return Entry(lambda: peers.evaluation(features, concept, task, split))

    def figures():
        found = tcr.evaluation.evaluate(features, concept, task=task, split=split)
        return np.array([found.accuracy, found.wga, found.leakage])

    return Entry(figures)


def inlp(who, data):
    features, concept, _ = train_rows(data)

    def project(rounds):
        if who == "tcrjax":
            return tcr.erasers.inlp(features, concept, rounds=rounds).matrix
        return peers.inlp_projection(features, concept, rounds)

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

    if who == "its network's products alone":
        # Forward, back to the hidden layer, and to both matrices: five of this size in each step.
        a, b = np.ones((2, 256, 256), np.float32), np.empty((256, 256), np.float32)
        count = 5 * SEEDS * 20 * rows.size * 256 // 256**3
        return Entry(lambda: [np.matmul(*a, out=b) for _ in range(count)][-1], answer=lambda: None)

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


def dis_seeds(who, data):
    features, concept, task = train_rows(data)
    keys = jax.random.split(jax.random.key(0), DIS_SEEDS)[: None if who == "tcrjax" else 1]

    def eraser(key):
        return tcr.erasers.tcr_dis(features, concept, task=task, key=key)

    run = functools.partial(tcr.sweep, eraser, keys)
    return Entry(run, answer=lambda: run().history[0, :COMPARED_STEPS])


class Job(NamedTuple):
    """`tolerance` bounds the largest difference of answers, as a share of their largest entry."""

    title: str
    prepare: Callable
    peers: list[str]
    tolerance: float


JOBS = {
    "batches": Job(
        f"{BATCHES} batches of 200 to 2000 × 768, merged and edited",
        functools.partial(batches, np.random.default_rng(0).integers(200, 2001, BATCHES), 768),
        ["concept-erasure", "its float64 products alone"],
        1e-4,
    ),
    "one-row": Job("Edit one row of 768", one_row, ["NumPy's `x @ matrix + bias`"], 1e-4),
    "scorecard": Job("The scorecard, Waterbirds", scorecard, ["five scikit-learn fits"], 0),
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
            ["concept-erasure", *(["bare NumPy, with no checks"] if width == 128 else [])],
            1e-4,
        )
        for count, width in [(4795, 128), (20_000, 768), (20_000, 2048)]
    },
    "mse": Job(
        "MSE scores and gradient, 2048 × 1024",
        mse_gradient,
        ["the Gram product alone", "NumPy's symmetric Gram product"],
        1e-4,
    ),
    **{
        f"persistence-{count}": Job(
            f"Persistence, {count} concepts", functools.partial(persistence, count), ["GUDHI"], 0
        )
        for count in (200, 2000)
    },
    "evaluate": Job("`evaluate`, Waterbirds", evaluate, ["scikit-learn"], 0.01),
    "inlp": Job(f"INLP, {INLP_ROUNDS} rounds", inlp, ["scikit-learn"], 0.02),
    "rlace": Job(f"RLACE, {RLACE_STEPS} steps", rlace, ["PyTorch"], 0.1),
    "seeds": Job(
        f"{SEEDS} seeds of `edit` by `vmap`",
        many_seeds,
        ["a loop over `jit`", "its network's products alone"],
        1e-3,
    ),
}

# Sizes for an accelerator, which run only when they are named.
LARGE_SIZES = (100_000, 768), (200_000, 4096)
LARGE_JOBS = {
    **{
        f"leace-{count}": Job(
            f"LEACE fit, {count} × {width}",
            functools.partial(leace, count, width),
            ["concept-erasure"],
            1e-3,
        )
        for count, width in LARGE_SIZES
    },
    **{
        f"stream-{count}": Job(
            f"{count} × {width} in batches of 10000, merged and edited",
            functools.partial(batches, np.full(count // 10_000, 10_000), width),
            ["concept-erasure"],
            1e-3,
        )
        for count, width in LARGE_SIZES
    },
    "dis-seeds": Job(f"{DIS_SEEDS} seeds of TCR-DIS by `sweep`", dis_seeds, ["one seed"], 0.02),
}
