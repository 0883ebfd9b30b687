"""An upper bound on what any attacker reads from a quantised output."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tcrjax.core import Labels, as_array, as_setting, check_aligned, encode, is_traced


def certify(cells: Any, concept: Any, task: Any = None, delta: float = 0.05) -> float:
    """A leakage that no attacker exceeds, with probability at least `1 - delta`.

    The best attacker is some fixed function of the cell. None scores more on these rows than the
    one that picks each cell's likeliest class, and Hoeffding's inequality bounds the rest. With a
    task, the bound is for an attacker who knows it, averaged over its classes by their size here.

    It holds only if:

    - the cell is all that is released. Quantising features just for this call proves nothing;
    - these rows did not fit or choose the map to cells. To choose among m maps, pass `delta / m`;
    - the rows are independent, unlike the tokens of one text or copies of one row;
    - they are drawn as in deployment, where each person gives one output, and the attacker knows
      nothing else of them.

    Args:
        cells: each held-out row's output: a number or text, or a vector of shape (n, d).
        concept: class labels; rows with an ignored one are left out. For a mapping of several
            concepts, the bound holds for all.
        task: class labels. A class that lacks rows of one of the concept's classes counts as 1.
        delta: the chance that the bound fails.

    >>> coin = np.random.default_rng(0).integers(0, 2, (2, 5000))
    >>> round(tcr.evaluation.certify(coin[0], coin[1]), 2), tcr.evaluation.certify(*coin[[1, 1]])
    (0.05, 1.0)
    """
    if is_traced(cells, concept, task):
        raise ValueError("`certify` counts cells on the host. Call it outside `jit` and `vmap`.")
    check_aligned(cells=cells, concept=concept, task=task)
    delta = float(as_setting(delta, "delta", 0, 1, strict=True))
    if isinstance(concept, Mapping) or hasattr(concept, "columns"):
        names = list(concept)
        return max(certify(cells, concept[name], task, delta / len(names)) for name in names)
    outputs = np.atleast_1d(as_array(cells.values if isinstance(cells, Labels) else cells))
    outputs = outputs.astype(str) if outputs.dtype == object else outputs
    classes, count = _classes(concept, "concept", len(outputs))
    tasks = 0 * classes if task is None else _classes(task, "task", len(outputs))[0]
    used = (classes >= 0) & (tasks >= 0)
    if count < 2 or not used.any():
        raise ValueError("`concept` needs labelled rows of two classes or more. Add rows.")
    outputs, classes = outputs[used].reshape(used.sum(), -1), classes[used]
    tasks = np.unique(tasks[used], return_inverse=True)[1]
    kinds = np.column_stack([np.unique(column, return_inverse=True)[1] for column in outputs.T])

    sizes = np.bincount(tasks * count + classes, minlength=(tasks.max() + 1) * count)
    sizes = sizes.reshape(-1, count)
    found, counts = np.unique(np.c_[tasks, kinds, classes], axis=0, return_counts=True)
    starts = np.flatnonzero(np.r_[True, np.diff(found[:, :-1], axis=0).any(axis=1)])
    likeliest = np.maximum.reduceat(counts / sizes[found[:, 0], found[:, -1]], starts)
    best = (np.bincount(found[starts, 0], likeliest) - 1) / (count - 1)
    whole, shares = sizes.all(axis=1), sizes.sum(axis=1) / sizes.sum()
    # The score is one sum over independent rows, so the task classes share one margin.
    squares = (shares[whole, None] ** 2 / sizes[whole]).sum() / (count - 1) ** 2
    bound = shares @ np.where(whole, best, 1) + np.sqrt(squares * np.log(1 / delta) / 2)
    return min(float(bound), 1.0)


def _classes(values: Any, name: str, count: int) -> tuple[np.ndarray, int]:
    labels = encode(values, name)
    if labels.classes is None:
        raise ValueError(f"`{name}` must be classes, but is floats. Pass integers, or bin it.")
    if labels.shape != (count,):
        raise ValueError(
            f"`{name}` has shape {labels.shape}, but `cells` has {count} rows. Match them."
        )
    known = True if labels.known is None else np.asarray(labels.known)
    return np.where(known, labels.values, -1), len(labels.classes)
