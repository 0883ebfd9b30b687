"""The bank's scores after 100,000 float32 updates, against float64 least squares on its rows."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from common import machine
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score

import tcrjax as tcr

UPDATES, CHECKS, SIZE, CONCEPTS = 100_000, 20, 2048, 20
BATCH = 24  # which does not divide the bank, so checks fall at all distances from a rebuild


def batch_at(update, pool, mixing):
    """ReLU units with an offset, whose scale wanders. One dies, and some batches are outliers."""
    rows = jax.lax.dynamic_slice_in_dim(pool, update * BATCH % (len(pool) - BATCH), BATCH)
    signal, noise = jnp.maximum(rows[:, :-CONCEPTS] + 0.5, 0), rows[:, -CONCEPTS:]
    scale = jnp.exp(jnp.sin(update / 3000)) * jnp.where(update % 977 == 0, 30, 1)
    features = (scale * signal + 10).at[:, 0].multiply(update < UPDATES // 2)
    return features, signal @ mixing + noise


@jax.jit
def advance(bank, sums, updates, pool, mixing, teacher):
    def update(state, number):
        bank, sums = state
        features, concepts = batch_at(number, pool, mixing)
        # The control: plain running sums of products, from which leaving rows are subtracted.
        places = (bank.cursor + jnp.arange(BATCH)) % SIZE
        coming = jnp.c_[jnp.ones(BATCH), features, concepts]
        leaving = jnp.c_[bank.weights[places], bank.features[places], bank.concepts[places]]
        sums = sums + coming.T @ coming - leaving.T @ leaving
        return (tcr.transfer.loss(bank, features, concepts, teacher)[1], sums), None

    return jax.lax.scan(update, (bank, sums), updates)[0]


def scores_of_sums(sums):
    known, cross = sums[:-CONCEPTS, :-CONCEPTS], sums[:-CONCEPTS, -CONCEPTS:]
    squares, mean_part = np.diag(sums)[-CONCEPTS:], cross[0] ** 2 / sums[0, 0]
    explained = (cross * np.linalg.lstsq(known, cross)[0]).sum(axis=0)
    return (explained - mean_part) / (squares - mean_part)


def main():
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--width", type=int, default=32, help="the student's features")
    width = arguments.parse_args().width
    random = np.random.default_rng(0)
    pool = jnp.asarray(random.normal(size=(50_021, width + CONCEPTS)), jnp.float32)
    mixing = jnp.asarray(random.normal(size=(width, CONCEPTS)) * 2 / width**0.5, jnp.float32)
    teacher = tcr.describe(pool, pool[:, :CONCEPTS])
    bank = tcr.transfer.init_bank(SIZE, width, CONCEPTS)
    sums, errors = jnp.zeros((1 + width + CONCEPTS,) * 2), []
    for updates in np.split(np.arange(UPDATES), CHECKS):
        bank, sums = advance(bank, sums, updates, pool, mixing, teacher)
        features, concepts = np.asarray(bank.features, float), np.asarray(bank.concepts, float)
        fitted = LinearRegression().fit(features, concepts).predict(features)
        wanted = r2_score(concepts, fitted, multioutput="raw_values")
        found = bank.describe().scores, scores_of_sums(np.asarray(sums, float))
        errors.append([np.abs(scores - wanted).max() for scores in found])
    print(f"{UPDATES:,} updates of a {SIZE} x {width} bank, {machine()}")
    for name, own in zip(["bank", "running sums"], np.transpose(errors), strict=True):
        print(
            f"{name:13} error {own[-1]:.1e} at the end, at most {own.max():.1e} in {CHECKS} checks"
        )


if __name__ == "__main__":
    main()
