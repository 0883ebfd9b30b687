"""What an edit does to nearest neighbours: how many it keeps, and how well it mixes classes."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from tcrjax.datasets import Dataset, class_codes

from ._utility import Codes, combined

KEPT, MIXED = 10, 30  # neighbours of each row
MOST_SEARCHED = 6000
# Neighbours are found for as many of the searched rows as this allows of rows × rows × columns.
MOST_PRODUCTS, LEAST_WIDTH, FEWEST_QUERIES = 2 * 10**9, 128, 300
MOST_PROJECTED = 2000
# For a verdict: the fewest rows, what "aligned" needs, and the gain that "partly aligned" needs.
FEWEST_FOR_VERDICT, WELL_MIXED, WELL_KEPT, CLEAR_GAIN = 5 * MIXED, 0.85, 0.75, 0.05

Table = Float[np.ndarray, "n d"]
Places = Int[np.ndarray, "m"]


class Neighbourhoods(NamedTuple):
    """The figures of one edit, as `Scorecard` describes them."""

    neighbours: float
    mixing: dict[str, float]
    recall: float


class ClassScatter(NamedTuple):
    """Held-out rows in their two principal components, and each concept's class for each."""

    before: Float[np.ndarray, "n 2"]
    after: Float[np.ndarray, "n 2"]
    classes: dict[str, Codes]


class Neighbours:
    """Searches the same `rows` of a data set in any edit of it. Its methods take only those rows.

    They are in random order, so that ties favour no class. The first `queries` are searched for.
    """

    def __init__(self, data: Dataset, held_out: Bool[np.ndarray, "n"], seed: int) -> None:
        within, random = class_codes(data.within, len(held_out)), np.random.default_rng(seed)
        rows = random.permutation(np.flatnonzero(held_out & (within >= 0)))
        if data.pairs is not None:  # partners are searched together or not at all
            ranks = random.permutation(data.pairs.max() + 1)[data.pairs[rows]]
            rows = random.permutation(rows[np.argsort(ranks, kind="stable")[:MOST_SEARCHED]])
        self.rows = rows = rows[:MOST_SEARCHED]
        self.original, self.units, self.within = data.features[rows], data.units, within[rows]
        self.pairs = None if data.pairs is None else data.pairs[rows]
        self.weights = np.ones(len(rows)) if data.weights is None else data.weights[rows]
        self.classes = {n: class_codes(c)[rows] for n, c in data.concepts.items() if c.classes}
        each = max(len(rows), 1) * max(self.original.shape[1], LEAST_WIDTH)
        self.queries = min(max(MOST_PRODUCTS // each, FEWEST_QUERIES), len(rows))

    @functools.cached_property
    def before(self) -> Neighbourhoods:
        kept = 1.0 if self._usual else np.nan
        return Neighbourhoods(kept, self._mixing(self.original), self._recall(self.original))

    def after(self, edited: Table) -> Neighbourhoods:
        if np.array_equal(edited, self.original):
            return self.before
        kept = np.full(len(edited), np.nan)
        for (own, usual), (_, found) in zip(self._usual, self._in_own_class(edited), strict=True):
            kept[own] = (usual[:, :, None] == found[:, None]).any(axis=2).mean(axis=1)
        return Neighbourhoods(self._mean(kept), self._mixing(edited), self._recall(edited))

    def verdicts(self, after: Neighbourhoods) -> dict[str, str]:
        """For each concept, the verdict on an edit whose job is to mix its classes."""

        def verdict(first: float, last: float) -> str:
            if len(self.rows) < FEWEST_FOR_VERDICT or np.isnan(last + after.neighbours):
                return "not measurable"
            if last >= WELL_MIXED and after.neighbours >= WELL_KEPT:
                return "aligned"
            return "partly aligned" if last >= first + CLEAR_GAIN else "not aligned"

        return {name: verdict(self.before.mixing[name], own) for name, own in after.mixing.items()}

    def scatter(self, edited: Table) -> ClassScatter | None:
        from sklearn.utils.extmath import randomized_svd

        def projected(rows: Table) -> Float[np.ndarray, "n 2"]:
            rows = self._evenly(rows[:MOST_PROJECTED]).astype(float)
            scores, spreads, _ = randomized_svd(rows - rows.mean(0), 2, n_iter=2, random_state=0)
            return np.pad(scores * spreads, ((0, 0), (0, 2 - len(spreads))))

        if not self.classes or len(self.rows) <= KEPT:
            return None
        classes = {name: own[:MOST_PROJECTED] for name, own in self.classes.items()}
        return ClassScatter(projected(self.original), projected(edited), classes)

    def nearest(
        self, rows: Table, places: Places, count: int = KEPT, cosine: bool = False
    ) -> Int[np.ndarray, "m count"]:
        """For the rows at `places`, the places of the nearest others, the nearest first."""
        from sklearn.neighbors import NearestNeighbors
        from sklearn.preprocessing import normalize

        rows = normalize(self._evenly(rows)) if cosine else self._evenly(rows)
        search = NearestNeighbors(n_neighbors=count + 1, algorithm="brute").fit(rows)
        found = search.kneighbors(rows[places], return_distance=False)
        # Among its copies a row need not come first, nor at all.
        itself_last = np.argsort(found == places[:, None], axis=1, kind="stable")
        return np.take_along_axis(found, itself_last[:, :count], axis=1)

    def _evenly(self, rows: Table) -> Table:
        alike = self.units is not None and len(self.units) == rows.shape[1]
        return rows / self.units if alike else rows

    def _in_groups(
        self, rows: Table, groups: Codes, count: int
    ) -> Iterator[tuple[Places, Int[np.ndarray, "m count"]]]:
        """Each group's queries, and their neighbours in it: never more than half of its rows."""
        for group in np.unique(groups[: self.queries]):
            members = np.flatnonzero(groups == group)
            queries = np.flatnonzero(members < self.queries)
            if fewer := min(count, (len(members) - 1) // 2):
                yield members[queries], members[self.nearest(rows[members], queries, fewer)]

    def _in_own_class(self, rows: Table) -> list[tuple[Places, Int[np.ndarray, "m count"]]]:
        labels = self.within, *(own + 1 for own in self.classes.values())
        return list(self._in_groups(rows, combined(*labels), KEPT)) if len(rows) else []

    @functools.cached_property
    def _usual(self) -> list[tuple[Places, Int[np.ndarray, "m count"]]]:
        return self._in_own_class(self.original)

    def _mixing(self, rows: Table) -> dict[str, float]:
        searches = list(self._in_groups(rows, self.within, MIXED)) if self.classes else []
        mixing = {}
        for name, classes in self.classes.items():
            others, by_chance = np.full((2, len(rows)), np.nan)
            for own, found in searches:
                among = classes[(self.within == self.within[own[0]]) & (classes >= 0)]
                known = classes[found] >= 0
                usable = (classes[own] >= 0) & known.any(axis=1)
                own, found, known = own[usable], found[usable], known[usable]
                others[own] = (known & (classes[found] != classes[own, None])).sum(1) / known.sum(1)
                by_chance[own] = 1 - np.bincount(among)[classes[own]] / len(among)
            mixing[name] = self._mean(others) / (self._mean(by_chance) or np.nan)
        return mixing

    def _recall(self, rows: Table) -> float:
        if self.pairs is None:
            return np.nan
        partners = np.bincount(self.pairs)[self.pairs] - 1
        own = np.flatnonzero(partners)[: self.queries]
        if not len(own):
            return np.nan
        found = self.nearest(rows, own, partners.max(), cosine=True)
        counted = np.arange(found.shape[1]) < partners[own, None]
        hits = (counted & (self.pairs[found] == self.pairs[own, None])).sum(axis=1)
        return float(np.average(hits / partners[own], weights=self.weights[own]))

    def _mean(self, values: Float[np.ndarray, "n"]) -> float:
        known = ~np.isnan(values)
        weights = self.weights[known]
        return float(np.average(values[known], weights=weights)) if known.any() else np.nan
