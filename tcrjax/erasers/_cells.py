"""CELLS: quantise to a few outputs that serve the task, so that leakage can be bounded."""

from typing import Any

import numpy as np
from jaxtyping import Int

from tcrjax.core import check_count

from ._catalogue import catalogued
from ._eraser import Eraser
from ._rows import require_one_label
from ._white import Matrix, Whitened, class_means, class_numbers, host_eraser, whitened

FEWEST_ROWS = 5  # in a cell, whose centre would otherwise give a row away


@catalogued(
    "cells",
    guarantee="At most `levels` outputs for each task class. On held-out rows, `certify` then "
    "bounds what any attacker reads, and `fit` reports that bound.",
    needs_task=True,
    conditional=True,
    traceable=False,
)
def cells(
    features: Any,
    concept: Any,
    *,
    task: Any = None,
    weights: Any = None,
    key: Any = None,
    validation: Any = None,
    given: Any = None,
    levels: int = 1,
) -> Eraser:
    """Keep only which task class a row seems to have, and how clearly.

    After `leace(..., given=task)`, a linear discriminant that weights the task's classes equally
    puts each row in a cell. The output is that cell's mean, in the input's coordinates, so nothing
    but the task survives. It is fitted on the host.

    Args:
        features, concept, weights: as for `leace`.
        task: the class labels to keep. Required.
        key, validation: not used.
        given: labels to erase beyond, in place of the task's.
        levels: the cells for each task class, from its least confident rows to its most.

    >>> eraser = tcr.erasers.cells(features, concept, task=task, levels=2)
    >>> len(np.unique(eraser(features), axis=0))
    4
    """
    if task is None:
        raise ValueError("`cells` needs the task that it should keep. Pass `task=`.")
    levels = check_count(levels, "levels")
    return quantiser(whitened("cells", features, concept, task, given, weights, None), levels)


def quantiser(white: Whitened, levels: int) -> Eraser:
    require_one_label(white.task, "task", "cells")
    rows, weights = white.rows @ white.task_axes, white.sample.weights

    def means(values: np.ndarray, codes: np.ndarray) -> np.ndarray:
        return class_means(values, codes, weights)

    points = means(rows, class_numbers(white.task, len(rows)))
    if levels > 1 and len(points) > 1:
        scores = _nearness(rows, points)
        guesses, leads = scores.argmax(axis=1), np.ptp(np.sort(scores)[:, -2:], axis=1)
        codes = guesses * levels
        for own in (guesses == guess for guess in np.unique(guesses)):
            edges = np.quantile(leads[own], np.arange(1, levels) / levels)
            codes[own] += np.searchsorted(edges, leads[own])
        points = means(rows, codes)
    points, codes = nearest_cells(rows, points)
    stages = white.cell_stages(white.task_axes, points, means(white.rows, codes))
    return host_eraser("cells", stages, levels=levels)


def nearest_cells(rows: Matrix, points: Matrix) -> tuple[Matrix, Int[np.ndarray, "n"]]:
    """The points that enough rows are nearest to, and each row's nearest among them."""
    sizes = np.bincount(_nearness(rows, points).argmax(axis=1), minlength=len(points))
    points = points[sizes >= min(FEWEST_ROWS, sizes.max())]
    return points, _nearness(rows, points).argmax(axis=1)


def _nearness(rows: Matrix, points: Matrix) -> Matrix:
    return rows @ points.T - (points**2).sum(axis=1) / 2
