"""Make and reshape the groups that evaluation reports on."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from tcrjax.core import Labels, as_scalar, as_setting, check_aligned, encode, require_concrete
from tcrjax.datasets import class_codes
from tcrjax.judging import combined


def intersect(concepts: Mapping[str, Any]) -> Labels:
    """One concept whose classes are all combinations of the given concepts' classes.

    Erasing two concepts leaves their combination readable, as in an exclusive or. Erasing this
    one does not. A row is labelled if all its concepts are.

    >>> tcr.evaluation.intersect({"age": ["old", "young"], "sex": ["f", "m"]}).classes
    ('old & f', 'old & m', 'young & f', 'young & m')
    """
    check_aligned(concepts=concepts)
    parts = [encode(concepts[name], f"concepts[{name!r}]") for name in sorted(concepts)]
    classes = [part.classes for part in parts if part.classes is not None]
    if not parts or len(classes) < len(parts) or len({part.shape for part in parts}) > 1:
        raise ValueError(
            "Only concepts with classes, on the same rows, intersect. Bin continuous values."
        )
    codes: Any = 0
    known: Any = None
    valid: Any = True
    for part, names in zip(parts, classes, strict=True):
        codes, valid = codes * len(names) + part.values, valid & (part.values >= 0)
        if part.known is not None:
            known = part.known if known is None else known & part.known
    joined = tuple(" & ".join(map(str, names)) for names in itertools.product(*classes))
    return Labels((codes + 1) * valid - 1, known, joined)


def sampling_weights(concept: Any, *, given: Any = None, power: float = 0.5) -> np.ndarray:
    """For each row, a probability of being drawn that brings rare groups into every batch.

    A group is one class of each concept and of `given`. A row that lacks a label keeps the
    probability that it would have had. Pass the result as `p=` to `choice`, not as `weights`.

    Args:
        concept, given: class labels, one for each train row. `concept` may be a mapping of several.
        power: a row's probability falls as this power of its group's size. At 1 all groups are
            drawn equally often, and a network may learn a very small one by heart.

    >>> tcr.sampling_weights(["a", "a", "b"], power=1).tolist()
    [0.25, 0.25, 0.5]
    """
    require_concrete("sampling_weights", concept, given)
    check_aligned(concept=concept, given=given)
    several = isinstance(concept, Mapping) or hasattr(concept, "columns")
    named = {f"concept[{n!r}]": concept[n] for n in concept} if several else {"concept": concept}
    named |= {} if given is None else {"given": given}
    parts = [encode(own, name) for name, own in named.items()]
    if not parts or not all(own.classes and own.shape == parts[0].shape[:1] for own in parts):
        raise ValueError(
            "`concept` and `given` must be class labels, one for each of the same rows. Bin "
            "continuous values."
        )
    groups = combined(*map(class_codes, parts))
    labelled, chances = groups >= 0, np.ones(len(groups))
    if labelled.any():
        sizes = np.bincount(groups[labelled])[groups[labelled]]
        own = sizes ** -float(as_scalar(power, "power", 0, 1))
        chances[labelled] = own / own.mean()
    return chances / chances.sum()


def resample(
    concept: Any,
    task: Any,
    *,
    imbalance: float | None = None,
    agreement: float | None = None,
    size: int | None = None,
    seed: int = 0,
) -> np.ndarray:
    """Sorted indices of a subset with a given label imbalance and spurious correlation.

    Rows are drawn without replacement, on the host. A share that is not given stays as it is.

    Args:
        concept, task: class labels. The n-th class of one "agrees" with the n-th of the other.
        imbalance: the share of rows in the first task class; the others keep their proportions.
        agreement: the share of each task class whose concept agrees with it.
        size: the number of rows; by default, as many as the scarcest group allows.
        seed: the seed of the draw.

    >>> rows = tcr.evaluation.resample(concept, task, imbalance=0.5, agreement=0.5, size=40)
    >>> float((concept[rows] == task[rows]).mean()), float(task[rows].mean())
    (0.5, 0.5)
    """
    check_aligned(concept=concept, task=task)
    tasks, concepts = encode(task, "task"), encode(concept, "concept")
    if not (
        tasks.classes and concepts.classes and tasks.shape == concepts.shape == tasks.shape[:1]
    ):
        raise ValueError(
            "`concept` and `task` must be class labels, one for each of the same rows."
        )
    shape = len(tasks.classes), len(concepts.classes)
    labelled = (np.asarray(tasks.values) >= 0) & (np.asarray(concepts.values) >= 0)
    groups = np.where(labelled, tasks.values * shape[1] + concepts.values, -1)
    counts = np.bincount(groups[labelled], minlength=np.prod(shape)).reshape(shape)

    by_task, within = _proportions(counts.sum(axis=1)), _proportions(counts)
    if imbalance is not None:
        by_task = _give(np.arange(shape[0]) == 0, as_setting(imbalance, "imbalance", 0, 1), by_task)
    if agreement is not None:
        if shape[0] != shape[1]:
            raise ValueError(f"`agreement` needs as many concept as task classes, not {shape}.")
        within = _give(
            np.eye(shape[0], dtype=bool), as_setting(agreement, "agreement", 0, 1), within
        )
    shares = by_task[:, None] * within

    allowed = np.divide(counts, shares, out=np.full(shape, np.inf), where=shares > 0)
    most = int(allowed.min() + 1e-3)
    if not 0 < (most if size is None else size) <= most:
        row, column = np.unravel_index(allowed.argmin(), shape)
        raise ValueError(
            f"These shares allow at most {most} rows: task {tasks.classes[row]!r} with concept "
            f"{concepts.classes[column]!r} has {counts[row, column]}. Lower `size` or its share."
        )
    wanted = np.diff(np.round(np.cumsum(shares) * (size or most)).astype(int), prepend=0)
    random = np.random.default_rng(seed)
    chosen = [random.permutation(np.flatnonzero(groups == g))[:n] for g, n in enumerate(wanted)]
    return np.sort(np.concatenate(chosen))


def _proportions(counts: np.ndarray) -> np.ndarray:
    return counts / np.maximum(counts.sum(axis=-1, keepdims=True), 1e-12)


def _give(chosen: np.ndarray, share: float, shares: np.ndarray) -> np.ndarray:
    """Give the chosen entry of each row `share`, and the others the rest in proportion."""
    others = _proportions(np.where(chosen, 0, shares + 1e-9))
    return np.where(chosen, share, (1 - share) * others)
