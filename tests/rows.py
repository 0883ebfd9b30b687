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


def court_records(count=400, seed=0):
    """A table in the shape of ProPublica's COMPAS file, in which two columns stand twice."""
    random = np.random.default_rng(seed)
    race, again = random.integers(0, 3, count), random.integers(0, 2, count)
    age, priors = random.integers(18, 70, count), random.poisson(1 + race + 2 * again)
    days = pd.Timestamp("2013-01-01") + pd.to_timedelta(random.integers(0, 10**7, count), "s")
    cases = pd.Series(random.permutation(count)).map("13{:06}CF10A".format)
    columns = {
        "id": np.cumsum(random.integers(1, 3, count)),
        "name": [f"first{row % 300} last{row}" for row in range(count)],
        "first": [f"first{row % 300}" for row in range(count)],
        "sex": random.choice(["Female", "Male"], count),
        "dob": (days - pd.to_timedelta(365 * age, "D")).date,
        "age": age,
        "age_cat": np.where(age < 25, "Less than 25", np.where(age > 45, "Over 45", "25 - 45")),
        "race": np.array(["Caucasian", "Hispanic", "African-American"])[race],
        "decile_score": np.minimum(priors + random.integers(1, 4, count), 10),
        "priors_count": priors,
        "days_before": np.where(random.random(count) < 0.05, np.nan, -random.poisson(1, count)),
        "jail_in": days,
        "case_number": cases,
        "charge": [f"Charge {own}, degree 1" for own in random.zipf(1.8, count)],
        "r_case_number": cases.mask(again == 0),
        "violent_recid": None,
        "assessment": "Risk of Recidivism",
        "two_year_recid": again,
    }
    table = pd.DataFrame(columns)
    return pd.concat([table, table[["decile_score", "priors_count"]]], axis=1)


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


def planted(count, kind="two classes", width=16, seed=0):
    """A concept in the means and spreads along the first three rows of a rotation."""
    random = np.random.default_rng(seed)
    rows, concept = random.normal(size=(count, width)), random.integers(0, 2, count)
    if kind != "two classes":
        concept = (
            random.integers(0, 3, count) if kind == "three classes" else 2 * random.random(count)
        )
    rows[:, :3] *= 0.6 + concept[:, None]
    rows[:, :2] += 2 * np.c_[concept, (concept - 1) ** 2]
    rotation = np.linalg.qr(np.random.default_rng(1).normal(size=(width, width)))[0]
    return (rows @ rotation).astype(np.float32), concept, rotation
