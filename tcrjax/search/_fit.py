"""Fit a method by name, choose its settings, and judge the result."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from tcrjax.concepts import BCE, MSE, TCR, Interference, Overlap, describe
from tcrjax.core import Progress, plain, quiet, seed_of, threads
from tcrjax.datasets import TEST, TRAIN, VAL, Dataset, as_dataset, as_limit
from tcrjax.editing import Cells
from tcrjax.erasers import ALIGN, AUTO, Eraser, Erasure, Judgement, Plan, as_secret, check_options
from tcrjax.evaluation import evaluate_rows, paper_figures
from tcrjax.judging import Judge, Scorecard, sampled

from ._align import FLOOR_OPTION, best_alignment, for_alignment
from ._auto import meet_budget
from ._choose import Choice
from ._search import (
    MOST_JUDGED,
    Outcome,
    Search,
    applied,
    edited_rows,
    is_costly,
    plan_for,
    reduce_width,
    settings_to_try,
)

MOST_INDICATORS, ROWS_PER_COLUMN = 2**23, 8  # see `_within_memory`


def fit(
    method: str | None,
    features: Any,
    concept: Any = None,
    *,
    task: Any = None,
    given: Any = None,
    split: Any = None,
    source: Any = None,
    weights: Any = None,
    key: PRNGKeyArray | None = None,
    max_leakage: float = 0.1,
    options: Mapping[str, Any] | None = None,
    pca: int | None = None,
    details: bool = False,
    progress: Progress = quiet,
    copies: bool | None = None,
    secret: Any = None,
    pairs: Any = None,
) -> Erasure:
    """Fit on the train rows, choose settings on the validation rows, and judge on the others.

    "auto" and "align" then fit their choice on the train and validation rows together. This is
    `tcrjax erase` on arrays, and runs on the host. A large memory-mapped array stays on disk: all
    of its fitting rows fit LEACE, and a sample serves for everything else.

    Args:
        method: "auto" or `None`, for the eraser that meets `max_leakage` and keeps most; "align",
            for the edit that best mixes the concept's classes and keeps 85% of neighbours, or the
            option `min_neighbours`; another name in `tcr.erasers.CATALOGUE`; or two as in
            "tcr-dis+inlp".
        features, concept, task, source, weights, key, copies, pairs: as for `scorecard`.
        given: erase only what goes beyond these labels, which needs a conditional method.
        split: "train", "val" or "test" for each row. By default 60%, 20% and 20% are drawn.
        max_leakage: the scorecard's limit. It is the budget of "auto", and for other methods the
            most linear leakage that selection allows.
        options: the method's own, which are then not searched. "inlp.rounds" names one of two.
        pca: first reduce to this many principal components of the train rows.
        details: also measure the rest of what the report shows, which takes longer.
        progress: called with what is being done, the steps finished and the steps in all.
        secret: four uint32 words that decide any noise. By default the operating system draws them.

    >>> found = tcr.fit("inlp", features, concept, split=split, options={"C": 1.0})
    >>> found.settings["C"], found.feasible, list(found.scorecard.verdicts)
    (1.0, True, ['concept'])
    """
    if not isinstance(method, str | None):
        raise ValueError(
            "A method's name comes first, as in `tcr.fit('leace', features, concept)`."
        )
    seed, limit, options = seed_of(key, "fit"), as_limit(max_leakage, "max_leakage"), options or {}
    labels = {"task": task, "given": given, "split": split, "source": source, "weights": weights}
    data = as_dataset(features, concept, copies=copies, pairs=pairs, streams=True, **labels)
    data = data.for_fitting(seed)
    auto = method is None or method.strip().lower() == AUTO
    plan, secret = Plan() if auto else _plan(str(method), data), as_secret(secret)
    aligns = plan.name == ALIGN
    check_options({n: own for n, own in options.items() if not aligns or n != FLOOR_OPTION}, plan)
    grids = (m.rounds or sum(map(len, settings_to_try(m, data, options))) > 1 for m in plan)
    chooses = auto or aligns or any(grids)
    every = data.with_validation(seed) if chooses else data
    data, reduction = reduce_width(sampled(every, seed), pca)
    streamed = None
    if len(data.split) < len(every.split):
        streamed, note = _streamed(every, plan, reduction, data.width)
        # The paper's probes would take more time and memory than all the rest.
        note += " The TCR paper's figures are left out." if details else ""
        data, details = data.with_notes(note), False
    if plan and plan[0].precedes and is_costly(data):
        data = data.with_notes(
            "Training is slow at this width and number of classes, so the first setting that met "
            "the leakage limit was kept. Fix others as options, or narrow the features by PCA."
        )

    def figures(rows: np.ndarray, evaluation: Any = None) -> dict[str, Any]:
        return paper_figures(rows, data, evaluation or evaluate_rows(rows, data), seed)

    if aligns:
        data, details = for_alignment(data), False
    elif (fitting := _within_memory(data)) is not data:
        note = (
            f"With so many classes, {fitting.counts()['train']:,} train rows were used, "
            "and the TCR paper's figures are left out."
        )
        data, details = data.with_notes(note), False

    # Compiling uses one core, so the details are measured on another meanwhile.
    with threads(1) as beside:
        paper, stages = {}, {}
        if details:
            paper["before"] = beside.submit(figures, data.features)
            stages["Before"] = beside.submit(_described, data, len(plan) > 1, None)
        evaluation, first = None, None
        if auto:
            choice = meet_budget(fitting, limit, seed, secret, progress, streamed)
        elif aligns:
            choice = best_alignment(data, options, seed, progress)
        else:
            search = Search(fitting, seed, limit, options, progress, True, secret, streamed)
            outcome = search.run(plan)
            choice = _choice(plan, outcome)
            evaluation, first = outcome.chosen.evaluation, outcome.first_stage
        eraser = choice.eraser
        progress("judging the edited features", 0, 1)
        edited = edited_rows(eraser, data)
        if details:
            if first:
                stages["After the network"] = beside.submit(
                    _described, data, True, first.chosen.eraser
                )
            stages["After erasure"] = beside.submit(_described, data, len(plan) > 1, eraser)
            paper["after"] = beside.submit(figures, edited, evaluation)
        key = jax.random.key(seed)
        judge = Judge(data, key=key, limit=limit, score_val=not chooses, attack=not aligns)
        card = judge.scorecard(edited)
    whole = reduction.followed_by(eraser) if reduction else eraser
    whole = whole.about(data.origin).with_encoding(data.encoding)
    return Erasure(
        dataclasses.replace(whole, judgement=_judgement(card, data.within_name, auto)),
        card,
        choice.method,
        choice.settings,
        choice.candidates,
        choice.feasible,
        chooses,
        every.split,
        {side: own.result() for side, own in paper.items()},
        {name: own.result() for name, own in stages.items()},
        (*data.notes, *choice.notes),
        auto,
        data.drew_split,
        aligns or auto,
        judge.bounds(edited) if isinstance(eraser.stages[-1], Cells) else {},
    )


def _streamed(
    every: Dataset, plan: Plan, reduction: Eraser | None, width: int
) -> tuple[Dataset | None, str]:
    """All rows as the plan takes them, if it can use more than their sample, and a note of that."""
    assert every.stream is not None
    has_leace = not plan or "first" in plan[0].defaults
    if every.has_many_classes or not (has_leace or plan[0].streams):
        return None, (
            "The eraser was fitted on that sample. To fit it on more rows, pass `tcr.fit` an "
            "array that is in memory."
        )
    count = np.sum(every.split == TRAIN if plan else every.split != TEST)
    if reduction:
        every = every.replace(stream=every.stream.through(reduction, width))
    if has_leace:
        return every, f"LEACE saw all {count:,} fitting rows, and other stages saw that sample."
    return every, f"{plan.name} was fitted on all {count:,} train rows."


def _within_memory(data: Dataset) -> Dataset:
    """Each class takes a column for every row, so with very many only some rows are fitted."""
    if not data.has_many_classes:
        return data
    most = max(MOST_INDICATORS // data.class_count, ROWS_PER_COLUMN * data.features.shape[1])
    rows = data.at_most(most)
    # `auto` fits on the validation rows too, so they keep their usual share of the train rows.
    kept = (rows.split != VAL) | np.isin(rows.places, data.at_most(most, most // 3).places)
    return rows if kept.all() else rows.take(kept)


def _judgement(card: Scorecard, within: str | None, auto: bool) -> Judgement:
    found = card.findings.values()
    return Judgement(
        tuple(card.title or name for name in card.verdicts),
        tuple(card.verdicts.values()),
        tuple(plain(list(card.leakage.values()))),
        within,
        card.limit,
        min((own.rows for own in found), default=card.searched),
        min((own.attacker_rows for own in found), default=0),
        card.met,
        auto,
        plain(card.retained),
        plain(card.neighbours),
        plain(next(iter(card.mixing.values()), None)),
        bool(card.aligned),
    )


def _plan(method: str, data: Dataset) -> Plan:
    plan = plan_for(method, data)
    if data.given is not None and not plan.conditional:
        raise ValueError(
            f"{plan[-1].name} cannot use --given. Use a conditional method, or drop it."
        )
    return plan


def _choice(plan: Plan, outcome: Outcome) -> Choice:
    tried = tuple(
        plain(
            {
                "method": candidate.eraser.method,
                "settings": candidate.settings,
                "chosen": candidate.settings == stage.chosen.settings,
                "train_leakage": candidate.judged.train.leakage,
                "val_leakage": candidate.judged.val.leakage,
                "val_accuracy": candidate.judged.val.accuracy,
                "val_wga": candidate.judged.val.wga,
            }
        )
        for stage in (outcome.first_stage, outcome)
        if stage and len(stage.candidates) > 1
        for candidate in stage.candidates
    )
    return Choice(
        outcome.chosen.eraser, plan.name, outcome.chosen.settings, tried, outcome.feasible
    )


def _described(data: Dataset, has_network: bool, eraser: Eraser | None) -> TCR:
    """Of the train rows, or of a sample if they are many."""
    train = data.at_most(MOST_JUDGED).part(TRAIN)
    named = train.concepts | ({} if train.task is None else {str(data.names.task): train.task})
    # With R² a saddle cannot fall below the labels' own correlation, whatever a network does.
    logistic = has_network and all(labels.classes for labels in named.values())
    how = (BCE(), Interference()) if logistic else (MSE(adjusted=True), Overlap())
    rows = applied(eraser, train) if eraser else train.features
    return describe(rows, named, how[0], how[1], train.weights)
