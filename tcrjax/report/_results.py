"""The plot of each result of the library."""

import numpy as np
from matplotlib.figure import Figure

from tcrjax.audit import (
    Attack,
    Count,
    Dimensions,
    Envelope,
    Equivariance,
    ShearSweep,
    attack_rows,
    attack_summary,
    equivariance_summary,
)
from tcrjax.concepts import TCR, Bands
from tcrjax.core import Shown, Status
from tcrjax.editing import Fit
from tcrjax.erasers import Comparison, Eraser, Erasure
from tcrjax.judging import Scorecard
from tcrjax.models import Effects, Trace, effects_summary, trace_summary
from tcrjax.wording import titled_summary

from ._audit import auroc_figure, coordinates_figure, sweep_figure
from ._comparison import frontier_figure
from ._erasure import budget_figure, series_figure
from ._models import effects_figure, trace_figure
from ._page import as_png, drawing
from ._scorecard import scorecard_figure
from ._topology import diagram_figure, overview_figure


@drawing()
def result_figure(result: Shown) -> Figure:
    if (figure := _figure(result)) is None:
        raise ValueError(
            "This result is traced, is a stack, or has nothing to plot. Print it outside `jit`, or "
            "take one member of a stack with `jax.tree.map(lambda leaf: leaf[0], stack)`."
        )
    return figure


@drawing()
def result_png(result: Shown) -> bytes | None:
    return None if (figure := _figure(result)) is None else as_png(figure)


def _figure(result: Shown) -> Figure | None:
    one = result._members()[1].get("")  # `None` if it is a stack or traced
    match one:
        case _ if np.any(getattr(one, "status", 0) == Status.NON_FINITE):
            return None
        case TCR():
            return overview_figure(one, type(one.score).__name__)
        case Bands():
            return _bands_figure(one)
        case Fit():
            stages = {"Before": one.before, "After": one.after}
            return diagram_figure(stages, type(one.before.score).__name__)
        case Eraser() if one.history is not None:
            return series_figure(one.history, "Step", "Objective")
        case Scorecard():
            return scorecard_figure(titled_summary(one))
        case Erasure() if one.auto:
            card = titled_summary(one.scorecard)
            return budget_figure({"candidates": one.candidates, "scorecard": card})
        case Comparison():
            return frontier_figure(vars(one))
        case Trace():
            return trace_figure(trace_summary(one))
        case Effects():
            return effects_figure(effects_summary(one))
        case Attack():
            return auroc_figure(attack_rows(attack_summary(one)))
        case Envelope():
            return auroc_figure({"Estimation error": (one.expected, one.low, one.high)})
        case Equivariance():
            return coordinates_figure(equivariance_summary(one))
        case ShearSweep():
            return sweep_figure(one._summary())
        case Dimensions():
            return series_figure(one.correlations, "Direction", "Canonical correlation")
        case Count() if np.isfinite(one.r2[0]):
            scores = one.r2[: int(one.count) + 1]
            return series_figure(scores, "Erasures", "R² of the next probe", first=0)
    return _figure(one._drawn()) if hasattr(one, "_drawn") else None


def _bands_figure(bands: Bands) -> Figure:
    stages = {"Points in the band may be noise": bands.described}
    figure = diagram_figure(stages, type(bands.described.score).__name__)
    ends = np.array(figure.axes[0].get_xlim())
    figure.axes[0].fill_between(ends, ends, ends + 2 * float(bands.radius), alpha=0.15)
    return figure
