"""The linear and network attackers in a form that can be traced, for `jit`, `vmap` and sweeps."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from tcrjax.attackers import (
    SCHEDULE,
    Labelled,
    Tally,
    Z,
    labelled,
    network_scores,
    new_network,
    some_rows,
    tally,
)
from tcrjax.core import (
    Sample,
    as_features,
    centre,
    closely_padded,
    compiled,
    gram_rows,
    require_key,
    safe_divide,
    standardise,
)
from tcrjax.datasets import labelled_sample
from tcrjax.frames import takes_frames
from tcrjax.numerics import fit_logistic, logits, ridge_regression, row_drawer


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


@takes_frames
def fresh_leakage(
    features: Any, concept: Any, *, task: Any = None, key: PRNGKeyArray, weights: Any = None
) -> FreshLeakage:
    """What a linear probe and a network learn from rows that did not fit the eraser.

    It can be traced, unlike `tcr.scorecard`, but is weaker and gives no verdict. The rows are
    halved, with the tokens of a sequence together. Class-balanced attackers are fitted on each half
    and scored on the other, within task classes. For a continuous concept the leakage is R². With
    several concepts, each figure is the largest.

    >>> key = jax.random.key(0)
    >>> bool(tcr.evaluation.fresh_leakage(features, concept, task=task, key=key).linear > 0.5)
    True
    """
    features = as_features(features)
    sample = labelled_sample(features, concept, task, weights)
    tokens = len(sample.weights) // len(features)
    if len(sample.weights) >= SCHEDULE[2]:  # or padding would change the batches
        sample = closely_padded(sample, tokens)
    return attack(sample, task is not None, tokens, require_key(key, "fresh_leakage"))


@compiled
def attack(sample: Sample, has_task: bool, tokens: int, key: PRNGKeyArray) -> FreshLeakage:
    """Each run of `tokens` rows is one sequence."""
    sample = jax.lax.stop_gradient(sample.clean())
    count = len(sample.layout) - has_task
    one_class = Labelled(sample.features, jnp.zeros_like(sample.weights)[:, None], sample.weights)
    task = labelled(sample, count) if has_task else one_class
    shape = task.class_count if has_task else 1, tokens
    found = [
        _attack_concept(labelled(sample, i), sample.layout[i].classes is None, task, *shape, key)
        for i in range(count)
    ]
    broken = 0 * (sample.features.sum() + sample.concepts.columns.sum() + sample.weights.sum())
    return FreshLeakage(*(jnp.nanmax(jnp.stack(found), axis=0) + broken))


def linear_scores(
    known: Labelled,
    features: Float[Array, "n d"],
    C: ArrayLike,
    continuous: bool = False,
    rescale: bool = True,
) -> tuple[Float[Array, "n m"], Any]:
    """The logits or centred predictions of a probe of `known`; and if it converged."""
    inputs, mean, factor = standardise(known.features, known.weights)
    if not rescale:
        inputs, factor = centre(known.features, known.weights)[0], jnp.ones_like(factor)
    features = (features - mean[None]) * factor[None]
    if continuous:
        rows, targets = (gram_rows(part, known.weights) for part in (inputs, known.columns))
        return features @ ridge_regression(rows, targets, 1 / (C * known.weights.sum())), True
    probe, converged = fit_logistic(inputs, known.columns, known.weights, C)
    return logits(probe, features).T, converged


def _attack_concept(
    rows: Labelled, continuous: bool, task: Labelled, tasks: int, tokens: int, key: PRNGKeyArray
) -> Float[Array, "3"]:
    halves_key, start_key, batches_key = jax.random.split(key, 3)
    classes = 1 if continuous else rows.class_count
    cells = task.classes * classes + (0 if continuous else rows.classes)
    weights = jnp.minimum(rows.weights, task.weights)
    half = _halves(jnp.where(weights == 0, tasks * classes, cells)[::tokens], halves_key)
    half = jnp.repeat(half, tokens)

    def beyond_task(columns: Array, weights: Array) -> Array:
        sums = jax.ops.segment_sum(columns * weights[:, None], task.classes, tasks)
        totals = jax.ops.segment_sum(weights, task.classes, tasks)
        return columns - safe_divide(sums, totals[:, None])[task.classes]

    if continuous:
        rows = rows._replace(columns=standardise(beyond_task(rows.columns, weights), weights)[0])
    C = 1 / rows.features.shape[1] if continuous else 1.0

    def scores(side: Array) -> Float[Array, "3 n m"]:
        own = jnp.where(half == side, 0, weights)
        totals = jax.ops.segment_sum(own, cells, tasks * classes).reshape(tasks, classes)
        inverse = safe_divide(1, totals)
        varies = (totals > 0).sum(axis=1, keepdims=True) > (not continuous)
        each = jnp.where(varies, safe_divide(inverse, inverse.sum(axis=1, keepdims=True)), 0)
        # Where nothing can be learnt the weights must still be usable; no class is scored then.
        balanced = jnp.where(each.any(), own * classes * each.ravel()[cells], weights)
        _, mean, factor = standardise(rows.features, balanced)
        inputs = beyond_task((rows.features - mean[None]) * factor[None], balanced)
        inputs = inputs * standardise(inputs, balanced)[2][None]
        known = Labelled(inputs, rows.columns, balanced)

        def add_class(found: Array, index: Array) -> tuple[Array, None]:
            inside = task.classes == index
            part = some_rows(known._replace(weights=jnp.where(inside, balanced, 0)))
            alone, _ = linear_scores(part, inputs, C, continuous)
            return jnp.where(inside[:, None] & (part.weights > 0).any(), alone, found), None

        shared = within = linear_scores(known, inputs, C, continuous)[0]
        if tasks > 1:
            within, _ = jax.lax.scan(add_class, shared, jnp.arange(tasks))
        keys = jax.random.split(batches_key, SCHEDULE[0] * SCHEDULE[1])
        batches = jax.vmap(row_drawer(balanced, SCHEDULE[2]))(keys).reshape(*SCHEDULE[:2], -1)
        start = new_network(known, start_key, heads=tasks)
        network = network_scores(start, known, continuous, task.classes, batches)[-1]
        return jnp.stack([shared, within, network])

    first, second = jax.lax.map(scores, jnp.arange(2, dtype=half.dtype))
    found = jnp.where(half[None, :, None] == 0, first, second)
    if continuous:
        errors = ((rows.columns[None] - found) ** 2).sum(axis=2) @ weights
        leakages = jnp.maximum(1 - errors / (weights @ (rows.columns**2).sum(axis=1)), 0)
        return jnp.stack([leakages[:2].max(), leakages.max(), 0 * leakages[0]])

    totals = jax.ops.segment_sum(weights, cells, tasks * classes).reshape(tasks, classes)
    present = (totals > 0).sum(axis=1).astype(totals.dtype)
    share = jnp.where(present > 1, totals.sum(axis=1), 0)
    share = share / share.sum()

    def leakage(scores: Float[Array, "n m"]) -> Float[Array, ""]:
        counts = tally(rows.right(scores.T), cells, tasks * classes, weights)
        counts = Tally(*(part.reshape(tasks, classes) for part in counts))
        return share @ jnp.where(present > 1, jax.vmap(Tally.leakage)(counts)[0], 0)

    leakages = jax.vmap(leakage)(found)
    variance = safe_divide(safe_divide(1, totals).sum(axis=1), present**2 * (present - 1))
    return jnp.stack([leakages[:2].max(), leakages.max(), Z * jnp.sqrt(share**2 @ variance)])


def _halves(groups: Int[Array, "n"], key: PRNGKeyArray) -> Int[Array, "n"]:
    """0 or 1 for each row, at random, and as evenly as can be within each group."""
    order = jnp.lexsort((jax.random.uniform(key, groups.shape), groups))
    return jnp.zeros_like(groups).at[order].set(jnp.arange(len(groups), dtype=groups.dtype) % 2)
