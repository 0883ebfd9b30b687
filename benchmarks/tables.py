"""Simulated census-like tables, on which trees are a strong attacker."""

import numpy as np


def census(seed, mixed, rows=12_000):
    """Features, a binary concept and a task. The columns are binary, or also `mixed` kinds."""
    random = np.random.default_rng(seed)
    concept = (random.random(rows) < 0.4).astype(int)
    traits = random.normal(size=(rows, 4))
    task = (traits[:, 0] + 0.6 * concept + 0.6 * random.normal(size=rows) > 0.6).astype(int)
    sign = 2 * concept - 1

    def latent(count, pull):
        shifts = pull * random.normal(size=count) * (random.random(count) < 0.4)
        common = traits @ random.normal(size=(4, count)) / 2
        return common + np.outer(sign, shifts) + random.normal(size=(rows, count))

    flags = latent(18, 0.6) > random.uniform(0, 1.5, 18)
    # Like "husband" and "wife": each of a pair of columns is set in one class alone.
    married = traits[:, 1] + traits[:, 0] / 2 > 0.3
    columns = [flags, married & (concept == 0), married & (concept == 1)]
    if mixed:
        job = (latent(8, 0.5)).argmax(axis=1)
        age, hours, gain = latent(3, 0.3).T
        part_time = random.random(rows) < np.where(concept, 0.3, 0.05)
        columns += [
            np.eye(8)[job],
            np.round(40 + 10 * age) / 10,
            np.where(part_time, 20, np.where(np.abs(hours) < 1, 40, np.round(40 + 6 * hours))) / 10,
            np.log1p(np.where(gain > 1.5, np.exp(4 + gain), 0)) / 2,
        ]
    return np.column_stack(columns).astype(np.float32), concept, task
