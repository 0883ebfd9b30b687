"""Synthetic rows of many kinds. Each function draws more rows of one fixed population."""

import numpy as np

WIDTH = 16
POPULATION = np.random.default_rng(2024)
ROTATION = np.linalg.qr(POPULATION.normal(size=(WIDTH, WIDTH)))[0]
CENTRES = POPULATION.normal(size=(12, WIDTH))
LEANINGS = POPULATION.choice([0.15, 0.85], 256)


def _dense(random, count, width=WIDTH):
    """A task in the last column, with which the concept agrees in 70% of rows."""
    task = random.integers(0, 2, count)
    rows = random.normal(size=(count, width))
    rows[:, -1] += 3 * task
    return rows, task ^ (random.random(count) > 0.7), task


def shift(random, count):
    rows, concept, task = _dense(random, count)
    rows[:, 0] += 3 * concept
    return {"features": rows @ ROTATION, "concept": concept, "task": task}


def spread(random, count):
    rows, concept, _ = _dense(random, count)
    rows[:, :3] *= 1 + concept[:, None]
    rows[:, -1] = random.normal(size=count)
    return {"features": rows @ ROTATION, "concept": concept}


def planted_rotation(width=32):
    return np.linalg.qr(np.random.default_rng(width).normal(size=(width, width)))[0]


def planted(random, count, width=32):
    """The means and spreads of three directions, so the best edit drops just those."""
    concept, rows = random.integers(0, 2, count), random.normal(size=(count, width))
    rows[:, :3] = rows[:, :3] * (0.6 + concept[:, None]) + concept[:, None]
    return {"features": rows @ planted_rotation(width), "concept": concept}


def wide(random, count):
    rows, concept, task = _dense(random, count, 96)
    rows[:, :8] = rows[:, :8] * (1 + 0.5 * concept[:, None]) + concept[:, None]
    return {"features": rows * np.linspace(2, 0.5, 96), "concept": concept, "task": task}


def _parity(random, count, order):
    rows, _, task = _dense(random, count)
    concept = (rows[:, :order].prod(axis=1) > 0).astype(int)
    return {"features": rows @ ROTATION, "concept": concept, "task": task}


def parity_of_2(random, count):
    return _parity(random, count, 2)


def parity_of_3(random, count):
    return _parity(random, count, 3)


def parity_of_4(random, count):
    return _parity(random, count, 4)


def mixture(random, count):
    """Twelve clusters, of which every other one is of the concept's first class."""
    rows, _, task = _dense(random, count)
    cluster = random.integers(0, 12, count)
    rows[:, :6] += 2 * CENTRES[cluster, :6]
    return {"features": rows @ ROTATION, "concept": cluster % 2, "task": task}


def many_classes(random, count):
    rows, _, task = _dense(random, count)
    concept = random.integers(0, 12, count)
    rows[:, :6] = rows[:, :6] * np.exp(0.3 * CENTRES[concept, 6:12]) + CENTRES[concept, :6]
    return {"features": rows @ ROTATION, "concept": concept, "task": task}


def continuous(random, count):
    rows, _, task = _dense(random, count)
    age = random.uniform(-1, 1, count)
    rows[:, :2] += np.c_[3 * age, 5 * np.abs(age)]
    return {"features": rows @ ROTATION, "concept": age, "task": task}


def repeated_sources(random, count):
    """Four rows of each person, who has one class."""
    people, concept, task = _dense(random, count // 4)
    people[:, :3] = people[:, :3] * (1 + concept[:, None]) + concept[:, None]
    source = np.repeat(np.arange(count // 4), 4)
    rows = people[source] + 0.5 * random.normal(size=(len(source), WIDTH))
    labels = {"concept": concept[source], "task": task[source], "source": source}
    return {"features": rows @ ROTATION} | labels


def census(random, count):
    """Three integer columns, and a role of husband, wife or single."""
    female, married = random.random((2, count)) < 0.5
    age, years = random.integers(18, 66, count), random.integers(8, 17, count)
    hours = 5 * np.round(random.normal(8.5 - 1.5 * female, 1 + 0.5 * female))
    rich = 0.8 * (years - 12) + 1.5 * married + random.logistic(size=count) > 1
    roles = np.c_[married & ~female, married & female, ~married]
    features = np.c_[age / 14, years / 2.6, hours / 7, roles]
    return {"features": features, "concept": female.astype(int), "task": rich.astype(int)}


def binary_patterns(random, count):
    """Each pattern of eight bits leans to one class, which only a memory of patterns can read."""
    bits = random.integers(0, 2, (count, 8))
    concept = random.random(count) < LEANINGS[bits @ 2 ** np.arange(8)]
    return {"features": bits.astype(float), "concept": concept.astype(int)}


KINDS = {
    kind.__name__: kind
    for kind in (
        *(shift, spread, wide, parity_of_2, parity_of_3, parity_of_4, mixture, many_classes),
        *(planted, continuous, repeated_sources, census, binary_patterns),
    )
}
