"""LEACE: least-squares concept erasure (Belrose et al., 2023)."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from jaxtyping import Array, Float

from tcrjax.core import (
    Sample,
    as_array,
    as_scalar,
    centre,
    closed_form,
    compiled,
    is_traced,
    warn,
    xp,
)
from tcrjax.editing import Projection
from tcrjax.numerics import (
    MANY_CLASSES,
    Blocks,
    Moments,
    Regression,
    Removal,
    Stream,
    beyond,
    check_alone,
    from_rows,
    lazy_features,
    leace_removal,
    on_disk,
    pools_by_default,
    regress,
    regularised_removal,
    separate,
    supported,
    warn_if_imprecise,
    with_given,
    with_members,
)

from ._catalogue import Options, catalogued
from ._eraser import Eraser, concept_and_task, make_eraser

# `None` without a given label, and else whether its classes share one direction.
Pooling = bool | Literal["as supported", "only as supported"] | None


@catalogued(
    "leace",
    guarantee="No linear probe with a convex loss beats a constant, and no such affine edit moves "
    "rows less. It does not depend on coordinates.",
    linear=True,
    compared=1,
    streams=True,
)
def leace(
    features: Any,
    concept: Any = None,
    *,
    task: Any = None,
    weights: Any = None,
    key: Any = None,
    validation: Any = None,
    given: Any = None,
    pooled: bool | None = None,
    shrinkage: Any = None,
    max_norm: Any = None,
) -> Eraser:
    """The affine edit that moves rows least while leaving no covariance with the concept.

    On the fitting rows, no linear probe with a convex loss then beats a constant. It says
    nothing about other rows or nonlinear probes. The fit is closed-form and differentiable.

    Args:
        features: an array of shape (..., d), which is read in one pass if it is memory-mapped,
            or `Moments`.
        concept: classes, continuous values, or several concepts as for `describe`. With
            `Moments`, the names of those to erase; by default all that they hold.
        weights: one per row.
        task: if there is one beside `given`, no direction goes that may be sampling noise.
        key, validation: not used.
        shrinkage: the share, from 0 to 1, by which the covariance is moved toward a multiple of
            the identity, or `True` to estimate it. The guard stays exact. The edit is a little
            larger on the fitting rows, safer on others, and depends on the columns' units.
        max_norm: no row moves further than this multiple, at least 1, of its distance from the
            mean. The guard stays exact, and 1 gives the orthogonal projection. With it the fit
            has no gradient.
        given: labels, usually the task's. Only what the features say of the concept beyond them
            is erased. The eraser still needs no labels when it is applied.
        pooled: `False` removes a direction for each class of `given`, so that the concept's class
            means coincide within each. `True` removes one for all, so that they do on average.
            By default, a direction beyond that one stays if it may be sampling noise and would
            take part of `given` with it. `settings["pooled"]` is the share that stayed.

    >>> eraser = tcr.erasers.leace(features, concept)
    >>> float(tcr.describe(eraser(features), concept).scores[0])
    0.0
    >>> eraser = tcr.erasers.leace(features, concept, given=task, pooled=False)
    >>> float(tcr.describe(eraser(features), concept, given=task).scores[0])
    0.0
    """
    regularisation = _as_regularisation(shrinkage, max_norm)
    if pooled is not None and given is None:
        raise ValueError("`pooled` says how to use `given`. Pass `given=` too, or drop it.")
    if isinstance(features, Moments):
        check_alone(weights=weights, given=given)
        eraser, _ = _from_moments(regularisation, None, None, features.select(concept, "concept"))
        return warn_if_imprecise(eraser)
    if concept is None:
        raise ValueError("`concept` is missing. Pass one label per row.")
    features = lazy_features(features)
    sample, _ = concept_and_task(features, concept, None, weights, lazy=True)
    for own in sample.layout if given is None else ():
        if own.classes and len(own.classes) > max(features.shape[-1], MANY_CLASSES):
            warn(
                f"The concept has {len(own.classes)} classes, and the features only "
                f"{features.shape[-1]} columns, so nothing may be left. If it is a quantity, such "
                "as an age, use `tcr.labels(..., kind='continuous')`, or in a file NAME:continuous."
            )
    other_task = task is not None and task is not given
    eraser = fit_rows(features, sample, given, pooled, other_task, **regularisation)
    return warn_if_imprecise(eraser)


@catalogued(
    "leace-given",
    guarantee="LEACE's linear guard on average over the task classes, and within each as far as "
    "the rows support; with `pooled=False`, exactly within each.",
    linear=True,
    needs_task=True,
    conditional=True,
    compared=6,
    streams=True,
    recorded=lambda settings: {"pooled": None} if type(settings["pooled"]) is float else {},
)
@functools.wraps(leace)
def _leace_given(*rows: Any, task: Any = None, given: Any = None, **options: Any) -> Eraser:
    if task is None and given is None:
        raise ValueError("`leace-given` needs the task that it should keep. Pass `task=`.")
    return leace(*rows, task=task, given=task if given is None else given, **options)


def fit_rows(
    features: Any,
    sample: Sample,
    given: Any,
    pooled: bool | None = None,
    other_task: bool = False,
    **regularisation: Any,
) -> Eraser:
    """LEACE of `lazy_features` and their checked sample."""
    pooling: Pooling = None
    if given is not None:
        sample = with_given(sample, given, features.shape[:-1])
        count = len(features.places if isinstance(features, Stream) else sample.weights)
        pooling = _check_pooling(sample, pooled, count)
        # A direction that costs `given` nothing may still hold another task.
        pooling = "only as supported" if other_task and pooling == "as supported" else pooling
    # Moments take less memory, and the rows have the cheaper gradient.
    if is_traced(sample) and not (regularisation or on_disk(features)):
        return _from_rows(sample, pooling)
    rows, blocks = features if on_disk(features) else sample.features, None
    if given is not None:
        nothing: Any = np.zeros((len(sample.weights), 0), sample.features.dtype)
        sample, blocks = _erased_labels(sample.with_features(nothing), pooling)
    solve = functools.partial(_from_moments, regularisation, pooling, blocks)
    return from_rows(solve, rows, sample)


def _as_regularisation(shrinkage: Any, max_norm: Any) -> Options:
    """Those of the two options that are set, as arrays."""
    found = {} if max_norm is None else {"max_norm": as_scalar(max_norm, "max_norm", 1)}
    if shrinkage is None or shrinkage is False:
        return found
    if isinstance(shrinkage, str) or np.ndim(shrinkage) or as_array(shrinkage).dtype != bool:
        return found | {"shrinkage": as_scalar(shrinkage, "shrinkage", 0, 1)}
    return found | {"shrinkage": as_array(shrinkage)}


def _check_pooling(sample: Sample, pooled: bool | None, rows: int) -> Pooling:
    given = sample.layout[-1]
    if given.classes is None and pooled is False:
        raise ValueError("A continuous `given` has no classes to keep apart. Drop `pooled`.")
    if pooled is None:
        return pools_by_default(given, rows) or "as supported"
    return bool(pooled)


@closed_form
def _erased_labels(sample: Sample, pooling: Pooling) -> tuple[Sample, Blocks | None]:
    """The clean sample of what may be erased. Unless `pooling` is `None`, a `given` is last."""
    sample = sample.clean()
    if pooling is None:
        return sample.pooled(), None
    concepts, given = separate(sample, len(sample.layout) - 1)
    left = beyond(concepts, given, pooling is True).pooled()
    return with_members(left, given) if isinstance(pooling, str) else (left, None)


@compiled
def _from_rows(sample: Sample, pooling: Pooling) -> Eraser:
    sample, blocks = _erased_labels(sample, pooling)
    mean = centre(sample.features, sample.weights)[1]
    return _fitted(mean, regress(*sample.gram_pair()), pooling, blocks, leace_removal)


@closed_form
def _from_moments(
    regularisation: Options, pooling: Pooling, blocks: Blocks | None, moments: Moments
) -> tuple[Eraser, Any]:
    fit, regularised = moments.regression(), functools.partial(regularised_removal, moments)
    removal = regularised if regularisation else leace_removal
    dependent = moments.has_dependent_columns(fit.rank)
    eraser = _fitted(moments.mean, fit, pooling, blocks, removal, dependent, **regularisation)
    # The edit of dependent columns needs float64's digits too.
    return eraser, xp.where(dependent, 1, fit.rounding_error)


def _fitted(
    mean: Float[Array, "d"],
    fit: Regression,
    pooling: Pooling,
    blocks: Blocks | None,
    removal: Callable[..., Removal],
    dependent: Any = False,
    **regularisation: Any,
) -> Eraser:
    settings: Any = {} if pooling is None else {"given": True, "pooled": pooling}
    rounding_error = fit.rounding_error
    if blocks is not None:
        fit, settings["pooled"] = supported(fit, blocks, pooling == "as supported")
    read, write, survives = removal(fit, **regularisation)
    stage = Projection(mean, read, write, survives.astype(mean.dtype)).with_rest(dependent)
    return make_eraser(
        "leace", [stage], rounding_error=rounding_error, **settings, **regularisation
    )
