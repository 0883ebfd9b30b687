"""The rows that the iterative erasers learn from: checks, scaling and minibatches."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from tcrjax.numerics import Layout, Sample, as_sample, centre, safe_divide, safe_sqrt, shares

T = TypeVar("T")


def require_classes(layout: Layout, caller: str) -> None:
    for concept in layout:
        if concept.classes is None:
            raise ValueError(
                f"`{caller}` needs classes, but `concept` {concept.name!r} is continuous. Bin it, "
                "encode it with `tcr.labels(values, kind='classes')`, or use `leace` or `kram`."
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


def row_drawer(weights: Float[Array, "n"], size: int) -> Callable[[PRNGKeyArray], Array]:
    """Draws a batch of row numbers in proportion to weight, one from each equal slice of it.

    Equal weights and a `size` of n or more give every row once.
    """
    size = min(size, len(weights))
    # Rounding in the running sum must not leave a masked row a slice of its own.
    ends = jax.lax.cummax(jnp.where(weights > 0, jnp.cumsum(weights), 0))

    def draw(key: PRNGKeyArray) -> Array:
        inside = jax.random.uniform(key, (size,), ends.dtype, 1e-3, 1 - 1e-3)
        points = (jnp.arange(size, dtype=ends.dtype) + inside) * (ends[-1] / size)
        return jnp.searchsorted(ends, jnp.minimum(points, ends[-1]))

    return draw


def batch_drawer(sample: Sample, size: int) -> Callable[[PRNGKeyArray], Sample]:
    """Draws a batch whose weights are all 1, or NaN if the sample's are unusable."""
    draw_rows = row_drawer(sample.weights, size)
    unit = Sample(sample.features, sample.concepts, 1 + 0 * shares(sample.weights))

    def draw(key: PRNGKeyArray) -> Sample:
        rows = draw_rows(key)
        return jax.tree.map(lambda leaf: leaf[rows], unit)

    return draw


def descend(
    loss: Callable[[T, PRNGKeyArray], Float[Array, ""]],
    parameters: T,
    optimizer: optax.GradientTransformation,
    steps: int,
    key: PRNGKeyArray,
) -> tuple[T, Float[Array, "steps"]]:
    """The parameters after `steps` updates on a random loss, and that loss at each step."""

    def step(state: tuple[Any, Any], key: PRNGKeyArray) -> tuple[tuple[Any, Any], Array]:
        value, gradient = jax.value_and_grad(loss)(state[0], key)
        updates, moments = optimizer.update(gradient, state[1], state[0])
        return (optax.apply_updates(state[0], updates), moments), value

    start = parameters, optimizer.init(parameters)  # type: ignore[arg-type]
    (parameters, _), history = jax.lax.scan(step, start, jax.random.split(key, steps))
    return parameters, history


def nan_unless_finite(value: Array, sample: Sample) -> Array:
    """`value`, or NaN if the sample holds any: minibatches and early stops can pass over it."""
    finite = jnp.isfinite(sample.features).all() & jnp.isfinite(sample.concepts.columns).all()
    return jnp.where(finite & jnp.isfinite(shares(sample.weights)).all(), value, jnp.nan)
