"""Summarise rows as `Moments`, a chunk at a time if they are on disk."""

import dataclasses
import functools
import math
import mmap
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int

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


@dataclasses.dataclass(frozen=True)
class Stream:
    """Some rows of a file. Indexing reads nothing, and `np.asarray` reads them in one pass.

    Attributes:
        read: gives all of the file's rows, in batches of shape (..., d).
        convert: makes features of `width` and `dtype` from a matrix of those.
        places: the numbers of the rows that are meant, in ascending order.
        groups: if rows of equal labels share one row of them, then each row's group and its share
            of that group's weight. The stream's length is then that of the labels.
    """

    read: Callable[[], Iterable[np.ndarray]]
    convert: Callable[[np.ndarray], Any]
    places: Int[np.ndarray, "n"]
    width: int
    dtype: np.dtype
    groups: tuple[Int[np.ndarray, "n"], Float[np.ndarray, "n"]] | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width

    def __len__(self) -> int:
        return len(self.places) if self.groups is None else int(self.groups[0].max()) + 1

    def __getitem__(self, rows: Any) -> "Stream":
        return dataclasses.replace(self, places=self.places[rows], groups=None)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Float[np.ndarray, "n d"]:
        rows = np.empty((len(self.places), self.width), dtype or self.dtype)
        for start, chunk in self.chunks():
            rows[start : start + len(chunk)] = chunk
        return rows

    def centred(self) -> tuple["Stream", None]:
        """For `core.centred`. Any origin has been subtracted by `convert`."""
        return self, None

    def through(self, edit: Callable[[np.ndarray], Any], width: int) -> "Stream":
        """The same rows after an edit, whose output has this width."""
        return dataclasses.replace(self, convert=lambda rows: edit(self.convert(rows)), width=width)

    def chunks(self) -> Iterator[tuple[int, Float[np.ndarray, "k d"]]]:
        """Runs of the rows, each with its first row's number among them."""
        batches, passed, done = iter(self.read()), 0, 0
        while done < len(self.places):
            if (batch := next(batches, None)) is None:
                raise ValueError("The file of features lost rows while it was read. Run again.")
            rows = np.asarray(batch).reshape(-1, batch.shape[-1])
            end = int(np.searchsorted(self.places, passed + len(rows)))
            if end > done:
                yield done, np.asarray(self.convert(rows[self.places[done:end] - passed]))
            passed, done = passed + len(rows), end


def on_disk(features: Any) -> bool:
    mapped = isinstance(features, np.memmap) and features.filename is not None
    return mapped or isinstance(features, Stream)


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
    per_entry, groups = len(labels.weights) // len(features), getattr(features, "groups", None)
    size = min(chunk_size(features), len(features if groups is None else groups[0]))

    def summarise_chunk(start: int, chunk: np.ndarray) -> Moments:
        span = slice(start * per_entry, (start + len(chunk)) * per_entry)
        own = span if groups is None else groups[0][span]
        part, chunk = jax.tree.map(lambda leaf: leaf[own], labels), as_features(chunk)
        if groups is not None:
            part = dataclasses.replace(part, weights=part.weights * groups[1][span])
        check_range(chunk, "features", (part.weights != 0).reshape(chunk.shape[:-1]), start)
        part = part.with_features(chunk.reshape(-1, width))
        if not fits_host(part):  # one compiled shape
            part = padded(part, size * per_entry)
        return jax.block_until_ready(sample_moments(part, exact))

    parts = (summarise_chunk(*numbered) for numbered in read_chunks(features))
    return functools.reduce(Moments.merge, parts)


@closed_form
def _pooled(labels: Sample) -> Sample:
    return labels.clean().pooled()


def chunk_size(array: Any) -> int:
    """How many entries of the first axis are read at once."""
    return max(CHUNK_ENTRIES // math.prod(array.shape[1:]), 1)


def read_chunks(array: np.ndarray | Stream) -> Iterator[tuple[int, np.ndarray]]:
    """Runs of rows, each with its first row's number. Pages of a file are then let go."""
    if isinstance(array, Stream):
        yield from array.chunks()
        return
    size = chunk_size(array)
    mapping: Any = array
    while isinstance(mapping, np.ndarray):
        mapping = mapping.base
    releasable = getattr(array, "mode", None) == "r" and hasattr(mapping, "madvise")
    for start in range(0, len(array), size):
        yield start, array[start : start + size]
        if releasable:
            mapping.madvise(mmap.MADV_DONTNEED)
