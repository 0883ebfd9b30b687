"""Leakage to probes that are stronger than the one used for selection."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from tcrjax.attackers import WIDTH, row_losses
from tcrjax.core import (
    as_setting,
    cast_like,
    check_count,
    lightly_compiled,
    promptly_compiled,
    require_key,
)
from tcrjax.datasets import Splits, as_splits
from tcrjax.frames import takes_frames
from tcrjax.numerics import Layer, random_layers, relu_network, training_step

from ._probes import (
    Labelled,
    Tally,
    class_balanced,
    explained_share,
    labelled_splits,
    logistic_probe,
    some_rows,
    standardised,
    standardised_targets,
)

BATCH = 256


@takes_frames
def conditional_leakage(
    features: Any, concept: Any, *, task: Any, split: Any, weights: Any = None
) -> Float[Array, ""]:
    """Test leakage to linear probes that are told each row's true task class.

    Within each task class a class-balanced logistic probe is fitted on train rows, with its
    penalty chosen by balanced accuracy on validation rows. With several concepts, the largest.

    >>> bool(tcr.evaluation.conditional_leakage(features, concept, task=task, split=split) > 0.5)
    True
    """
    if task is None:
        raise ValueError("`conditional_leakage` needs the task to condition on. Pass `task=`.")
    splits = as_splits(features, concept, task, split, weights)
    if any(concept.classes is None for concept in splits.train.layout):
        raise ValueError(
            "`concept` must be classes for conditional leakage. Bin continuous values."
        )
    return _conditional_leakage(splits.padded())


@lightly_compiled
def _conditional_leakage(splits: Splits) -> Float[Array, ""]:
    splits = jax.lax.stop_gradient(splits.clean())
    concept_count = len(splits.train.layout) - 1
    tasks = labelled_splits(splits, concept_count)

    def leakage(index: int) -> Float[Array, ""]:
        def within(task_class: Array) -> Tally:
            train, val, test = (
                some_rows(
                    part._replace(
                        weights=jnp.where(
                            task.classes == task_class, jnp.minimum(part.weights, task.weights), 0
                        )
                    )
                )
                for part, task in zip(labelled_splits(splits, index), tasks, strict=True)
            )
            parts = standardised([train, val, test])
            parts[0] = parts[0]._replace(weights=class_balanced(train))
            right, _ = logistic_probe(parts, lambda recalls: jnp.nanmean(recalls.rate))
            # A task class that training never saw has no probe, and its rows are left out.
            return jax.tree.map(
                lambda x: jnp.where(train.weights.sum() == 0, 0, x), test.recalls(right[2])
            )

        tallies = jax.lax.map(within, jnp.arange(tasks[0].class_count))
        return Tally(*(part.sum(axis=0) for part in tallies)).leakage()[0]

    return jnp.stack([leakage(index) for index in range(concept_count)]).max()


@takes_frames
def mlp_leakage(
    features: Any,
    concept: Any,
    *,
    split: Any,
    key: PRNGKeyArray,
    weights: Any = None,
    depths: Sequence[int] = (1,),
    learning_rates: Sequence[float] = (1e-3,),
    epochs: int = 60,
) -> Float[Array, ""]:
    """Test leakage to a ReLU network fitted on train rows. With several concepts, the largest.

    The network has hidden layers of width 128 and is trained with Adam on batches of 256. Its
    depth, learning rate and epoch are chosen by validation accuracy (R² if the concept is
    continuous). A low figure shows only that this probe failed, not that every probe would.

    >>> key = jax.random.key(0)
    >>> bool(tcr.evaluation.mlp_leakage(features, concept, split=split, key=key) > 0.5)
    True
    """
    if not len(depths) or not len(learning_rates):
        raise ValueError("`depths` and `learning_rates` must each hold at least one value.")
    return _mlp_leakage(
        as_splits(features, concept, None, split, weights),
        require_key(key, "mlp_leakage"),
        tuple(check_count(depth, "depths") for depth in depths),
        as_setting(learning_rates, "learning_rates", strict=True),
        check_count(epochs, "epochs"),
    )


@promptly_compiled
def _mlp_leakage(
    splits: Splits, key: PRNGKeyArray, depths: tuple[int, ...], rates: Array, epochs: int
) -> Float[Array, ""]:
    splits = jax.lax.stop_gradient(splits.clean())

    def leakage(index: int) -> Float[Array, ""]:
        continuous = splits.train.layout[index].classes is None
        parts = (standardised_targets if continuous else standardised)(
            labelled_splits(splits, index)
        )
        trials = [
            jax.lax.map(
                lambda rate, d=depth: _train_probe(parts, continuous, d, rate, epochs, key),
                jnp.asarray(rates),
            )
            for depth in depths
        ]
        merits, leakages = jnp.concatenate(trials).T
        return leakages[merits.argmax()]

    return jnp.stack([leakage(index) for index in range(len(splits.train.layout))]).max()


def _train_probe(
    parts: list[Labelled], continuous: bool, depth: int, rate: Array, epochs: int, key: PRNGKeyArray
) -> Float[Array, "2"]:
    """The validation merit of the best epoch, and that epoch's test leakage."""
    train, val, test = parts
    start_key, order_key = jax.random.split(key)
    count = len(train.weights)
    # Small sets take smaller batches, so that an epoch is always several updates.
    size = min(BATCH, max(count // 8, 1))

    def judge(network: list[Layer], part: Labelled) -> tuple[Array, Array]:
        outputs = relu_network(network, part.features)
        if continuous:
            return explained_share(part, outputs), jnp.maximum(explained_share(part, outputs), 0)
        recalls = part.recalls(part.right(outputs.T))
        return recalls.pooled().rate, recalls.leakage()[0]

    def loss(network: list[Layer], rows: Array) -> Float[Array, ""]:
        batch = train.take(rows)
        outputs = relu_network(network, batch.features)
        return batch.weights @ row_losses(outputs, batch.columns, continuous) / size

    def epoch(carry: tuple, key: PRNGKeyArray) -> tuple[tuple, Any]:
        batches = jax.random.permutation(key, count)[: count // size * size].reshape(-1, size)
        carry, _ = jax.lax.scan(training_step(loss, optimizer), carry, batches)
        return carry, (judge(carry[0], val)[0], judge(carry[0], test)[1])

    widths = train.features.shape[1], *[WIDTH] * depth, train.columns.shape[1]
    start: Any = cast_like(random_layers(widths, start_key), train.features)
    optimizer = optax.adam(rate.astype(train.features.dtype))
    carry = start, optimizer.init(start), None
    _, (merits, leakages) = jax.lax.scan(epoch, carry, jax.random.split(order_key, epochs))
    # Of equal epochs the last is kept, as it is without validation rows, where merits are NaN.
    best = epochs - 1 - merits[::-1].argmax()
    return jnp.stack([merits[best], leakages[best]])
