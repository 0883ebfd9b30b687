"""LEACE: least-squares concept erasure (Belrose et al., 2023)."""

import functools
import warnings
from typing import Any, Literal

from jaxtyping import Array, Float

from tcrjax.core import Layout, Sample, centre, compiled, is_traced
from tcrjax.editing import Projection
from tcrjax.numerics import (
    Blocks,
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
    supported,
    with_given,
    with_members,
)

from ._catalogue import catalogued
from ._eraser import Eraser, concept_and_task, make_eraser
from ._leace_fit import as_restraint, fit_without_given
from ._rows import independent_columns

MOST_ENTRIES_COPIED = 2**22
MOST_TAKEN = 0.25  # of what the features explain of `given`, before a warning

# `None` without a given label, and else whether its classes share one direction.
Pooling = bool | Literal["as supported"] | None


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
        task, key, validation: not used.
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
    restraint = as_restraint(shrinkage, max_norm)
    by_moments = restraint or isinstance(features, Moments) or not is_traced(features, weights)
    if given is None and pooled is None and by_moments:
        return fit_without_given(features, concept, weights, restraint)
    if restraint:
        raise ValueError("`shrinkage` and `max_norm` cannot be used with `given`. Drop one.")
    if pooled is not None and given is None:
        raise ValueError("`pooled` says how to use `given`. Pass `given=` too, or drop it.")
    if isinstance(features, Moments):
        check_alone(weights=weights, given=given)
        return _from_moments(features.select(concept, "concept"), None, None)[0]
    if concept is None:
        raise ValueError("`concept` is missing. Pass one label per row.")
    features = lazy_features(features)
    sample, _ = concept_and_task(features, concept, None, weights, lazy=True)
    pooling: Pooling = None
    if given is not None:
        sample = with_given(sample, given, features.shape[:-1])
        pooling = _check_pooling(sample, features.shape[-1], pooled)
    if on_disk(features):
        labels, blocks = _erased_labels(sample, pooling)
        eraser, taken = _from_moments(summarise(features, labels), pooling, blocks)
    # Moments take less memory, and the rows have the cheaper gradient.
    elif sample.features.size > MOST_ENTRIES_COPIED and not is_traced(sample):
        labels, blocks = _erased_labels(sample.with_features(sample.features[:, :0]), pooling)
        moments = sample_moments(labels.with_features(sample.features))
        eraser, taken = _from_moments(moments, pooling, blocks)
    else:
        eraser, taken = _from_rows(sample, pooling)
    if taken is not None and not is_traced(taken) and taken > MOST_TAKEN:
        warnings.warn(
            f"The concept's direction differs among the classes of `given`, and erasing them all "
            f"takes {float(taken):.0%} of what the features say of those classes. To keep that, "
            "and leave those directions, pass `pooled=True`.",
            stacklevel=2,
        )
    return eraser


@catalogued(
    "leace-given",
    guarantee="LEACE's linear guard on average over the task classes, and within each as far as "
    "the rows support; with `pooled=False`, exactly within each.",
    linear=True,
    needs_task=True,
    conditional=True,
    compared=6,
    recorded=lambda settings: {"pooled": None} if type(settings["pooled"]) is float else {},
)
@functools.wraps(leace)
def _leace_given(*rows: Any, task: Any = None, given: Any = None, **options: Any) -> Eraser:
    if task is None and given is None:
        raise ValueError("`leace-given` needs the task that it should keep. Pass `task=`.")
    return leace(*rows, given=task if given is None else given, **options)


def _check_pooling(sample: Sample, width: int, pooled: bool | None) -> Pooling:
    *concepts, given = sample.layout
    if given.classes is None and pooled is False:
        raise ValueError("A continuous `given` has no classes to keep apart. Drop `pooled`.")
    if pooled is None:
        return pools_by_default(given, len(sample.weights)) or "as supported"
    directions = len(independent_columns(Layout(concepts))) * len(given.classes or "-")
    if not pooled and directions >= width:
        warnings.warn(
            f"Erasing within each class of `given` takes {directions} directions, and the features "
            f"have only {width}, so nothing may be left. Drop `pooled=False`.",
            stacklevel=3,
        )
    return bool(pooled)


@compiled
def _erased_labels(sample: Sample, pooling: Pooling) -> tuple[Sample, Blocks | None]:
    """The clean sample of what may be erased. Unless `pooling` is `None`, a `given` is last."""
    sample = sample.clean()
    if pooling is None:
        return sample.pooled(), None
    concepts, given = separate(sample, len(sample.layout) - 1)
    left = beyond(concepts, given, pooling is True).pooled()
    return with_members(left, given) if pooling == "as supported" else (left, None)


@compiled
def _from_rows(sample: Sample, pooling: Pooling) -> tuple[Eraser, Array | None]:
    sample, blocks = _erased_labels(sample, pooling)
    mean = centre(sample.features, sample.weights)[1]
    return _eraser(mean, regress(*sample.gram_pair()), pooling, blocks)


@compiled
def _from_moments(
    moments: Moments, pooling: Pooling, blocks: Blocks | None
) -> tuple[Eraser, Array | None]:
    return _eraser(moments.mean, moments.regression(), pooling, blocks)


def _eraser(
    mean: Float[Array, "d"], fit: Regression, pooling: Pooling, blocks: Blocks | None
) -> tuple[Eraser, Array | None]:
    """The eraser, and what its directions for single classes take of the given label."""
    settings: Any = {} if pooling is None else {"given": True, "pooled": pooling}
    taken = None
    if blocks is not None:
        fit, settings["pooled"], taken = supported(fit, blocks)
    read, write, survives = leace_removal(fit)
    stage = Projection(mean, read, write, survives.astype(mean.dtype))
    return make_eraser("leace", [stage], **settings), taken
