"""Random splits and minibatches of weighted rows, and the training loop."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from tcrjax.core import Sample, replace_if, shares

from ._psd import made_wide

T = TypeVar("T")

CHECK_EVERY = 50


def random_order(used: Bool[Array, "n"], key: PRNGKeyArray) -> Int[Array, "n"]:
    """The row numbers in a random order, with the unused rows last."""
    return jnp.argsort(jnp.where(used, jax.random.uniform(key, used.shape), 2))


def source_places(
    sources: Int[Array, "n"], weights: Float[Array, "n"], key: PRNGKeyArray
) -> tuple[Int[Array, "n"], Int[Array, ""]]:
    """The place of each row's source in a random order, and the number of unmasked sources.

    Masked sources come last. So `places % k` gives k folds, and `places < count // 2` a half.
    """
    present = jnp.zeros(len(sources), bool).at[sources].max(weights != 0)
    return jnp.argsort(random_order(present, key))[sources], present.sum()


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


def training_step(loss: Callable[..., Any], optimizer: optax.GradientTransformation) -> Any:
    """One update, for `scan` over batches or keys. It carries (parameters, moments, state).

    `loss` and `state` are as for `descend`, with the batch in the key's place.
    """
    update = optax.with_extra_args_support(optimizer).update  # a line search needs the loss

    def objective(own: Any, batch: Any, state: Any) -> tuple[Array, Any]:
        return (loss(own, batch), None) if state is None else loss(own, batch, state)

    def step(carry: tuple[Any, ...], batch: Any) -> tuple[tuple[Any, ...], Array]:
        own, moments, state = carry
        (value, following), gradient = jax.value_and_grad(objective, has_aux=True)(
            own, batch, state
        )
        gradient = jax.tree.map(made_wide, gradient)
        updates, moments = update(
            gradient,
            moments,
            own,
            value=value,
            grad=gradient,
            value_fn=lambda trial: objective(trial, batch, state)[0],
        )
        return (optax.apply_updates(own, updates), moments, following), value

    return step


def descend(
    loss: Callable[..., Any],
    parameters: T,
    optimizer: optax.GradientTransformation,
    steps: int,
    key: PRNGKeyArray,
    done: Callable[[T], Bool[Array, ""]] | None = None,
    *,
    state: Any = None,
) -> tuple[T, Float[Array, "steps"]]:
    """The parameters after `steps` updates on `loss(parameters, key)`, and each step's loss.

    `done` is asked every `CHECK_EVERY` steps. Once it holds, updates end and the last loss repeats.
    With a first `state`, `loss(parameters, key, state)` returns the loss and the next state.
    """
    step = training_step(loss, optimizer)
    start: Any = parameters, optimizer.init(parameters), state  # type: ignore[arg-type]
    keys = jax.random.split(key, steps)
    if done is None:
        (parameters, *_), history = jax.lax.scan(step, start, keys)
        return parameters, history

    def step_until_done(carry: tuple, inputs: tuple[Array, Array]) -> tuple[tuple, Array]:
        (last, stopped), (key, due) = carry, inputs
        reached, value = last = replace_if(~stopped, lambda: step(last[0], key), last)
        stopped = replace_if(due & ~stopped, lambda: done(reached[0]), stopped)
        return (last, stopped), value

    first = start, jnp.zeros((), jax.eval_shape(step, start, key)[1].dtype)
    due = jnp.arange(1, steps + 1) % CHECK_EVERY == 0
    (last, _), history = jax.lax.scan(step_until_done, (first, jnp.array(False)), (keys, due))
    return last[0][0], history
