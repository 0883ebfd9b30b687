"""From a file's columns to the rows of a job, and from those to the head of its summary."""

import functools
import hashlib
from typing import Any

import jax
import numpy as np

from tcrjax.data import Features, Table
from tcrjax.datasets import Dataset, is_constant
from tcrjax.erasers import next_method
from tcrjax.evaluation import intersect, verdict_fields
from tcrjax.judging import Scorecard
from tcrjax.wording import headlines

from ._columns import Columns, read_features, select
from ._output import Options


def about(data: Dataset, options: Options) -> dict[str, Any]:
    """What every summary says of its rows."""
    return {
        "file": data.names.origin,
        "seed": options.seed,
        "concepts": list(data.concepts),
        "task": data.names.task,
        "within": data.within_name,
        "rows": data.counts(),
        "leakage_limit": options.limit,
        "notes": data.notes,
    }


def verdicts(card: Scorecard, data: Dataset, method: str) -> dict[str, Any]:
    """A summary's verdicts and their lines."""
    found, within = verdict_fields(card), data.within_name and repr(data.within_name)
    advice = functools.partial(next_method, method)
    return found | {"headlines": headlines(found["scorecard"], within, advice)}


def fingerprint(arrays: Any, setup: str) -> str:
    """A digest that changes with any leaf or name in a pytree, or with the text."""
    leaves, structure = jax.tree.flatten(arrays)
    return digest(np.array(f"{structure}{setup}"), *map(np.asarray, leaves))


def digest(*arrays: np.ndarray) -> str:
    result = hashlib.sha256()
    for array in arrays:
        result.update(f"{array.dtype}{array.shape}".encode())
        result.update(np.ascontiguousarray(array).view(np.uint8).data)
    return result.hexdigest()


def load_dataset(
    table: Table, columns: Columns, seed: int | None, fitted: Features | None = None
) -> Dataset:
    """The rows with their split, or one drawn by `seed`. With no seed they have none."""
    data = select(table, columns, splits=seed is not None, fitted=fitted)
    _check_labels(data)
    for name in (name for name, labels in data.concepts.items() if labels.classes is None):
        data = data.with_notes(f"The leakage of {name!r} is R², and it forms no groups.")
    if columns.intersect:
        data = data.with_notes(concepts={" & ".join(data.concepts): intersect(data.concepts)})
    notes = [f"The split is read from {data.names.split!r}."] * (data.split is not None)
    data = data.with_features(read_features(table, data)).with_notes(*notes)
    if seed is not None:
        data = data.for_fitting(seed)
    return data.with_carriers()


def _check_labels(data: Dataset) -> None:
    origin, task_name = data.names.origin, data.names.task
    if task_name in data.concepts:
        raise ValueError(
            f"{task_name!r} is both the task and a concept. It cannot be kept and erased."
        )
    if data.names.given in data.concepts:
        raise ValueError(
            f"{data.names.given!r} is both given and a concept. Nothing goes beyond itself."
        )
    for name, labels in data.concepts.items():
        if is_constant(labels):
            raise ValueError(f"{origin}: column {name!r} has only one value. Name another.")
    if data.task is not None and data.task.classes is None:
        raise ValueError(
            f"{origin}: the task {task_name!r} is continuous, and accuracy needs classes. Bin it, "
            f"or if its values are classes, write {task_name}:classes."
        )
