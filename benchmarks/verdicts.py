"""How often the scorecard says "removed" of a planted leak, and how often of none.

In every run the unedited features hold the concept plainly, so that only the edited ones and the
number of rows stand between the scorecard and "removed". Each leak is sized so that the best
possible attacker reads 30% of it, or `--bayes`.
"""

import argparse
import collections
import itertools
import time

import jax
import numpy as np
from common import machine
from scipy.optimize import brentq
from scipy.stats import norm, ortho_group

import tcrjax as tcr

TASK_CLASSES = 1, 2, 12, 60
PREVALENCES = 0.02, 0.1, 0.5
ROWS = 200, 1000, 2500, 6000, 20_000
WIDTHS = 8, 16, 32, 64


def mean(x, concept, task, bayes, random):
    x[:, 0] += 2 * norm.ppf((1 + bayes) / 2) * concept


def variance(x, concept, task, bayes, random):
    def leakage(ratio):
        crossing = np.sqrt(2 * np.log(ratio) / (1 - ratio**-2))
        return 2 * (norm.cdf(crossing) - norm.cdf(crossing / ratio))

    x[:, 0] *= np.where(concept, brentq(lambda ratio: leakage(ratio) - bayes, 1.001, 1e4), 1)


def steps(x, concept, task, bayes, random):
    """The concept goes with every other sixth of one column's distribution."""
    odd = concept ^ (random.random(len(x)) > (1 + bayes) / 2)
    x[:, 0] = norm.ppf((2 * random.integers(0, 3, len(x)) + odd + random.random(len(x))) / 6)


def xor(x, concept, task, bayes, random):
    same = concept ^ (random.random(len(x)) > (1 + bayes) / 2)
    x[:, 0] = np.abs(x[:, 0]) * np.sign(x[:, 1]) * (2 * same - 1)


def signs(x, concept, task, bayes, random):
    x[:, 0] += 2 * norm.ppf((1 + bayes) / 2) * (concept - 0.5) * (-1) ** task


LEAKS = {leak.__name__: leak for leak in (mean, variance, steps, xor, signs)}


def verdict(edited, concept, task, seed):
    original = np.c_[edited[:, 1:], edited[:, 0] + 4 * concept]
    given = task if task.any() else None
    card = tcr.scorecard(original, edited, concept, given=given, key=jax.random.key(seed))
    return card.findings["concept"]


def planted(arguments):
    """One run of each leak at each setting, with the widths taking turns."""
    counts = collections.defaultdict(collections.Counter)
    settings = itertools.product(arguments.rows, PREVALENCES, TASK_CLASSES, arguments.leaks)
    for index, (count, prevalence, tasks, name) in enumerate(settings):
        random = np.random.default_rng([arguments.seed, index])
        width = random.choice(WIDTHS)
        concept = random.permutation(count) < prevalence * count
        task = random.integers(0, tasks, count)
        edited = random.normal(size=(count, width))
        LEAKS[name](edited, concept, task, arguments.bayes, random)
        if arguments.rotate:
            edited = edited @ ortho_group.rvs(width, random_state=random)
        edited += random.normal(size=(tasks, width))[task]
        found = verdict(edited, concept, task, index)
        counts[name][found.verdict] += 1
        if found.verdict == "removed":
            print(f"removed: {name}, {count=}, {prevalence=}, {tasks=}, {width=!s}", flush=True)
    print("\n| Leak | Runs | Removed | Reduced | Not removed | Not measurable |\n|---" + "|--:" * 5)
    for name, own in (counts | {"all": sum(counts.values(), collections.Counter())}).items():
        cells = (own[word] for word in ("removed", "reduced", "not removed", "not measurable"))
        print(f"| {name} | {own.total()} | {' | '.join(map(str, cells))} |")


def none(arguments):
    """6,000 held-out rows whose edited features depend on the task alone."""
    for agreement in (0.5, 0.9):
        found = []
        for seed in range(arguments.seed, arguments.seed + arguments.runs):
            random = np.random.default_rng([seed, int(100 * agreement)])
            task = random.integers(0, 2, 6000)
            concept = task ^ (random.random(6000) > agreement)
            edited = random.normal(size=(6000, WIDTHS[seed % len(WIDTHS)]))
            edited[:, 1] += 3 * task
            found.append(verdict(edited, concept, task, seed))
        removed = sum(own.verdict == "removed" for own in found)
        value, high = np.mean([(own.after.value, own.after.high) for own in found], axis=0)
        print(
            f"task and concept agree on {agreement:.0%}: removed in {removed} of {len(found)}; "
            f"mean leakage {value:.1%}, up to {high:.1%}",
            flush=True,
        )


def main():
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("job", choices=["planted", "none"])
    arguments.add_argument("--seed", type=int, default=0)
    arguments.add_argument("--runs", type=int, default=20, help="of `none`")
    arguments.add_argument("--rows", type=int, nargs="+", default=ROWS)
    arguments.add_argument("--leaks", nargs="+", choices=list(LEAKS), default=list(LEAKS))
    arguments.add_argument("--bayes", type=float, default=0.3)
    arguments.add_argument("--rotate", action="store_true", help="hide the leak from the axes")
    arguments = arguments.parse_args()
    print(machine())
    start = time.perf_counter()
    {"planted": planted, "none": none}[arguments.job](arguments)
    print(f"{time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
