"""Call an eraser that may be anyone's function."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float

from tcrjax.editing import Transform
from tcrjax.numerics import as_array, check_finite

Edit = Callable[[Any], Any]


def parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(function).parameters)
    except ValueError:  # a built-in
        return {}


def is_method(eraser: Any) -> bool:
    """Whether this fits an eraser from `(features, concept)`, rather than being one."""
    if not callable(eraser):
        raise ValueError(
            f"`eraser` must be a function such as `tcr.erasers.leace`, but is {type(eraser)}."
        )
    kinds = [parameter.kind for parameter in parameters(eraser).values()]
    positional = sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)
    variadic = inspect.Parameter.VAR_POSITIONAL in kinds
    return not isinstance(eraser, Transform) and (positional > 1 or variadic)


def fit(method: Callable[..., Edit], features: Any, concept: Any, **offered: Any) -> Edit:
    """Fit with whichever of the offered options the method takes."""
    named = parameters(method)
    takes_any = any(own.kind == inspect.Parameter.VAR_KEYWORD for own in named.values())
    if "weights" in offered and not (takes_any or "weights" in named):
        raise ValueError("`weights` were given, but `eraser` takes none. Add that parameter to it.")
    edit = method(
        features, concept, **{k: v for k, v in offered.items() if takes_any or k in named}
    )
    if not callable(edit):
        raise ValueError(
            f"`eraser` returned {type(edit)}. It must return the fitted edit, as a function of "
            "features, so that it can be applied to rows that it has not seen."
        )
    return edit


def apply(edit: Edit, features: Any) -> Float[np.ndarray, "n e"]:
    edited = np.asarray(as_array(edit(features.copy())), np.float64)
    if edited.ndim != 2 or len(edited) != len(features):
        raise ValueError(
            f"`eraser` turned features of shape {features.shape} into {edited.shape}. "
            "It must return one row for each."
        )
    check_finite(edited, "eraser(features)")
    return edited
