"""Fit a method at each of its settings on train rows, and choose one on validation rows."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from tcrjax.erasers import USUAL_BATCH, Eraser, first_rounds, leace
from tcrjax.evaluation import Evaluation, Selection, equalised, evaluate, select
from tcrjax.numerics import Status
from tcrjax.report import settings_text

from ._dataset import TRAIN, VAL, Dataset
from ._methods import NETWORKS, Method, Settings
from ._output import Progress
from ._stopwatch import Seconds, timed

MOST_JUDGED = 16_384  # rows of each split that decide between networks
RARE = 0.4  # of an even share of the rows
COSTLY = 30_000_000  # rows × width × classes in a step, which then takes about a second


@dataclasses.dataclass(frozen=True)
class Options:
    """How to search. `settings` are fixed by the user, and so not searched."""

    seed: int = 0
    limit: float = 0.1
    pca: int | None = None
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if not 0 <= self.limit <= 1:
            raise ValueError(f"--limit is {self.limit:g}. Give a fraction, such as 0.1 for 10%.")


class Candidate(NamedTuple):
    """`evaluation` follows the TCR paper, and `judged` is the same as selection must see it."""

    eraser: Eraser
    settings: Settings
    evaluation: Evaluation
    judged: Evaluation
    seconds: Seconds


class Outcome(NamedTuple):
    """`first_stage` is the search for the network that the candidates follow, if there is one.

    `feasible` is `None` for a conditional method.
    """

    candidates: list[Candidate]
    chosen: Candidate
    feasible: bool | None
    first_stage: "Outcome | None" = None


def edited_rows(eraser: Eraser, features: np.ndarray) -> np.ndarray:
    """The eraser's output, padded with zero columns if its width is new.

    Probes ignore such columns, and widths that depend on the data then share compiled code.
    """
    rows = np.asarray(eraser(features))
    width = rows.shape[1]
    return rows if width == features.shape[1] else np.pad(rows, ((0, 0), (0, -width % 128)))


def evaluate_rows(features: np.ndarray, data: Dataset) -> Evaluation:
    return evaluate(features, data.concepts, task=data.task, split=data.split)


def _seeing_rare_classes(evaluation: Evaluation, rows: np.ndarray, data: Dataset) -> Evaluation:
    """With a class-balanced probe's leakage wherever the paper's would never guess a class."""
    for index, name in enumerate(evaluation.concepts):
        labels = data.concepts[name]
        if not labels.classes:
            continue
        codes = np.where(True if labels.known is None else labels.known, labels.values, -1)
        counts = np.unique(codes[(data.split == TRAIN) & (codes >= 0)], return_counts=True)[1]
        if counts.min() >= RARE * counts.mean():
            continue
        weights = sum(equalised(codes, 1.0 * (data.split == part)) for part in range(3))
        balanced = evaluate(rows, labels, split=data.split, weights=weights)
        evaluation = eqx.tree_at(
            lambda own: (own.train.leakages, own.val.leakages),
            evaluation,
            tuple(
                getattr(evaluation, part).leakages.at[index].set(getattr(balanced, part).leakage)
                for part in ("train", "val")
            ),
        )
    return evaluation


class Search:
    """The searches of one seed on one data set, which share their TCR networks.

    One network keeps two cores little busier than one. With `in_pairs`, small ones are trained
    two at a time, and their `seconds` then mean nothing.
    """

    def __init__(
        self, data: Dataset, options: Options, progress: Progress, in_pairs: bool = False
    ) -> None:
        self.data, self.options, self.progress = data, options, progress
        self.in_pairs = in_pairs and (data.split == TRAIN).sum() <= MOST_JUDGED
        self.networks: dict[str, Outcome] = {}

    def run(self, chain: Sequence[Method]) -> Outcome:
        key, following_key = jax.random.split(jax.random.key(self.options.seed))
        if len(chain) == 1:
            return self._choose(chain[0], self.data, key)
        network, follower = chain
        # As in the paper, the network is chosen by what LEACE makes of it, whatever follows.
        if network.name not in self.networks:
            self.networks[network.name] = self._choose(network, self.data, key, judge_erased=True)
        first = self.networks[network.name].chosen
        inputs = dataclasses.replace(
            self.data, features=np.asarray(first.eraser(self.data.features))
        )
        second = self._choose(follower, inputs, following_key)

        def chained(candidate: Candidate) -> Candidate:
            later = {f"{follower.name}.{name}": value for name, value in candidate.settings.items()}
            return Candidate(
                first.eraser.followed_by(candidate.eraser),
                first.settings | later,
                candidate.evaluation,
                candidate.judged,
                first.seconds.plus(candidate.seconds),
            )

        candidates = list(map(chained, second.candidates))
        return Outcome(
            candidates, chained(second.chosen), second.feasible, self.networks[network.name]
        )

    def _choose(
        self, method: Method, data: Dataset, key: Any, judge_erased: bool = False
    ) -> Outcome:
        grid, fallback = settings_to_try(method, data, self.options)
        candidates: list[Candidate] = []
        judged = data.at_most(MOST_JUDGED) if judge_erased else data

        def choice() -> Selection:
            return select([candidate.judged for candidate in candidates], self.options.limit)

        def judge(tried: Settings) -> list[Candidate]:
            found = []
            for eraser, settings, seconds in self._fits(method, tried, data, key):
                rows = edited_rows(eraser, judged.features)
                if judge_erased:
                    finish = leace(*dataclasses.replace(judged, features=rows).rows(TRAIN)[:2])
                    rows = np.asarray(finish(rows))
                evaluation = evaluate_rows(rows, judged)
                seeing = _seeing_rare_classes(evaluation, rows, judged)
                found.append(Candidate(eraser, settings, evaluation, seeing, seconds))
            return found

        with ThreadPoolExecutor(2) as pair:
            paired = self.in_pairs and method.name in NETWORKS and len(grid) > 1
            planned = pair.map(judge, grid) if paired else map(judge, grid)
            for done, tried in enumerate(grid + fallback):
                if done >= len(grid) and candidates and choice().feasible:
                    break
                title = f"{method.name} {settings_text(tried)}"
                self.progress(title, done, max(len(grid), done + 1))
                candidates += next(planned) if done < len(grid) else judge(tried)
        if not candidates:
            raise ValueError(
                f"{method.name} diverged at every setting. Try --set learning_rate=1e-3."
            )
        position, feasible = choice()
        return Outcome(candidates, candidates[position], None if method.conditional else feasible)

    def _fits(
        self, method: Method, settings: Settings, data: Dataset, key: Any
    ) -> Iterator[tuple[Eraser, Settings, Seconds]]:
        """One fit, after its shorter prefixes if it has any; nothing if it diverged."""
        features, concepts, task = data.rows(TRAIN)
        validation = data.rows(VAL) if (data.split == VAL).any() else None
        arguments: dict[str, Any] = {"task": task, "key": key, "validation": validation}
        if method.name in NETWORKS:
            arguments["then"] = None
        if method.name == "leace-given" and data.given is not None:
            arguments["given"] = data.given[data.split == TRAIN]
        eraser, seconds = timed(lambda: method.fit(features, concepts, **arguments, **settings))
        if int(eraser.status) == Status.NON_FINITE:
            return
        if method.rounds:
            fitted = int(eraser.settings["rounds"])
            fixed = "rounds" in method.own_settings(self.options.settings)
            for rounds in [] if fixed else [r for r in method.rounds if r < fitted]:
                share = seconds._replace(running=seconds.running * rounds / fitted)
                yield first_rounds(eraser, rounds), settings | {"rounds": rounds}, share
            settings = settings | {"rounds": fitted}
        yield eraser, settings, seconds


def settings_to_try(
    method: Method, data: Dataset, options: Options
) -> tuple[list[Settings], list[Settings]]:
    rank = sum(
        len(c.classes) - 1 if c.classes else int(np.prod(c.shape[1:]))
        for c in data.concepts.values()
    )
    grid, fallback = method.candidates(data.features.shape[1], rank, options.settings)
    if method.name in NETWORKS and is_costly(data):
        return grid[:1], grid[1:] + fallback
    return grid, fallback


def is_costly(data: Dataset) -> bool:
    """Whether a network trains too slowly on these rows to be tried at every setting."""
    labels = [*data.concepts.values(), data.task]
    outputs = sum(len(own.classes or "-") for own in labels if own is not None)
    rows = min(int((data.split == TRAIN).sum()), USUAL_BATCH)
    return rows * data.features.shape[1] * outputs > COSTLY
