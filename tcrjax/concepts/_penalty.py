"""The term that keeps a concept out of a layer while it trains."""

import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float

from tcrjax.core import Sample, check_aligned, compiled
from tcrjax.numerics import separate

from ._arguments import scored_sample
from ._dependence import Dependence, dependence
from ._score import JointScore


def penalty(
    hidden: Any,
    concept: Any,
    *,
    given: Any = None,
    weights: Any = None,
    axis_name: Hashable | None = None,
) -> Float[Array, ""]:
    """How much a batch of `hidden` depends on the concept: a scalar to add to any training loss.

    It is the `Dependence` score, summed over concepts. Its mean is 0 if `hidden` is independent of
    them, so one batch's may be negative. Scaling or shifting a column does not change it, and 1 is
    a good first weight. A class with fewer than two rows in the batch is left out.

    Args:
        hidden: a layer's output, of shape (..., d) and any float type. Each token is a row.
        concept: one concept or several, as for `describe`. Under `jit`, pass booleans, floats or
            `tcr.labels`, whose `ignore` marks the rows that have no label.
        given: the task's classes. Only what `hidden` says beyond them is then penalised. Without
            it, a concept that goes with the task can be removed only by removing the task.
        weights: one per row. 2 counts a row twice, and 0 masks it. Classes need no balancing.
        axis_name: the mapped axis over which the batch is split. Every device then has the whole
            batch's penalty, which behaves under `grad` as a `pmean` does.

    >>> leaky = tcr.penalty(features, concept, given=task)
    >>> clean = tcr.penalty(features[:, 1:], concept, given=task)
    >>> bool(leaky > 0.5), bool(abs(clean) < 0.1)
    (True, True)
    """
    sample, score = as_batch(hidden, concept, given, weights, Dependence())
    return _penalty(sample, score.given, axis_name)


def as_batch(
    hidden: Any, concept: Any, given: Any, weights: Any, score: JointScore, **how: Any
) -> tuple[Sample, JointScore]:
    """`scored_sample`, for the arguments of a training step."""
    check_aligned(hidden=hidden, concept=concept, given=given, weights=weights)
    return scored_sample(hidden, concept, weights, score, given, "hidden", name="concept", **how)


@compiled
def _penalty(sample: Sample, given: str | None, axis_name: Hashable | None) -> Float[Array, ""]:
    return summed_dependence(on_every_device(sample, axis_name).clean(), given)


def summed_dependence(sample: Sample, given: str | None) -> Float[Array, ""]:
    if given is None:
        return dependence(sample, None).sum()
    others, task = separate(sample, sample.layout.names.index(given))
    if task.layout[0].classes is None:
        raise ValueError(
            "The penalty is taken within each class of `given`, but that is continuous. Bin it, or "
            "encode class numbers with `tcr.labels(values, num_classes=K)`."
        )
    return dependence(others, task).sum()


def on_every_device(batch: Any, axis_name: Hashable | None) -> Any:
    """The global batch of a tree of rows."""

    def gathered(rows: Array) -> Array:
        if axis_name is None:
            sharding = jax.typeof(rows).sharding
            if any(sharding.spec):  # on a mesh with explicit axes, nothing is gathered unless asked
                return jax.sharding.reshard(rows, sharding.update(spec=PartitionSpec()))
            return rows
        # `all_gather` would leave it marked as varying between devices.
        shape = jax.lax.axis_size(axis_name), *rows.shape
        shards = jnp.zeros(shape, rows.dtype).at[jax.lax.axis_index(axis_name)].set(rows)
        whole = jax.lax.psum(shards, axis_name).astype(rows.dtype)
        return whole.reshape(math.prod(shape[:2]), *shape[2:])

    return jax.tree.map(gathered, batch)
