"""Run every attacker on one concept's labelled rows, side by side on the host's cores."""

import contextlib
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from typing import Any

import numpy as np
import scipy
from jaxtyping import Bool, Float

from tcrjax.core import fits_host, threads, using_numpy

from ._attackers import ATTACKERS, Scores, remembered, second_order, trees, within_class
from ._blend import Guesses, as_scores, blend
from ._reading import clustering, v_information
from ._trial import Trial
from ._views import outlier_rows, sum_by, views_of

# A task class has attackers of its own if it has this many rows, and its second class this many.
LARGE_CLASS, LARGE_CELL = 200, 15
MOST_APART = 8
MANY_OUTLIERS = 50
MOST_THREADS = 8
MORE_EFFORT = 4
WORTH_POOLING = 1.1  # the labels' variance when summed by owner, over that of independent rows

Rows = Bool[np.ndarray, "n"]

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

    def attack_apart(rows: Rows, task: np.ndarray, names: Sequence[str]) -> dict[str, Scores]:
        """The views are made here, so that only those of the running tasks take memory."""
        if rows is outliers:
            views = views_of(features[rows], task, outlier_rows(features[rows]))
        elif shared.plain.shape[1] < shared.raw.shape[1]:
            views = views_of(shared.plain[rows], task, outliers[rows])._replace(
                raw=shared.raw[rows]
            )
        else:
            views = views_of(features[rows], task, outliers[rows])
        attackers, part = within_class(len(features)), trial.take(rows)
        return {name: _run(attackers[name], views, part, seed) for name in names}

    def apart(rows: Rows, task: np.ndarray, names: Sequence[str]) -> tuple[Rows, Future]:
        return rows, pool.submit(attack_apart, rows, task[rows], names)

    applies = {"rounding": shared.residue.size, "lookup": trial.repeats(shared.raw)}
    names = [name for name in ATTACKERS if applies.get(name, True)]
    # The slowest come last in the table, and start first.
    running = {n: pool.submit(_run, ATTACKERS[n], shared, trial, seed) for n in reversed(names)}
    every = list(within_class(len(features)))
    forms = [[apart(own, 0 * trial.task, every) for own in _large_classes(trial)]]
    # Cutting outliers back hides how they differ from each other, so they are also seen alone.
    if outliers.sum() >= MANY_OUTLIERS:
        forms.append([apart(outliers, trial.task, every)])
    # An eraser hides more of its own rows than of new ones, so those can mislead an attacker.
    if not scored.all():
        forms.append([apart(scored, trial.task, [name for name in every if name != "trees"])])

    def variants(name: str) -> Scores:
        scores = [running[name].result()]
        for form in forms:
            found = [(rows, own.result()[name]) for rows, own in form if name in own.result()]
            count = max((len(own) for _, own in found), default=0)
            scores.append(np.zeros((count, *scores[0].shape[1:]), np.float32))
            for rows, own in found:
                scores[-1][: len(own), rows] = own
        return np.concatenate(scores)[:, scored]

    def by_owner(values: np.ndarray, owners: np.ndarray) -> np.ndarray:
        return sum_by(owners, values)[owners] / np.bincount(owners)[owners, None]

    def attack_means() -> Scores:
        means = by_owner(shared.plain, trial.owners)
        views = views_of(means, trial.task, outlier_rows(means))
        return _run(second_order, views, trial, seed)[:, scored]

    labels = held_out.beyond_task(held_out.targets, np.ones(len(held_out.rows)))
    pooling = clustering(held_out.owners, labels) > WORTH_POOLING and pool.submit(attack_means)

    def finish() -> tuple[dict[str, Guesses], int]:
        blends = {name: pool.submit(blend, variants(name), held_out) for name in names}
        guesses = {name: own.result() for name, own in blends.items()}
        # Large trees cost more than all the rest, so are grown only where small ones lead.
        bits = {name: v_information(held_out, own) for name, own in guesses.items()}
        if bits["trees"].low > 0 and bits["trees"] == max(bits.values()):
            larger = _run(trees, shared, trial, seed, MORE_EFFORT, pool.map)[:, scored]
            guesses["trees"] = blend(np.r_[variants("trees"), larger], held_out)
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


def _large_classes(trial: Trial) -> list[Rows]:
    counts = trial.totals(np.ones(len(trial.rows)))
    sizes = counts.sum(axis=1)
    large = sizes >= LARGE_CLASS
    if not trial.continuous:
        large &= np.sort(counts, axis=1)[:, -2] >= LARGE_CELL
    if np.count_nonzero(sizes) < 2:
        return []
    chosen = [index for index in np.argsort(-sizes, kind="stable") if large[index]][:MOST_APART]
    return [trial.task == index for index in chosen]
