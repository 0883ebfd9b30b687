"""The stage of an eraser that takes each row's concept when it is applied."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
from jaxtyping import Array, Float, PRNGKeyArray

from tcrjax.core import Concept, Layout, Sample, as_sample, closed_form, is_traced, widen, xp
from tcrjax.editing import Transform

NEEDS_LABEL = (
    "This eraser needs each row's concept when it is applied, so it cannot stand where labels are "
    "unknown. Fit one that needs none, such as leace, or apply it with `tcrjax apply` or as "
    "`eraser(features, concept)`."
)


class Oracle(Transform):
    """`x - (concept - usual) @ slopes`, and then about `mean` the map of the row's class, if any.

    `concepts` holds the name, the width and the classes of each.
    """

    mean: Float[Array, "d"]
    usual: Float[Array, "m"]
    slopes: Float[Array, "m d"]
    maps: Float[Array, "classes d d"] | None
    concepts: tuple[tuple[Any, ...], ...] = eqx.field(static=True)

    @property
    def widths(self) -> tuple[int, ...]:
        return self.mean.shape

    @property
    def layout(self) -> Layout:
        return Layout(Concept(*own) for own in self.concepts)

    def apply(self, rows: Float[Array, "n d"], key: PRNGKeyArray | None = None) -> Array:
        raise ValueError(NEEDS_LABEL)

    def apply_labelled(self, rows: Float[Array, "n d"], sample: Sample) -> Array:
        rows = rows - (sample.concepts.columns - self.usual[None]) @ self.slopes
        if self.maps is None:
            return rows
        centred, members = rows - self.mean[None], sample.concepts.one_hot()
        parts = (members[:, [k]] * (centred @ own) for k, own in enumerate(self.maps))
        return sum(parts, self.mean[None])


def apply_labelled(stages: Sequence[Transform], features: Any, concept: Any) -> Array:
    """The edit of checked features of shape (..., d), by stages of which some are oracles."""
    layout, *others = {stage.layout for stage in stages if isinstance(stage, Oracle)}
    if others:
        raise ValueError("These erasers take different labels. Apply them one after another.")
    sample = as_sample(features, concept, None, "concept", like=layout)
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
    edited = _apply(tuple(stages), sample)
    return edited.reshape(*features.shape[:-1], edited.shape[-1])


@closed_form
def _apply(stages: Sequence[Transform], sample: Sample) -> Array:
    rows = original = widen(sample.features)
    for stage in stages:
        labelled = isinstance(stage, Oracle)
        rows = stage.apply_labelled(rows, sample) if labelled else stage.continued(rows, original)  # type: ignore[attr-defined]
    if (known := sample.concepts.known) is not None:
        rows = xp.where(known.all(axis=1, keepdims=True), rows, xp.nan)
    return rows.astype(sample.features.dtype)
