"""The stages of an eraser that take each row's concept when they are applied."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from tcrjax.core import (
    Concept,
    Concepts,
    Labels,
    Layout,
    as_sample,
    by_backend,
    closed_form,
    indicated,
    is_traced,
    widen,
    xp,
)
from tcrjax.editing import Transform

NEEDS_LABEL = (
    "This eraser needs each row's concept when it is applied, so it cannot stand where labels are "
    "unknown. Fit one that needs none, such as leace, or apply it with `tcrjax apply` or as "
    "`eraser(features, concept)`."
)
MOST_ENTRIES = 2**28  # of a stage that keeps a matrix for each class

Members = Float[Array, "n classes"]  # a 1 in the column of each row's class


class LabelledStage(Transform):
    """A stage that needs labels. `concepts` holds the name, the width and the classes of each."""

    concepts: eqx.AbstractVar[tuple[tuple[Any, ...], ...]]

    @property
    def layout(self) -> Layout:
        return Layout(Concept(*own) for own in self.concepts)

    def apply(self, rows: Float[Array, "n d"], key: PRNGKeyArray | None = None) -> Array:
        raise ValueError(NEEDS_LABEL)

    @abc.abstractmethod
    def apply_labelled(self, rows: Float[Array, "n d"], concepts: Concepts) -> Array:
        """The map itself, unchecked."""


class Oracle(LabelledStage):
    """`x - (concept - usual) @ slopes`, and then about `mean` any map of the row's class."""

    mean: Float[Array, "d"]
    usual: Float[Array, "m"]
    slopes: Float[Array, "m d"]
    maps: Float[Array, "classes d d"] | None
    concepts: tuple[tuple[Any, ...], ...] = eqx.field(static=True)

    @property
    def widths(self) -> tuple[int, ...]:
        return self.mean.shape

    def apply_labelled(self, rows: Float[Array, "n d"], concepts: Concepts) -> Array:
        rows, mean = rows - (concepts.columns - self.usual[None]) @ self.slopes, self.mean[None]
        if self.maps is None:
            return rows
        return mean + times_own_matrix(rows - mean, concepts.one_hot(), self.maps)


def times_own_matrix(
    rows: Float[Array, "n k"], members: Members, matrices: Float[Array, "classes k d"]
) -> Float[Array, "n d"]:
    """Each row times the matrix of its class."""

    def by_class() -> Any:
        products = np.zeros((len(rows), matrices.shape[-1]), np.result_type(rows, matrices))
        for own, matrix in zip(map(np.flatnonzero, members.T == 1), matrices, strict=True):
            products[own] = rows.take(own, axis=0) @ matrix
        return products

    def at_once() -> Array:
        return _in_class_columns(rows, members) @ matrices.reshape(-1, matrices.shape[-1])

    return by_backend(numpy=by_class, default=at_once)


def class_sums(
    weights: Float[Array, "n k"], members: Members, rows: Float[Array, "n d"]
) -> Float[Array, "classes k d"]:
    """`weightsᵀ rows` over the rows of each class."""

    def by_class() -> Any:
        places = map(np.flatnonzero, members.T == 1)
        return np.stack([weights.take(own, axis=0).T @ rows.take(own, axis=0) for own in places])

    def at_once() -> Array:
        sums = _in_class_columns(weights, members).T @ rows
        return sums.reshape(members.shape[1], -1, rows.shape[1])

    return by_backend(numpy=by_class, default=at_once)


def _in_class_columns(rows: Float[Array, "n k"], members: Members) -> Float[Array, "n classes*k"]:
    return (members[:, :, None] * rows[:, None]).reshape(-1, members.shape[1] * rows.shape[1])


def layout_of(stages: Sequence[Transform]) -> Layout:
    """The labels that these stages take. Most take none."""
    layouts = {stage.layout for stage in stages if isinstance(stage, LabelledStage)}
    if len(layouts) > 1:
        raise ValueError("These erasers take different labels. Apply them one after another.")
    return layouts.pop() if layouts else Layout()


def apply_labelled(stages: Sequence[Transform], features: Any, concept: Any) -> Array:
    """The edit of checked features of shape (..., d), by stages of which some need labels."""
    layout, rows = layout_of(stages), features if features.ndim > 1 else features[None]
    if len(layout) == 1:
        concept = _for_each_row(concept, layout[0], len(rows))
    sample = as_sample(rows, concept, None, "concept", like=layout)
    found, wanted = ([own[len(layout) == 1 :] for own in one] for one in (sample.layout, layout))
    if found != wanted:
        raise ValueError(
            f"`concept` holds {list(sample.layout)}, but the eraser was fitted on {list(layout)}. "
            "Pass the same labels, encoded in the same way."
        )
    known = sample.concepts.known
    if known is not None and not is_traced(known) and not known.all():
        raise ValueError(
            f"`concept` has no label for row {known.all(axis=1).argmin()}, which this eraser "
            "needs. Leave such rows out."
        )
    edited = _apply(tuple(stages), sample.features, sample.concepts)
    return edited.reshape(*features.shape[:-1], edited.shape[-1])


def _for_each_row(labels: Any, concept: Concept, count: int) -> Any:
    """One label may stand for all rows, and encoded labels go by the names of their classes."""
    if isinstance(labels, Mapping) and len(labels) == 1:
        return {name: _for_each_row(own, concept, count) for name, own in labels.items()}
    if isinstance(labels, str | int | np.generic):
        return np.full(count, labels)
    if not isinstance(labels, Labels) or is_traced(labels) or labels.classes == concept.classes:
        return labels
    return labels.decoded() if labels.classes and concept.classes else labels


def class_ids(stages: Sequence[Transform]) -> dict[Any, int]:
    """An integer for each class of the one concept: itself if it is one, or else its position."""
    layout = layout_of(stages)
    classes = layout[0].classes or () if len(layout) == 1 else ()
    numbered = all(isinstance(own, int) and abs(own) < 2**31 for own in classes)
    return {own: own if numbered else place for place, own in enumerate(classes)}


def apply_by_id(
    stages: Sequence[Transform], rows: Float[Array, "n d"], ids: Int[Array, "n"]
) -> Float[Array, "n e"]:
    """The edit, from each row's entry in `class_ids`. Any other integer gives NaN."""
    known = tuple(class_ids(stages).values())
    members, columns = (
        (ids[:, None] == np.array(own, np.int32)[None]).astype(rows.dtype)
        for own in (known, indicated(known))
    )
    concepts = Concepts(columns, members.sum(axis=1, keepdims=True) > 0, layout_of(stages))
    return _apply(tuple(stages), rows, concepts)


@closed_form
def _apply(stages: Sequence[Transform], features: Array, concepts: Concepts) -> Array:
    rows = original = widen(features)
    for stage in stages:
        if isinstance(stage, LabelledStage):
            rows = stage.apply_labelled(rows, concepts)
        else:
            rows = stage.continued(rows, original)
    # A product, since PyTorch has a translation of it. It also passes on the NaN of a bad label.
    unknown = 0 * concepts.columns.sum(axis=1, keepdims=True)
    if concepts.known is not None:
        unknown = unknown + xp.where(concepts.known, 0, xp.nan).sum(axis=1, keepdims=True)
    return (rows + unknown).astype(features.dtype)
