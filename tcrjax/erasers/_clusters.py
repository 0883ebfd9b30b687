"""CLUSTERS: merge rows into clusters that hold the concept's classes in equal shares."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int

from tcrjax.core import (
    as_scalar,
    closed_form,
    closed_step,
    needed,
    repeat_while,
    safe_divide,
    safe_sqrt,
    shares,
    xp,
)
from tcrjax.numerics import gram

from ._catalogue import catalogued
from ._cells import nearest_cells
from ._eraser import Eraser
from ._white import Matrix, Whitened, class_means, leading, members_of, whitened

MOST_CELLS, ROWS_PER_CELL = 256, 20  # before any are merged
PRICE = 4.0  # of the concept's variance between clusters, at strength 1


@catalogued(
    "clusters",
    guarantee=f"At most {MOST_CELLS} distinct outputs. On held-out rows, `certify` then bounds "
    "what any attacker reads, and `fit` reports that bound.",
    conditional=True,
    stronger="double its strength, which is 1 by default",
)
def clusters(
    features: Any,
    concept: Any,
    *,
    task: Any = None,
    weights: Any = None,
    key: Any = None,
    validation: Any = None,
    given: Any = None,
    units: Any = None,
    strength: float = 1.0,
    after_leace: bool = True,
) -> Eraser:
    """Replace each row by the mean of its cluster. Unlike noise, this hides rows that repeat.

    After LEACE, the rows are cut into small cells. Cells are then merged, as in Ward's clustering,
    for as long as that evens out the concept by more than it costs in variance and in the task. It
    is meant for coarse tables.

    Args:
        features, concept, task, weights, given, units: as for `blur`.
        key, validation: not used.
        strength: more gives fewer clusters, and less leakage.
        after_leace: whether LEACE comes first. With many classes and few columns it leaves little.

    >>> eraser = tcr.erasers.clusters(features, concept, task=task, strength=4)
    >>> 1 < len(np.unique(eraser(features), axis=0)) <= 10
    True
    """
    strength = as_scalar(strength, "strength", 0, np.inf, strict=True)
    white = whitened(features, concept, task, given, weights, units, after_leace)
    return clustered(white, small_cells(white), strength)


class SmallCells(NamedTuple):
    """What the erasers of all strengths share, for one set of rows.

    Attributes:
        metric, points: a row's cell is that of the point nearest to `rows @ metric`.
        sizes: each cell's share of the rows.
        means, hidden: its mean of the white rows, and of the concept beyond the task.
        chance: the sampling error by which even a perfectly even cluster is off on new rows.
    """

    metric: Matrix
    points: Matrix
    sizes: Float[Array, "cells"]
    means: Matrix
    hidden: Matrix
    chance: Float[Array, ""]


@closed_step
def small_cells(white: Whitened) -> SmallCells:
    importance, axes = leading(white.importance)
    metric, share = axes * safe_sqrt(importance)[None], shares(white.sample.weights)
    rows, hidden = white.rows @ metric, _concept_beyond_task(white)
    members = members_of(_bisected(rows, share), MOST_CELLS, share)
    points, members = nearest_cells(rows, members[needed(members.any(axis=1))], share)
    means = (class_means(own, members) for own in (white.rows, hidden))
    return SmallCells(
        metric, points, members.sum(axis=1), *means, share**2 @ (hidden**2).sum(axis=1)
    )  # type: ignore[call-arg]


@closed_form
def clustered(white: Whitened, cells: SmallCells, strength: Any) -> Eraser:
    price, count = PRICE * strength**2, len(cells.sizes)
    kept, hidden = cells.means @ cells.metric, xp.sqrt(price) * cells.hidden
    cluster = merged(kept, hidden, cells.sizes, price * cells.chance)
    members = members_of(cluster, count, cells.sizes)
    outputs = class_means(cells.means, members)[cluster]
    stages = white.cell_stages(cells.metric, cells.points, outputs, cells.sizes > 0)
    settings = {"strength": strength, "clusters": members.any(axis=1).sum()} | white.settings
    return white.eraser(
        "clusters", stages, after_leace=white.linear.method != "identity", **settings
    )


def merged(kept: Matrix, hidden: Matrix, sizes: Float[Array, "k"], reward: Any) -> Int[Array, "k"]:
    """Each cell's cluster. A merge gains `reward` and the variance of `hidden`, less `kept`'s."""
    cells = xp.arange(len(sizes))

    def with_gains(products: Matrix, sizes: Array, cluster: Array) -> tuple[Array, ...]:
        lengths, pairs = xp.diag(products), xp.outer(sizes, sizes)
        apart = lengths[:, None] + lengths[None] - 2 * products
        gains = safe_divide(pairs, sizes[:, None] + sizes[None]) * apart
        possible = (pairs > 0) & (cells[:, None] < cells[None])
        return products, sizes, cluster, xp.where(possible, gains, -xp.inf)

    def merge(state: tuple[Array, ...]) -> tuple[Array, ...]:
        products, sizes, cluster, gains = state
        first, second = xp.divmod(gains.argmax(), len(sizes))
        total, into = sizes[first] + sizes[second], cells == first
        mix = xp.where(into | (cells == second), sizes / total, 0)
        products = xp.where(into[:, None], (mix @ products)[None], products)
        products = xp.where(into[None], (products @ mix)[:, None], products)
        sizes = xp.where(into, total, xp.where(cells == second, 0, sizes))
        return with_gains(products, sizes, xp.where(cluster == second, first, cluster))

    start = with_gains(hidden @ hidden.T - kept @ kept.T, sizes, cells)
    return repeat_while(lambda state: state[-1].max() + reward > 0, merge, start)[2]


def _bisected(rows: Matrix, share: Float[Array, "n"]) -> Int[Array, "n"]:
    """Cells made by cutting the one of most variance across its principal axis, again and again."""
    cells = xp.arange(MOST_CELLS)

    def about_mean(own: Array) -> tuple[Float[Array, "d"], Matrix]:
        """A cell's mean, and rows whose products are its scatter, or 0 if it cannot be cut."""
        used, divisible = needed(own), (own & (share > 0)).sum() >= 2 * ROWS_PER_CELL
        weights = (share * own)[used]
        mean = safe_divide(weights @ rows[used], weights.sum())
        return mean, (rows[used] - mean[None]) * safe_sqrt(weights * divisible)[:, None]

    def cut(state: tuple[Array, ...]) -> tuple[Array, ...]:
        codes, variances, count = state
        widest = variances.argmax()
        mean, scaled = about_mean(codes == widest)
        axis = leading(gram(scaled), 1)[1][:, 0]
        codes = xp.where((codes == widest) & (rows @ axis > mean @ axis), count, codes)
        for code in (widest, count):
            variances = xp.where(
                cells == code, (about_mean(codes == code)[1] ** 2).sum(), variances
            )
        return codes, variances, count + 1

    def going(state: tuple[Array, ...]) -> Array:
        return (state[2] < MOST_CELLS) & (state[1].max() > 1e-9)

    codes = xp.zeros(len(rows), cells.dtype)
    variances = xp.where(cells == 0, (about_mean(codes == 0)[1] ** 2).sum(), 0)
    return repeat_while(going, cut, (codes, variances, cells[1]))[0]


def _concept_beyond_task(white: Whitened) -> Matrix:
    """A column for each task class and concept class: its indicator, less its share there."""
    columns = []
    for index in range(len(white.sample.layout)):
        classes = white.concept_classes(index)
        for task in members_of(*white.task_classes(), white.sample.weights):
            members = members_of(*classes, task)
            sizes = members.sum(axis=1, keepdims=True)
            # Divided by the share, as leakage counts a rare class as much as a common one.
            beyond = safe_divide((members != 0) * sizes.sum(), sizes) - 1
            used, count = (sizes > 0) & members.any(axis=0)[None], (sizes > 0).sum()
            columns.append(xp.where(used, beyond, 0) / xp.sqrt(xp.maximum(count, 1)))
    return xp.concatenate(columns).T
