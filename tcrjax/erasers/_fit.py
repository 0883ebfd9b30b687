"""Fit a method by name, choose its settings, and judge the result."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Int, PRNGKeyArray

from tcrjax.concepts import BCE, MSE, TCR, Interference, Overlap, describe
from tcrjax.core import Shown, plain, seed_of, settings_text, threads
from tcrjax.evaluation import (
    TRAIN,
    Dataset,
    Judge,
    Scorecard,
    as_dataset,
    as_limit,
    evaluate_rows,
    paper_figures,
)

from ._catalogue import Options, check_options
from ._eraser import Eraser
from ._search import (
    MOST_JUDGED,
    Outcome,
    Progress,
    Search,
    edited_rows,
    is_costly,
    plan_for,
    quiet,
    reduce_width,
    settings_to_try,
)


class Erasure(Shown):
    """The result of `fit`.

    Attributes:
        eraser: the chosen one, with any reduction before it.
        scorecard: its verdicts and costs, on rows that neither fitted nor chose it.
        method, settings: its name, and the options that were chosen or fixed.
        candidates: wherever there was a choice, each one's settings and validation figures.
        feasible: whether its linear leakage was within the limit on train and validation rows;
            `None` for a conditional method.
        split: 0, 1 or 2 for each row of positive weight, as it served to train, choose or test.
        paper, described: with `details`, the TCR paper's figures "before" and "after", and the TCR
            of the train rows at each stage.
        notes: what was decided on the caller's behalf.

    >>> found = tcr.fit("leace-given", features, concept, task=task, split=split)
    >>> found.eraser.conditional, found.met, found.candidates
    (True, False, ())
    """

    eraser: Eraser
    scorecard: Scorecard
    method: str
    settings: Options
    candidates: tuple[dict[str, Any], ...]
    feasible: bool | None
    chosen_on_val: bool
    split: Int[np.ndarray, "n"]
    paper: dict[str, Any]
    described: dict[str, TCR]
    notes: tuple[str, ...]
    _unstacked = "split", 1

    @property
    def met(self) -> bool:
        """Whether the scorecard says "removed" of every concept."""
        return set(self.scorecard.verdicts.values()) == {"removed"}

    def _text(self) -> list[Any]:
        method = ", ".join(filter(None, [self.method, settings_text(self.settings)]))
        return [str(self.scorecard), "", *self.notes, f"Method: {method}."]

    def _drawn(self) -> Scorecard:
        return self.scorecard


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
    copies: bool = True,
) -> Erasure:
    """Fit on the train rows, choose settings on the validation rows, and judge on the others.

    This is `tcrjax erase` on arrays. It runs on the host.

    Args:
        method: a name in `tcr.erasers.CATALOGUE`, or two as in "tcr-dis+inlp". `None` is
            "tcr-dis+leace" with a task, and "leace" without one or with `given`.
        features, concept, task, source, weights, key, copies: as for `scorecard`.
        given: erase only what goes beyond these labels, which needs a conditional method.
        split: "train", "val" or "test" for each row. By default 60%, 20% and 20% are drawn.
        max_leakage: the scorecard's limit, and the most linear leakage that selection allows.
        options: the method's own, which are then not searched. "inlp.rounds" names one of two.
        pca: first reduce to this many principal components of the train rows.
        details: also measure the rest of what the report shows, which takes longer.
        progress: called with what is being done, the steps finished and the steps in all.

    >>> found = tcr.fit("inlp", features, concept, split=split, options={"C": 1.0})
    >>> found.settings["C"], found.feasible, found.scorecard.verdicts  # from 50 test rows
    (1.0, True, {'concept': 'not measurable'})
    """
    if not isinstance(method, str | None):
        raise ValueError(
            "A method's name comes first, as in `tcr.fit('leace', features, concept)`."
        )
    seed, limit, options = seed_of(key, "fit"), as_limit(max_leakage, "max_leakage"), options or {}
    labels = {"task": task, "given": given, "split": split, "source": source, "weights": weights}
    data = as_dataset(features, concept, copies=copies, **labels).for_fitting(seed)
    if method is None and data.task is None and data.given is None:
        data = data.noting(
            "No task was given, so the method is LEACE and only leakage is measured."
        )
    trains = data.task is not None and data.given is None
    plan = plan_for(method or ("tcr-dis" if trains else "leace"), data)
    if data.given is not None and not plan.conditional:
        raise ValueError(
            f"{plan[-1].name} cannot use --given. Use a conditional method, or drop it."
        )
    check_options(options, plan)
    chooses = any(m.rounds or sum(map(len, settings_to_try(m, data, options))) > 1 for m in plan)
    data, reduction = reduce_width(data.with_validation(seed) if chooses else data, pca)
    if plan[0].precedes and is_costly(data):
        data = data.noting(
            "Training is slow at this width and number of classes, so the first setting that met "
            "the leakage limit was kept. Fix others as options, or narrow the features by PCA."
        )

    def figures(rows: np.ndarray, evaluation: Any = None) -> dict[str, Any]:
        return paper_figures(rows, data, evaluation or evaluate_rows(rows, data), seed)

    # Compiling uses one core, so the details are measured on another meanwhile.
    with threads(1) as beside:
        paper, stages = {}, {}
        if details:
            paper["before"] = beside.submit(figures, data.features)
            stages["Before"] = beside.submit(_described, data, len(plan) > 1, None)
        outcome = Search(data, seed, limit, options, progress, in_pairs=True).run(plan)
        eraser = outcome.chosen.eraser
        progress("attacking the erased features", 0, 1)
        edited = edited_rows(eraser, data.features)
        if details:
            if first := outcome.first_stage:
                stages["After the network"] = beside.submit(
                    _described, data, True, first.chosen.eraser
                )
            stages["After erasure"] = beside.submit(_described, data, len(plan) > 1, eraser)
            paper["after"] = beside.submit(figures, edited, outcome.chosen.evaluation)
        judge = Judge(data, key=jax.random.key(seed), limit=limit, score_val=not chooses)
        card = judge.scorecard(edited)
    return Erasure(
        (reduction.followed_by(eraser) if reduction else eraser).with_encoding(data.encoding),
        card,
        plan.name,
        outcome.chosen.settings,
        _tried(outcome),
        outcome.feasible,
        chooses,
        data.split,
        {side: own.result() for side, own in paper.items()},
        {name: own.result() for name, own in stages.items()},
        data.notes,
    )


def _tried(outcome: Outcome) -> tuple[dict[str, Any], ...]:
    return tuple(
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


def _described(data: Dataset, has_network: bool, eraser: Eraser | None) -> TCR:
    """Of the train rows, or of a sample if they are many."""
    train = data.at_most(MOST_JUDGED).part(TRAIN)
    named = train.concepts | ({} if train.task is None else {str(data.names.task): train.task})
    # With R² a saddle cannot fall below the labels' own correlation, whatever a network does.
    logistic = has_network and all(labels.classes for labels in named.values())
    how = (BCE(), Interference()) if logistic else (MSE(adjusted=True), Overlap())
    rows = eraser(train.features) if eraser else train.features
    return describe(rows, named, how[0], how[1], train.weights)
