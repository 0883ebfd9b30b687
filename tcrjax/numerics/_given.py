"""What is left of concepts once another label is known."""

import functools
from typing import Any

from jaxtyping import Array, Float

from tcrjax.core import (
    Concept,
    Concepts,
    Layout,
    Sample,
    as_concepts,
    centre,
    gram_rows,
    map_rows,
    safe_divide,
    xp,
)

from ._regression import least_squares

GIVEN = "(given)"  # the name of a label that is in a sample only to be conditioned on
# With more classes than this, of fewer rows on average than this, a block each would fit noise.
MANY_CLASSES, SMALL_CLASS = 20, 50


def with_given(sample: Sample, given: Any, rows: tuple[int, ...]) -> Sample:
    """The sample with the argument `given` as its last concept, named `GIVEN`."""
    label = as_concepts(given, rows, "given", sample.weights.reshape(rows) != 0)
    if len(label.layout) > 1 and any(part.classes for part in label.layout):
        raise ValueError(
            f"`given` holds {len(label.layout)} labels. Pass one, or combine their classes with "
            "`tcr.evaluation.intersect`."
        )
    known = None if label.known is None else label.known.all(axis=1, keepdims=True)
    one = Concept(GIVEN, label.columns.shape[1], label.layout[0].classes)
    return sample.with_concepts(sample.concepts, Concepts(label.columns, known, Layout([one])))


def separate(sample: Sample, index: int) -> tuple[Sample, Concepts]:
    """A clean sample's other concepts, on the rows that have concept `index`, and that concept."""
    given = sample.concepts.select([index])
    others = sample.concepts.select([i for i in range(len(sample.layout)) if i != index])
    if given.known is None:
        return Sample(sample.features, others, sample.weights), given
    return Sample(sample.features, others, xp.where(given.known[:, 0], sample.weights, 0)), given


def pools_by_default(given: Concept, rows: int) -> bool:
    return given.classes is None or len(given.classes) > max(MANY_CLASSES, rows / SMALL_CLASS)


def beyond(sample: Sample, given: Concepts, pooled: bool | None = None) -> Sample:
    """A clean sample with each concept column c replaced by `c - E[c | given]`.

    Unless `pooled`, that is split into one column per class of `given`, which is 0 outside it.
    """
    columns, known = sample.concepts.columns, sample.concepts.known
    labelled = xp.ones(columns.shape, bool) if known is None else known[:, sample.layout.owners]
    weights = xp.where(labelled, sample.weights[:, None], 0)
    if given.layout[0].classes is None:
        left = map_rows(functools.partial(_residual, given.columns), columns.T, weights.T).T
    else:
        members = given.one_hot()
        means = safe_divide(members.T @ (weights * columns), members.T @ weights)
        left = xp.where(weights == 0, 0, columns - members @ means)
        if not (pools_by_default(given.layout[0], len(left)) if pooled is None else pooled):
            left = (left[:, :, None] * members[:, None]).reshape(len(left), -1)
    # A concept that `given` determines leaves only rounding, which must not be scored or erased.
    blocks = left.shape[1] // columns.shape[1]
    rounding = xp.repeat(100 * xp.finfo(left.dtype).eps * xp.abs(columns).max(axis=0), blocks)
    left = xp.where((xp.abs(left).max(axis=0) <= rounding)[None], 0, left)
    layout = Layout(Concept(name, width * blocks, None) for name, width, _ in sample.layout)
    return Sample(sample.features, Concepts(left, known, layout), sample.weights)


def partialled(sample: Sample, given: Concepts) -> Sample:
    """A clean sample in which both features and concepts are less what `given` predicts of them.

    Its weights are scaled down by the degrees of freedom that this takes.
    """
    weights, centred = sample.weights, sample.centred_features()
    used: Any
    if given.layout[0].classes is None:
        slopes = least_squares(gram_rows(given.columns, weights), gram_rows(centred, weights))
        left, used = centred - centre(given.columns, weights)[0] @ slopes, len(slopes)
    else:
        members = given.one_hot()
        sizes = weights @ members
        means = safe_divide(members.T @ (weights[:, None] * centred), sizes[:, None])
        left, used = centred - members @ means, (sizes > 0).sum().astype(weights.dtype) - 1
    rounding = 100 * xp.finfo(left.dtype).eps * xp.abs(centred).max(axis=0)
    left = xp.where(weights[:, None] == 0, 0, left)
    left = xp.where((xp.abs(left).max(axis=0) <= rounding)[None], 0, left)
    freedom = xp.maximum(1 - used / weights.sum(), 1 / len(weights))
    return Sample(left, beyond(sample, given, True).concepts, weights * freedom)


def _residual(
    given: Float[Array, "n g"], column: Float[Array, "n"], weights: Float[Array, "n"]
) -> Float[Array, "n"]:
    slopes = least_squares(gram_rows(given, weights), gram_rows(column[:, None], weights))
    return (centre(column[:, None], weights)[0] - centre(given, weights)[0] @ slopes)[:, 0]
