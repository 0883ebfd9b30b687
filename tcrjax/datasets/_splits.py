"""Train, validation and test rows."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from tcrjax.core import (
    Concepts,
    Sample,
    as_array,
    as_concepts,
    as_features,
    as_rows,
    as_weights,
    check_range,
    check_weights_count,
    checked_concepts,
    first_row,
    fits_host,
    is_traced,
    join,
    padded,
    spread_over,
    to_numpy,
)

SPLITS = ("train", "val", "test")
SPELLINGS = {
    **dict.fromkeys(["train", "training", "0", "0.0"], 0),
    **dict.fromkeys(["val", "valid", "validation", "dev", "1", "1.0"], 1),
    **dict.fromkeys(["test", "testing", "2", "2.0"], 2),
}


def split_codes(split: Any, name: str = "split") -> Int[np.ndarray, "..."]:
    """0, 1 or 2 for each row's train, val or test, however it is spelled."""
    array = as_array(split)
    if is_traced(array):
        return array
    text = np.asarray(array).astype(str)
    found, positions = np.unique(text, return_inverse=True)
    codes = np.array([SPELLINGS.get(word.strip().lower(), -1) for word in found])[positions]
    if (codes < 0).any():
        raise ValueError(
            f"`{name}` has {str(text[codes < 0][0])!r} in {first_row(codes < 0)}. "
            "Use 'train', 'val' and 'test', or 0, 1 and 2."
        )
    return codes


class Splits(NamedTuple):
    train: Sample
    val: Sample
    test: Sample

    def clean(self) -> "Splits":
        return Splits(*(part.clean() for part in self))

    def padded(self) -> "Splits":
        return Splits(*map(padded, self))


def checked_labels(
    concept: Any, task: Any, weights: Any, rows: tuple[int, ...], codes: bool = False
) -> Concepts:
    """The concepts, and last the task if there is one. `codes` is as for `as_concepts`."""
    concepts = checked_concepts(concept, rows, "concept", weights != 0, codes=codes)
    check_weights_count(weights, "A probe's penalty")
    if task is None:
        return concepts
    tasks = as_concepts(task, rows, "task", weights != 0, codes=codes)
    if len(tasks.layout) > 1 or tasks.layout[0].classes is None:
        raise ValueError(
            "`task` must be one column of classes to have an accuracy. Bin continuous values, "
            "or encode class numbers saved as floats with `tcr.labels(task, kind='classes')`."
        )
    return join([concepts, tasks])


def as_splits(features: Any, concept: Any, task: Any, split: Any, weights: Any) -> Splits:
    features = as_features(features)
    rows = features.shape[:-1]
    weights = as_weights(weights, rows)
    check_range(features, "features", weights != 0)
    labels = checked_labels(concept, task, weights, rows)
    return split_sample(Sample(as_rows(features), labels, weights.reshape(-1)), split, rows)


def split_sample(sample: Sample, split: Any, rows: tuple[int, ...]) -> Splits:
    """The three parts: gathered if `split` is concrete, and masked by weight if it is traced."""
    codes = spread_over(split_codes(split), rows, "split").ravel()
    if is_traced(codes):
        weights = [jnp.where(codes == code, sample.weights, 0) for code in range(3)]
        return Splits(*(Sample(sample.features, sample.concepts, own) for own in weights))
    for code in (0, 2):
        if not (codes == code).any():
            raise ValueError(f"`split` has no {SPLITS[code]!r} rows. Mark some rows as such.")
    parts = (np.flatnonzero(codes == code) for code in range(3))
    sample = to_numpy(sample) if fits_host(sample) else sample
    return Splits(*(jax.tree.map(lambda leaf, i=own: leaf.take(i, 0), sample) for own in parts))
