"""Padded batches of token ids whose labels they imply, and the oracle for a site's guard."""

import numpy as np

import tcrjax as tcr

WIDTH, VOCABULARY, LENGTH = 16, 60, 12


def token_batches(count=3, size=16, seed=0):
    """Each token's class is its id modulo 3. Padding has a label too, which must not count."""
    random = np.random.default_rng(seed)
    for _ in range(count):
        ids = random.integers(2, VOCABULARY, (size, LENGTH))
        mask = np.arange(LENGTH) < random.integers(6, LENGTH + 1, (size, 1))
        labels = np.where(mask, ids % 3, random.integers(0, 3, ids.shape))
        inputs = {"input_ids": ids, "attention_mask": mask.astype(int)}
        yield inputs, tcr.labels(labels, num_classes=3, ignore=-100)


def correlation(values, labels, mask):
    """The largest correlation of a column with a class, over unmasked rows, in float64."""
    rows, classes = np.asarray(values, float)[mask], np.eye(3)[np.asarray(labels)[mask]]
    cross = (rows - rows.mean(0)).T @ (classes - classes.mean(0)) / len(rows)
    return np.abs(cross / rows.std(0)[:, None]).max() / classes.std(0).max()
