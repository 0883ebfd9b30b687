"""The plot of each result of the library, alone or in a stack."""

from collections.abc import Callable
from functools import partial
from typing import Any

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
from tcrjax.concepts import TCR, Bands, Course
from tcrjax.core import Shown, Status
from tcrjax.editing import Fit
from tcrjax.erasers import Comparison, Eraser, Erasure
from tcrjax.evaluation import Evaluation
from tcrjax.judging import Scorecard, Stack
from tcrjax.models import (
    Effects,
    SteeringEffects,
    Trace,
    effects_summary,
    steering_summary,
    trace_summary,
)
from tcrjax.wording import titled_summary

from ._audit import auroc_figure, coordinates_figure, sweep_figure
from ._comparison import frontier_figure
from ._erasure import budget_figure, group_figure, series_figure
from ._models import effects_figure, trace_figure
from ._page import as_png, drawing, label, new_figure
from ._scorecard import density_figure, scorecard_figure
from ._stack import course_figure, stack_figure
from ._steering import steering_figure
from ._topology import diagram_figure, overview_figure


@drawing()
def result_figure(result: Shown) -> Figure:
    if (figure := _figure(result)) is None:
        raise ValueError("This result is traced, or has nothing to plot. Print it outside `jit`.")
    return figure


@drawing()
def result_png(result: Shown) -> bytes | None:
    return None if (figure := _figure(result)) is None else as_png(figure)


def _figure(result: Shown) -> Figure | None:
    heading, members = result._members()
    drawers = {position: draw for position, one in members.items() if (draw := _drawer(one))}
    if not heading or not drawers:
        return drawers[""](None) if drawers else None
    figure = new_figure(1, 1)
    figure.suptitle(heading)
    panels = figure.subfigures(len(drawers), squeeze=False)[:, 0]
    for panel, (position, draw) in zip(panels, drawers.items(), strict=True):
        draw(panel).suptitle(position)
    return figure


def _drawer(one: Any) -> Callable[[Any], Figure] | None:
    """What draws one result on a panel, or on a new figure if given `None`."""
    match one:
        case _ if np.any(getattr(one, "status", 0) == Status.NON_FINITE):
            return None
        case TCR():
            return partial(overview_figure, one, type(one.score).__name__)
        case Course():
            return partial(course_figure, one)
        case Stack() if all(one._shown()):
            return partial(stack_figure, one)
        case Bands():
            return partial(_bands_figure, one)
        case Fit():
            stages = {"Before": one.before, "After": one.after}
            return partial(diagram_figure, stages, type(one.before.score).__name__)
        case Eraser() if one.history is not None:
            return partial(series_figure, one.history, "Step", "Objective")
        case Evaluation() if np.isfinite(one.wga):
            return partial(_groups_figure, one)
        case Scorecard() if one.aligned:
            return one.scatter and partial(density_figure, titled_summary(one), one.scatter)
        case Scorecard():
            return partial(scorecard_figure, titled_summary(one))
        case Erasure() if one.auto:
            card = titled_summary(one.scorecard)
            return partial(budget_figure, {"candidates": one.candidates, "scorecard": card})
        case Comparison():
            return lambda _: frontier_figure(vars(one))
        case Trace():
            return partial(trace_figure, trace_summary(one))
        case Effects():
            return partial(effects_figure, effects_summary(one))
        case SteeringEffects():
            return partial(steering_figure, steering_summary(one))
        case Attack():
            return partial(auroc_figure, attack_rows(attack_summary(one)))
        case Envelope():
            return partial(auroc_figure, {"Estimation error": (one.expected, one.low, one.high)})
        case Equivariance():
            return partial(coordinates_figure, equivariance_summary(one))
        case ShearSweep():
            return partial(sweep_figure, one._summary())
        case Dimensions():
            return partial(series_figure, one.correlations, "Direction", "Canonical correlation")
        case Count() if np.isfinite(one.r2[0]):
            scores = one.r2[: int(one.count) + 1]
            return partial(series_figure, scores, "Erasures", "R² of the next probe", first=0)
    return _drawer(one._drawn()) if hasattr(one, "_drawn") else None


def _bands_figure(bands: Bands, panel: Any) -> Figure:
    stages = {"Points in the band may be noise": bands.described}
    figure = diagram_figure(stages, type(bands.described.score).__name__, panel)
    ends = np.array(figure.axes[0].get_xlim())
    figure.axes[0].fill_between(ends, ends, ends + 2 * float(bands.radius), alpha=0.15)
    return figure


def _groups_figure(result: Evaluation, panel: Any) -> Figure:
    names = [
        label(" / ".join(map(str, (task, *group))))
        for task in result.task_classes
        for group in result.concept_groups
    ]
    accuracy, intervals = result.test.group_accuracy, result.test.group_intervals
    return group_figure(names, accuracy.reshape(1, -1), intervals.reshape(1, -1, 2), panel)
