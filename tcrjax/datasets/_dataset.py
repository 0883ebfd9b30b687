"""The rows of a whole job: checked, flat and on the host, with their labels and split."""

import dataclasses
import difflib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from tcrjax.core import (
    Concepts,
    Labels,
    Origin,
    as_concepts,
    as_features,
    as_numbers,
    as_weights,
    centred,
    check_aligned,
    check_finite,
    check_range,
    equal_rows,
    few,
    is_wide,
    require_concrete,
    row_identities,
    source_codes,
    spread_over,
)
from tcrjax.frames import Encoding, from_frame, is_frame
from tcrjax.numerics import Stream, on_disk, read_chunks

from ._draw import SHARES, draw_split, split_units
from ._proxies import MOST_ROWS, proxy_shares
from ._scan import Read, is_large, scanned
from ._splits import SPLITS, checked_labels, split_codes

TRAIN, VAL, TEST = range(3)
MANY_CLASSES = 200
# Shares of the rows: that equal one of another concept, and that repeat in a table of few values.
DISAGREEING, REPEATING = 0.02, 0.005


class Names(NamedTuple):
    """What messages and reports call the rows, and the columns that play each part."""

    origin: str = "`features`"
    task: str | None = "task"
    given: str | None = "given"
    columns: Sequence[str] = ()
    split: str | None = None
    source: str | None = None
    concept: str | None = None  # the own name of a lone Series, whose key is "concept"


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Rows of weight 0 are left out, and `places` are those of the others among rows of `shape`.

    `notes` tells the user what was decided on their behalf. `encoding` made the features of a
    table, and is `provisional` while it rests on rows that may prove to be test rows. `copies` is
    as for `scorecard`.

    Features that are too large to hold stay in their `stream`. `features` are then only hashes of
    the rows, which are enough to find copies and to draw a split. `judging.sampled` reads some.
    """

    features: Float[np.ndarray, "n d"]
    concepts: dict[str, Labels]
    task: Labels | None
    given: Labels | None
    split: Any
    source: Int[np.ndarray, "n"] | None
    weights: Float[np.ndarray, "n"] | None
    places: Int[np.ndarray, "n"]
    shape: tuple[int, ...]
    names: Names
    notes: tuple[str, ...] = ()
    encoding: Encoding | None = None
    provisional: bool = False
    carriers: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)
    copies: bool | None = None
    drew_split: bool = False
    origin: Origin | None = None  # what was subtracted from the features, as by `centred`
    pairs: Int[np.ndarray, "n"] | None = None  # shared by rows that mean the same
    stream: Stream | None = None

    @property
    def width(self) -> int:
        return (self.features if self.stream is None else self.stream).shape[1]

    def with_features(self, rows: np.ndarray) -> "Dataset":
        """The same labels with these rows, each `centred` and in the float type that JAX keeps."""
        rows, origin = centred(rows)
        concepts = {name: _centred_labels(own) for name, own in self.concepts.items()}
        features = as_numbers(rows, "features")
        return self.replace(features=features, origin=origin, concepts=concepts)

    def with_stream(self, read: Read, name: str = "features") -> "Dataset":
        """The same labels with the rows that `read` gives in batches, which stay in their file."""
        stream, hashes, origin = scanned(read, self.shape, self.places, name)
        return self.with_features(hashes).replace(stream=stream, origin=origin)

    def for_moments(self) -> "Dataset":
        """For a fit from moments: the `stream` as features, and equal labels merged into one row.

        Each class takes a column, so the labels of all rows would outgrow the memory too.
        """
        assert self.stream is not None
        columns = jax.tree.leaves((self.concepts, self.task, self.given))
        table = np.nan_to_num(np.column_stack(columns))
        _, first, groups = np.unique(row_identities(table), return_index=True, return_inverse=True)
        weights = np.ones(len(groups)) if self.weights is None else self.weights
        totals = np.bincount(groups, weights)
        shares = (weights / totals[groups]).astype(self.stream.dtype)
        stream = dataclasses.replace(self.stream, groups=(groups, shares))
        return self.take(first).replace(features=stream, weights=totals, stream=None)

    def take(self, rows: np.ndarray) -> "Dataset":
        fields = "features", "concepts", "task", "given", "split", "source", "weights", "places"
        columns = {name: getattr(self, name) for name in (*fields, "pairs", "stream")}
        return self.replace(**jax.tree.map(lambda column: column[rows], columns))

    def part(self, code: int) -> "Dataset":
        return self.take(self.split == code)

    def at_most(self, count: int, held_out: int | None = None) -> "Dataset":
        """A fixed random choice of `count` train rows and `held_out` of each other split, or fewer.

        It takes whole sources, so that an attacker who pools them has all their rows.
        """
        order = np.random.default_rng(0).permutation(len(self.split))
        if self.source is not None:
            order = np.argsort(order[np.unique(self.source, return_inverse=True)[1]], kind="stable")
        counts = enumerate([count, *[held_out or count] * 2])
        kept = np.sort(np.concatenate([order[self.split[order] == p][:most] for p, most in counts]))
        return self if len(kept) == len(order) else self.take(kept)

    def with_notes(self, *notes: str) -> "Dataset":
        return self.replace(notes=(*self.notes, *notes))

    def replace(self, **changes: Any) -> "Dataset":
        return dataclasses.replace(self, **changes)

    def counts(self) -> dict[str, int]:
        return {name: int((self.split == code).sum()) for code, name in enumerate(SPLITS)}

    @property
    def class_count(self) -> int:
        """Of the concepts and the task together. A fit takes a column for each."""
        return sum(len(own.classes or ()) for own in (*self.concepts.values(), self.task) if own)

    @property
    def has_many_classes(self) -> bool:
        """Whether those columns are so many that a job must save memory."""
        return self.class_count > MANY_CLASSES

    @property
    def within(self) -> Labels | None:
        """The classes within which leakage is measured."""
        return self.given if self.given is not None and self.given.classes else self.task

    @property
    def other_given(self) -> Labels | None:
        """The given label, unless it is the task."""
        return None if self.names.given == self.names.task else self.given

    @property
    def within_name(self) -> str | None:
        return self.names.task if self.within is self.task else self.names.given

    def like(self, features: Any, name: str) -> Float[np.ndarray, "n e"]:
        """The same rows of other features, which may already be only these."""
        features = as_features(centred(from_frame(features)[0], name)[0], name)
        require_concrete(None, features)
        if features.shape[:-1] not in (self.shape, self.places.shape):
            raise ValueError(
                f"`{name}` has rows of shape {features.shape[:-1]}, but `original` has "
                f"{self.shape}. Pass the edit of every row, in the same order."
            )
        rows = np.asarray(features).reshape(-1, features.shape[-1])
        whole = len(rows) == len(self.places)
        check_finite(rows, name, whole or np.isin(np.arange(len(rows)), self.places))
        return rows if whole else rows[self.places]

    def inseparable(self) -> Int[np.ndarray, "n"] | None:
        """A code that is shared by the rows of a source (or a pair), and by copies."""
        labels = [np.nan_to_num(own.values) for own in self.concepts.values()]
        units = self.pairs if self.source is None else self.source
        return split_units(units, self.features, labels) if self.keeps_copies_together else units

    def draw(self, seed: int, shares: tuple[float, ...] = SHARES) -> Int[np.ndarray, "n"]:
        """Parts, stratified by all classes, that keep `inseparable` rows together."""
        strata: Any = [
            own.values for own in (*self.concepts.values(), self.task) if own and own.classes
        ]
        return draw_split(strata, len(self.features), seed, self.inseparable(), shares)

    def for_fitting(self, seed: int) -> "Dataset":
        """The same rows with a split, checked to allow a fit and its test."""
        data, origin = self, self.names.origin
        if self.split is None:
            note = f"No split was given: drew a stratified 60/20/20 one with seed {seed}"
            if self.source is not None:
                note += ", keeping each source together"
            data = self.with_notes(f"{note}.").replace(split=self.draw(seed), drew_split=True)
        for part in (SPLITS[code] for code in (TRAIN, TEST) if code not in data.split):
            raise ValueError(
                f"{origin} has no {part} rows. Mark some as {part!r} in the split, or add rows."
            )
        for name, labels in [*data.concepts.items(), (self.names.task, data.task)]:
            if labels is not None and is_constant(labels[data.split == TRAIN]):
                raise ValueError(
                    f"{origin}: {name!r} has only one value in the train rows, so nothing can be "
                    "learned of it. Mend the split."
                )
        return data._encoded_by_train_rows()

    def _encoded_by_train_rows(self) -> "Dataset":
        if not (self.provisional and self.encoding and self.encoding.has_text):
            return self
        raw = self.features if self.origin is None else self.features + self.origin[None]
        encoding, features = self.encoding.narrowed(raw, self.split == TRAIN)
        notes = encoding.notes()
        if unseen := sorted({*self.encoding.outputs} - {*encoding.outputs}):
            notes.append(f"No train row has {few(unseen)}, so the features have no such column.")
        data = self.with_features(features).with_notes(*notes)
        return data.replace(encoding=encoding, provisional=False)

    def with_carriers(self) -> "Dataset":
        """The same rows, with the columns of their table that go with each concept."""
        if self.encoding is None or self.stream is not None:
            return self
        found, within = {}, class_codes(self.within, len(self.features))
        weights = np.ones(len(within)) if self.weights is None else self.weights.astype(float)
        for name, labels in self.concepts.items():
            rows = np.flatnonzero(known_rows(labels) & (within >= 0))
            rows = np.random.default_rng(0).permutation(rows)[:MOST_ROWS]
            values = np.asarray(labels.values)[rows].reshape(len(rows), -1)
            values = values == np.arange(len(labels.classes)) if labels.classes else values
            own = self.features[rows].astype(float), values.astype(float)
            found[name] = proxy_shares(self.encoding, *own, within[rows], weights[rows])
        return self.replace(carriers=found)

    @property
    def has_text(self) -> bool:
        """Whether the features are a table with text, whose columns share no unit, as encoded."""
        own = self.encoding
        return own is not None and own.has_text and len(own.outputs) == self.features.shape[1]

    @property
    def units(self) -> Float[np.ndarray, "d"] | None:
        """What counts as 1 in each column of a table with text, as `evenly` has it."""
        if not (self.encoding and self.has_text):
            return None
        blocks = [block for _, block in self.encoding.blocks(self.features)]
        return np.concatenate([np.full(own.shape[1], _spread(own)) for own in blocks])

    @property
    def is_coarse(self) -> bool:
        """Whether different people share rows by chance, as in a table of few values.

        Equal rows then disagree on the concept, or far more rows agree in half of the columns.
        Neither is so of copies.
        """
        labels = [np.nan_to_num(own.values) for own in self.concepts.values()]
        first, kind, sizes, agrees = equal_rows(self.features, labels)
        if (sizes[kind] > 1).mean() <= REPEATING:
            return False
        halves = np.array_split(self.features[first], 2, axis=1)
        distinct = min(len(np.unique(row_identities(half))) for half in halves)
        return bool((~agrees)[kind].mean() > DISAGREEING or distinct < 0.5 * len(first))

    @property
    def keeps_copies_together(self) -> bool:
        return not self.is_coarse if self.copies is None else self.copies

    def evenly(self, rows: np.ndarray, numbers_only: bool = False) -> Float[np.ndarray, "n d"]:
        """These rows' features, with equal variance for each column of a table with text."""
        if not (self.encoding and self.has_text):
            return self.features[rows]
        blocks = [
            block[:, : column.size * (column.categories is None)] if numbers_only else block
            for column, block in self.encoding.blocks(self.features[rows])
        ]
        return np.hstack([own / _spread(own) for own in blocks])

    def with_validation(self, seed: int) -> "Dataset":
        """The same rows, with a fifth of the train rows set aside if none are for validation."""
        if VAL in self.split:
            return self
        split = self.split.copy()
        split[split == TRAIN] = self.part(TRAIN).draw(seed, (0.8, 0.2))
        if not (count := (split == VAL).sum()):
            raise ValueError(
                f"{self.names.origin} has too few train rows to choose settings on. Add rows."
            )
        note = f"The split has no validation rows, so {count} train rows serve as such."
        return self.with_notes(note).replace(split=split)


def _centred_labels(labels: Labels) -> Labels:
    if labels.classes or not is_wide(labels.values):
        return labels
    values = centred(labels.values.reshape(labels.shape[0], -1))[0].reshape(labels.shape)
    return dataclasses.replace(labels, values=as_numbers(values, "concept"))


def _spread(block: np.ndarray) -> float:
    return np.sqrt(block.var(axis=0).sum()) or 1


def as_dataset(
    features: Any,
    concept: Any,
    name: str = "features",
    *,
    task: Any = None,
    given: Any = None,
    split: Any = None,
    source: Any = None,
    weights: Any = None,
    copies: bool | None = None,
    encoding: Encoding | None = None,
    pairs: Any = None,
    streams: bool = False,
) -> Dataset:
    """Check a whole job's arguments. A `Dataset` in place of the features stands for them all.

    A data frame is read by `encoding`, if an eraser already has one. If the job `streams`, a
    large memory-mapped array stays on disk.
    """
    if isinstance(features, Dataset):
        return features
    require_concrete(None, features, concept, task, given, split, source, weights)
    others = {"task": task, "given": given, "split": split, "source": source, "weights": weights}
    check_aligned(**{name: features}, concept=concept, pairs=pairs, **others)
    provisional = encoding is None
    features, encoding = from_frame(features, encoding if is_frame(features) else None)
    if streams := streams and on_disk(features) and is_large(features.shape):
        as_features(features[:1], name, keep_wide=True)  # checks the shape and the type
        held, origin = np.empty((*features.shape[:-1], 0)), None
    else:
        held, origin = centred(features, name)
        held = as_features(held, name)
    shape = held.shape[:-1]
    own_weights = as_weights(weights, shape)
    used = own_weights != 0
    if not streams:
        check_range(held, name, used)
    labels = _as_labels(checked_labels(concept, task, own_weights, shape, codes=True))
    tasks = None if task is None else labels.pop()[1]
    if len(labels) == 1 and not (isinstance(concept, Mapping) or hasattr(concept, "columns")):
        labels = [("concept", labels[0][1])]
    givens = tasks if given is task else None
    if given is not None and given is not task:
        (_, givens), *more = _as_labels(as_concepts(given, shape, "given", used, codes=True))
        if more:
            raise ValueError("`given` must be one column. Combine several with `intersect`.")
    given_name = "task" if given is task else "given"
    data = Dataset(
        np.asarray(held).reshape(used.size, held.shape[-1]),
        dict(labels),
        tasks,
        givens,
        None if split is None else spread_over(split_codes(split), shape, "split").ravel(),
        None if source is None and len(shape) == 1 else source_codes(source, shape, "source"),
        None if weights is None else own_weights.reshape(-1),
        np.arange(used.size),
        shape,
        Names(f"`{name}`", "task" if tasks else None, given_name if givens else None),
        encoding=encoding,
        provisional=provisional,
        copies=copies,
        origin=origin,
        pairs=None if pairs is None else source_codes(pairs, shape, "pairs"),
    )
    if isinstance(title := getattr(concept, "name", None), str) and [*data.concepts] == ["concept"]:
        data = data.replace(names=data.names._replace(concept=title))
    data = data if used.all() else data.take(used.ravel())
    if streams:
        return data.with_stream(lambda: (rows for _, rows in read_chunks(features)), name)
    return data.with_carriers()


def check_keywords(function: Callable[..., Any], labels: Mapping[str, Any]) -> None:
    """Refuse a stray keyword among `function`'s `**labels` as Python would, with a hint."""
    known = "task", "given", "split", "source", "weights", "copies", "pairs"
    for name in labels.keys() - known:
        names = [*list(inspect.signature(function).parameters)[:-1], *known]
        close = difflib.get_close_matches(name, names, 1)
        raise TypeError(
            f"{function.__name__}() got an unexpected keyword argument {name!r}. "
            + (f"Did you mean {close[0]!r}?" if close else f"It takes {', '.join(names)}.")
        )


def _as_labels(concepts: Concepts) -> list[tuple[str, Labels]]:
    """From concepts whose classes are `codes`."""
    found = []
    for index, (name, width, classes) in enumerate(concepts.layout):
        one = concepts.select([index])
        values: Any = np.asarray(one.columns)
        known: Any = None if one.known is None or one.known.all() else np.asarray(one.known)[:, 0]
        if classes is not None:
            codes = np.maximum(values[:, 0], 0)
            values = np.where(True if known is None else known, codes, -1).astype(np.int32)
        elif width == 1:
            values = values[:, 0]
        else:
            known = None if known is None else np.broadcast_to(known[:, None], values.shape)
        found.append((name, Labels(values, known, classes)))
    return found


def known_rows(labels: Labels) -> Bool[np.ndarray, "n"]:
    count = labels.shape[0]
    known = np.ones(count, bool) if labels.known is None else np.asarray(labels.known)
    return np.asarray(known.reshape(count, -1).all(axis=1))


def class_codes(labels: Labels | None, count: int = 0) -> Int[np.ndarray, "n"]:
    """Each row's class, or -1 where it has none. No labels are one class of `count` rows."""
    if labels is None:
        return np.zeros(count, int)
    return np.where(known_rows(labels), labels.values, -1).astype(int)


def is_constant(labels: Labels) -> bool:
    values = labels.values[known_rows(labels)]
    return bool((values == values[:1]).all())


def as_limit(limit: float, name: str) -> float:
    if not 0 <= limit <= 1:
        raise ValueError(f"`{name}` is {limit:g}. Give a fraction, such as 0.1 for 10%.")
    return float(limit)
