"""The plots of a sweep's frontier, and of the course of a run."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from tcrjax.concepts import Course
from tcrjax.judging import TITLES, Stack, setting_text, settings

from ._models import trace_figure
from ._page import BEFORE, INK, label, new_figure

MOST_NAMED = 12


def stack_figure(stack: Stack, panel: Any = None) -> Figure:
    """For each concept, every run and each setting's mean, by leakage and by use."""
    means, (leakages, (use, *_)) = stack.means(), stack._shown()
    names = [label(setting_text(own)) for own in settings(stack.axes)]
    figure = new_figure(1.5 + 4 * len(leakages), 3.8, panel)
    row = figure.subplots(1, len(leakages), sharey=True, squeeze=False)[0]
    for axes, leakage in zip(row, leakages, strict=True):
        runs = (100 * stack.figures[name].ravel() for name in (leakage, use))
        axes.plot(*runs, ".", color=BEFORE)
        x, y = (100 * np.array(means[name]) for name in (leakage, use))
        for at, name in enumerate(names):
            bars = {"xerr": x[2, at] - x[0, at], "yerr": y[2, at] - y[0, at]}
            axes.errorbar(x[0, at], y[0, at], fmt="o", label=name, **bars)
        if stack.limit is not None:
            axes.axvline(100 * stack.limit, color=INK, linewidth=1, linestyle="--")
        kind = "Linear leakage" if stack.limit is None else "Leakage"
        axes.set(xlabel=f"{kind} (%)", title=label(leakage.partition("/")[2]))
    row[0].set_ylabel(f"{TITLES[use]} (%)")
    if len(names) <= MOST_NAMED:
        row[-1].legend(row[-1].containers, names)
    return figure


def course_figure(course: Course, panel: Any = None) -> Figure:
    tcrs = course.tcrs
    steps = [f"{own:g}" if isinstance(own, float) else str(own) for own in course.steps]
    summary = {"concepts": tcrs.names, "sites": steps, "born": dict.fromkeys(tcrs.names)}
    figure = trace_figure(
        summary | {"scores": tcrs.scores, "interactions": tcrs.interactions}, panel
    )
    scores, *pairs = figure.axes
    scores.set(title="How well each concept is read", ylabel=f"Score ({type(tcrs.score).__name__})")
    for axes in pairs:
        axes.set_ylabel(type(tcrs.interaction).__name__)
    return figure
