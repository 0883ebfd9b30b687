"""Attack an erasure with rows that the eraser never saw, and judge it on yet others."""

import inspect
import numbers
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from tcrjax.core import (
    Grid,
    Shown,
    as_array,
    as_features,
    check_count,
    check_finite,
    fields,
    require_key,
    row_identities,
    seed_of,
    warn,
    worst,
)
from tcrjax.editing import Transform
from tcrjax.frames import takes_frames

from ._attacker import PAPER_C, Audit, interval
from ._envelope import Envelope, simulated_envelope

FEWEST_DRAWS = 10

Edit = Callable[[Any], Any]


class Attack(Shown):
    """The result of `fresh_attacker`. Intervals are 95%, and resample whole sources.

    Attributes:
        auroc, interval: of the attacker on the edited features. 0.5 is chance.
        intact_auroc, intact_interval: of the same attacker without the eraser.
        envelope: what estimation error alone would leave; `None` if the eraser's rows are unknown.
        roles: the indices of the eraser's, the attacker's and the evaluation rows.
        shared_rows, shared_sources: how many serve in more than one role.
        warnings: what makes the figures unreliable. They were also issued as warnings.
        status: a `Status` code, over the eraser, the attackers and the simulated audits.

    >>> key = jax.random.key(0)
    >>> attack = tcr.audit.fresh_attacker(tcr.erasers.leace, features, concept, key=key)
    >>> attack.verdict, int(attack.shared_rows)
    ('inside', 0)
    """

    auroc: Float[Array, ""]
    interval: Float[Array, "2"]
    intact_auroc: Float[Array, ""]
    intact_interval: Float[Array, "2"]
    envelope: Envelope | None
    roles: tuple[Int[Array, "..."], ...]
    shared_rows: Int[Array, ""]
    shared_sources: Int[Array, ""]
    warnings: tuple[str, ...] = eqx.field(static=True)
    status: Any = 0

    @property
    def verdict(self) -> str:
        """Whether the AUROC is "below", "inside" or "above" the envelope, or that is "unknown"."""
        return "unknown" if self.envelope is None else self.envelope.verdict(self.auroc)

    def _text(self) -> list[str | Grid]:
        lines: list[str | Grid] = [attack_table({"attack": attack_summary(self)})]
        if self.envelope is not None:
            lines.append(f"With the eraser, the AUROC is {self.verdict} the last range.")
        return [*lines, "Whether the concept is gone is for `tcr.scorecard` to say."]


@takes_frames
def fresh_attacker(
    eraser: Any,
    features: Any,
    concept: Any,
    *,
    key: PRNGKeyArray | None = None,
    groups: Any = None,
    roles: Any = None,
    fitted_on: Any = None,
    task: Any = None,
    weights: Any = None,
    C: Any = PAPER_C,
    standardize: bool = True,
    resamples: int = 500,
    draws: int = 30,
) -> Attack:
    """Measure what a new linear attacker recovers, beside what estimation error would leave.

    The eraser, the attacker and the evaluation each get their own sources, of which copies of a
    row are one. Several classes give the mean AUROC of each against the rest; a continuous concept
    is cut at its median. Whether the concept is gone is for `tcr.scorecard` to say.

    Args:
        eraser: a method `(features, concept, ...) -> edit` such as `tcr.erasers.leace`, which is
            passed the `task`, `weights` and `key` that it takes. Or an edit that is already fitted.
        key: the source of randomness. Required.
        groups: the source of each row, such as its video or author.
        roles: "eraser", "attacker" or "evaluation" for each row (or train, val and test). By
            default 40%, 30% and 30% are drawn.
        fitted_on: for a fitted edit, the features that it was fitted on, or just their number.
            Drawn roles keep those rows and their sources from the attacker and the evaluation.
        C: the inverse penalty of the attacker, a logistic regression.
        standardize: whether it rescales the edited columns, so that shrinking one hides nothing.
        resamples: of the bootstrap.
        draws: the number of simulated audits behind the envelope. 0 leaves it out.

    >>> key = jax.random.key(0)
    >>> def idle(features, concept):
    ...     return lambda rows: rows
    >>> tcr.audit.fresh_attacker(idle, features, concept, key=key).verdict
    'above'
    """
    key = require_key(key, "fresh_attacker")
    role_key, fit_key, resample_key, null_key = jax.random.split(key, 4)
    keys = jax.random.split(resample_key, check_count(resamples, "resamples"))
    draws = draws and check_count(draws, "draws", FEWEST_DRAWS)
    audit = Audit(features, concept, task, groups, weights, C, bool(standardize))
    rows = audit.data.features
    refit = is_method(eraser)
    if refit and fitted_on is not None:
        raise ValueError("`fitted_on` describes a fitted edit, but `eraser` is a method. Drop it.")
    counted = isinstance(fitted_on, numbers.Integral)
    earlier = rows[:0] if counted or fitted_on is None else _like(fitted_on, rows)
    seen = None if refit else np.isin(row_identities(rows), row_identities(earlier))
    audit.assign(roles, seed_of(role_key, "fresh_attacker"), seen)

    fitting, given = audit.roles[0], jnp.asarray(rows) if isinstance(features, jax.Array) else rows
    if refit:
        eraser = fit(eraser, given[fitting], key=fit_key, **audit.eraser_labels())
    eraser_rows = (
        check_count(fitted_on, "fitted_on", 2) if counted else len(earlier) or len(fitting)
    )
    *shared, cautions = audit.overlap(earlier)
    if not eraser_rows:
        cautions += (
            "The rows that fitted the eraser are unknown, so they may be among these, and there is "
            "no envelope. Pass them as `fitted_on`.",
        )
    for caution in cautions:
        warn(caution)

    figures = []
    for version in (apply(audit.record_status(eraser), given), rows.astype(np.float64)):
        aurocs = audit.attack(version, keys)
        figures += [aurocs[0], interval(aurocs[1:])]
    envelope = None
    if eraser_rows and draws:
        envelope = simulated_envelope(audit, eraser_rows, draws, null_key)
    places = tuple(audit.data.places[own] for own in audit.roles)
    arrays = jax.tree.map(jnp.asarray, (*figures, envelope, places, *shared))
    return Attack(*arrays, cautions, worst(audit.statuses))  # type: ignore[call-arg]


def _like(fitted_on: Any, features: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "m d"]:
    earlier = np.asarray(as_features(fitted_on, "fitted_on"))
    if earlier.shape[-1] != features.shape[1]:
        raise ValueError(
            f"`fitted_on` has {earlier.shape[-1]} columns, but `features` has {features.shape[1]}. "
            "Pass the features that fitted the eraser."
        )
    return earlier.reshape(-1, features.shape[1])


def attack_summary(attack: Attack) -> dict[str, Any]:
    envelope = attack.envelope and fields(attack.envelope, "expected", "low", "high")
    figures = fields(attack, "auroc", "interval", "intact_auroc", "intact_interval", "verdict")
    return figures | fields(attack, "shared_rows", "shared_sources") | {"envelope": envelope}


def attack_rows(attack: dict[str, Any]) -> dict[str, tuple[float, ...]]:
    rows = {
        "Without the eraser": (attack["intact_auroc"], *attack["intact_interval"]),
        "With the eraser": (attack["auroc"], *attack["interval"]),
    }
    if attack["envelope"]:
        figures = (attack["envelope"][name] for name in ("expected", "low", "high"))
        rows["From estimation error alone"] = tuple(figures)
    return rows


def attack_table(summary: dict[str, Any]) -> Grid:
    rows = [
        [name, f"{value:.3f}", f"{low:.3f} to {high:.3f}"]
        for name, (value, low, high) in attack_rows(summary["attack"]).items()
    ]
    return Grid(["A fresh linear attacker", "AUROC", "95% range"], rows)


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
