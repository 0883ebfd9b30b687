"""CELLS: quantise to a few outputs that serve the task, so that leakage can be bounded."""

from typing import Any

from jaxtyping import Array, Float

from tcrjax.core import check_count, closed_form, map_rows, needed, xp

from ._catalogue import catalogued
from ._eraser import Eraser
from ._rows import require_one_label
from ._white import (
    ABSENT,
    Matrix,
    Whitened,
    class_means,
    class_numbers,
    members_of,
    quantile_bins,
    whitened,
)

FEWEST_ROWS = 5  # in a cell, whose centre would otherwise give a row away


@catalogued(
    "cells",
    guarantee="At most `levels` outputs for each task class. On held-out rows, `certify` then "
    "bounds what any attacker reads, and `fit` reports that bound.",
    needs_task=True,
    conditional=True,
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
    but the task survives.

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
    white = whitened(features, concept, task, given, weights, None)
    require_one_label(white.task, "task", "cells")
    return quantiser(white, levels)


@closed_form
def quantiser(white: Whitened, levels: int) -> Eraser:
    rows, weights = white.rows @ white.task_axes, white.sample.weights
    members = members_of(*class_numbers(white.task, weights, len(rows)), weights)
    if levels > 1 and len(members) > 1:
        scores = _nearness(rows, members)
        guesses, best = scores.argmax(axis=1), xp.sort(scores)[:, -2:]
        bins = map_rows(
            lambda own: own * quantile_bins(best[:, 1] - best[:, 0], own, levels),
            members_of(guesses, len(members), weights) != 0,
        )
        members = members_of(guesses * levels + bins.sum(axis=0), len(members) * levels, weights)
    points, members = nearest_cells(rows, members, weights)
    cells = points, class_means(white.rows, members), members.any(axis=1)
    return white.eraser("cells", white.cell_stages(white.task_axes, *cells), levels=levels)


def nearest_cells(
    rows: Matrix, members: Matrix, weights: Float[Array, "n"]
) -> tuple[Matrix, Float[Array, "cells n"]]:
    """The groups' means, and the rows nearest to each. One that too few are nearest to has none."""

    def nearest(members: Matrix) -> Matrix:
        return members_of(_nearness(rows, members).argmax(axis=1), len(members), weights)

    sizes = (nearest(members) != 0).sum(axis=1)
    large = sizes >= xp.minimum(FEWEST_ROWS, sizes.max())
    members = (members * large[:, None])[needed(large)]
    return class_means(rows, members), nearest(members)


def _nearness(rows: Matrix, members: Matrix) -> Matrix:
    points = class_means(rows, members)
    offsets = xp.where(members.any(axis=1), -(points**2).sum(axis=1) / 2, ABSENT)
    return rows @ points.T + offsets[None]
