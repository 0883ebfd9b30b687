"""A scorecard's rows on the host: their labels and sources, and the part that each plays."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from tcrjax.numerics import (
    Concepts,
    as_array,
    as_concepts,
    check_finite,
    is_traced,
    source_codes,
    spread_over,
    with_copies,
)

from ._draw import draw_split
from ._splits import labelled_sample, split_codes
from ._trial import Trial, make_trial

TRAIN, VAL, TEST = range(3)


class Column(NamedTuple):
    """One label: classes with -1 where it is unknown, or continuous columns."""

    values: np.ndarray
    known: Bool[np.ndarray, "n"]
    classes: tuple[Any, ...] | None


@dataclasses.dataclass(frozen=True)
class Rows:
    """Flat rows, less those of weight 0, whose `places` among all rows are kept.

    `split` serves the heads. The attackers score the rows that are `held_out`, of which `copied`
    repeat another and `seen` share a source with one that fitted the eraser.
    """

    features: Float[np.ndarray, "n d"]
    shape: tuple[int, ...]
    places: Int[np.ndarray, "n"]
    concepts: dict[str, Column]
    task: Column | None
    within: Column | None
    weights: Float[np.ndarray, "n"]
    sources: Int[np.ndarray, "n"]
    split: Int[np.ndarray, "n"]
    held_out: Bool[np.ndarray, "n"]
    seen: Bool[np.ndarray, "n"]
    copied: Bool[np.ndarray, "n"]

    @property
    def mostly_seen(self) -> bool:
        """Whether leaving out the seen rows would leave too few, so that they must serve."""
        return 2 * self.seen.sum() > self.held_out.sum()

    def like(self, features: Any, name: str) -> Float[np.ndarray, "n e"]:
        """The same rows of other features."""
        if features.shape[:-1] != self.shape:
            raise ValueError(
                f"`{name}` has rows of shape {features.shape[:-1]}, but `original` has "
                f"{self.shape}. Pass the edit of every row, in the same order."
            )
        used = np.zeros(self.shape, bool)
        used.flat[self.places] = True
        check_finite(features, name, used)
        return _flat(features, self.places)

    def trial(self, name: str, seed: int) -> Trial | None:
        concept = self.concepts[name]
        task = np.zeros(len(self.weights), int) if self.within is None else self.within.values
        used = self.held_out & concept.known & (task >= 0)
        rows = np.flatnonzero(used if self.mostly_seen else used & ~self.seen)
        if not len(rows):
            return None
        count = None if concept.classes is None else len(concept.classes)
        parts = task[rows], self.weights[rows], self.sources[rows]
        return make_trial(rows, concept.values[rows], count, *parts, seed)


def gather_rows(
    original: Any,
    concept: Any,
    *,
    task: Any,
    given: Any,
    split: Any,
    source: Any,
    weights: Any,
    score_val: bool,
    copies: bool,
    seed: int,
) -> Rows:
    if is_traced(original, concept, task, given, split, source, weights):
        raise ValueError(
            "`scorecard` runs on the host. Call it outside `jit` and `vmap`, or use "
            "`tcr.evaluation.fresh_leakage` inside them."
        )
    shape = original.shape[:-1]
    sample = labelled_sample(original, concept, task, weights, "original")
    weights = np.asarray(sample.weights, float)
    places = np.flatnonzero(weights)
    columns = _columns(sample.concepts, places)
    head = columns.pop()[1] if task is not None else None
    if len(columns) == 1 and not (isinstance(concept, Mapping) or hasattr(concept, "columns")):
        columns = [("concept", columns[0][1])]
    within = head
    if given is not None:
        (_, within), *more = _columns(
            as_concepts(given, shape, "given", weights.reshape(shape) != 0), places
        )
        if more or within.classes is None:
            raise ValueError("`given` must be one column of classes. Bin continuous values.")

    features = _flat(original, places)
    alone = sources = source_codes(source, shape, "source")[places]
    if copies:
        sources = with_copies(alone, features, [own.values for _, own in columns])
    copied = np.bincount(sources[np.unique(alone, return_index=True)[1]])[sources] > 1
    parts = np.full(len(places), TEST)
    if split is not None:
        parts = spread_over(split_codes(split), shape, "split").ravel()[places]
    held_out = (parts == TEST) | ((parts == VAL) & score_val)
    if not (parts == TEST).any():
        raise ValueError("`split` has no 'test' rows. Mark those that the eraser never saw.")
    fitted = (parts == TRAIN) | ((parts == VAL) & (not score_val))
    seen = held_out & np.isin(sources, sources[fitted])
    if not (parts == TRAIN).any():
        strata = [own.values for own in (*dict(columns).values(), head) if own and own.classes]
        parts = draw_split(strata, len(places), seed, sources)
    labels = dict(columns), head, within
    return Rows(
        features, shape, places, *labels, weights[places], sources, parts, held_out, seen, copied
    )


def _flat(features: Any, places: Int[np.ndarray, "n"]) -> Float[np.ndarray, "n d"]:
    rows = np.asarray(as_array(features)).reshape(-1, features.shape[-1])
    return rows if len(rows) == len(places) else rows[places]


def _columns(concepts: Concepts, places: Int[np.ndarray, "n"]) -> list[tuple[str, Column]]:
    found = []
    for index, (name, _, classes) in enumerate(concepts.layout):
        one = concepts.select([index])
        values = np.asarray(one.columns)[places]
        known = (
            np.ones(len(places), bool) if one.known is None else np.asarray(one.known)[places, 0]
        )
        if classes is None:
            values = np.where(known[:, None], values, 0)
        else:
            codes = values.argmax(axis=1) if len(classes) > 2 else values[:, 0] == len(classes) - 1
            values = np.where(known, codes * (len(classes) > 1), -1)
        found.append((name, Column(values, known, classes)))
    return found
