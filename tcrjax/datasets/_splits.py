"""Train, validation and test rows."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from tcrjax.core import (
    Sample,
    as_array,
    as_concepts,
    as_features,
    as_sample,
    check_weights_count,
    first_row,
    fits_host,
    is_traced,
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


def labelled_sample(
    features: Any, concept: Any, task: Any, weights: Any, name: str = "features"
) -> Sample:
    """Checked rows, with the task, if there is one, as the last concept."""
    features = as_features(features, name)
    rows = features.shape[:-1]
    sample = as_sample(features, concept, weights, "concept", features_name=name)
    check_weights_count(sample.weights, "A probe's penalty")
    if task is None:
        return sample
    tasks = as_concepts(task, rows, "task", sample.weights.reshape(rows) != 0)
    if len(tasks.layout) > 1 or tasks.layout[0].classes is None:
        raise ValueError(
            "`task` must be one column of classes to have an accuracy. Bin continuous values, "
            "or encode class numbers saved as floats with `tcr.labels(task, kind='classes')`."
        )
    return sample.with_concepts(sample.concepts, tasks)


def as_splits(features: Any, concept: Any, task: Any, split: Any, weights: Any) -> Splits:
    features = as_features(features)
    sample = labelled_sample(features, concept, task, weights)
    return split_sample(sample, split, features.shape[:-1])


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
