"""A linear probe that can be traced."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from tcrjax.attackers import Labelled
from tcrjax.core import centre, gram_rows, standardise
from tcrjax.numerics import fit_logistic, logits, ridge_regression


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
