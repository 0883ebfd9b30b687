"""The ReLU network that attacks a concept, with an output layer for each task class."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from tcrjax.core import promptly_compiled
from tcrjax.numerics import Layer, log_losses, relu_network, training_step

WIDTH = 128
ROUNDS, STEPS, BATCH = 6, 100, 128  # the steps are those of a round, on few rows
LEARNING_RATE, WEIGHT_DECAY = 4e-3, 1.0


def row_losses(
    outputs: Float[Array, "n m"], targets: Float[Array, "n m"], continuous: bool
) -> Float[Array, "n"]:
    if continuous:
        return ((outputs - targets) ** 2).sum(axis=1)
    return log_losses(outputs.T, targets.T)


@promptly_compiled
def network_scores(
    start: list[Layer],
    features: Float[Array, "n d"],
    targets: Float[Array, "n m"],
    task: Int[Array, "n"],
    continuous: bool,
    batches: Int[Array, "rounds steps size"],
    scored: int,
) -> Float[Array, "rounds scored m"]:
    """The first rows' outputs after each round. The batches were drawn by the rows' weights."""

    def run(network: list[Layer], rows: Array | slice) -> Float[Array, "b m"]:
        found = relu_network(network, features[rows])
        found = found.reshape(len(found), -1, targets.shape[1])
        # All classes share the first output layer, and each adds its own.
        layer = jnp.arange(found.shape[1], dtype=task.dtype)[None, :, None]
        used = (layer == 0) | (layer == task[rows][:, None, None] + 1)
        return jnp.where(used, found, 0).sum(axis=1)

    def loss(network: list[Layer], rows: Array) -> Float[Array, ""]:
        return row_losses(run(network, rows), targets[rows], continuous).mean()

    def one_round(carry: tuple, steps: Array) -> tuple[tuple, Array]:
        carry, _ = jax.lax.scan(training_step(loss, optimizer), carry, steps)
        return carry, run(carry[0], slice(scored))

    rate = optax.cosine_decay_schedule(LEARNING_RATE, batches.shape[0] * batches.shape[1])
    optimizer = optax.adamw(rate, weight_decay=WEIGHT_DECAY)
    return jax.lax.scan(one_round, (start, optimizer.init(start), None), batches)[1]  # type: ignore[arg-type]
