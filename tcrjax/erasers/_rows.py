"""The rows that the iterative erasers learn from: checks, scaling and minibatches."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from tcrjax.core import Concepts, Layout, Sample, as_sample, centre, safe_divide, safe_sqrt, shares


def require_classes(layout: Layout, caller: str) -> None:
    for concept in layout:
        if concept.classes is None:
            raise ValueError(
                f"`{caller}` needs classes, but `concept` {concept.name!r} is continuous. Bin it, "
                "encode it with `tcr.labels(values, kind='classes')`, or use `leace` or `kram`."
            )


def require_one_label(labels: Concepts | None, argument: str, caller: str) -> None:
    if labels is None or len(labels.layout) > 1 or labels.layout[0].classes is None:
        raise ValueError(
            f"`{caller}` needs `{argument}` to be one label with classes. Bin continuous values, "
            "or combine labels with `tcr.evaluation.intersect`."
        )


def independent_columns(layout: Layout) -> list[int]:
    """The concept columns, less the last of each set of class indicators, which the rest imply."""
    columns: list[int] = []
    for index, concept in enumerate(layout):
        own = layout.columns_of([index]).tolist()
        columns += own[:-1] if concept.classes is not None and concept.width > 1 else own
    return columns


def validation_sample(validation: Any, training: Sample) -> Sample:
    """The validation features and concept, encoded with the classes of the training rows."""
    if not isinstance(validation, tuple | list) or len(validation) not in (2, 3):
        raise ValueError(
            "`validation` must be `(features, concept)` or `(features, concept, task)`."
        )
    sample = as_sample(validation[0], validation[1], None, "validation", like=training.layout)
    if sample.layout != training.layout or sample.features.shape[1] != training.features.shape[1]:
        raise ValueError(
            f"`validation` has {sample.features.shape[1]} columns and the concepts "
            f"{list(sample.layout)}, but the training rows have {training.features.shape[1]} and "
            f"{list(training.layout)}. Encode both in the same way."
        )
    return sample


def typical_spread(centred: Float[Array, "n d"], weights: Float[Array, "n"]) -> Float[Array, ""]:
    """The root mean square of the entries."""
    return safe_sqrt(shares(weights) @ (centred**2).mean(axis=1))


def isotropic(sample: Sample) -> Sample:
    """The labelled rows of a clean sample, centred and divided by one number to be of order 1.

    An orthogonal projection fitted to these rows is one of the original rows too.
    """
    weights = sample.pooled().weights
    centred, _ = centre(sample.features, weights)
    return Sample(safe_divide(centred, typical_spread(centred, weights)), sample.concepts, weights)


def each_concept(sample: Sample) -> list[Sample]:
    """A sample per concept, with its mask folded into the weights."""
    parts = (sample.concepts.select([index]) for index in range(len(sample.layout)))
    return [sample.with_concepts(part).pooled() for part in parts]


def nan_unless_finite(value: Array, sample: Sample) -> Array:
    """`value`, or NaN if the sample holds any: minibatches and early stops can pass over it."""
    finite = jnp.isfinite(sample.features).all() & jnp.isfinite(sample.concepts.columns).all()
    return jnp.where(finite & jnp.isfinite(shares(sample.weights)).all(), value, jnp.nan)
