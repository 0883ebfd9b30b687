"""Why rows of the TCR paper's Table 1 come out or not: one change at a time, at fixed settings.

Nothing is selected here. Leakage is the larger of the train and validation rows', as selection sees
it, and the other figures are of the test rows.
"""

import jax
import numpy as np
from common import load, machine, parser
from protocol import mean_and_spread, print_table

import tcrjax as tcr

ERA = {
    "whiten": False,
    "learning_rate": 1e-2,
    "task_weight": 0.3,
    "noise": 0.6,
    "clean_share": 0.25,
}
ERA_CHANGES = {
    "The paper's probes": {},
    "Whitened probes": {"whiten": True},
    "No input noise": {"noise": 0.0},
    "SGD at 0.5": {"sgd": True, "learning_rate": 0.5},
    "400 steps": {"steps": 400},
    "Half of the train rows": {"share": 0.5},
    "A quarter of them": {"share": 0.25},
}
KRAM = {"layers": 2, "batch_size": 256, "steps": 3000, "learning_rate": 1.4e-3, "anneal": 1.0}
KRAM |= {"spread": 0.007, "leakage_limit": 0.095}
KRAM_CHANGES = {
    "Small inputs, two layers, stopped at the limit": {},
    "Inputs of order 1": {"spread": 1.0},
    "Three layers": {"layers": 3},
    "Not stopped": {"leakage_limit": 0.0},
}


def figures(method, features, concept, task, split, seed, share=1.0, **options):
    train, val = split == "train", split == "val"
    # Masking rows keeps the shapes, and so the compiled programs.
    weights = np.float32(~train | (np.random.default_rng(seed).random(len(split)) < share))
    rows = {"task": task[train], "weights": weights[train], "key": jax.random.key(seed)}
    validation = features[val], concept[val]
    eraser = method(features[train], concept[train], validation=validation, **rows, **options)
    found = tcr.evaluation.evaluate(
        eraser(features), concept, task=task, split=split, weights=weights
    )
    return max(abs(found.train.leakage), abs(found.val.leakage)), found.accuracy, found.wga


def vary(method, rows, usual, changes, seeds):
    table = []
    for title, change in changes.items():
        runs = [figures(method, *rows, seed, **usual | change) for seed in range(seeds)]
        table.append([title, *map(mean_and_spread, 100 * np.array(runs).T)])
    print_table([method.__name__, "Linear leak", "Accuracy", "Worst group"], table)


def era_on_bios(folder, seeds):
    vary(tcr.erasers.tcr_era, load(folder, "bios"), ERA, ERA_CHANGES, seeds)


def after_tcr_dis_on_waterbirds(folder, seeds):
    features, concept, task, split = load(folder, "waterbirds")
    train, key = split == "train", jax.random.key(0)
    network = tcr.erasers.tcr_dis(
        features[train], concept[train], task=task[train], key=key, noise=0.28, then=None
    )
    rows = np.asarray(network(features)), concept, task, split
    penalties = {f"One round at C = {C:g}": {"C": C} for C in (1, 1e-4, 1e-6, 0)}
    vary(tcr.erasers.inlp, rows, {"rounds": 1}, penalties, 1)
    vary(tcr.erasers.kram, rows, KRAM, KRAM_CHANGES, seeds)


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--seeds", type=int, default=2)
    arguments = arguments.parse_args()
    print(machine())
    after_tcr_dis_on_waterbirds(arguments.data, arguments.seeds)
    era_on_bios(arguments.data, arguments.seeds)
