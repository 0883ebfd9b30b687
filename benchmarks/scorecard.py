"""The scorecard beside scikit-learn: what each reads on the three sets, and how long it takes."""

import jax
import numpy as np
from common import DATA_SETS, load, machine, parser, seconds
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer
from sklearn.svm import SVC

import tcrjax as tcr


def best_known(rank):
    """The winners of a search over 90 configurations, and a probe that reads rounding errors."""

    def components(whiten=False):
        return PCA(rank, whiten=whiten, svd_solver="full")

    def squared(C):
        return SVC(C=C, kernel="poly", degree=2, coef0=0.1)

    return {
        "polynomial SVC": make_pipeline(components(), squared(1)),
        "polynomial SVC of unit rows": make_pipeline(components(), Normalizer(), squared(0.5)),
        "the same at C = 1.5": make_pipeline(components(), Normalizer(), squared(1.5)),
        "RBF SVC": make_pipeline(components(), SVC(C=0.6)),
        "RBF SVC of white rows": make_pipeline(components(True), SVC(C=3, gamma=2 / rank)),
        "logistic, fully whitened": make_pipeline(
            PCA(whiten=True, svd_solver="full"), LogisticRegression()
        ),
    }


def outside_leakage(model, x, concept, task):
    """Five folds, one model for both task classes, and scored within each."""
    groups, guess = 2 * task + concept, np.zeros_like(concept)
    for known, scored in StratifiedKFold(5, shuffle=True, random_state=0).split(x, groups):
        centred = x - np.stack([x[known][task[known] == y].mean(0) for y in (0, 1)])[task]
        weights = len(known) / 4 / np.bincount(groups[known])[groups[known]]
        fit = clone(model).fit(
            centred[known], concept[known], **{f"{model.steps[-1][0]}__sample_weight": weights}
        )
        guess[scored] = fit.predict(centred[scored])
    scores = [
        balanced_accuracy_score(concept[task == y], guess[task == y], adjusted=True) for y in (0, 1)
    ]
    return np.average(scores, weights=np.bincount(task))


def strength(folder):
    print("| Set | Eraser | Scorecard | Best of scikit-learn | Which |\n|---|---|--:|--:|---|")
    for name in DATA_SETS:
        x, concept, task, split = load(folder, name)
        train = split == "train"
        rows = x[train], concept[train]
        erasers = {
            "LEACE given the task": tcr.erasers.leace(*rows, given=task[train]),
            "TCR-GUARD": tcr.erasers.tcr_guard(*rows, task=task[train], key=jax.random.key(0)),
        }
        for method, eraser in erasers.items():
            edited = np.asarray(eraser(x))
            ours = (
                tcr.scorecard(x, edited, concept, task=task, split=split, score_val=True)
                .findings["concept"]
                .after
            )
            held_out = edited[~train].astype(float), concept[~train], task[~train]
            found = {
                n: outside_leakage(m, *held_out) for n, m in best_known(ours.directions).items()
            }
            best = max(found, key=found.get)
            figures = f"{100 * ours.value:.1f} | {100 * found[best]:.1f}"
            print(f"| {name} | {method} | {figures} | {best} |", flush=True)


def time_scorecard(x, edited, concept, task, split):
    return [
        seconds(lambda: tcr.scorecard(x, edited, concept, task=task, split=split).retained)
        for _ in range(2)
    ]


def speed(folder):
    """On ever more rows. `speed.py` times it beside a peer."""
    x, concept, task, _ = load(folder, "waterbirds")
    random = np.random.default_rng(0)
    for count in (15_000, 60_000, 240_000, 960_000):
        drawn = random.integers(0, len(x), count)
        noisy = x[drawn] + 0.1 * x.std() * random.standard_normal((count, x.shape[1]), np.float32)
        large = noisy, noisy[:, 1:], concept[drawn], task[drawn], np.arange(count) % 3
        print(f"{count:,} rows: {time_scorecard(*large)[1]:.1f} s", flush=True)


def main():
    arguments = parser(__doc__)
    arguments.add_argument("job", choices=["strength", "speed"])
    arguments = arguments.parse_args()
    print(machine())
    {"strength": strength, "speed": speed}[arguments.job](arguments.data)


if __name__ == "__main__":
    main()
