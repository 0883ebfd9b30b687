"""The panel's attackers. Each scores a held-out row with models that did not learn from its fold.

An attacker returns a few variants, such as two penalties, which the panel then blends.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy.linalg import cholesky, solve_triangular
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, Ridge

from ._network import BATCH, ROUNDS, STEPS, WIDTH, network_scores
from ._trial import FOLDS, Trial, at_most
from ._views import Table, Views, sum_by

Scores = Float[np.ndarray, "variants n m"]
Attacker = Callable[[Views, Trial, int], Scores]

QUADRATIC_WORK = 2**20  # the most outputs × width², which is the cost of a row
SHRINKAGES = 0.1, 0.6
KERNEL_ROWS, KERNEL_WORK = 4096, 2**28  # the latter is outputs × rows²
KERNEL_STOPS = 6, 15
TREE_ROUNDS, MOST_TREES, TREE_BINS = 50, 300, 48
MOST_HEADS = 64
NETWORK_EFFORT = (500, 0.25), (5000, 1), (8192, 2)  # up to so many rows, times the usual steps


class Fold(NamedTuple):
    """`weights` are 0 outside of the rows to learn from, and `targets` are centred under them."""

    scored: Bool[np.ndarray, "n"]
    weights: Float[np.ndarray, "n"]
    targets: Float[np.ndarray, "n m"]

    @property
    def learnt(self) -> Bool[np.ndarray, "n"]:
        return self.weights > 0


def outputs_of(trial: Trial) -> Float[np.ndarray, "n m"]:
    """The targets, with one column for two classes."""
    two = not trial.continuous and trial.targets.shape[1] == 2
    return trial.targets[:, 1:] if two else trial.targets


def _folds(trial: Trial, count: int = FOLDS) -> Iterator[Fold]:
    if trial.scored.mean() <= 0.5:
        count = count // 3 + 1  # most rows teach every fold, so more folds would add few
    for index in range(count):
        scored = trial.scored & (trial.folds % count == index)
        weights = trial.balanced(~scored)
        if scored.any() and (weights > 0).sum() > 1:
            targets = trial.beyond_task(outputs_of(trial), weights)
            yield Fold(scored, weights.astype(np.float32), targets.astype(np.float32))


def _cross_fitted(
    trial: Trial, scores: Callable[[Fold], list[Table]], count: int = FOLDS, each: Any = map
) -> Scores:
    """Gather what each fold's models say of the rows that it scores."""
    found = list(each(lambda fold: (fold.scored, scores(fold)), _folds(trial, count)))
    variants = max((len(own) for _, own in found), default=0)
    whole = np.zeros((variants, *outputs_of(trial).shape), np.float32)
    for scored, own in found:
        whole[:, scored] = own
    return whole


def _estimate(classifier: Any, regressor: Any, features: Table, trial: Trial, fold: Fold) -> Table:
    """The scores of a scikit-learn classifier, or for a continuous concept of a regressor."""
    known, weights = features[fold.learnt], fold.weights[fold.learnt]
    if trial.continuous:
        columns = fold.targets[fold.learnt].T
        fits = (regressor.fit(known, column, sample_weight=weights) for column in columns)
        return np.column_stack([fit.predict(features[fold.scored]) for fit in fits])
    classifier.fit(known, trial.classes[fold.learnt], sample_weight=weights)
    found = classifier.decision_function(features[fold.scored])
    if trial.targets.shape[1] == 2:
        return found[:, None]
    found = np.column_stack([-found, found]) / 2 if found.ndim == 1 else found
    scores = np.zeros((len(found), trial.targets.shape[1]))
    scores[:, classifier.classes_] = found - found.mean(axis=1, keepdims=True)
    return scores


def _products(left: Table, right: Table, fold: Fold) -> list[Table]:
    """Scores `leftᵀ A right`, where A is the products' covariance with the target.

    Where A is mostly noise, its few large entries or directions still show a leak. So there are
    two variants, which keep only those that noise would not reach.
    """
    pulls = (fold.weights[:, None] * fold.targets)[fold.learnt].T
    same = left is right
    known, others = left[fold.learnt], right[fold.learnt]
    variants = np.zeros((2, fold.scored.sum(), len(pulls)), np.float32)
    for index, pull in enumerate(pulls):
        pulled = known * pull[:, None]
        matrix = pulled.T @ others
        strengths = np.abs(matrix) / np.sqrt((pulled**2).T @ others**2 + 1e-30)
        bar = min(np.sqrt(2 * np.log(matrix.size)), strengths.max())
        rows, values, columns = _singular(matrix, same)
        edge = np.sqrt((pulled**2).sum(axis=0).mean() * (others**2).mean())
        edge *= np.sqrt(matrix.shape).sum()
        large = (np.abs(values) > edge) | (np.argsort(np.argsort(-np.abs(values))) < 1 + same)
        forms = np.where(strengths >= bar, matrix, 0), (rows * (values * large)) @ columns
        for variant, form in zip(variants, forms, strict=True):
            variant[:, index] = (left[fold.scored] @ form * right[fold.scored]).sum(axis=1)
    return list(variants / np.float32(fold.weights.sum()))


def _singular(matrix: Table, symmetric: bool) -> tuple[Table, np.ndarray, Table]:
    if not symmetric:
        return np.linalg.svd(matrix, full_matrices=False)
    values, vectors = np.linalg.eigh(matrix)
    return vectors, values, vectors.T


def _task_columns(trial: Trial, most: int) -> Table:
    """Each row's indicator among the `most` largest task classes."""
    sizes = np.bincount(trial.task)
    largest = np.argsort(-sizes, kind="stable")[: min(most, np.count_nonzero(sizes))]
    return (trial.task[:, None] == largest).astype(np.float32)


def _probe(features: Table, trial: Trial, fold: Fold, C: float = 1.0) -> Table:
    lighter = fold._replace(weights=fold.weights * C)  # which is a penalty of 1 / C
    return _estimate(LogisticRegression(tol=1e-3), Ridge(), features, trial, lighter)


def linear(views: Views, trial: Trial, seed: int) -> Scores:
    """Logistic or ridge regression, and directions whose sign and size differ by task class."""
    members = _task_columns(trial, 1024)
    members /= np.sqrt(members.sum(axis=0))

    def scores(fold: Fold) -> list[Table]:
        found = [_probe(views.whitened, trial, fold), _probe(views.plain, trial, fold, 1e-3)]
        return found + _products(members, views.scaled, fold)

    return _cross_fitted(trial, scores)


def rounding(views: Views, trial: Trial, seed: int) -> Scores:
    """The linear probe, on the rounding errors in the directions that an edit emptied."""
    return _cross_fitted(trial, lambda fold: [_probe(views.residue, trial, fold)])


def lookup(views: Views, trial: Trial, seed: int) -> Scores:
    """What equal rows of the same task class said. No edit that keeps rows apart hides this."""
    return remembered(views.raw, trial)


def remembered(features: Table, trial: Trial) -> Scores:
    kinds = trial.kinds(features)

    def scores(fold: Fold) -> list[Table]:
        sums = sum_by(kinds, fold.weights[:, None] * fold.targets)
        return [(sums / (np.bincount(kinds, fold.weights) + 1)[:, None])[kinds[fold.scored]]]

    return _cross_fitted(trial, scores)


def quadratic(views: Views, trial: Trial, seed: int) -> Scores:
    """Second moments, and kernel ridge regression with a polynomial kernel of degree 2."""
    unit = views.plain / np.maximum(np.linalg.norm(views.plain, axis=1, keepdims=True), 1e-30)
    return np.concatenate(
        [_moments(views, trial, seed), _kernel_ridge(_squared, unit, trial, seed)]
    )


def _moments(views: Views, trial: Trial, seed: int) -> Scores:
    """Quadratic discriminants, and products of pairs of columns."""
    width = min(int(np.sqrt(QUADRATIC_WORK / trial.targets.shape[1])), 384)
    white = np.ascontiguousarray(views.whitened[:, :width])
    columns = views.scaled if views.scaled.shape[1] <= width else white

    def scores(fold: Fold) -> list[Table]:
        found = _products(columns, columns, fold)
        if trial.continuous:
            pulls = (fold.weights[:, None] * fold.targets).T / len(white)
            rows = white[fold.scored]
            dense = [(rows @ (white.T * pull @ white) * rows).sum(axis=1) for pull in pulls]
            return [*found, np.column_stack(dense)]
        return found + _discriminants(white, trial, fold)

    return _cross_fitted(trial, scores)


def _discriminants(white: Table, trial: Trial, fold: Fold) -> list[Table]:
    """Each class's Gaussian log-density, with its covariance shrunk toward the identity."""
    scored, identity = white[fold.scored], np.eye(white.shape[1], dtype=np.float32)
    found = np.zeros((len(SHRINKAGES), len(scored), trial.targets.shape[1]), np.float32)
    for label in range(trial.targets.shape[1]):
        own = fold.learnt & (trial.classes == label)
        shares = fold.weights[own] / fold.weights[own].sum()
        mean = shares @ white[own]
        rows = (white[own] - mean) * np.sqrt(shares)[:, None]
        covariance = rows.T @ rows if own.any() else identity
        for variant, shrinkage in zip(found, SHRINKAGES, strict=True):
            root = cholesky((1 - shrinkage) * covariance + shrinkage * identity, lower=True)
            distances = (solve_triangular(root, (scored - mean).T, lower=True) ** 2).sum(axis=0)
            variant[:, label] = -distances / 2 - np.log(np.diag(root)).sum()
    found -= found.mean(axis=2, keepdims=True)
    return list(found[..., 1:] if found.shape[2] == 2 else found)


def kernel(views: Views, trial: Trial, seed: int) -> Scores:
    """Kernel ridge regression with Gaussian kernels, in two coordinates."""
    plain = _kernel_ridge(_gaussian, _of_length(views.plain, 1.15), trial, seed)
    return np.concatenate([plain, _white_kernel(views, trial, seed)])


def _white_kernel(views: Views, trial: Trial, seed: int) -> Scores:
    return _kernel_ridge(_gaussian, _of_length(views.whitened, 1.0), trial, seed)


def _of_length(rows: Table, typical: float) -> Table:
    return rows * np.float32(typical / max(np.sqrt((rows**2).sum(axis=1).mean()), 1e-15))


def _kernel_ridge(
    similar: Callable[[Table, Table], Table], rows: Table, trial: Trial, seed: int
) -> Scores:
    """The scores of all folds, from one matrix of how `similar` the rows are."""
    outputs = outputs_of(trial).shape[1]
    most = min(KERNEL_ROWS, int(np.sqrt(KERNEL_WORK / outputs)))
    basis, stands_for = at_most(trial.cells, most, seed)
    part = trial.take(basis)
    folds = list(_folds(part._replace(weights=part.weights * stands_for)))
    if not folds:
        return np.zeros((0, len(trial.rows), outputs), np.float32)
    roots = np.repeat([np.sqrt(fold.weights) for fold in folds], outputs, axis=0)
    targets = np.concatenate([fold.targets.T for fold in folds]) * roots
    own = np.array([np.isin(trial.folds, part.folds[fold.scored]) for fold in folds], np.float32)
    rest = np.setdiff1d(np.flatnonzero(trial.scored), basis)

    matrix = similar(rows[basis], rows[basis])
    duals = _conjugate_path(matrix, roots, targets)
    found = np.zeros((len(duals), len(rows)), np.float32)
    found[:, basis] = duals @ matrix
    for start in range(0, len(rest), 512):
        chunk = rest[start : start + 512]
        found[:, chunk] = duals @ similar(rows[basis], rows[chunk])
    return np.einsum("vfmn,fn->vnm", found.reshape(len(KERNEL_STOPS), len(folds), outputs, -1), own)


def _squared(first: Table, second: Table) -> Table:
    """`(a · b + 0.1)²`."""
    matrix = first @ second.T
    matrix += 0.1
    return np.square(matrix, out=matrix)


def _gaussian(first: Table, second: Table) -> Table:
    """`exp(-‖a - b‖²)`, with the squares as two more columns of one product."""
    a, b = ((rows**2).sum(axis=1) for rows in (first, second))
    matrix = np.c_[2 * first, -a, -np.ones_like(a)] @ np.c_[second, np.ones_like(b), b].T
    return np.exp(matrix, out=matrix)


def _conjugate_path(matrix: Table, roots: Table, targets: Table) -> Table:
    """Each row's weighted ridge solution after each of `KERNEL_STOPS` conjugate gradient steps.

    Stopping early acts as a stronger penalty. The kernel is centred, in place of an intercept.
    """
    unit = roots / np.linalg.norm(roots, axis=1, keepdims=True)
    solution, residual, direction, kept = 0 * targets, targets, targets, []
    error = start = (residual**2).sum(axis=1, keepdims=True)
    for step in range(1, KERNEL_STOPS[-1] + 1):
        image = roots * _times_symmetric(roots * direction, matrix)
        image += direction - unit * (unit * image).sum(axis=1, keepdims=True)
        # A kernel of low rank is solved in a few steps, after which only rounding is left.
        curvature = (direction * image).sum(axis=1, keepdims=True)
        going = (error > 1e-8 * start) & (curvature > 0)
        length = np.divide(error, curvature, out=np.zeros_like(error), where=going)
        solution, residual = solution + length * direction, residual - length * image
        error, before = (residual**2).sum(axis=1, keepdims=True), error
        direction = residual + error / (before + 1e-20) * direction
        if step in KERNEL_STOPS:
            kept.append(roots * solution)
    return np.concatenate(kept)


def _times_symmetric(vectors: Table, matrix: Table) -> Table:
    """For a few vectors, BLAS spends most of its time copying the matrix, unless that is small."""
    if len(vectors) > 6:
        return vectors @ matrix
    blocks = (matrix[start : start + 32] @ vectors.T for start in range(0, len(matrix), 32))
    return np.concatenate(list(blocks)).T


def trees(views: Views, trial: Trial, seed: int, effort: int = 1, each: Any = map) -> Scores:
    """Gradient-boosted trees on the columns as they came, and on the task class."""
    # Among many classes, a threshold that moves with the class's mean is found only when centred.
    centred = [views.scaled] if len(np.unique(trial.task)) > 2 else []
    features = _binned(np.column_stack([views.raw, *centred, trial.task]), TREE_BINS * effort)
    rounds = max(min(TREE_ROUNDS, MOST_TREES // outputs_of(trial).shape[1]), 2)
    settings = {
        "max_iter": rounds * min(effort, 2),
        "learning_rate": 0.25 / effort**0.5,
        "max_leaf_nodes": 8 * effort,
        "max_bins": TREE_BINS * effort,
        "l2_regularization": 10.0 / effort,
        "min_samples_leaf": 10,
        "early_stopping": False,
        "random_state": seed,
    }

    def scores(fold: Fold) -> list[Table]:
        kinds = HistGradientBoostingClassifier, HistGradientBoostingRegressor
        classifier, regressor = (kind(**settings) for kind in kinds)
        return [_estimate(classifier, regressor, features, trial, fold)]

    return _cross_fitted(trial, scores, FOLDS if effort > 1 else FOLDS // 2, each)


def _binned(features: Table, count: int) -> Table:
    """Each column's quantile. scikit-learn's own binning of weighted rows outlasts the boosting."""

    def bins(column: np.ndarray) -> np.ndarray:
        edges = np.unique(column)
        if len(edges) > count:
            edges = np.sort(column)[np.arange(count) * len(column) // count]
        return np.searchsorted(edges, column, "right")

    return np.array([bins(column) for column in features.T], float).T


def network(views: Views, trial: Trial, seed: int) -> Scores:
    """A ReLU network with a head for each task class, at several stages of its training.

    If the edit kept the columns, a second network first learns from the unedited rows. It finds a
    pattern, such as a parity, that noise would hide from all but an attacker with far more rows.
    """
    members = _task_columns(trial, MOST_HEADS)
    task = np.where(members.any(axis=1), members.argmax(axis=1), -1).astype(np.int32)
    heads = 4 if members.shape[1] <= 4 else MOST_HEADS

    def padded(values: np.ndarray, *sizes: int) -> Any:
        return np.pad(
            values, [(0, -own % size) for own, size in zip(values.shape, sizes, strict=True)]
        )

    # A few sizes serve all inputs, so that little is compiled.
    count = next(size for size in (2048, 8192, 20480, 40960, len(task)) if size >= len(task))
    width = 32 if views.scaled.shape[1] <= 32 else 128
    first = views.scaled if views.unedited is None else views.unedited
    features: Any = np.concatenate([padded(own, count, width) for own in (views.scaled, first)])
    columns: Any = np.tile(padded(outputs_of(trial).astype(np.float32), count, 1), (2, 1))
    task_rows: Any = np.tile(padded(task, count), 2)
    effort = next((own for most, own in NETWORK_EFFORT if len(task) <= most), 4)
    schedule = ROUNDS, int(effort * STEPS), BATCH
    # Random numbers would take longer to compile than the training takes to run.
    random = np.random.default_rng(seed)
    widths = features.shape[1], WIDTH, columns.shape[1] * (1 + heads)
    start: Any = [
        tuple(random.uniform(-1, 1, shape).astype("f4") / a**0.5 for shape in ((a, b), b))
        for a, b in itertools.pairwise(widths)
    ]

    def scores(fold: Fold) -> list[Table]:
        shares = fold.weights.astype(float) / fold.weights.sum(dtype=float)
        batches: Any = random.choice(len(task), schedule, p=shares).astype(np.int32)

        def trained(batches: Any, rounds: list[int]) -> list[Table]:
            found = network_scores(
                start, features, columns, task_rows, trial.continuous, batches, count
            )
            return list(np.asarray(found)[rounds, : len(task)][:, fold.scored])

        found = trained(batches, [0, 2, -1])
        if views.unedited is not None:
            batches[: ROUNDS // 2] += count
            found += trained(batches, [ROUNDS // 2 - 1, -1])
        return found

    return _cross_fitted(trial, scores, FOLDS // 2)


ATTACKERS: dict[str, Attacker] = {
    attacker.__name__: attacker
    for attacker in (linear, quadratic, kernel, trees, network, rounding, lookup)
}


def second_order(views: Views, trial: Trial, seed: int) -> Scores:
    """The cheap attackers, of means and covariances, for other forms of the rows."""
    return np.concatenate([linear(views, trial, seed), _moments(views, trial, seed)])


def within_class(name: str, rows: int) -> Attacker | None:
    """The attacker's part for each large task class alone. The network has its heads for that."""
    if name not in ("linear", "quadratic", "kernel", "trees"):
        return None
    # On many rows, more kernels cost much and find no more.
    fewer = {"quadratic": _moments, "kernel": _white_kernel} if rows > KERNEL_ROWS else {}
    return fewer.get(name, ATTACKERS[name])
