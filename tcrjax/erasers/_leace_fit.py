"""LEACE's map from moments, with its options."""

import functools
from typing import Any

import numpy as np

from tcrjax.core import as_array, as_scalar, closed_form
from tcrjax.editing import Projection
from tcrjax.numerics import (
    Moments,
    check_alone,
    from_rows,
    lazy_features,
    leace_removal,
    on_disk,
    restrained_removal,
    warn_if_imprecise,
)

from ._catalogue import Options
from ._eraser import Eraser, concept_and_task, make_eraser


def as_restraint(shrinkage: Any, max_norm: Any) -> Options:
    """Those of the two options that are set, as arrays."""
    found = {} if max_norm is None else {"max_norm": as_scalar(max_norm, "max_norm", 1)}
    if shrinkage is None or shrinkage is False:
        return found
    if isinstance(shrinkage, str) or np.ndim(shrinkage) or as_array(shrinkage).dtype != bool:
        return found | {"shrinkage": as_scalar(shrinkage, "shrinkage", 0, 1)}
    return found | {"shrinkage": as_array(shrinkage)}


def fit_without_given(features: Any, concept: Any, weights: Any, restraint: Options) -> Eraser:
    solve = functools.partial(_from_moments, restraint)
    if isinstance(features, Moments):
        check_alone(weights=weights)
        return warn_if_imprecise(solve(features.select(concept, "concept"))[0])
    if concept is None:
        raise ValueError("`concept` is missing. Pass one label per row.")
    features = lazy_features(features)
    sample, _ = concept_and_task(features, concept, None, weights, lazy=True)
    rows = features if on_disk(features) else sample.features
    return warn_if_imprecise(from_rows(solve, rows, sample))


@closed_form
def _from_moments(restraint: Options, moments: Moments) -> tuple[Eraser, Any]:
    fit = moments.regression()
    read, write, survives = (
        restrained_removal(moments, fit, **restraint) if restraint else leace_removal(fit)
    )
    stage = Projection(moments.mean, read, write, survives.astype(read.dtype))
    return make_eraser("leace", [stage], doubt=fit.doubt, **restraint), fit.doubt
