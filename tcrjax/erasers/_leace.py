"""LEACE: least-squares concept erasure (Belrose et al., 2023)."""

import functools
import warnings
from typing import Any

from jaxtyping import Array, Float

from tcrjax.core import Layout, Sample, centre, compiled, is_traced
from tcrjax.editing import Projection
from tcrjax.numerics import (
    Moments,
    Regression,
    beyond,
    check_alone,
    lazy_features,
    leace_removal,
    on_disk,
    pools_by_default,
    regress,
    sample_moments,
    separate,
    summarise,
    with_given,
)

from ._catalogue import catalogued
from ._eraser import Eraser, concept_and_task, make_eraser
from ._rows import independent_columns

MOST_ENTRIES_COPIED = 2**22


@catalogued(
    "leace",
    guarantee="No linear probe with a convex loss beats a constant, and no such affine edit moves "
    "rows less. It does not depend on coordinates.",
    linear=True,
    compared=1,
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
        task, key, validation: not used.
        given: labels, usually the task's. Only what the features say of the concept beyond them
            is erased: within each of their classes, the concept's class means then coincide.
            The eraser still needs no labels when it is applied.
        pooled: remove one direction for all classes of `given`, in place of one for each. That
            is the default if it is continuous, or has over 20 classes averaging under 50 rows.

    >>> eraser = tcr.erasers.leace(features, concept)
    >>> float(tcr.describe(eraser(features), concept).scores[0])
    0.0
    >>> eraser = tcr.erasers.leace(features, concept, given=task)
    >>> float(tcr.describe(eraser(features), concept, given=task).scores[0])
    0.0
    """
    if pooled is not None and given is None:
        raise ValueError("`pooled` says how to use `given`. Pass `given=` too, or drop it.")
    if isinstance(features, Moments):
        check_alone(weights=weights, given=given)
        return _from_moments(features.select(concept, "concept"), None)
    if concept is None:
        raise ValueError("`concept` is missing. Pass one label per row.")
    features = lazy_features(features)
    sample, _ = concept_and_task(features, concept, None, weights, lazy=True)
    if given is not None:
        sample = with_given(sample, given, features.shape[:-1])
        pooled = _check_pooling(sample, features.shape[-1], pooled)
    if on_disk(features):
        return _from_moments(summarise(features, _erased_labels(sample, pooled)), pooled)
    # Moments take less memory, and the rows have the cheaper gradient.
    if sample.features.size > MOST_ENTRIES_COPIED and not is_traced(sample):
        labels = _erased_labels(sample.with_features(sample.features[:, :0]), pooled)
        return _from_moments(sample_moments(labels.with_features(sample.features)), pooled)
    return _from_rows(sample, pooled)


@catalogued(
    "leace-given",
    guarantee="LEACE's linear guard within each task class; with `pooled`, on average over them.",
    linear=True,
    needs_task=True,
    conditional=True,
    compared=6,
)
@functools.wraps(leace)
def _leace_given(*rows: Any, task: Any = None, given: Any = None, **options: Any) -> Eraser:
    if task is None and given is None:
        raise ValueError("`leace-given` needs the task that it should keep. Pass `task=`.")
    return leace(*rows, given=task if given is None else given, **options)


def _check_pooling(sample: Sample, width: int, pooled: bool | None) -> bool:
    *concepts, given = sample.layout
    if given.classes is None and pooled is False:
        raise ValueError("A continuous `given` has no classes to keep apart. Drop `pooled`.")
    pooled = pools_by_default(given, len(sample.weights)) if pooled is None else bool(pooled)
    directions = len(independent_columns(Layout(concepts))) * len(given.classes or "-")
    if not pooled and directions >= width:
        warnings.warn(
            f"Erasing within each class of `given` takes {directions} directions, and the features "
            f"have only {width}, so nothing may be left. Pass `pooled=True`.",
            stacklevel=3,
        )
    return pooled


@compiled
def _erased_labels(sample: Sample, pooled: bool | None) -> Sample:
    """The clean sample of what is to be erased. Unless `pooled` is `None`, a `given` is last."""
    sample = sample.clean()
    if pooled is not None:
        sample = beyond(*separate(sample, len(sample.layout) - 1), pooled)
    return sample.pooled()


@compiled
def _from_rows(sample: Sample, pooled: bool | None) -> Eraser:
    sample = _erased_labels(sample, pooled)
    return _eraser(centre(sample.features, sample.weights)[1], regress(*sample.gram_pair()), pooled)


@compiled
def _from_moments(moments: Moments, pooled: bool | None) -> Eraser:
    return _eraser(moments.mean, moments.regression(), pooled)


def _eraser(mean: Float[Array, "d"], fit: Regression, pooled: bool | None) -> Eraser:
    read, write, survives = leace_removal(fit)
    stage = Projection(mean, read, write, survives.astype(mean.dtype))
    settings: Any = {} if pooled is None else {"given": True, "pooled": pooled}
    return make_eraser("leace", [stage], **settings)
