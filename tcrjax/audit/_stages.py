"""Fit and apply an eraser that may be anyone's function: once, or at several depths."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from tcrjax.core import as_array, as_sample, check_count, check_finite
from tcrjax.editing import Transform
from tcrjax.erasers import Eraser, first_rounds

from ._attacker import Audit
from ._count import compose, on_rows
from ._problem import check_rows
from ._procedure import Procedure

USUAL_DEPTHS = (1, 2, 5, 10, 20)
DEPTH_OPTIONS = "rounds", "rank", "keep"

Edit = Callable[[Any], Any]
# From the features and a map, to each depth (`None` if the eraser has none to set) and the output.
Outputs = list[tuple[int | None, Float[np.ndarray, "n e"]]]
Stages = Callable[[np.ndarray, np.ndarray], Outputs]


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


def _as_depths(depths: Sequence[int]) -> list[int]:
    wanted = sorted({check_count(depth, "depths", 0) for depth in np.ravel(depths)} - {0})
    if not wanted:
        raise ValueError("`depths` must hold a number above 0. Pass, say, `depths=(1, 2, 5)`.")
    return wanted


def method_stages(
    method: Any, audit: Audit, depths: Sequence[int] | None, key: PRNGKeyArray, on_device: bool
) -> Stages:
    if not is_method(method):
        raise ValueError(
            "`eraser` is already fitted, but this audit refits it in new coordinates. Pass the "
            "method, such as `tcr.erasers.leace`, or a function of `(features, concept)`."
        )
    option = next((name for name in DEPTH_OPTIONS if name in parameters(method)), "")
    if depths is not None and not option:
        raise ValueError("`depths` needs an `eraser` that takes `rounds` or `rank`. Leave it out.")
    wanted: list[Any] = [None] if depths is None else _as_depths(depths)
    fitting, labels = audit.roles[0], audit.eraser_labels()

    def edits(features: Any) -> list[tuple[int | None, Edit]]:
        def fitted(depth: int | None) -> Edit:
            setting = {} if depth is None else {option: depth}
            return audit.record_status(fit(method, features[fitting], key=key, **labels, **setting))

        whole = fitted(wanted[-1])
        if (
            isinstance(whole, Eraser)
            and whole.probe_scores is not None
            and "rounds" in whole.settings
        ):
            last = int(whole.settings["rounds"])
            usual = [*(depth for depth in USUAL_DEPTHS if depth < last), last]
            return [(n, first_rounds(whole, n)) for n in (usual if depths is None else wanted)]
        return [*((depth, fitted(depth)) for depth in wanted[:-1]), (wanted[-1], whole)]

    def stages(intact: np.ndarray, mapping: np.ndarray) -> Outputs:
        with jax.enable_x64(True):
            features = jnp.asarray(intact @ mapping) if on_device else intact @ mapping
            return [(depth, apply(edit, features)) for depth, edit in edits(features)]

    return stages


def procedure_stages(
    procedure: Procedure, audit: Audit, depths: Sequence[int] | None, key: PRNGKeyArray
) -> Stages:
    """Each depth is that many steps, whatever the stopping rule would say."""
    fitting, width = audit.roles[0], audit.data.features.shape[1]
    usual = [depth for depth in USUAL_DEPTHS[:-1] if depth < width] or [1]
    wanted = _as_depths(usual if depths is None else depths)
    unscored: Any = {"stop": "cross-covariance", "threshold": None, "max_angle": None, "holdout": 0}
    fixed = dataclasses.replace(procedure, max_steps=wanted[-1], **unscored)
    labels, sources = audit.eraser_labels(), np.arange(len(fitting))

    def stages(intact: np.ndarray, mapping: np.ndarray) -> Outputs:
        centred = (intact - intact[fitting].mean(axis=0)) @ mapping
        with jax.enable_x64(True):
            sample = as_sample(intact[fitting], labels["concept"], labels.get("weights"), "concept")
            check_rows(sample, sources, fixed)
            run = audit.record_status(on_rows(sample, sources, (), fixed, mapping, key)[0])
            edits = [np.asarray(compose(run.reads, run.writes, np.array(n))) for n in wanted]
        return [(depth, centred @ edit) for depth, edit in zip(wanted, edits, strict=True)]

    return stages
