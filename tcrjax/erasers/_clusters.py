"""CLUSTERS: merge rows into clusters that hold the concept's classes in equal shares."""

from typing import Any

import numpy as np
from jaxtyping import Float, Int

from tcrjax.core import as_scalar, require_concrete, row_identities

from ._catalogue import catalogued
from ._cells import nearest_cells
from ._eraser import Eraser
from ._white import Matrix, Whitened, class_means, host_eraser, leading, whitened

MOST_CELLS, ROWS_PER_CELL = 256, 20  # before any are merged
PRICE = 4.0  # of the concept's variance between clusters, at strength 1


@catalogued(
    "clusters",
    guarantee=f"At most {MOST_CELLS} distinct outputs. On held-out rows, `certify` then bounds "
    "what any attacker reads, and `fit` reports that bound.",
    conditional=True,
    traceable=False,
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
    is meant for coarse tables, and is fitted on the host.

    Args:
        features, concept, task, weights, given, units: as for `blur`.
        key, validation: not used.
        strength: more gives fewer clusters, and less leakage.
        after_leace: whether LEACE comes first. With many classes and few columns it leaves little.

    >>> eraser = tcr.erasers.clusters(features, concept, task=task, strength=4)
    >>> 1 < len(np.unique(eraser(features), axis=0)) <= 10
    True
    """
    require_concrete("clusters", strength)
    strength = float(as_scalar(strength, "strength", 0, np.inf, strict=True))
    white = whitened("clusters", features, concept, task, given, weights, units, after_leace)
    return SmallCells(white, units is not None).eraser(strength)


class SmallCells:
    """What the erasers of all strengths share, for one set of rows."""

    def __init__(self, white: Whitened, customised: bool = False) -> None:
        importance, axes = leading(white.importance)
        metric = axes * np.sqrt(np.maximum(importance, 0))
        rows, shares = white.rows @ metric, white.sample.weights / white.sample.weights.sum()
        points, codes = nearest_cells(rows, class_means(rows, _bisected(rows, shares), shares))
        self.white, self.sizes = white, np.bincount(codes, shares)
        self.metric, self.points = metric, points
        hidden = _concept_beyond_task(white)
        self.means, self.kept, self.hidden = (
            class_means(own, codes, shares) for own in (white.rows, rows, hidden)
        )
        # However even a cluster is on these rows, on new ones it is off by its sampling error.
        self.chance = shares**2 @ (hidden**2).sum(axis=1)
        self.settings = {"after_leace": white.linear.method != "identity"} | white.settings(
            customised
        )

    def eraser(self, strength: float) -> Eraser:
        price = PRICE * strength**2
        cluster = merged(self.kept, np.sqrt(price) * self.hidden, self.sizes, price * self.chance)
        outputs = class_means(self.means, cluster, self.sizes)[cluster]
        stages = self.white.cell_stages(self.metric, self.points, outputs)
        settings: Any = {"strength": strength, "clusters": cluster.max() + 1} | self.settings
        return host_eraser("clusters", stages, **settings)


def merged(
    kept: Matrix, hidden: Matrix, sizes: Float[np.ndarray, "k"], reward: float
) -> Int[np.ndarray, "k"]:
    """Each cell's cluster. A merge gains `reward` and the variance of `hidden`, less `kept`'s."""
    products = hidden @ hidden.T - kept @ kept.T
    cluster, sizes = np.arange(len(sizes)), sizes.copy()
    while True:
        lengths, pairs = np.diag(products), np.outer(sizes, sizes)
        totals = np.maximum(sizes[:, None] + sizes, 1e-300)
        gains = pairs / totals * (lengths[:, None] + lengths - 2 * products)
        gains[(pairs == 0) | np.eye(len(sizes), dtype=bool)] = -np.inf
        first, second = np.unravel_index(gains.argmax(), gains.shape)
        if gains[first, second] + reward <= 0:
            return np.unique(cluster, return_inverse=True)[1]
        shares = sizes[[first, second]] / totals[first, second]
        products[first] = shares @ products[[first, second]]
        products[:, first] = products[:, [first, second]] @ shares
        sizes[first], sizes[second] = totals[first, second], 0
        cluster[cluster == second] = first


def _bisected(rows: Matrix, shares: Float[np.ndarray, "n"]) -> Int[np.ndarray, "n"]:
    """Cells made by cutting the one of most variance across its principal axis, again and again."""
    codes, kinds = np.zeros(len(rows), int), row_identities(rows)

    def scatter(code: int) -> Matrix:
        own = codes == code
        centred = rows[own] - np.average(rows[own], 0, shares[own])
        divisible = own.sum() >= 2 * ROWS_PER_CELL and (kinds[own] != kinds[own][0]).any()
        return (centred.T * shares[own]) @ centred * divisible

    scatters = [scatter(0)]
    while len(scatters) < MOST_CELLS:
        widest = int(np.argmax([np.trace(own) for own in scatters]))
        if np.trace(scatters[widest]) <= 1e-9:
            break
        own = np.flatnonzero(codes == widest)
        places = rows[own] @ leading(scatters[widest], 1)[1][:, 0]
        codes[own[places > np.average(places, weights=shares[own])]] = len(scatters)
        scatters[widest] = scatter(widest)
        scatters.append(scatter(len(scatters)))
    return codes


def _concept_beyond_task(white: Whitened) -> Matrix:
    """A column for each task class and concept class: its indicator, less its share there."""
    weights, tasks = white.sample.weights, white.task_classes
    columns = [np.zeros((len(weights), 1))]
    for index in range(len(white.sample.layout)):
        classes = white.concept_classes(index)
        for task in np.unique(tasks):
            own = weights * ((tasks == task) & (classes >= 0))
            members = classes[:, None] == np.unique(classes[own > 0])
            shares = own @ members / max(own.sum(), 1e-300)
            # Divided by the share, as leakage counts a rare class as much as a common one.
            columns.append((members / shares - 1) * (own > 0)[:, None] / max(len(shares), 1) ** 0.5)
    return np.hstack(columns)
