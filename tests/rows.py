"""Data that tests share. Equal shapes and types let them share compiled programs too."""

from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
import pandas as pd


class Rows(NamedTuple):
    features: np.ndarray
    concept: np.ndarray
    task: np.ndarray
    split: np.ndarray


def correlated(seed=0, count=200, width=4):
    """A binary concept in column 0 and a task in column 1 that agree in 80% of rows."""
    random = np.random.default_rng(seed)
    task = random.integers(0, 2, count)
    concept = np.where(random.random(count) < 0.8, task, 1 - task)
    features = random.normal(size=(count, width))
    features[:, 0] += 3 * concept
    features[:, 1] += 3 * task
    quarter = count // 4
    split = np.repeat(["train", "val", "test"], [count - 2 * quarter, quarter, quarter])
    return Rows(features.astype(np.float32), concept, task, split)


def three_classes(features):
    """Labels 0, 1 and 2 that the last two columns predict imperfectly."""
    noise = np.random.default_rng(1).normal(size=len(features))
    return np.digitize(features[:, -1] + features[:, -2] + noise, [-0.7, 0.7])


# Six points whose results are known in closed form.
X = np.array([(0, 0), (1, 1), (2, 0), (3, 3), (1, 2), (5, 0)], np.float32)
C = np.array([0, 0, 0, 1, 1, 1])
Y = np.array([0, 1, 0, 1, 1, 0])
ERASED = np.array([(30, 20), (26, 23), (46, 8), (18, 29), (14, 32), (70, -10)]) / 17


def census(count=200, seed=0):
    """A table like a census's. `role` and `hours` go with `sex`, and `school` with `rich`."""
    random = np.random.default_rng(seed)
    male, rich = random.integers(0, 2, (2, count))
    roles = np.where(random.random(count) < 0.6, np.array(["Wife", "Husband"])[male], "Single")
    columns = {
        "age": random.integers(18, 70, count),
        "role": roles,
        "hours": (35 + 8 * male + 6 * random.normal(size=count)).round(1),
        "school": np.array(["Basic", "College"])[rich ^ (random.random(count) < 0.2)],
        "sex": np.array(["Female", "Male"])[male],
        "rich": rich,
    }
    return pd.DataFrame(columns)


def tiny_model():
    """An Equinox model with two norms, and one batch of `correlated` rows for it."""
    keys, rows = jax.random.split(jax.random.key(0)), correlated()
    layers = [eqx.nn.Linear(4, 8, key=keys[0]), eqx.nn.LayerNorm(8)]
    layers += [eqx.nn.Linear(8, 8, key=keys[1]), eqx.nn.LayerNorm(8)]
    return eqx.nn.Sequential(layers), [(rows.features, rows.concept)]


def spread_apart(count=6000, seed=0):
    """The concept shifts column 0 and widens column 3, and an unrelated task shifts column 1."""
    random = np.random.default_rng(seed)
    concept, task = random.integers(0, 2, (2, count))
    features = random.normal(size=(count, 4)) + 3 * np.c_[concept, task, np.zeros((count, 2))]
    features[:, 3] *= np.where(concept, 1.3, 0.4)
    split = np.array(["train", "val", "test", "test"])[np.arange(count) % 4]
    return Rows(features.astype(np.float32), concept, task, split)
