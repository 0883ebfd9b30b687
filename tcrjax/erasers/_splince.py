"""SPLINCE: linear erasure that keeps the task's covariance (Holstege et al., 2025)."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from tcrjax.editing import Projection
from tcrjax.numerics import (
    Concepts,
    Regression,
    Sample,
    above_rounding,
    centre,
    compiled,
    gram_rows,
    is_traced,
    regress,
    safe_divide,
    safe_sqrt,
    surviving_columns,
)

from ._eraser import Eraser, concept_and_task, make_eraser

# Sines of the least angle between the whitened directions of the concept and of the task.
COINCIDING, NARROW = 2e-3, 0.05


def splince(
    features: Any,
    concept: Any,
    *,
    task: Any = None,
    weights: Any = None,
    key: Any = None,
    validation: Any = None,
) -> Eraser:
    """The least edit that leaves no covariance with the concept, and the task's as it was.

    It removes the same directions as LEACE and guards as LEACE does, so an unregularised probe
    refitted on either output predicts the same. There is no such edit if the two covariances
    share a direction: that raises, or gives NaN when traced. The fit is differentiable.

    Args:
        features, concept, weights: as for `leace`.
        task: the labels whose covariance is kept, of any kind. Required.
        key, validation: not used.

    >>> erased = tcr.erasers.splince(features, concept, task=task)(features)
    >>> centred = task - task.mean()
    >>> bool(np.allclose(centred @ erased, centred @ features, atol=1e-2))
    True
    """
    sample, tasks = concept_and_task(features, concept, task, weights, required_by="splince")
    assert tasks is not None
    eraser, sine = _fit(sample, tasks)
    if is_traced(sine):
        return eraser
    if sine < COINCIDING:
        raise ValueError(
            "`concept` and `task` share a direction of the features, so no linear map can erase "
            "one and keep the other. Use `leace`, or features with more columns than labels."
        )
    if sine < NARROW:
        warnings.warn(
            f"`concept` and `task` lie in nearly the same direction, so SPLINCE stretches the "
            f"features {1 / float(sine):.0f}-fold. Consider `leace`.",
            stacklevel=2,
        )
    return eraser


@compiled
def _fit(sample: Sample, tasks: Concepts) -> tuple[Eraser, Float[Array, ""]]:
    """The eraser, and the sine of the least angle between concept and task."""
    width = sample.concepts.columns.shape[1]
    sample = sample.with_concepts(sample.concepts, tasks).clean().pooled()
    rows = gram_rows(sample.features, sample.weights)
    fit = regress(rows, gram_rows(sample.concepts.columns, sample.weights))
    own, others = jnp.split(jnp.arange(fit.cross.shape[1]), [width])
    cross, read, unused = _orthonormal(fit.select(own), rows)
    task_cross, task_read, _ = _orthonormal(fit.select(others), rows)

    for _ in range(2):  # the second pass removes what rounding left of the task
        read = read - task_read @ (task_cross.T @ read)
    padding = jnp.diag(unused.astype(rows.dtype))
    fitted = jax.lax.stop_gradient(rows @ read)
    sine = safe_sqrt(jnp.linalg.eigvalsh(fitted.T @ fitted + padding)[0])
    write = jnp.linalg.solve(cross.T @ read + padding, cross.T)
    write = jnp.where(sine < COINCIDING, jnp.nan, write)

    survives = surviving_columns(read, write, fit.feature_variance).astype(rows.dtype)
    mean = centre(sample.features, sample.weights)[1]
    return make_eraser("splince", [Projection(mean, read, write, survives)]), sine


def _orthonormal(
    fit: Regression, rows: Float[Array, "n d"]
) -> tuple[Float[Array, "d m"], Float[Array, "d m"], Bool[Array, "m"]]:
    """Covariances and coefficients of label mixtures whose predictions are white.

    Redundant mixtures are zero, and flagged. Only the span matters, so mixing has no gradient.
    """
    fitted = jax.lax.stop_gradient(rows @ fit.coefficients)
    explained = (fitted**2).sum(axis=0)
    encoded = above_rounding(explained, fit.concept_variance)
    unit = safe_divide(1, safe_sqrt(jnp.where(encoded, explained, 0)))
    values, vectors = jnp.linalg.eigh((fitted * unit[None]).T @ (fitted * unit[None]))
    unused = values <= 30 * jnp.finfo(values.dtype).eps * values[-1]
    mixing = unit[:, None] * vectors * safe_divide(1, safe_sqrt(jnp.where(unused, 0, values)))[None]
    return fit.cross @ mixing, fit.coefficients @ mixing, unused
