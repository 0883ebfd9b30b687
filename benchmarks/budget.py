"""What `auto` retains within a budget, beside the best edit that is known for the same rows.

planted: the edit that drops just the planted directions. waterbirds: `blur` at fixed strengths.
"""

import jax
import numpy as np
from common import load, machine, parser
from kinds import planted, planted_rotation

import tcrjax as tcr

BUDGETS, STRENGTHS = (0.1, 0.15, 0.3), (1, 1.41, 2, 2.83, 4, 5.66)


def show(title, card, *more):
    found = card.findings["concept"]
    figures = found.after.value, found.after.high, card.retained, card.balanced_wga, *more
    print(title, found.verdict, *(f"{100 * own:.1f}" for own in figures), sep=" | ", flush=True)


def on_planted(given):
    for seed in range(given.seeds):
        rows = planted(np.random.default_rng(seed), 10_000)
        features = rows["features"].astype(np.float32)
        found = tcr.fit("auto", features, rows["concept"], key=jax.random.key(seed))
        best = features @ planted_rotation()[3:].T
        most = float(tcr.evaluation.retained(best, features, split=found.split))
        show(f"{found.method} {found.settings}", found.scorecard, found.scorecard.retained / most)


def on_waterbirds(given):
    features, concept, task, split = load(given.data, "waterbirds")
    labels, fitted = {"task": task, "split": split}, split != "test"
    for budget in BUDGETS:
        for key in map(jax.random.key, range(given.seeds)):
            found = tcr.fit("auto", features, concept, **labels, key=key, max_leakage=budget)
            show(f"{budget}: {found.method} {found.settings}", found.scorecard)
    judge = tcr.evaluation.Judge(features, concept, **labels)
    for strength in STRENGTHS:
        how = {"task": task[fitted], "strength": strength}
        eraser = tcr.erasers.blur(features[fitted], concept[fitted], **how)
        show(f"blur {strength}", judge.scorecard(eraser(features)))


def main():
    parts = {"planted": on_planted, "waterbirds": on_waterbirds}
    arguments = parser(__doc__)
    arguments.add_argument("part", choices=parts)
    arguments.add_argument("--seeds", type=int, default=5)
    given = arguments.parse_args()
    print(machine(), "Edit | Verdict | Leakage | At most | Retained | Worst group", sep="\n")
    parts[given.part](given)


if __name__ == "__main__":
    main()
