"""Run every attacker on one concept's labelled rows, side by side on the host's cores."""

import contextlib
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from typing import Any

import numpy as np
import scipy
from jaxtyping import Bool, Float

from tcrjax.core import fits_host, threads, using_numpy

from ._attackers import ATTACKERS, Scores, remembered, second_order, trees, within_class
from ._blend import Guesses, as_scores, blend
from ._reading import clustering, v_information
from ._trial import Trial
from ._views import Views, outlier_rows, sum_by, views_of

# A task class has attackers of its own if it has this many rows, and its second class this many.
LARGE_CLASS, LARGE_CELL = 200, 15
MOST_APART = 8
MANY_OUTLIERS = 50
MOST_THREADS = 8
MORE_EFFORT = 4
WORTH_POOLING = 1.1  # the labels' variance when summed by owner, over that of independent rows

_thread_limits = threading.RLock()


@contextlib.contextmanager
def workers() -> Iterator[Executor]:
    """Threads that each keep to one core: fits this small gain little from more."""
    import threadpoolctl
    from sklearn.exceptions import ConvergenceWarning

    libraries = threadpoolctl.ThreadpoolController()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    openmp = libraries.select(user_api="openmp")  # whose limit is each thread's own
    with _thread_limits, libraries.limit(limits=1, user_api="blas"), warnings.catch_warnings():
        # A fit that stops early is still scored on other rows.
        for category in (ConvergenceWarning, scipy.linalg.LinAlgWarning):
            warnings.simplefilter("ignore", category)
        with threads(min(cores or 1, MOST_THREADS), lambda: openmp.limit(limits=1)) as pool:
            yield pool


def start_attack(
    features: Float[np.ndarray, "n d"],
    outliers: Bool[np.ndarray, "n"],
    trial: Trial,
    seed: int,
    pool: Executor,
    unedited: Float[np.ndarray, "n e"] | None = None,
) -> Callable[[], tuple[dict[str, Guesses], int]]:
    """Set the panel to work. Calling the result gives its held-out guesses, and the rank."""
    scored, held_out = trial.scored, trial.held_out

    # A large task class that lies far from the rest is no sentinel, and must not be cut back.
    sizes, far = np.bincount(trial.task), np.bincount(trial.task, outliers)
    outliers = outliers & ~((sizes >= LARGE_CLASS) & (2 * far > sizes))[trial.task]
    shared = views_of(features, trial.task, outliers, unedited)

    def views_among(rows: Bool[np.ndarray, "n"], task: np.ndarray) -> Views:
        if shared.plain.shape[1] == shared.raw.shape[1]:
            return views_of(features[rows], task, outliers[rows])
        return views_of(shared.plain[rows], task, outliers[rows])._replace(raw=shared.raw[rows])

    by_class = [(own, part, views_among(own, 0 * part.task)) for own, part in _large_classes(trial)]
    # Cutting outliers back hides how they differ from each other, so they are also seen alone.
    far_apart = [
        (outliers, part, views_of(features[outliers], part.task, outlier_rows(features[outliers])))
        for part in [trial.take(outliers)]
        if len(part.rows) >= MANY_OUTLIERS
    ]

    # An eraser hides more of its own rows than of new ones, so those can mislead an attacker.
    new_rows = [] if scored.all() else [(scored, held_out, views_among(scored, held_out.task))]

    def attack(name: str) -> tuple[Scores, Guesses]:
        scores = _run(ATTACKERS[name], shared, trial, seed)
        alone: Any = within_class(name, len(features))
        forms = [by_class, far_apart, new_rows if name in ("linear", "quadratic", "kernel") else []]
        for apart in filter(None, forms if alone else []):
            found = [_run(alone, views, part, seed) for _, part, views in apart]
            within = np.zeros((max(map(len, found)), *scores.shape[1:]), scores.dtype)
            for (own, _, _), one in zip(apart, found, strict=True):
                within[: len(one), own] = one
            scores = np.concatenate([scores, within])
        return scores[:, scored], blend(scores[:, scored], held_out)

    applies = {"rounding": shared.residue.size, "lookup": trial.repeats(shared.raw)}
    names = [name for name in ATTACKERS if applies.get(name, True)]
    # The slowest come last in the table, and start first.
    running = {name: pool.submit(attack, name) for name in reversed(names)}

    def by_owner(values: np.ndarray, owners: np.ndarray) -> np.ndarray:
        return sum_by(owners, values)[owners] / np.bincount(owners)[owners, None]

    def attack_means() -> Scores:
        means = by_owner(shared.plain, trial.owners)
        views = views_of(means, trial.task, outlier_rows(means))
        return _run(second_order, views, trial, seed)[:, scored]

    labels = held_out.beyond_task(held_out.targets, np.ones(len(held_out.rows)))
    pooling = clustering(held_out.owners, labels) > WORTH_POOLING and pool.submit(attack_means)

    def finish() -> tuple[dict[str, Guesses], int]:
        guesses = {name: running[name].result()[1] for name in names}
        # Large trees cost more than all the rest, so are grown only where small ones lead.
        bits = {name: v_information(held_out, own) for name, own in guesses.items()}
        if bits["trees"].low > 0 and bits["trees"] == max(bits.values()):
            larger = _run(trees, shared, trial, seed, MORE_EFFORT, pool.map)[:, scored]
            guesses["trees"] = blend(np.r_[running["trees"].result()[0], larger], held_out)
        if pooling:
            votes = [by_owner(as_scores(own, trial), held_out.owners) for own in guesses.values()]
            guesses["pooled"] = blend(np.r_[pooling.result(), votes], held_out)
        return guesses, shared.whitened.shape[1]

    return finish


def _run(attacker: Callable[..., Any], *arguments: Any) -> np.ndarray:
    """By NumPy on a CPU, where compiling would cost more than it saves, and else on the device."""
    with using_numpy(fits_host()):
        return np.asarray(attacker(*arguments))


def look_up(features: Float[np.ndarray, "n d"], trial: Trial) -> dict[str, Guesses]:
    """The guesses of the one attacker who remembers rows, if enough of them repeat."""
    if not trial.repeats(features):
        return {}
    return {"lookup": blend(_run(remembered, features, trial)[:, trial.scored], trial.held_out)}


def _large_classes(trial: Trial) -> list[tuple[Bool[np.ndarray, "n"], Trial]]:
    counts = trial.totals(np.ones(len(trial.rows)))
    sizes = counts.sum(axis=1)
    large = sizes >= LARGE_CLASS
    if not trial.continuous:
        large &= np.sort(counts, axis=1)[:, -2] >= LARGE_CELL
    if np.count_nonzero(sizes) < 2:
        return []
    chosen = [index for index in np.argsort(-sizes, kind="stable") if large[index]][:MOST_APART]
    return [(own, trial.take(own)) for own in (trial.task == index for index in chosen)]
