"""Random minibatches of weighted rows, and descent on them."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from tcrjax.core import Sample, replace_if, shares

T = TypeVar("T")

CHECK_EVERY = 50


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
    done: Callable[[T], Bool[Array, ""]] | None = None,
) -> tuple[T, Float[Array, "steps"]]:
    """The parameters after `steps` updates on a random loss, and that loss at each step.

    `done` is asked every `CHECK_EVERY` steps. Once it holds, updates end and the last loss repeats.
    """

    def step(state: tuple[Any, Any], key: PRNGKeyArray) -> tuple[tuple[Any, Any], Array]:
        value, gradient = jax.value_and_grad(loss)(state[0], key)
        updates, moments = optimizer.update(gradient, state[1], state[0])
        return (optax.apply_updates(state[0], updates), moments), value

    start = parameters, optimizer.init(parameters)  # type: ignore[arg-type]
    keys = jax.random.split(key, steps)
    if done is None:
        (parameters, _), history = jax.lax.scan(step, start, keys)
        return parameters, history

    def step_until_done(carry: tuple, inputs: tuple[Array, Array]) -> tuple[tuple, Array]:
        (last, stopped), (key, due) = carry, inputs
        state, value = last = replace_if(~stopped, lambda: step(last[0], key), last)
        stopped = replace_if(due & ~stopped, lambda: done(state[0]), stopped)
        return (last, stopped), value

    first = start, jnp.zeros((), jax.eval_shape(loss, parameters, key).dtype)
    due = jnp.arange(1, steps + 1) % CHECK_EVERY == 0
    (last, _), history = jax.lax.scan(step_until_done, (first, jnp.array(False)), (keys, due))
    return last[0][0], history
