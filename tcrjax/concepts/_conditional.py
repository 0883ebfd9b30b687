"""Measure concepts by what features say of them beyond a given label."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tcrjax.core import Concepts, Layout, Sample, safe_divide, shares
from tcrjax.numerics import GIVEN, beyond, partialled, pools_by_default, separate

from ._dependence import Dependence, dependence
from ._mse import MSE
from ._score import JointScore, Measurement

# The scores and the interactions of a sample, by a score and from a state for each.
Measure = Callable[[JointScore, Sample, Any], tuple[Measurement, Measurement]]
EXPLAINED = MSE(normalize=False)  # which adds up over classes


def measure_given(
    measure: Measure, sample: Sample, score: JointScore, state: Any
) -> tuple[Measurement, Measurement, Layout]:
    """Conditional scores and interactions, and the concepts that they are of.

    A given label that is itself a concept is scored plainly, and shares nothing with the others.
    """
    index = sample.layout.names.index(score.given)
    others, given = separate(sample, index)
    others_state, own_state = state[0] or (None, None)
    start = others_state, state[1]
    if isinstance(score, MSE):
        if pools_by_default(given.layout[0], len(sample.weights)):
            scores, pairs = measure(EXPLAINED, partialled(others, given), start)
        else:
            scores, pairs = _within_classes(partial(measure, EXPLAINED), others, given, start)
        scores = score.rescaled(scores)
    elif score.linear:
        scores, pairs = measure(score, beyond(others, given), start)
    else:
        scores, pairs = _within_classes(partial(measure, score), others, given, start)
    if isinstance(score, Dependence):  # whose classes share one whitening
        scores = dataclasses.replace(scores, scores=jax.nn.relu(dependence(others, given)))
    if score.given == GIVEN:
        return dataclasses.replace(scores, state=(scores.state, None)), pairs, others.layout

    own, _ = measure(score, sample.with_concepts(given), (own_state, None))
    signatures = None
    if scores.signatures is not None and own.signatures is not None:
        both = scores.signatures, own.signatures
        longest = max(part.shape[1] for part in both)
        rest, row = (jnp.pad(part, ((0, 0), (0, longest - part.shape[1]))) for part in both)
        signatures = jnp.insert(rest, index, row[0], axis=0)
    joined = Measurement(
        jnp.insert(scores.scores, index, own.scores[0]),
        signatures,
        scores.converged & own.converged,
        (scores.state, own.state),
        rounding_error=jnp.maximum(scores.rounding_error, own.rounding_error),
        chance=jax.tree.map(lambda a, b: jnp.insert(a, index, b[0]), scores.chance, own.chance),
    )
    places = np.delete(np.arange(len(sample.layout)), index)
    table = jnp.diag(jnp.zeros_like(joined.scores)).at[np.ix_(places, places)].set(pairs.scores)
    return joined, Measurement(table, None, pairs.converged, pairs.state), sample.layout


def _within_classes(
    measure: Callable[..., Any], sample: Sample, given: Concepts, state: Any
) -> tuple[Measurement, Measurement]:
    """The means over the classes of `given`, each counting by its share of the rows."""

    def within(members_and_state: tuple[Array, Any]) -> Any:
        members, own_state = members_and_state
        weights = sample.weights * members
        known = sample.concepts.known
        counts = weights.sum() if known is None else weights @ known.astype(weights.dtype)
        if known is not None:
            # A concept with no label in this class is measured on zeros, and counts for nothing.
            known = known | (counts == 0)[None]
        concepts = Concepts(sample.concepts.columns, known, sample.layout)
        usable = jnp.where(weights.sum() == 0, sample.weights, weights)
        return measure(Sample(sample.features, concepts, usable), own_state), counts

    (scores, pairs), counts = jax.lax.map(within, (given.one_hot().T, state))
    counts = counts.reshape(len(counts), -1)
    share = safe_divide(counts, counts.sum(axis=0, keepdims=True))
    signatures = scores.signatures
    if signatures is not None:
        signatures = (share[..., None] * signatures).swapaxes(0, 1).reshape(len(sample.layout), -1)
    # A class counts toward an interaction by how much of both concepts it holds.
    held = jax.lax.stop_gradient(jnp.minimum(scores.scores[:, :, None], scores.scores[:, None]))
    held = held * shares(counts.sum(axis=1))[:, None, None]
    interactions = safe_divide((held * jnp.clip(pairs.scores, 0, 1)).sum(axis=0), held.sum(axis=0))
    means = (share * scores.scores).sum(axis=0)
    variance = chance = None
    if scores.variance is not None:
        variance = (share * scores.variance).sum(axis=0)
        # A class's share of the variance may round, but too few rows in all must give exactly 1.
        unexplained = (share * scores.variance * (1 - scores.chance)).sum(axis=0)
        chance = jax.lax.stop_gradient(1 - safe_divide(unexplained, variance)) * (variance > 0)
    how: Any = {
        "rounding_error": jnp.max(scores.rounding_error),
        "variance": variance,
        "chance": chance,
    }
    return (
        Measurement(means, signatures, jnp.all(scores.converged), scores.state, **how),
        Measurement(interactions, None, jnp.all(pairs.converged), pairs.state),
    )
