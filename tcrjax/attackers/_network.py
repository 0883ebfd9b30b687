"""The ReLU network that attacks a concept."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from tcrjax.core import cast_like
from tcrjax.numerics import Layer, log_losses, random_layers, relu_network

from ._probes import Labelled

T = TypeVar("T")

WIDTH = 128
ROUNDS, STEPS, BATCH = 6, 100, 128  # the steps are those of a round, on few rows
LEARNING_RATE, WEIGHT_DECAY = 4e-3, 1.0

# From features, and the task class of each row if the network has heads, to its outputs.
Network = Callable[[Float[Array, "n d"], Int[Array, "n"] | None], Float[Array, "n m"]]


def new_network(rows: Labelled, key: PRNGKeyArray, depth: int) -> list[Layer]:
    widths = rows.features.shape[1], *[WIDTH] * depth, rows.columns.shape[1]
    return cast_like(random_layers(widths, key), rows.features)


def train_network(
    start: list[Layer],
    rows: Labelled,
    continuous: bool,
    optimizer: optax.GradientTransformation,
    rounds: Array,
    batches: Callable[[Array], Int[Array, "steps size"]],
    observe: Callable[[Network], T],
    task: Int[Array, "n"] | None = None,
) -> T:
    """What `observe` finds after each of `rounds`, from which `batches` makes its row numbers."""

    def run(network: list[Layer], features: Array, task: Array | None) -> Array:
        found, outputs = relu_network(network, features), rows.columns.shape[1]
        found = found.reshape(len(found), found.shape[1] // outputs, outputs)
        if task is None:
            return found[:, 0]
        head = jnp.arange(found.shape[1], dtype=task.dtype)[None, :, None]
        return jnp.where((head == 0) | (head == task[:, None, None] + 1), found, 0).sum(axis=1)

    def loss(network: list[Layer], chosen: Array) -> Float[Array, ""]:
        batch = rows.take(chosen)
        found = run(network, batch.features, None if task is None else task[chosen])
        if continuous:
            return batch.weights @ ((found - batch.columns) ** 2).sum(axis=1) / len(found)
        return batch.weights @ log_losses(found.T, batch.columns.T) / len(found)

    def update(state: tuple[Any, Any], chosen: Array) -> tuple[tuple[Any, Any], None]:
        updates, moments = optimizer.update(jax.grad(loss)(state[0], chosen), state[1], state[0])
        return (optax.apply_updates(state[0], updates), moments), None

    def play(state: tuple[Any, Any], plan: Array) -> tuple[tuple[Any, Any], T]:
        state, _ = jax.lax.scan(update, state, batches(plan))
        return state, observe(lambda features, task: run(state[0], features, task))

    return jax.lax.scan(play, (start, optimizer.init(start)), rounds)[1]  # type: ignore[arg-type]


def network_scores(
    start: list[Layer],
    rows: Labelled,
    continuous: bool,
    task: Int[Array, "n"],
    batches: Int[Array, "rounds steps size"],
    scored: int,
) -> Float[Array, "rounds scored m"]:
    """The first rows' outputs after each round. The batches were drawn by the rows' weights."""
    rate = optax.cosine_decay_schedule(LEARNING_RATE, batches.shape[0] * batches.shape[1])
    return train_network(
        start,
        rows,
        continuous,
        optax.adamw(rate, weight_decay=WEIGHT_DECAY),
        batches,
        lambda drawn: drawn,
        lambda network: network(rows.features[:scored], task[:scored]),
        task,
    )
