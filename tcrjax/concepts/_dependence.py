"""The score that `penalty` adds to a loss: MMD² between whitened classes."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from tcrjax.core import Concepts, Sample, in_turn, safe_divide, safe_sqrt, shares, standardise
from tcrjax.numerics import grouped_mmd, inverse_root, partialled

from ._score import PairwiseScore

RIDGE = 0.05  # added to the correlation matrix, so that whitening does not magnify its noise
QUANTILES = 4  # the classes that a continuous concept is cut into
DEAD = 1e-30  # a column that varies by less would overflow its gradient


class Dependence(PairwiseScore):
    """Any dependence on a concept, as `tcr.penalty` measures it. A negative estimate scores 0.

    It is the unbiased MMD² with the kernel of `MMD`, averaged over pairs of classes, on whitened
    features. So a leak counts however small its columns are, and a rare class counts as much as a
    common one. A continuous concept is cut into quartiles.

    Args:
        max_rows: the most rows accepted, since time grows with their square.

    >>> labels = {"concept": concept, "noise": np.arange(200) % 2}
    >>> scores = tcr.describe(features * [1e-6, 1, 1, 1], labels, tcr.Dependence()).scores
    >>> bool(scores[0] > 0.5), bool(scores[1] < 0.05)
    (True, True)
    """

    masks: ClassVar[bool] = True

    def measure_one(self, one: Sample) -> Float[Array, ""]:
        return jax.nn.relu(dependence(one, None)[0])


def dependence(sample: Sample, given: Concepts | None) -> Float[Array, "k"]:
    """For each concept of a clean sample, an estimate whose mean is 0 if nothing depends on it."""
    known, weights = sample.concepts.known, sample.weights
    each = [sample.concepts.select([index]) for index in range(len(sample.layout))]
    if known is not None:
        # Not `map_concepts`, whose loop would hoist the kernel and hold all of it.
        alone = [
            Sample(
                sample.features, Concepts(own.columns, None, own.layout), jnp.where(has, weights, 0)
            )
            for own, has in zip(each, known.T, strict=True)
        ]
        return jnp.concatenate([dependence(own, given) for own in alone])

    usable = Sample(sample.features, sample.concepts, jnp.where(weights.any(), weights, 1))
    if given is None:
        rows, tasks = usable.centred_features(), jnp.ones_like(weights)[:, None]
    else:  # the task's own direction would otherwise set the scale
        rows, tasks = partialled(usable, given).features, given.one_hot()
    rows, groups = _whitened(rows, usable.weights), tasks.argmax(axis=1)
    spread = safe_sqrt(shares(usable.weights) @ (rows**2).sum(axis=1))

    quantiles = jax.vmap(_quantiles, (1, None, None), 1)
    parts = [
        own.one_hot()[:, None] if own.layout[0].classes else quantiles(own.columns, groups, weights)
        for own in each
    ]
    most = max(own.shape[2] for own in parts)
    classes = jnp.hstack(
        [jnp.pad(own, ((0, 0), (0, 0), (0, most - own.shape[2]))) for own in parts]
    )
    members = classes * weights[:, None, None]
    gaps, measured = grouped_mmd(safe_divide(rows, spread), members, groups, tasks.shape[1])
    sizes = jnp.where(measured, (weights @ tasks)[:, None], 0)
    owners = np.repeat(np.arange(len(parts)), [own.shape[1] for own in parts])
    total, size = (
        jax.ops.segment_sum(own.sum(0), owners, len(parts)) for own in (sizes * gaps, sizes)
    )
    # Chance moves MMD² by about 1 / spread, so this gives one weight a like effect at any width.
    return spread * safe_divide(total, size)


def _whitened(rows: Float[Array, "n d"], weights: Float[Array, "n"]) -> Float[Array, "n e"]:
    """Centred rows, standardised and then decorrelated. Only their distances are meaningful."""
    peaks = jax.lax.stop_gradient(jnp.abs(rows).max(axis=0, keepdims=True))
    rows = standardise(safe_divide(rows, jnp.where(peaks < DEAD, 0, peaks)), weights)[0]
    if rows.shape[1] > len(rows):  # the rows and their gradient lie in these few directions
        span = in_turn(lambda matrix: jnp.linalg.qr(matrix)[0])
        rows = rows @ span(jax.lax.stop_gradient(rows.T))
    identity = jnp.eye(rows.shape[1], dtype=rows.dtype)
    matrix = (rows * shares(weights)[:, None]).T @ rows + RIDGE * identity
    root = inverse_root(jax.lax.stop_gradient(matrix))
    # One Newton step from the answer changes nothing, but carries its derivative.
    return rows @ (root @ (3 * identity - root.T @ matrix @ root) / 2)


def _quantiles(
    values: Float[Array, "n"], groups: Int[Array, "n"], weights: Float[Array, "n"]
) -> Float[Array, "n k"]:
    """Each row's quantile within its group, as 0/1 columns. Equal values share one."""
    ranks = jnp.searchsorted(jnp.sort(values), values).astype(groups.dtype)
    keys = groups * len(values) + ranks
    order = jnp.argsort(keys)
    below = jnp.pad(jnp.cumsum(weights[order]), (1, 0))
    limits = jnp.stack([groups * len(values), keys, keys + 1, (groups + 1) * len(values)])
    start, low, high, end = below[jnp.searchsorted(keys[order], limits)]
    place = jnp.floor(QUANTILES * safe_divide((low + high) / 2 - start, end - start))
    return jax.nn.one_hot(place.astype(int), QUANTILES, dtype=weights.dtype) + 0 * values[:, None]
