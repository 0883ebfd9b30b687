"""A teacher and a stream of student batches, in the one shape that the loss's tests share."""

import numpy as np

import tcrjax as tcr
from tests.oracles import r_squared

SIZE, BATCH, WIDTH, CONCEPTS = 40, 16, 4, 3


def rows(count, seed=0):
    """Student features, and correlated concepts that they predict to different degrees."""
    random = np.random.default_rng(seed)
    features = random.normal(size=(count, WIDTH))
    noise = random.normal(size=(count, CONCEPTS)) * [0.5, 1, 2]
    concepts = features[:, :1] + features[:, 1:] + noise
    return features.astype(np.float32), concepts.astype(np.float32)


def teacher(score=tcr.MSE()):
    """From features of another width than the student's."""
    features, concepts = rows(200, seed=1)
    return tcr.describe(np.c_[features, concepts[:, :1] + features[:, :1] ** 2], concepts, score)


def filled(teacher):
    """A full bank, and the rows that it was fed."""
    bank, (features, concepts) = tcr.transfer.init_bank(SIZE, WIDTH, CONCEPTS), rows(3 * BATCH)
    for batch in np.split(np.arange(3 * BATCH), 3):
        _, bank = tcr.transfer.loss(bank, features[batch], concepts[batch], teacher)
    return bank, features, concepts


def scores_of(features, concepts, weights=None):
    return np.array([r_squared(features, column, weights) for column in np.asarray(concepts).T])
