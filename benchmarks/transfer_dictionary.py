"""Dictionary learning at 50,000 × 256 with 20 atoms, against scikit-learn."""

import warnings

import jax
import numpy as np
from common import machine, parser, race, seconds
from sklearn.decomposition import DictionaryLearning, MiniBatchDictionaryLearning, sparse_encode
from sklearn.exceptions import ConvergenceWarning

import tcrjax as tcr

ROWS, WIDTH, ATOMS, JUDGED = 50_000, 256, 20, 10_000


def features_of(folder):
    """A random ReLU layer on five 12-pixel crops of each CIFAR image."""
    with np.load(folder / "cifar100_subset.npz") as data:
        images = data["train_images"]
    corners = (0, 0), (0, 20), (20, 0), (20, 20), (10, 10)
    crops = np.stack([images[:, y : y + 12, x : x + 12] for y, x in corners], axis=1)
    pixels = (crops.reshape(ROWS, -1) - np.float32(120)) / 64
    layer = np.random.default_rng(0).standard_normal((pixels.shape[1], WIDTH), np.float32)
    return np.maximum(pixels @ layer / pixels.shape[1] ** 0.5, 0)


def objective(rows, atoms, alpha):
    """One judge for all: scikit-learn's codes for the atoms, in float64."""
    rows, atoms = np.asarray(rows, float), np.asarray(atoms, float)
    codes = sparse_encode(rows, atoms, algorithm="lasso_cd", alpha=alpha, positive=True)
    return (((rows - codes @ atoms) ** 2).sum() / 2 + alpha * codes.sum()) / len(rows)


def main():
    arguments = parser(__doc__)
    arguments.add_argument(
        "--full", type=int, metavar="N", help="also run N iterations of DictionaryLearning (slow)"
    )
    arguments = arguments.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)
    rows, atoms = features_of(arguments.data), {}
    alpha = 0.1 * float(np.sqrt((rows**2).sum(axis=1).mean()))
    shared = {"alpha": alpha, "fit_algorithm": "cd", "positive_code": True, "random_state": 0}

    def ours():
        found = tcr.transfer.discover(rows, ATOMS, key=jax.random.key(0), alpha=alpha)
        atoms["tcrjax"] = np.asarray(found.atoms)

    def theirs(model):
        atoms[type(model).__name__] = model.fit(rows).components_

    minibatch = MiniBatchDictionaryLearning(ATOMS, **shared)
    times = race({"tcrjax": ours, "MiniBatchDictionaryLearning": lambda: theirs(minibatch)}, 2)
    if arguments.full:
        full = DictionaryLearning(ATOMS, max_iter=arguments.full, tol=1e-4, **shared)
        times["DictionaryLearning"] = 0, seconds(lambda: theirs(full))

    judged = rows[np.random.default_rng(0).permutation(ROWS)[:JUDGED]]
    print(f"{ROWS} x {WIDTH}, {machine()}; tcrjax compiles in {times['tcrjax'][0]:.1f} s")
    for name, (_, warm) in times.items():
        print(
            f"{name:28} {warm:6.2f} s, {warm / times['tcrjax'][1]:5.1f} times tcrjax, "
            f"objective {objective(judged, atoms[name], alpha):.4f}"
        )


if __name__ == "__main__":
    main()
