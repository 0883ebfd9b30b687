"""SPLINCE: linear erasure that keeps the task's covariance (Holstege et al., 2025)."""

from collections.abc import Callable
from typing import Any

from jaxtyping import Array, Bool, Float

from tcrjax.core import (
    Concepts,
    Sample,
    centre,
    closed_form,
    compiled,
    epsilon,
    fits_host,
    gram_rows,
    in_turn,
    is_traced,
    safe_divide,
    safe_sqrt,
    stop_gradient,
    xp,
)
from tcrjax.editing import Projection
from tcrjax.numerics import (
    Moments,
    Regression,
    above_rounding,
    check_alone,
    on_disk,
    pca_whitening,
    regress,
    summarise,
    surviving_columns,
    warn_if_imprecise,
)

from ._catalogue import catalogued
from ._eraser import Eraser, concept_and_task, make_eraser

# The sine of the least angle between the whitened directions of the concept and of the task.
COINCIDING = 2e-3


@catalogued(
    "splince",
    guarantee="LEACE's linear guard, and an unchanged covariance with the task. A refitted linear "
    "probe for the task still does as it would after LEACE.",
    linear=True,
    needs_task=True,
    compared=2,
    streams=True,
)
def splince(
    features: Any,
    concept: Any = None,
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
        task: the labels whose covariance is kept, of any kind. Required. With `Moments`, the
            names of those among their concepts; by default the others are erased.
        key, validation: not used.

    >>> erased = tcr.erasers.splince(features, concept, task=task)(features)
    >>> centred = task - task.mean()
    >>> bool(np.allclose(centred @ erased, centred @ features, atol=1e-2))
    True
    """
    if isinstance(features, Moments):
        check_alone(weights=weights)
        kept = features.select([] if task is None else task, "task")
        others = [name for name in features.layout.names if name not in kept.layout.names]
        erased = features.select(others if concept is None else concept, "concept")
        eraser, sine = _from_moments(erased, kept)
    else:
        sample, tasks = concept_and_task(features, concept, task, weights, "splince", lazy=True)
        assert tasks is not None
        if on_disk(features) or fits_host(sample, tasks):
            rows = features if on_disk(features) else sample.features
            both = summarise(rows, sample.with_concepts(sample.concepts, tasks), checked=True)
            eraser, sine = _from_moments(*both.split(len(sample.layout)))
        else:
            eraser, sine = _from_rows(sample, tasks)
    if is_traced(sine):
        return eraser
    sine = float(sine)  # type: ignore[assignment]
    if sine < COINCIDING:
        raise ValueError(
            "`concept` and `task` share a direction of the features, so no linear map can erase "
            "one and keep the other. Use `leace`, or features with more columns than labels."
        )
    return warn_if_imprecise(eraser)


# The covariance of the predictions that columns of coefficients make.
Gram = Callable[[Float[Array, "d m"]], Float[Array, "m m"]]


@compiled
def _from_rows(sample: Sample, tasks: Concepts) -> tuple[Eraser, Float[Array, ""]]:
    width = sample.concepts.columns.shape[1]
    sample = sample.with_concepts(sample.concepts, tasks).clean().pooled()
    rows = gram_rows(sample.features, sample.weights)
    fit = regress(rows, gram_rows(sample.concepts.columns, sample.weights))
    own, others = xp.split(xp.arange(fit.cross.shape[1]), [width])
    mean = centre(sample.features, sample.weights)[1]
    fits = fit.select(own), fit.select(others)
    return _fit(mean, *fits, lambda b: (rows @ b).T @ (rows @ b), False)


@closed_form
def _from_moments(erased: Moments, kept: Moments) -> tuple[Eraser, Float[Array, ""]]:
    fits = erased.regression(), kept.regression()
    dependent = erased.has_dependent_columns(fits[0].rank)
    return _fit(erased.mean, *fits, lambda b: b.T @ erased.covariance @ b, dependent)


def _fit(
    mean: Float[Array, "d"], fit: Regression, task_fit: Regression, gram: Gram, dependent: Any
) -> tuple[Eraser, Float[Array, ""]]:
    """The eraser, and the sine of the least angle between concept and task."""
    cross, read, unused = _orthonormal(fit, gram)
    task_cross, task_read, _ = _orthonormal(task_fit, gram)
    for _ in range(2):  # the second pass removes what rounding left of the task
        read = read - task_read @ (task_cross.T @ read)
    padding = xp.diag(unused.astype(mean.dtype))
    sine = safe_sqrt(in_turn(xp.linalg.eigvalsh)(stop_gradient(gram(read)) + padding)[0])
    write = xp.linalg.solve(cross.T @ read + padding, cross.T)
    write = xp.where(sine < COINCIDING, xp.nan, write)

    survives = surviving_columns(read, write, fit.feature_variance).astype(mean.dtype)
    stage = Projection(mean, read, write, survives).with_rest(dependent)
    error = xp.maximum(fit.rounding_error, task_fit.rounding_error)
    return make_eraser("splince", [stage], rounding_error=error), sine


def _orthonormal(
    fit: Regression, gram: Gram
) -> tuple[Float[Array, "d m"], Float[Array, "d m"], Bool[Array, "m"]]:
    """Covariances and coefficients of label mixtures whose predictions are white.

    Redundant mixtures are zero, and flagged. Only the span matters, so mixing has no gradient.
    """
    predicted = stop_gradient(gram(fit.coefficients))
    explained = xp.diag(predicted)
    encoded = above_rounding(explained, fit.concept_variance)
    unit = safe_divide(1, safe_sqrt(xp.where(encoded, explained, 0)))
    correlation = predicted * unit[None] * unit[:, None]
    white = pca_whitening(correlation, least_share=30 * epsilon(unit.dtype))
    mixing = unit[:, None] * white.read
    return fit.cross @ mixing, fit.coefficients @ mixing, white.variances == 0
