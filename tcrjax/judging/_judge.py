"""Hold one set of unedited rows, and measure any number of edits against it."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, PRNGKeyArray

from tcrjax.attackers import (
    MOST_ROWS,
    QUARTERS,
    RARE,
    UNREAD,
    Leakage,
    at_most,
    independent_rows,
    look_up,
    margin,
    outlier_rows,
    read,
    start_attack,
    stronger,
    with_quarters,
    workers,
)
from tcrjax.core import row_identities, seed_of
from tcrjax.datasets import TEST, Dataset, as_dataset, as_limit, class_codes, known_rows

from ._cautions import (
    FEW_OUTLIERS,
    ROWS_PER_COLUMN,
    cautions,
    dominant_columns,
    overlap,
    trace_on_new_rows,
    understated,
    unpaired,
)
from ._certify import certify
from ._held_out import HeldOut
from ._neighbours import Neighbours
from ._scorecard import Scorecard, by_concept
from ._similarity import retained
from ._utility import Head, combined, equalised, judge_head, predict, uselessness
from ._verdict import NOT_MEASURABLE, Finding, decide, rows_for

PENALTY_GRID = (0.01, 0.1, 1.0, 10.0, 100.0)  # the TCR paper's values of C
BALANCED_C = 0.01  # fixed: a weaker penalty fits the train rows' correlations again
BRIEF_ROWS = 1500  # held out, and as many others, for a first reading of the original
MOST_OUTLYING = 0.02  # more of a group than that are a cluster of it
MOST_BESIDE = 2**24  # values of the rows; with more, nothing runs beside the attack, to save memory
OUTLIER_GAP = 3.0  # times as far as any other row, for a row to be left out of the heads

Table = Float[np.ndarray, "n d"]


def without_outliers(data: Dataset) -> Dataset:
    """Rows to fit on. One sentinel value would move its group's mean, and own a direction."""
    classed = [class_codes(own) for own in data.concepts.values() if own.classes]
    groups = combined(class_codes(data.task, len(data.split)), *classed) + 1
    far = np.zeros(len(groups), bool)
    for group in np.flatnonzero(np.bincount(groups) * MOST_OUTLYING >= 1):
        own = np.flatnonzero(groups == group)
        found = outlier_rows(data.evenly(own, numbers_only=True), OUTLIER_GAP)
        far[own] = found & (found.sum() <= MOST_OUTLYING * len(own))
    return data.take(~far) if far.any() else data


class Side(NamedTuple):
    """What is measured of the features before an edit, or after it."""

    leakage: dict[str, Leakage]
    heads: dict[str, Head]


class Judge:
    """Takes the arguments of `scorecard` but `edited`, and measures the original only once.

    Unless it is to `attack`, it judges an edit as an alignment, by its neighbours.
    """

    def __init__(
        self,
        original: Any,
        concept: Any = None,
        *,
        key: PRNGKeyArray | None = None,
        limit: float = 0.1,
        score_val: bool = False,
        copies: bool | None = None,
        attack: bool = True,
        **labels: Any,
    ) -> None:
        self.limit, self.seed = as_limit(limit, "limit"), seed_of(key, "scorecard")
        self.data = data = as_dataset(original, concept, "original", copies=copies, **labels)
        if labels.get("given") is not None and data.within is not data.given:
            raise ValueError("`given` must be one column of classes. Bin continuous values.")
        self.rows = rows = HeldOut(data, score_val, data.keeps_copies_together, self.seed)
        self.trials = {name: rows.trial(name, self.seed) for name in data.concepts if attack}
        # Copies are parted only for the attacker who looks rows up: the others would just overfit.
        self.parted = {}
        if attack and data.copies is None and rows.copied.any():
            parted = HeldOut(data, score_val, False, self.seed)
            self.parted = {name: parted.trial(name, self.seed) for name in data.concepts}
        self.classed = {name: own for name, own in data.concepts.items() if own.classes}
        self.task = class_codes(data.task, len(data.features))
        self.groups = combined(self.task, *map(class_codes, self.classed.values()))
        # The rows of each split that fit or judge a head, and how many each stands for.
        self.parts = []
        for part in (np.flatnonzero(rows.split == code) for code in range(3)):
            fewer, stands_for = at_most(self.groups[part], MOST_ROWS, self.seed)
            self.parts.append((part[fewer], rows.weights[part[fewer]] * stands_for))
        used = [own for own, _ in self.parts] + [t.rows for t in self.trials.values() if t]
        self.used = np.unique(np.concatenate(used))
        self.readings: dict[bool, dict[str, Leakage]] = {}  # of the original, brief or not
        # A rare category lies far from the other rows too, and is no fault of the table.
        self.sentinels = np.zeros(len(data.features), bool) if data.has_text else None
        if self.sentinels is not None:
            self.sentinels[self.used] = outlier_rows(
                data.evenly(self.used, numbers_only=True), OUTLIER_GAP
            )

    @functools.cached_property
    def neighbours(self) -> Neighbours:
        return Neighbours(self.data, self.rows.rows, self.seed)

    @functools.cached_property
    def _original(self) -> tuple[Bool[np.ndarray, "n"], dict[str, Head]]:
        outliers = self._outliers(self.data.features)
        return outliers, self._heads(self.data.features, outliers, True)

    def scorecard(self, edited: Any) -> Scorecard:
        rows, data, edited = self.rows, self.data, self.data.like(edited, "edited")
        same = edited.shape == data.features.shape and all(
            np.array_equal(edited[part], data.features[part]) for part in (self.used[:9], self.used)
        )
        with workers() as pool:
            outliers, original_heads = self._original
            own_outliers = outliers if same else self._outliers(edited)
            few = [own for own in (outliers, own_outliers) if own.sum() <= self._few()]
            named = np.any([np.zeros_like(outliers), *few], axis=0)
            attack = None if same else self._attack([edited], pool, informed=True)
            if attack and len(self.used) * edited.shape[1] > MOST_BESIDE:
                attack = functools.partial(dict, attack())  # ends it, and frees its views
            own_heads = original_heads if same else self._heads(edited, own_outliers, False)
            share = self._retained(edited, named) if self.trials else np.nan
            search, title = self.neighbours, data.names.concept
            usual, near = search.before, search.after(edited[search.rows])
            after = Side(attack() if attack else self._unedited(pool), own_heads)
            before = Side(self._unedited(pool, after.leakage), original_heads)

        traces = {
            name: trace_on_new_rows(
                rows, edited, name, trial.held_out, after.leakage[name].directions
            )
            for name, trial in self.trials.items()
            if trial is not None and not same
        }
        heads = [{n: h for n, h in side.heads.items() if n != "groups"} for side in (before, after)]
        return Scorecard(
            {name: self._finding(name, before, after, traces.get(name, 0)) for name in self.trials},
            self.limit,
            None if data.within is None else "task" if data.within is data.task else "given",
            share,
            heads[0],
            heads[1],
            before.heads.get("groups"),
            () if data.task is None else data.task.classes or (),
            {name: own.classes for name, own in data.concepts.items()},
            data.places[named],
            float(rows.copied[rows.rows].mean()),
            (overlap(rows) if self.trials else ())
            + cautions(
                rows, data.places[named], share, [name for name, trace in traces.items() if trace]
            )
            + unpaired(data, near.recall)
            + understated(share, len(self.parts[0][0]), edited)
            + dominant_columns(data, self.used[~named[self.used]]),
            data.carriers,
            title,
            self._majority()[0],
            self.lost(heads[0], heads[1], share),
            neighbours=near.neighbours,
            mixing=by_concept(near.mixing, title),
            mixing_before=by_concept(usual.mixing, title),
            recall=near.recall,
            recall_before=usual.recall,
            searched=len(search.rows),
            aligned={} if self.trials else search.verdicts(near),
            scatter=search.scatter(edited[search.rows]),
        )

    def leakage(self) -> dict[str, Leakage]:
        """What the panel reads of the original alone."""
        with workers() as pool:
            return self._attack([self.data.features], pool, informed=False)()

    def attack(self, draws: Sequence[Table]) -> dict[str, Leakage]:
        """What the panel reads of an edit. More draws of its noise make that steadier."""
        with workers() as pool:
            return self._attack(draws, pool, informed=True)()

    def costs(self, edited: Table) -> tuple[dict[str, Head], float]:
        """The task's classifiers on these rows, and the share that they retain."""
        with workers():
            outliers = self._outliers(edited)
            share = self._retained(edited, outliers & (outliers.sum() <= self._few()))
            return self._heads(edited, outliers, False), share

    def lost(self, before: dict[str, Head], after: dict[str, Head], retained: float) -> str | None:
        """As `Scorecard.lost`, for these heads."""
        return uselessness(before, after, *self._majority(), retained)

    def independent_rows(self) -> dict[str, float]:
        """By concept, the independent rows in equal classes that the held-out ones are worth."""
        trials = self.trials.items()
        return {name: independent_rows(own.held_out) if own else 0 for name, own in trials}

    def margins(self) -> dict[str, float]:
        """By concept, where the interval of an attacker who only guesses would end."""
        return {name: margin(own.held_out) if own else 1.0 for name, own in self.trials.items()}

    def bounds(self, cells: Table) -> dict[str, float]:
        """By concept with classes, `certify` on one held-out row of each source that is new."""
        held, found = self.rows, {}
        for name, labels in self.classed.items():
            rows = np.flatnonzero(held.rows & ~held.seen & known_rows(labels) & (held.task >= 0))
            rows = np.random.default_rng(self.seed).permutation(rows)
            rows = rows[np.unique(held.sources[rows], return_index=True)[1]]
            measurable = len(rows) and len(labels.classes or ()) > 1
            own = row_identities(cells[rows]), labels[rows], held.task[rows]
            found[name] = certify(*own, 0.05 / len(self.classed)) if measurable else 1.0
        return found

    def _finding(self, name: str, before: Side, after: Side, trace: float) -> Finding:
        trial, rows, concept = self.trials[name], self.rows, self.data.concepts[name]
        if trial is None:
            count = int((rows.rows & known_rows(concept)).sum())
            found = Finding(NOT_MEASURABLE, "constant", UNREAD, UNREAD, count, rows_for(self.limit))
            return found._replace(task_reveals=rows.task_reveals(name))
        classes = list(rows.attacked_classes(name).values())
        unseen, whole = (
            1.0 if rows.mostly_seen else trace,
            len(classes) == len(concept.classes or ()),
        )
        found = decide(before.leakage[name], after.leakage[name], trial, self.limit, unseen, whole)
        labels, counts = np.unique(trial.held_out.classes, return_counts=True)
        if classes and counts.min() < RARE * counts.mean():
            found = found._replace(scarcest=(classes[labels[counts.argmin()]], int(counts.min())))
        return found._replace(task_reveals=rows.task_reveals(name))

    def _majority(self) -> tuple[float, int]:
        """The test accuracy of the train rows' commonest class, and the classes among test rows."""
        (train, train_weights), _, (test, weights) = self.parts
        known, tested = self.task[train] >= 0, self.task[test] >= 0
        if self.data.task is None or not (known.any() and tested.any()):
            return np.nan, 0
        commonest = np.bincount(self.task[train][known], train_weights[known]).argmax()
        classes = self.task[test][tested]
        return np.average(classes == commonest, weights=weights[tested]), len(np.unique(classes))

    def _few(self) -> float:
        return max(FEW_OUTLIERS * len(self.used), 1)

    def _outliers(self, features: Table) -> Bool[np.ndarray, "n"]:
        if self.sentinels is not None:
            return self.sentinels
        outliers = np.zeros(len(features), bool)
        outliers[self.used] = outlier_rows(features[self.used], OUTLIER_GAP)
        return outliers

    def _unedited(
        self, pool: Executor, after: dict[str, Leakage] | None = None
    ) -> dict[str, Leakage]:
        """What the panel reads of the original. A sample does, if it leaks twice `after`."""

        def reading(brief: bool) -> dict[str, Leakage]:
            if brief not in self.readings:
                most = BRIEF_ROWS if brief else None
                self.readings[brief] = self._attack(
                    [self.data.features], pool, False, False, most
                )()
            return self.readings[brief]

        large = any(own and len(own.rows) > 3 * BRIEF_ROWS for own in self.trials.values())
        highs = {name: 2 * own.high for name, own in (after or {}).items()}
        brief = large and highs and all(own < 1 for own in highs.values())
        return reading(bool(brief) and all(own < reading(True)[n].low for n, own in highs.items()))

    def _attack(
        self,
        draws: Sequence[Table],
        pool: Executor,
        informed: bool,
        quarters: bool = True,
        most: int | None = None,
    ) -> Callable[[], dict[str, Leakage]]:
        """An `informed` attacker also has the unedited form of the rows that it learns from."""
        tasks = (None,) if self.data.within is None else self.data.within.classes or ()

        def start(name: str) -> Callable[[], Leakage]:
            once, classes = self.trials[name], tuple(self.rows.attacked_classes(name).values())
            if once is None:
                return lambda: UNREAD
            once = once.thinned(most, self.seed) if most else once
            again = once.rows[once.scored]
            features = np.concatenate([draws[0][once.rows], *(own[again] for own in draws[1:])])
            trial, outliers = once.with_draws(len(draws)), outlier_rows(features)
            unedited = self.data.features[trial.rows] if informed else None
            finish = start_attack(features, outliers, trial, self.seed, pool, unedited)

            def ended() -> Leakage:
                found = read(trial.held_out, *finish(), tasks, classes)
                parted = self.parted.get(name)
                if parted and (guesses := look_up(draws[0][parted.rows], parted)):
                    found = stronger(found, read(parted.held_out, guesses, 0, tasks, classes))
                number = trial.continuous and trial.targets.shape[1] == 1
                if not (quarters and number) or found.low > self.limit:
                    return found
                binned = trial.in_quarters()
                answers = start_attack(features, outliers, binned, self.seed, pool)()
                return with_quarters(found, read(binned.held_out, *answers, tasks, QUARTERS))

            return ended

        if not self.trials:
            return dict
        # Each concept holds several copies of its rows, so the next starts when one has ended.
        first, *others = self.trials
        started = start(first)
        return lambda: {first: started()} | {name: start(name)() for name in others}

    def _heads(
        self, features: Table, outliers: Bool[np.ndarray, "n"], unedited: bool
    ) -> dict[str, Head]:
        task, (test, test_weights) = self.data.task, self.parts[TEST]
        if task is None or not task.classes or not (len(self.parts[0][0]) and len(test)):
            return {}
        learnable = (self.task >= 0) & (~outliers | (outliers.sum() > self._few()))
        recipes = {
            "plain": (0 * self.task, PENALTY_GRID),
            "balanced": (self.task, [BALANCED_C]),
        }
        if unedited and self.classed:
            recipes["groups"] = self.groups, PENALTY_GRID
        concepts = {
            n: (class_codes(c)[test], len(c.classes or ())) for n, c in self.classed.items()
        }
        rows, labels = ([whole[own] for own, _ in self.parts] for whole in (features, self.task))
        heads = {}
        for name, (groups, penalties) in recipes.items():
            weights = [equalised(groups[own], each * learnable[own]) for own, each in self.parts]
            if weights[0].any():
                found = predict(rows, labels, weights, penalties), labels[TEST], len(task.classes)
                heads[name] = judge_head(*found, concepts, test_weights, self.rows.sources[test])
        return heads

    def _retained(self, edited: Table, outliers: Bool[np.ndarray, "n"]) -> float:
        (train, train_weights), _, (test, test_weights) = self.parts
        own = np.concatenate([train, test])
        weights = np.concatenate([train_weights, test_weights]) * ~outliers[own]
        if not weights[: len(train)].any() or np.count_nonzero(weights[len(train) :]) < 2:
            return np.nan
        if np.array_equal(edited[own], self.data.features[own]):
            return 1.0
        pair = edited[own], self.data.evenly(own)
        share = retained(*pair, split=self.rows.split[own], weights=weights)
        alike = edited.shape == self.data.features.shape and not self.data.has_text
        if alike and len(train) < ROWS_PER_COLUMN * edited.shape[1]:
            # With about as many train rows as columns the fit fails, where doing nothing would not.
            original, weights = pair[1][len(train) :].astype(float), weights[len(train) :]
            spread = original - np.average(original, 0, weights)
            lost, whole = (weights @ (own**2).sum(1) for own in (edited[test] - original, spread))
            share = np.fmax(share, 1 - lost / whole) if whole else share
        return float(np.clip(np.asarray(share), 0, 1))
