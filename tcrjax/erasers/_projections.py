"""What INLP, RLACE and LEOPARD share: a linear probe, and the projection that they return."""

import jax.numpy as jnp
from jax.scipy.special import entr
from jaxtyping import Array, ArrayLike, Float

from tcrjax.core import Sample, column_means, gram_rows, safe_divide
from tcrjax.editing import Projection
from tcrjax.numerics import (
    above_rounding,
    fit_logistic,
    log_losses,
    logits,
    ridge_regression,
    surviving_columns,
)

Probe = Float[Array, "m d+1"]  # a row per output, with the intercept last


def fit_probe(one: Sample, C: ArrayLike) -> Probe:
    """Logistic regression for one concept's classes, or ridge regression for its values.

    The features should be about centred and of order 1.
    """
    features, columns = one.features, one.concepts.columns
    if one.layout[0].classes is not None:
        return fit_logistic(features, columns, one.weights, C)[0]
    mean = column_means(features, one.weights)
    rows, targets = gram_rows(features, one.weights), gram_rows(columns, one.weights)
    encoded = above_rounding(((rows.T @ targets) ** 2).sum(axis=0), (targets**2).sum(axis=0))
    slopes = ridge_regression(
        rows, jnp.where(encoded[None], targets, 0), 1 / (C * one.weights.sum())
    ).T
    return jnp.column_stack([slopes, column_means(columns, one.weights) - slopes @ mean])


def probe_loss(probe: Probe, one: Sample) -> Float[Array, ""]:
    """The mean log-loss, or squared error, on one concept's rows."""
    outputs, targets = logits(probe, one.features), one.concepts.columns.T
    share = safe_divide(one.weights, one.weights.sum())  # a batch may hold no label at all
    if one.layout[0].classes is None:
        return share @ ((outputs - targets) ** 2).sum(axis=0)
    return share @ log_losses(outputs, targets)


def probe_score(probe: Probe, one: Sample) -> Float[Array, ""]:
    """The share of the best constant's loss that the probe saves. Imbalance does not inflate it."""
    if one.layout[0].classes is None:
        constant = (gram_rows(one.concepts.columns, one.weights) ** 2).sum()
    else:
        constant = entr(jnp.clip(column_means(one.concepts.one_hot(), one.weights), 0, 1)).sum()
    return safe_divide(constant - probe_loss(probe, one), constant)


def project_out(basis: Float[Array, "d r"]) -> Projection:
    """`x - x B Bᵀ`, for columns that are orthonormal or zero."""
    ones = jnp.ones(len(basis), basis.dtype)
    survives = surviving_columns(basis, basis.T, ones).astype(basis.dtype)
    return Projection(0 * ones, basis, basis.T, survives)
