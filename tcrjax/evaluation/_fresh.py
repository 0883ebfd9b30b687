"""Leakage within task classes, to attackers that never saw the eraser's rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from tcrjax.editing import MLP
from tcrjax.numerics import (
    Sample,
    compiled,
    descend,
    fit_logistic,
    gram_rows,
    logits,
    require_key,
    row_drawer,
    safe_divide,
    solve_psd,
)

from ._counts import Tally, Z
from ._probes import (
    Labelled,
    class_balanced,
    labelled,
    network_loss,
    probe_network,
    some_rows,
    standardised,
    standardised_targets,
)
from ._splits import labelled_sample

STEPS, BATCH, LEARNING_RATE = 600, 128, 1e-3


class FreshLeakage(NamedTuple):
    """The result of `fresh_leakage`, as fractions with 0 for chance.

    Attributes:
        linear: to a logistic probe.
        nonlinear: to the better of that and a ReLU network.
        chance: what a probe that only guesses stays under, 97.5% of the time, on this many rows.

    >>> tcr.evaluation.fresh_leakage(features, concept, task=task, key=jax.random.key(0))._fields
    ('linear', 'nonlinear', 'chance')
    """

    linear: Float[Array, ""]
    nonlinear: Float[Array, ""]
    chance: Float[Array, ""]


def fresh_leakage(
    features: Any, concept: Any, *, task: Any = None, key: PRNGKeyArray, weights: Any = None
) -> FreshLeakage:
    """What new attackers learn of the concept from rows that did not fit the eraser.

    The rows are split in half. Within each task class, class-balanced probes are fitted on each
    half and scored on the other, and their leakage is averaged by class size. For a continuous
    concept it is R². With several concepts, each figure is the largest.

    >>> key = jax.random.key(0)
    >>> bool(tcr.evaluation.fresh_leakage(features, concept, task=task, key=key).linear > 0.5)
    True
    """
    sample = labelled_sample(features, concept, task, weights)
    return attack(sample, task is not None, require_key(key, "fresh_leakage"))


@compiled
def attack(sample: Sample, has_task: bool, key: PRNGKeyArray) -> FreshLeakage:
    sample = jax.lax.stop_gradient(sample.clean())
    count = len(sample.layout) - has_task
    one_class = Labelled(sample.features, jnp.zeros_like(sample.weights)[:, None], sample.weights)
    task = labelled(sample, count) if has_task else one_class
    found = [
        _attack_concept(
            labelled(sample, index),
            sample.layout[index].classes is None,
            task,
            task.class_count if has_task else 1,
            key,
        )
        for index in range(count)
    ]
    broken = 0 * (sample.features.sum() + sample.concepts.columns.sum() + sample.weights.sum())
    return FreshLeakage(*(jnp.nanmax(jnp.stack(found), axis=0) + broken))


def _attack_concept(
    rows: Labelled, continuous: bool, task: Labelled, task_count: int, key: PRNGKeyArray
) -> Float[Array, "3"]:
    halves_key, probe_key = jax.random.split(key)
    groups = task.classes if continuous else task.classes * rows.class_count + rows.classes
    weights = jnp.minimum(rows.weights, task.weights)
    # A group of one row cannot be both learned from and tested on.
    sizes = jnp.zeros(task_count * rows.class_count, int).at[groups].add((weights > 0).astype(int))
    weights = jnp.where(sizes[groups] < 2, 0, weights)
    half = _halves(jnp.where(weights == 0, len(sizes), groups), halves_key)

    def fold(index: Array) -> tuple[Tally, Tally]:
        own = jnp.where(task.classes == index // 2, weights, 0)
        train, test = (
            some_rows(rows._replace(weights=jnp.where(side, own, 0)), len(own) // 2 + 1)
            for side in (half == index % 2, half != index % 2)
        )
        probes = (_regressions if continuous else _classifiers)(train, test, probe_key)
        return jax.tree.map(lambda x: jnp.where(own.sum() == 0, 0, x), probes)

    tallies = jax.lax.map(fold, jnp.arange(2 * task_count))
    tallies = jax.tree.map(lambda x: x.reshape(task_count, 2, -1).sum(axis=1), tallies)
    if continuous:
        linear, network = (jnp.maximum(tally.pooled().rate, 0) for tally in tallies)
        return jnp.stack([linear, jnp.maximum(linear, network), 0 * linear])

    totals = tallies[0].total
    present = (totals > 0).sum(axis=1).astype(totals.dtype)
    share = jnp.where(present > 1, totals.sum(axis=1), 0)
    share = share / share.sum()
    linear, network = (
        share @ jnp.where(present > 1, jax.vmap(Tally.leakage)(tally)[0], 0) for tally in tallies
    )
    variance = safe_divide(safe_divide(1, totals).sum(axis=1), present**2 * (present - 1))
    return jnp.stack([linear, jnp.maximum(linear, network), Z * jnp.sqrt(share**2 @ variance)])


def _halves(groups: Int[Array, "n"], key: PRNGKeyArray) -> Int[Array, "n"]:
    """0 or 1 for each row, at random, and as evenly as can be within each group."""
    order = jnp.lexsort((jax.random.uniform(key, groups.shape), groups))
    return jnp.zeros_like(groups).at[order].set(jnp.arange(len(groups), dtype=groups.dtype) % 2)


def _classifiers(train: Labelled, test: Labelled, key: PRNGKeyArray) -> tuple[Tally, Tally]:
    """The recalls of the logistic probe and of the network."""
    train, test = standardised([train, test])
    train = train._replace(weights=class_balanced(train))
    probe, _ = fit_logistic(train.features, train.columns, train.weights, 1.0)
    scores = logits(probe, test.features), _network(train, False, key)(test.features).T
    linear, network = (test.recalls(test.right(own)) for own in scores)
    return linear, network


def _regressions(train: Labelled, test: Labelled, key: PRNGKeyArray) -> tuple[Tally, Tally]:
    """The variation that a ridge probe and the network explain, beside all of it."""
    train, test = standardised_targets([train, test])
    rows, targets = (gram_rows(x, train.weights) for x in (train.features, train.columns))
    width = rows.shape[1]
    ridge = jnp.eye(width, dtype=rows.dtype) * width / train.weights.sum()
    fitted = test.features @ solve_psd(rows.T @ rows + ridge, rows.T @ targets)
    total = test.weights @ test.columns**2
    linear, network = (
        Tally(total - test.weights @ (test.columns - guess) ** 2, total)
        for guess in (fitted, _network(train, True, key)(test.features))
    )
    return linear, network


def _network(train: Labelled, continuous: bool, key: PRNGKeyArray) -> Callable[[Array], Array]:
    start_key, steps_key = jax.random.split(key)
    draw = row_drawer(train.weights, BATCH)
    unweighted = train._replace(weights=jnp.ones_like(train.weights))

    def loss(network: MLP, key: PRNGKeyArray) -> Array:
        return network_loss(network, unweighted.take(draw(key)), continuous)

    start = probe_network(train, 1, start_key)
    return descend(loss, start, optax.adam(LEARNING_RATE), STEPS, steps_key)[0].apply
