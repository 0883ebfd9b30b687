"""Run every attacker on one concept's held-out rows, side by side on the host's cores."""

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

from tcrjax.core import threads

from ._blend import Guesses, blend
from ._reading import v_information
from ._trial import Trial
from ._views import views_of, wild_rows

# A task class has attackers of its own if it has this many rows, and its second class this many.
LARGE_CLASS, LARGE_CELL = 200, 15
MOST_APART = 8
MANY_WILD = 50
MOST_THREADS = 8
MORE_EFFORT = 4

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
    wild: Bool[np.ndarray, "n"],
    trial: Trial,
    seed: int,
    pool: Executor,
) -> Callable[[], tuple[dict[str, Guesses], int]]:
    """Set the panel to work. Calling the result gives its guesses, and the rank."""
    from ._attackers import ATTACKERS, Scores, trees, within_class

    # A large task class that lies far from the rest is no sentinel, and must not be cut back.
    sizes, far = np.bincount(trial.task), np.bincount(trial.task, wild)
    wild = wild & ~((sizes >= LARGE_CLASS) & (2 * far > sizes))[trial.task]
    shared = views_of(features, trial.task, wild)
    by_class = [
        (own, part, views_of(features[own], 0 * part.task, wild[own]))
        for own, part in _large_classes(trial)
    ]
    # Cutting wild rows back hides how they differ from each other, so they are also seen alone.
    far_apart = [
        (wild, part, views_of(features[wild], part.task, wild_rows(features[wild])))
        for part in [trial.take(wild)]
        if len(part.rows) >= MANY_WILD
    ]

    def attack(name: str) -> tuple[Scores, Guesses]:
        scores = ATTACKERS[name](shared, trial, seed)
        alone: Any = within_class(name, len(features))
        for apart in filter(None, [by_class, far_apart] if alone else []):
            found = [alone(views, part, seed) for _, part, views in apart]
            within = np.zeros((max(map(len, found)), *scores.shape[1:]), scores.dtype)
            for (own, _, _), one in zip(apart, found, strict=True):
                within[: len(one), own] = one
            scores = np.concatenate([scores, within])
        return scores, blend(scores, trial)

    applies = {"rounding": shared.residue.size, "lookup": trial.repeats(shared.raw)}
    names = [name for name in ATTACKERS if applies.get(name, True)]
    # The slowest come last in the table, and start first.
    running = {name: pool.submit(attack, name) for name in reversed(names)}

    def finish() -> tuple[dict[str, Guesses], int]:
        guesses = {name: running[name].result()[1] for name in names}
        # Large trees cost more than all the rest, so are grown only where small ones lead.
        bits = {name: v_information(trial, own) for name, own in guesses.items()}
        if bits["trees"].low > 0 and bits["trees"] == max(bits.values()):
            larger = trees(shared, trial, seed, MORE_EFFORT, pool.map)
            guesses["trees"] = blend(np.concatenate([running["trees"].result()[0], larger]), trial)
        return guesses, shared.white.shape[1]

    return finish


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
