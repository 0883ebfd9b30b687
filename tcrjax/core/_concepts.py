"""Several named concepts as one matrix of numeric columns."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ._compile import is_traced
from ._host import xp
from ._inputs import as_numbers, centred, spread_over
from ._labels import Classes, Labels, encode, label_array
from ._origin import check_narrowing


class Concept(NamedTuple):
    """What is static about a concept. `classes` is `None` if it is continuous."""

    name: str
    width: int
    classes: Classes | None


def indicated(classes: Classes) -> Classes:
    """The classes that get a 0/1 column: all of them, but only the last of two."""
    return classes if len(classes) > 2 else classes[-1:]


class Layout(tuple[Concept, ...]):
    """Which columns belong to which concept."""

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(concept.name for concept in self)

    @property
    def owners(self) -> np.ndarray:
        """The concept of each column."""
        return np.repeat(np.arange(len(self)), [concept.width for concept in self])

    def columns_of(self, concepts: Any) -> np.ndarray:
        """The columns of the given concepts, in that order."""
        ends = np.cumsum([concept.width for concept in self])
        spans = [range(ends[i] - self[i].width, ends[i]) for i in concepts]
        return np.fromiter(itertools.chain(*spans), int)

    def groups(self) -> list[np.ndarray]:
        """Concepts of one width and kind, which can share one compiled loop."""
        members: dict[tuple[int, bool], list[int]] = {}
        for index, concept in enumerate(self):
            members.setdefault((concept.width, concept.classes is None), []).append(index)
        return [np.array(group) for group in members.values()]

    def group_columns(self) -> list[np.ndarray]:
        """For each of the `groups`, a table with a row of columns for each of its concepts."""
        return [self.columns_of(group).reshape(len(group), -1) for group in self.groups()]

    def ungroup(self, results: Sequence[Array]) -> Array:
        """Put results that are stacked per group back in the order of the concepts."""
        return xp.concatenate(results)[np.argsort(np.concatenate(self.groups()))]

    def total(self, per_column: Float[Array, "m ..."]) -> Float[Array, "k ..."]:
        """Sum over the columns of each concept."""
        if len(per_column) == len(self):
            return per_column
        return self.ungroup([per_column[table].sum(axis=1) for table in self.group_columns()])


class Concepts(eqx.Module):
    """Concept columns, NaN where a label is invalid. `known` is `None` if no label is ignored."""

    columns: Float[Array, "n m"]
    known: Bool[Array, "n k"] | None
    layout: Layout = eqx.field(static=True)

    def select(self, concepts: Any) -> "Concepts":
        known = None if self.known is None else self.known[:, np.asarray(concepts)]
        layout = Layout(self.layout[i] for i in concepts)
        return Concepts(self.columns[:, self.layout.columns_of(concepts)], known, layout)

    def one_hot(self) -> Float[Array, "n classes"]:
        """A column for every class of a single concept, also when there are two."""
        if self.columns.shape[1] > 1:
            return self.columns
        return xp.concatenate([1 - self.columns, self.columns], axis=1)


def join(parts: Sequence[Concepts]) -> Concepts:
    """Concepts side by side."""
    if len(parts) == 1 and isinstance(parts[0].columns, np.ndarray):
        return parts[0]
    xp: Any = jnp if is_traced(parts) else np
    known = None
    if any(part.known is not None for part in parts):
        masks = [
            np.ones((len(p.columns), len(p.layout)), bool) if p.known is None else p.known
            for p in parts
        ]
        known = xp.concatenate(masks, axis=1)
    columns = xp.concatenate([part.columns for part in parts], axis=1)
    return Concepts(columns, known, Layout(itertools.chain(*(part.layout for part in parts))))


def as_concepts(
    concepts: Any,
    rows: tuple[int, ...],
    name: str,
    used: Any = True,
    like: Layout | None = None,
    batch: bool = False,
    codes: bool = False,
) -> Concepts:
    """Encode the argument called `name`, for features with the given row shape.

    `like` is the layout of other rows of the same concepts, whose classes these must use. A `batch`
    has other rows too, so its floats keep their values however few they are. With `codes`, classes
    take one column of their numbers, which only a caller that keeps them as `Labels` can use.
    """
    if isinstance(concepts, Concepts):
        return concepts
    if concepts is None:
        raise ValueError(f"`{name}` is missing. Pass one label per row.")

    def block(values: Any, index: int, argument: str, title: str | None) -> Concepts:
        classes = like[index].classes if like and index < len(like) else None
        whole = like is None and not batch
        return _block(values, rows, argument, title, used, classes, index, whole, codes)

    if isinstance(concepts, Mapping) or hasattr(concepts, "columns"):
        parts = [
            block(concepts[key], index, f"{name}[{key!r}]", str(key))
            for index, key in enumerate(sorted(concepts))
        ]
    else:
        values: Any = concepts if isinstance(concepts, Labels) else label_array(concepts)
        concrete = isinstance(values, np.ndarray)
        if concrete and values.ndim == len(rows) + 1 and len(values) == rows[0]:
            columns = range(values.shape[-1])
            parts = [block(values[..., i], i, f"{name}[..., {i}]", None) for i in columns]
        else:
            parts = [block(values, 0, name, None)]
    if not any(part.layout for part in parts):
        raise ValueError(f"`{name}` is empty. Pass at least one concept.")
    return join(parts)


def _block(
    values: Any,
    rows: tuple[int, ...],
    argument: str,
    title: str | None,
    used: Any,
    classes: Classes | None,
    first: int,
    whole: bool,
    as_codes: bool,
) -> Concepts:
    """One array's concepts: one if it has a title, else one per column, numbered from `first`."""
    values = values if isinstance(values, Labels) else label_array(values)
    trailing = int(len(values.shape) > len(rows))
    values = jax.tree.map(lambda leaf: spread_over(leaf, rows, argument, trailing), values)
    if trailing and np.ndim(used):
        used = used[..., None]
    single = not trailing or values.shape[-1] == 1
    encoded = encode(values, argument, classes=classes, used=used, whole=whole and single)
    table = jax.tree.map(lambda leaf: leaf.reshape(int(np.prod(rows)), -1), encoded)
    xp: Any = jnp if is_traced(table) else np
    count, known = table.shape[1], table.known

    if table.classes is None:
        columns, width = centred(table.values, argument)[0] if whole else table.values, 1
        check_narrowing(columns, argument)
        columns = as_numbers(columns, argument)
    elif as_codes:
        columns, width = table.values.astype(np.float32), 1
    else:
        width = len(indicated(table.classes))
        codes = table.values[..., None]
        targets = np.arange(len(table.classes))[None, None, -width:]
        columns = xp.where(codes < 0, np.float32("nan"), (codes == targets).astype(np.float32))
        columns = columns.reshape(len(codes), -1)
    if title is None:
        layout = Layout(Concept(str(first + i), width, table.classes) for i in range(count))
        return Concepts(columns, known, layout)
    if table.classes is not None and count > 1:
        raise ValueError(
            f"`{argument}` has {count} columns of classes, but names one concept. Pass one column "
            "of class labels, or floats for a concept with several components."
        )
    known = None if known is None else known.all(axis=1, keepdims=True)
    return Concepts(columns, known, Layout([Concept(title, count * width, table.classes)]))
