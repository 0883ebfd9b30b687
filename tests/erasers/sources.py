"""Rows from several sources, and the measures of alignment by brute force."""

import numpy as np
from scipy.spatial.distance import cdist

NAMES = np.array(["de", "en", "ru"])


def clustered(seed=0, count=1500, private=False):
    """Three sources, each with its own offset in each of four clusters, and each row's cluster.

    If `private`, the first source alone has a fifth cluster, numbered 4.
    """
    random = np.random.default_rng(seed)
    source = random.integers(0, 3, count)
    cluster = random.integers(0, 4 + private * (source == 0))
    rows = 9 * np.eye(8)[cluster] + random.normal(size=(count, 8))
    rows += random.normal(size=(3, 8))[source] + random.normal(size=(3, 5, 8))[source, cluster]
    return rows.astype(np.float32), NAMES[source], cluster


def nearest(rows, count, metric="euclidean"):
    distances = cdist(np.asarray(rows), np.asarray(rows), metric)
    np.fill_diagonal(distances, np.inf)
    return distances.argsort(axis=1)[:, :count]


def mixing(rows, classes):
    shares = np.unique(classes, return_counts=True)[1] / len(classes)
    return (classes[nearest(rows, 30)] != classes[:, None]).mean() / (1 - shares @ shares)


def kept(before, after, classes):
    shared = 0
    for own in (classes == name for name in np.unique(classes)):
        pairs = zip(nearest(before[own], 10), nearest(np.asarray(after)[own], 10), strict=True)
        shared += sum(len({*first} & {*second}) for first, second in pairs)
    return shared / 10 / len(classes)


def purity(rows, members):
    """The share of the members' 10 nearest that are members."""
    return members[nearest(rows, 10)][members].mean()
