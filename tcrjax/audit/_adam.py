"""A least-squares probe trained by minibatch Adam, as PyTorch's defaults would train it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from tcrjax.core import safe_divide
from tcrjax.editing import linear

from ._procedure import Procedure

# From the map of the rows to the probe's inputs, the penalty and the step's number, to
# coefficients with the intercept in the last row.
Trainer = Callable[[Array, Array, Array], Float[Array, "d+1 q"]]


def schedule_size(rows: int, width: int, outputs: int, procedure: Procedure) -> int:
    """How many numbers `adam_trainer` keeps for its batches."""
    per_batch = min((width + 1) * (width + 1 + outputs), procedure.batch)
    return procedure.epochs * -(-rows // procedure.batch) * per_batch


def adam_trainer(
    features: Array, targets: Array, weights: Array, procedure: Procedure, key: PRNGKeyArray
) -> Trainer:
    """Shuffle the batches once, for every probe and every map of these rows to share."""
    (count, width), outputs = features.shape, targets.shape[1]
    size = min(procedure.batch, count)
    shuffle_key, start_key = jax.random.split(key)
    # The row past the end has weight 0, and fills a short last batch.
    table = jnp.column_stack([features, jnp.ones(count), targets, weights])
    table = jnp.pad(table, ((0, 1), (0, 0))).astype(jnp.float32)
    # A narrow batch is smaller as its second moments, and the gradient needs no more than those.
    summarised = (width + 1) * (width + 1 + outputs) < procedure.batch

    def factors(rows: Array) -> tuple[Float[Array, "d+1 size"], Float[Array, "size d+1+q"]]:
        batch, own = table[rows, :-1], table[rows, -1]
        return batch[:, : width + 1].T * safe_divide(2 / outputs * own, own.sum())[None], batch

    def batches(key: PRNGKeyArray) -> Array:
        order = jnp.pad(_permutation(key, count), (0, -count % size), constant_values=count)
        order = order.reshape(-1, size)
        return jax.vmap(lambda rows: jnp.matmul(*factors(rows)))(order) if summarised else order

    schedule = jax.lax.map(batches, jax.random.split(shuffle_key, procedure.epochs))
    schedule = schedule.reshape(-1, *schedule.shape[2:])
    optimizer = optax.adam(procedure.learning_rate.astype(jnp.float32))

    def train(mapping: Array, penalty: Array, step: Array) -> Float[Array, "d+1 q"]:
        # The intercept passes through the map, and decays like any other weight.
        mapping, decay = (
            jax.scipy.linalg.block_diag(matrix, 1.0).astype(jnp.float32)
            for matrix in (mapping, penalty)
        )
        ridge = procedure.ridge.astype(jnp.float32)
        isotropic = procedure.penalty == "euclidean" and not procedure.transports("penalty")

        # With `descend` and automatic gradients, a sweep on a CPU is over five times slower.
        def update(state: tuple[Any, Any], batch: Array) -> tuple[tuple[Any, Any], None]:
            probe, moments = state
            if summarised:
                inputs, wanted = jnp.split(batch, [width + 1], axis=1)
                pull = _fused(inputs, _fused(mapping, probe)) - wanted
                gradient = _fused(mapping.T, pull)
            else:
                weighted, rows = factors(batch)
                inputs, wanted = jnp.split(rows, [width + 1], axis=1)
                gradient = mapping.T @ (weighted @ (inputs @ (mapping @ probe) - wanted))
            gradient += ridge * (probe if isotropic else decay @ probe)
            change, moments = optimizer.update(gradient, moments)
            return (probe + change, moments), None

        layer = linear(width, outputs, key=jax.random.fold_in(start_key, step))
        start = jnp.vstack([layer.matrix, layer.bias]).astype(jnp.float32)
        (probe, _), _ = jax.lax.scan(update, (start, optimizer.init(start)), schedule)
        return probe.astype(features.dtype)

    return train


def _permutation(key: PRNGKeyArray, count: int) -> Int[Array, "n"]:
    """Indices ride in the low bits of random numbers: one plain sort is several times faster."""
    packed = jax.random.bits(key, (count,), jnp.uint64) << 32 | jnp.arange(count, dtype=jnp.uint64)
    return jnp.sort(packed).astype(jnp.uint32).astype(jnp.int32)


def _fused(left: Float[Array, "a b"], right: Float[Array, "b c"]) -> Float[Array, "a c"]:
    """A product of tiny matrices, which costs less inside a loop than as a call of its own."""
    return (left[:, :, None] * right[None]).sum(axis=1)
