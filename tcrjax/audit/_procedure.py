"""Everything that must be fixed before an erasure count means anything."""

import dataclasses
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from tcrjax.core import Shown, as_scalar, check_count

from ._maps import as_form

EXACT_METRICS = ("euclidean", "covariance")
METRICS = (*EXACT_METRICS, "ledoit-wolf", "oas")
MOST_STEPS = 10_000
THRESHOLDS = {"r2": 0.1, "auroc": 0.6, "cross-covariance": 0.0}
ORIENTATIONS = {
    "all": "every direction of the probe",
    "leading": "the probe's leading direction; ties go to the earliest concept column",
    "leading-by-axis": "the probe's leading direction; ties go to the earliest feature axis",
}
_ADAM_QR = {
    "metric": "euclidean",
    "probe": "adam",
    "ridge": 1e-4,
    "recurrence": "sequential",
    "transport": "neither",
}
PRESETS: dict[str, dict[str, Any]] = {
    "covariance": {"metric": "covariance", "probe": "ridge"},
    "euclidean": {"metric": "euclidean", "probe": "ridge"},
    "logistic": {"metric": "euclidean", "probe": "logistic", "ridge": 1e-3},
    "adam-qr": _ADAM_QR,
    "paper": _ADAM_QR | {"max_angle": 80.0},
}


class Procedure(eqx.Module):
    """How to erase repeatedly: fit a probe, remove its directions, and go on while one succeeds.

    Args:
        metric: the inner product in which directions are removed: "euclidean", "covariance",
            "ledoit-wolf", "oas" or a positive-definite matrix. It is fixed from the intact rows.
        probe: "ridge" (least squares, in closed form), "logistic" or "adam" (least squares).
        ridge: the weight of the penalty beside the mean loss. For Adam, its weight decay.
        penalty: the matrix of that penalty: "euclidean", "covariance" or a matrix.
        recurrence: "cumulative" makes new directions orthogonal to those already removed;
            "sequential" multiplies the raw projectors.
        orientation: remove "all" of a probe's directions or only the "leading" one.
            "leading-by-axis" breaks ties by the feature axes, which is not equivariant.
        stop: a probe succeeds while its held-out "r2" or "auroc" reaches `threshold`, or while
            any "cross-covariance" is left in the fitting rows.
        threshold: 0.1 for R² and 0.6 for AUROC by default.
        max_angle: for a concept (sin θ, cos θ), also stop above this mean error in degrees.
        max_steps: the count is censored if one more probe than this would succeed.
        tolerance: the relative size below which a direction or a cross-covariance is zero.
        holdout: the share of rows on which probes are scored. At 0, the fitting rows serve.
        transport: which of the metric and penalty follow the features through a change of
            coordinates: "both", "metric", "penalty" or "neither".
        learning_rate, epochs, batch: for Adam.

    >>> procedure = tcr.audit.Procedure(metric="oas", probe="ridge", ridge=0.1, transport="penalty")
    >>> procedure.departures
    ('the metric is not transported',)
    """

    _: dataclasses.KW_ONLY
    ridge: Any = 0.0
    threshold: Any = None
    max_angle: Any = None
    tolerance: Any = 1e-8
    learning_rate: Any = 1e-3
    # A matrix that is passed as `metric` or `penalty` moves here, and that is then named "user".
    metric_matrix: Float[Array, "d d"] | None = None
    penalty_matrix: Float[Array, "d d"] | None = None
    metric: Any = eqx.field(static=True)
    probe: str = eqx.field(static=True)
    penalty: Any = eqx.field(default="euclidean", static=True)
    recurrence: str = eqx.field(default="cumulative", static=True)
    orientation: str = eqx.field(default="all", static=True)
    stop: str = eqx.field(default="r2", static=True)
    transport: str = eqx.field(default="both", static=True)
    max_steps: int = eqx.field(default=8, static=True)
    holdout: float = eqx.field(default=0.2, static=True)
    epochs: int = eqx.field(default=100, static=True)
    batch: int = eqx.field(default=128, static=True)

    def __post_init__(self) -> None:
        self.metric, self.metric_matrix = self._named_form("metric", METRICS)
        self.penalty, self.penalty_matrix = self._named_form("penalty", EXACT_METRICS)
        one_of(self.probe, "probe", ("ridge", "logistic", "adam"))
        one_of(self.recurrence, "recurrence", ("cumulative", "sequential"))
        one_of(self.orientation, "orientation", ORIENTATIONS)
        one_of(self.stop, "stop", THRESHOLDS)
        one_of(self.transport, "transport", ("both", "metric", "penalty", "neither"))
        self.ridge = as_scalar(self.ridge, "ridge", strict=self.probe == "logistic")
        threshold = THRESHOLDS[self.stop] if self.threshold is None else self.threshold
        self.threshold = as_scalar(threshold, "threshold", 0, 1)
        if self.max_angle is not None:
            self.max_angle = as_scalar(self.max_angle, "max_angle", 0, 180)
        self.tolerance = as_scalar(self.tolerance, "tolerance", 0, 1, strict=True)
        self.learning_rate = as_scalar(self.learning_rate, "learning_rate", strict=True)
        for name in ("max_steps", "epochs", "batch"):
            setattr(self, name, check_count(getattr(self, name), name))
        self.holdout = float(self.holdout)
        if not 0 <= self.holdout < 1:
            raise ValueError(f"`holdout` must be at least 0 and below 1, but is {self.holdout}.")
        if self.max_steps > MOST_STEPS:
            raise ValueError(f"`max_steps` must be at most {MOST_STEPS}, but is {self.max_steps}.")

    def _named_form(self, name: str, choices: tuple[str, ...]) -> tuple[str, Any]:
        value, matrix = getattr(self, name), getattr(self, f"{name}_matrix")
        if not isinstance(value, str):
            return "user", as_form(value, name)
        if value == "user" and matrix is not None:
            return value, as_form(matrix, name)
        return one_of(value, name, choices), None

    @classmethod
    def preset(cls, name: str, **changes: Any) -> "Procedure":
        """A named procedure, with any of its settings changed.

        "covariance" and "euclidean" use least squares in that metric, and "logistic" is Euclidean.
        "adam-qr" is the sequential Adam/MSE/QR procedure of the paper, and "paper" adds its limit
        of 80° on the angular error.

        >>> tcr.audit.Procedure.preset("adam-qr", batch=64).recurrence
        'sequential'
        """
        return cls(**PRESETS[one_of(name, "procedure", PRESETS)] | changes)

    def transports(self, part: str) -> bool:
        return self.transport in (part, "both")

    @property
    def departures(self) -> tuple[str, ...]:
        """How this differs from a procedure whose count is the same under every invertible map."""
        # A covariance that is estimated afresh has transported itself.
        metric_follows = self.transports("metric") or self.metric == "covariance"
        penalty_follows = self.transports("penalty") or self.penalty == "covariance"
        found = {
            "the metric is not transported": not metric_follows,
            "the penalty is not transported": not penalty_follows and np.any(self.ridge > 0),
            "Adam's start and steps depend on the axes": self.probe == "adam",
            "ties are broken by the feature axes": self.orientation == "leading-by-axis",
            "new directions are not made orthogonal to old ones": self.recurrence == "sequential",
        }
        return tuple(departure for departure, holds in found.items() if holds)

    def specification(self, sample: str) -> dict[str, str]:
        """The eight commitments that a report of a count should state, given its `sample`."""
        losses = {
            "ridge": "squared error, solved exactly",
            "logistic": "cross-entropy, solved exactly",
            "adam": f"squared error by Adam: learning rate {_text(self.learning_rate)}, "
            f"{self.epochs} epochs, batches of {self.batch}",
        }
        rules = {
            "r2": f"R² below {_text(self.threshold)}",
            "auroc": f"AUROC below {_text(self.threshold)}",
            "cross-covariance": f"cross-covariance below {_text(self.tolerance)} of the original",
        }
        angle = (
            "" if self.max_angle is None else f" or angular error above {_text(self.max_angle)}°"
        )
        estimators = {"ledoit-wolf": "Ledoit–Wolf", "oas": "OAS"}
        penalty = f"{_text(self.ridge)} × {self.penalty}, {self._followed('penalty')}"
        test_use = "no rows are held out"
        if self.holdout:
            use = "score probes" if self.stop == "cross-covariance" else "decide when to stop"
            test_use = f"{self.holdout:.0%} of the rows are held out, and reused to {use}"
        return {
            "metric": f"{self.metric}, {self._followed('metric')}",
            "probe loss": losses[self.probe],
            "regulariser": penalty if np.any(self.ridge > 0) else "none (Moore–Penrose)",
            "covariance estimator": estimators.get(self.metric, "unshrunk"),
            "sample": sample,
            "orientation": f"{self.recurrence} removal of {ORIENTATIONS[self.orientation]}",
            "stopping rule": f"{rules[self.stop]}{angle}; at most {self.max_steps} steps",
            "test use": test_use,
        }

    def _followed(self, part: str) -> str:
        return "transported" if self.transports(part) else "not transported"


class Stated(Shown):
    """A result that carries the procedure and the sample behind its counts."""

    procedure: Procedure
    sample: str = eqx.field(static=True)

    @property
    def specification(self) -> dict[str, str]:
        """The procedure and the sample, in words."""
        return self.procedure.specification(self.sample)

    @property
    def departures(self) -> tuple[str, ...]:
        """What the procedure does that can make its count change with the coordinates."""
        return self.procedure.departures

    @property
    def statement(self) -> str:
        """The specification and the departures, as indented lines."""
        lines = self.specification | {"departures": "; ".join(self.departures) or "none"}
        return "\n".join(f"  {name}: {text}" for name, text in lines.items())


def as_procedure(procedure: Any, width: int) -> Procedure:
    """A `Procedure` or the name of a preset, checked against features of the given width."""
    if not isinstance(procedure, Procedure | str):
        raise ValueError(
            "A count depends on its procedure, so `procedure` must name one: pass a "
            f"`tcr.audit.Procedure` or one of {list(PRESETS)}."
        )
    procedure = Procedure.preset(procedure) if isinstance(procedure, str) else procedure
    for name in ("metric", "penalty"):
        matrix = getattr(procedure, f"{name}_matrix")
        if matrix is not None and len(matrix) != width:
            raise ValueError(
                f"`{name}` has shape {matrix.shape}, but there are {width} features. "
                f"Pass a matrix of shape {(width, width)}."
            )
    return procedure


def one_of(value: Any, name: str, choices: Any) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"`{name}` must be one of {list(choices)}, but is {value!r}.")
    return value


def _text(setting: Any) -> str:
    """A setting, or its distinct values if `vmap` has stacked several."""
    return ", ".join(f"{value:g}" for value in np.unique(setting))
