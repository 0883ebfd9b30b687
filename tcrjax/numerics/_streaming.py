"""Summarise rows as `Moments`, a chunk at a time if they are on disk."""

import dataclasses
import functools
import mmap
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from tcrjax.core import (
    Concepts,
    Layout,
    Sample,
    as_features,
    as_numbers,
    as_rows,
    as_weights,
    check_range,
    checked_concepts,
    closed_form,
    fits_host,
    is_traced,
    is_wide,
    padded,
)
from tcrjax.frames import takes_frames

from ._moments import Moments, sample_moments

CHUNK_ENTRIES = 2**23  # 32 MiB in float32


def on_disk(features: Any) -> bool:
    return isinstance(features, np.memmap) and features.filename is not None


@takes_frames
def moments(features: Any, concept: Any = None, *, weights: Any = None) -> Moments:
    """Summarise a batch of rows. Merge the batches, then pass the result in place of rows.

    A memory-mapped array, as from `np.load(path, mmap_mode="r")`, is read once, in chunks.

    >>> first = tcr.moments(features[:100], concept[:100])
    >>> streamed = tcr.describe(first.merge(tcr.moments(features[100:], concept[100:])))
    >>> bool(jnp.allclose(streamed.scores, tcr.describe(features, concept).scores, atol=1e-5))
    True
    """
    # One batch may be too small to show that float32 would blur a column, so the host never rounds.
    features = lazy_features(features, keep_wide=fits_host())
    labels = labels_only(features, concept, weights, batch=True)
    if labels.concepts.known is not None and len(labels.layout) > 1:
        raise ValueError(
            "`concept` holds several concepts with ignored labels, whose rows differ and cannot "
            "share one covariance. Keep one `moments` for each."
        )
    if not is_wide(features) or is_traced(labels):
        return summarise(lazy_features(features), labels)
    found = summarise(features if on_disk(features) else features.astype(float, copy=False), labels)
    return dataclasses.replace(found, wide=True)


def lazy_features(features: Any, keep_wide: bool = False) -> Any:
    """`as_features`, but an array on disk stays there."""
    if not on_disk(features):
        return as_features(features, keep_wide=keep_wide)
    as_features(features[:1])
    return features


def labels_only(features: Any, concept: Any, weights: Any, batch: bool = False) -> Sample:
    """The checked labels and weights of `lazy_features`, as a sample of width 0."""
    rows = features.shape[:-1]
    weights = as_weights(weights, rows)
    narrowed = on_disk(features) or is_wide(features)
    dtype = (as_numbers(features[:0], "features") if narrowed else features).dtype
    nothing: Any = np.zeros((weights.size, 0), dtype)
    concepts = Concepts(nothing, None, Layout())
    if concept is not None:
        concepts = checked_concepts(concept, rows, "concept", weights != 0, batch=batch)
    return Sample(nothing, concepts, weights.reshape(-1))


def summarise(features: Any, labels: Sample, exact: bool = True, checked: bool = False) -> Moments:
    """The moments of `lazy_features` with their `labels_only`. See `sample_moments` for `exact`."""
    rows, width = features.shape[:-1], features.shape[-1]
    if not on_disk(features):
        if not checked:
            check_range(features, "features", (labels.weights != 0).reshape(rows))
        sample = labels.with_features(as_rows(features))
        return sample_moments(sample if fits_host(sample) else padded(sample), exact)
    if labels.concepts.known is not None:  # a gap takes the mean of all rows, not of its chunk
        labels = _pooled(labels)
    labels = jax.tree.map(np.asarray, labels)
    per_entry = len(labels.weights) // len(features)
    size = min(max(CHUNK_ENTRIES // (width * per_entry), 1), len(features))

    def summarise_chunk(start: int, chunk: np.ndarray) -> Moments:
        span = slice(start * per_entry, (start + len(chunk)) * per_entry)
        part, chunk = jax.tree.map(lambda leaf: leaf[span], labels), as_features(chunk)
        check_range(chunk, "features", (part.weights != 0).reshape(chunk.shape[:-1]), start)
        part = part.with_features(chunk.reshape(-1, width))
        if not fits_host(part):  # one compiled shape
            part = padded(part, size * per_entry)
        return jax.block_until_ready(sample_moments(part, exact))

    parts = (summarise_chunk(*numbered) for numbered in read_chunks(features, size))
    return functools.reduce(Moments.merge, parts)


@closed_form
def _pooled(labels: Sample) -> Sample:
    return labels.clean().pooled()


def read_chunks(array: np.ndarray, size: int) -> Iterator[tuple[int, np.ndarray]]:
    """Runs of `size` rows, each with its first row's number. Pages of a file are then let go."""
    mapping: Any = array
    while isinstance(mapping, np.ndarray):
        mapping = mapping.base
    releasable = getattr(array, "mode", None) == "r" and hasattr(mapping, "madvise")
    for start in range(0, len(array), size):
        yield start, array[start : start + size]
        if releasable:
            mapping.madvise(mmap.MADV_DONTNEED)
