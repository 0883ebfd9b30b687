"""Both calibration tables of Jin, Dong, Li and Chou, beside the published figures.

z is the difference in standard errors of two means, ours and the paper's, at our spread.
"""

import argparse

import jax
import numpy as np
from common import machine

import tcrjax as tcr

# For each row count and shear: the mean count, the share of counts of 2 or more, and the R²
# after the first edit, over the paper's 20 runs. None is a figure that it does not give.
ADAM = {
    4000: {
        0: (1.00, 0, -0.002),
        0.25: (1.00, 0, None),
        0.5: (4.35, 1, 0.134),
        0.75: (None, 1, None),
        1: (5.75, 1, 0.195),
        1.25: (None, 1, None),
        2: (5.90, 1, 0.132),
    },
    1000: {0: (1.00, 0, 0.001), 1: (2.95, 0.75, 0.122)},
    500: {0: (1.80, 0.45, 0.089)},
}
# The AUROC for each number of eraser rows, over its 10 runs. Infinity is the exact eraser.
CROSS_FIT = {100: 0.881, 1000: 0.754, 2000: 0.683, 4000: 0.622, 8000: 0.572, np.inf: 0.499}
WIDTH, POOL, ATTACKER, EVALUATION = 1024, 10_000, 2000, 2000


def beside(values, published, published_runs):
    values = np.asarray(values, float)
    if published is None:
        return f"{values.mean():6.3f}      –        "
    error = values.std(ddof=1) * np.sqrt(1 / len(values) + 1 / published_runs)
    gap = values.mean() - published
    return f"{values.mean():6.3f} {published:6.3f} z={gap / error if gap else 0:+.1f} "


def adam_table(seeds):
    print("rows shear | mean count: ours, paper | share of 2 or more | R² after one edit")
    for rows, cells in ADAM.items():
        keys = jax.random.split(jax.random.key(0), seeds)
        swept = tcr.audit.shear_sweep(list(cells), keys, n=rows)
        runs = zip(cells.items(), swept.counts, swept.r2_after_first_edit, strict=True)
        for (shear, published), counts, r2 in runs:
            figures = map(beside, (counts, counts >= 2, r2), published, [20] * 3)
            print(f"{rows:4} {shear:5} |", "|".join(figures), flush=True)


def mean_difference(features, concept):
    gap = features[concept].mean(axis=0) - features[~concept].mean(axis=0)
    return lambda rows: rows - np.outer(rows @ gap, gap / (gap @ gap))


def exact(features, concept):
    return lambda rows: rows * (np.arange(WIDTH) > 0)


def cross_fit_run(seed):
    shape = POOL + ATTACKER + EVALUATION, WIDTH
    features = np.random.default_rng(seed).standard_normal(shape, np.float32)
    concept, fitting = features[:, 0] >= 0, features[: POOL + ATTACKER]
    features = (features - fitting.mean(axis=0)) / fitting.std(axis=0)
    for count in CROSS_FIT:
        half = 1 if count == np.inf else count // 2
        balanced = [np.flatnonzero(concept[:POOL] == value)[:half] for value in (False, True)]
        rows = np.concatenate([*balanced, np.arange(POOL, len(features))])
        yield tcr.audit.fresh_attacker(
            exact if count == np.inf else mean_difference,
            features[rows],
            concept[rows],
            key=jax.random.key(seed),
            roles=np.repeat([0, 1, 2], [2 * half, ATTACKER, EVALUATION]),
            standardize=False,  # the paper does so before the edit only
            resamples=1,
            draws=0,
        ).auroc


def cross_fit_table(seeds):
    print("eraser rows | AUROC: ours, paper | closed form")
    aurocs = np.array([list(cross_fit_run(seed)) for seed in range(seeds)]).T
    for (count, published), own in zip(CROSS_FIT.items(), aurocs, strict=True):
        expected = tcr.audit.expected_residual_auroc(WIDTH, count, ATTACKER)
        print(f"{count:11} | {beside(own, published, 10)}| {expected:.3f}")


if __name__ == "__main__":
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--seeds", type=int, default=20)
    seeds = arguments.parse_args().seeds
    print(machine())
    adam_table(seeds)
    cross_fit_table(seeds)
