"""Fit a method at each of its settings on train rows, and choose one on validation rows."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from tcrjax.core import Progress, Status, settings_text, threads
from tcrjax.datasets import TRAIN, VAL, Dataset
from tcrjax.erasers import (
    USUAL_BATCH,
    Eraser,
    Method,
    Options,
    Plan,
    first_rounds,
    leace,
    pca,
    plan_of,
)
from tcrjax.evaluation import Evaluation, Selection, evaluate_rows, seeing_rare_classes, select

from ._family import streamed_leace
from ._stopwatch import Seconds, timed

MOST_JUDGED = 16_384  # rows of each split that decide between networks
COSTLY = 30_000_000  # rows × width × classes in a step, which then takes about a second


class Candidate(NamedTuple):
    """One fit. `evaluation` follows the TCR paper, and `judged` is how selection sees it."""

    eraser: Eraser
    settings: Options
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


def plan_for(name: str, data: Dataset) -> Plan:
    """The named method, if the rows have the labels that it needs."""
    plan = plan_of(name, data.given is not None)
    for method in plan:
        takes_given = "given" in method.defaults and data.given is not None
        if method.needs_task and data.task is None and not takes_given:
            raise ValueError(
                f"The method {name!r} needs the task that it should keep. Add --task, or `task=`."
            )
        if method.conditional and not takes_given and data.other_given is not None:
            raise ValueError(f"{method.name} erases given the task. Drop --given, or use leace.")
    return plan


def reduce_width(data: Dataset, components: int | None) -> tuple[Dataset, Eraser | None]:
    """The rows in the leading components of the train rows, and the map to those."""
    if components is None:
        return data, None
    train = data.part(TRAIN)
    most = min(len(train.features) - 1, train.features.shape[1])
    if not 1 <= components <= most:
        raise ValueError(f"pca must be from 1 to {most} for these train rows, not {components}.")
    reduction = pca(train.features, components, weights=train.weights)
    note = f"Reduced to {components} principal components; 'unedited' figures are of those."
    return data.with_notes(note).replace(features=np.asarray(reduction(data.features))), reduction


def applied(eraser: Eraser, data: Dataset) -> np.ndarray:
    return np.asarray(eraser(data.features, data.concepts if eraser.needs_label else None))


def edited_rows(eraser: Eraser, data: Dataset) -> np.ndarray:
    """The eraser's output, padded with zero columns if its width is new.

    Probes ignore such columns, and widths that depend on the data then share compiled code.
    """
    rows = applied(eraser, data)
    width = rows.shape[1]
    return rows if width == data.features.shape[1] else np.pad(rows, ((0, 0), (0, -width % 128)))


def is_costly(data: Dataset) -> bool:
    """Whether a network trains too slowly on these rows to be tried at every setting."""
    outputs = sum(len(own.classes or "-") for own in (*data.concepts.values(), data.task) if own)
    rows = min(int((data.split == TRAIN).sum()), USUAL_BATCH)
    return rows * data.width * outputs > COSTLY


def settings_to_try(
    method: Method, data: Dataset, options: Mapping[str, Any]
) -> tuple[list[Options], list[Options]]:
    rank = sum(
        len(c.classes) - 1 if c.classes else int(np.prod(c.shape[1:]))
        for c in data.concepts.values()
    )
    grid, fallback = method.candidates(data.width, rank, options)
    return (
        (grid[:1], grid[1:] + fallback) if method.precedes and is_costly(data) else (grid, fallback)
    )


@dataclasses.dataclass
class Search:
    """The searches of one seed on one data set, which share their networks.

    `options` are fixed by the user, and so not searched. One network keeps two cores little busier
    than one. With `in_pairs`, small ones are trained two at a time, and their `seconds` then mean
    nothing. If `data` is a sample of `streamed`, then that fits whatever needs only moments.
    """

    data: Dataset
    seed: int
    limit: float
    options: Mapping[str, Any]
    progress: Progress
    in_pairs: bool = False
    secret: Any = dataclasses.field(default=None, repr=False)
    streamed: Dataset | None = None
    networks: dict[str, Outcome] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def _first(self) -> Eraser | None:
        return streamed_leace(self.streamed.part(TRAIN)) if self.streamed else None

    def run(self, plan: Plan) -> Outcome:
        key, following_key = jax.random.split(jax.random.key(self.seed))
        if len(plan) == 1:
            return self._choose(plan[0], self.data, key)
        network, follower = plan
        # As in the paper, the network is chosen by what LEACE makes of it, whatever follows.
        if network.name not in self.networks:
            self.networks[network.name] = self._choose(network, self.data, key, judge_erased=True)
        first = self.networks[network.name].chosen
        inputs = self.data.replace(features=np.asarray(first.eraser(self.data.features)))
        second = self._choose(follower, inputs, following_key)

        def chained(candidate: Candidate) -> Candidate:
            later = {f"{follower.name}.{name}": value for name, value in candidate.settings.items()}
            return candidate._replace(
                eraser=first.eraser.followed_by(candidate.eraser),
                settings=first.settings | later,
                seconds=first.seconds.plus(candidate.seconds),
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
        if self.streamed and method.streams:  # with one candidate, only its leakage is wanted
            judged = data.replace(task=None).at_most(MOST_JUDGED // 2)

        def choice() -> Selection:
            return select([candidate.judged for candidate in candidates], self.limit)

        def judge(tried: Options) -> list[Candidate]:
            found = []
            for eraser, settings, seconds in self._fits(method, tried, data, key):
                rows = edited_rows(eraser, judged)
                if judge_erased:
                    train = judged.replace(features=rows).part(TRAIN)
                    finish = leace(train.features, train.concepts, weights=train.weights)
                    rows = np.asarray(finish(rows))
                evaluation = evaluate_rows(rows, judged)
                seeing = seeing_rare_classes(evaluation, rows, judged)
                found.append(Candidate(eraser, settings, evaluation, seeing, seconds))
            return found

        with threads(2) as pair:
            small = self.in_pairs and (data.split == TRAIN).sum() <= MOST_JUDGED
            paired = small and method.precedes and len(grid) > 1
            planned = pair.map(judge, grid) if paired else map(judge, grid)
            for done, tried in enumerate(grid + fallback):
                if done >= len(grid) and candidates and choice().feasible:
                    break
                title = f"{method.name} {settings_text(tried)}"
                self.progress(title, done, max(len(grid), done + 1))
                candidates += next(planned) if done < len(grid) else judge(tried)
        if not candidates:
            raise ValueError(f"{method.name} diverged at every setting. Try learning_rate=1e-3.")
        position, feasible = choice()
        conditional = candidates[position].eraser.conditional
        return Outcome(candidates, candidates[position], None if conditional else feasible)

    def _fits(
        self, method: Method, settings: Options, data: Dataset, key: Any
    ) -> Iterator[tuple[Eraser, Options, Seconds]]:
        """One fit, after its shorter prefixes if it has any; nothing if it diverged."""
        streamed = self.streamed if data is self.data else None  # and not a network's output
        every = streamed.part(TRAIN).for_moments() if streamed and method.streams else None
        train, val = every or data.part(TRAIN), data.part(VAL)
        validation = (val.features, val.concepts, val.task) if len(val.features) else None
        arguments: Options = {
            "task": train.task,
            "weights": train.weights,
            "validation": validation,
        }
        arguments |= {"then": None} if method.precedes else {}
        if method.conditional and "given" in method.defaults:
            arguments["given"] = train.other_given
        arguments |= {"units": train.units} if "units" in method.defaults else {}
        arguments |= {"secret": self.secret} if "secret" in method.defaults else {}
        arguments |= {"first": self._first} if streamed and "first" in method.defaults else {}
        eraser, seconds = timed(
            lambda: method.fit(train.features, train.concepts, key=key, **arguments, **settings)
        )
        if int(eraser.status) == Status.NON_FINITE:
            return
        if method.rounds:
            fitted = int(eraser.settings["rounds"])
            fixed = "rounds" in method.own_options(self.options)
            for rounds in [] if fixed else [r for r in method.rounds if r < fitted]:
                share = seconds._replace(running=seconds.running * rounds / fitted)
                yield first_rounds(eraser, rounds), settings | {"rounds": rounds}, share
            settings = settings | {"rounds": fitted}
        yield eraser, settings, seconds
