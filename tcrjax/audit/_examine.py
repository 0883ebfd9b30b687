"""Every audit of one eraser, in one call."""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from tcrjax.core import Grid, Progress, Shown, as_features, quiet, seed_of, threads
from tcrjax.datasets import TEST, TRAIN, VAL, Dataset, as_dataset, check_keywords, split_codes
from tcrjax.erasers import Eraser, check_options
from tcrjax.judging import Scorecard, scorecard
from tcrjax.search import plan_for

from ._count import Count, erasure_count
from ._dimensions import Dimensions, dimensions
from ._equivariance import Equivariance, equivariance
from ._fresh_attacker import Attack, fresh_attacker, is_method
from ._problem import check_rows, sourced_sample
from ._procedure import Procedure

FEWEST_FRESH_ROWS = 20
USUAL_MAPS, FIRST_CONDITION = 2, 100


class Examination(Shown):
    """The result of `examine`.

    Attributes:
        method: the eraser's name.
        equivariance: `None` if the eraser cannot be fitted again.

    >>> found = tcr.audit.examine("leace", features, concept, split=split, procedure="covariance")
    >>> found.attack.verdict, bool(found.equivariance.equivariant)
    ('inside', True)
    """

    method: str
    scorecard: Scorecard
    attack: Attack
    equivariance: Equivariance | None
    dimensions: Dimensions
    count: Count
    notes: tuple[str, ...]
    warnings: tuple[str, ...]

    def _text(self) -> list[str | Grid]:
        parts = filter(None, [self.scorecard, self.attack, self.equivariance, self.count])
        return [*(line for part in parts for line in (*part._text(), "")), *self.notes]

    def _drawn(self) -> Shown:
        return self.scorecard


def examine(
    eraser: Any,
    features: Any,
    concept: Any = None,
    *,
    key: PRNGKeyArray | None = None,
    limit: float = 0.1,
    options: Mapping[str, Any] | None = None,
    procedure: str = "euclidean",
    maps: int = USUAL_MAPS,
    seen: Any = None,
    fitted_on: int | None = None,
    score_val: bool = True,
    progress: Progress = quiet,
    **labels: Any,
) -> Examination:
    """The scorecard, a fresh attack, equivariance and the counts, as `tcrjax audit` gives them.

    Args:
        eraser: a fitted edit, or the name of a method to fit on the train rows at its `options`.
        procedure: the preset that counts erasures.
        maps: as for `equivariance`. Unless it is above 2, a method that trains is first tried
            after one map, which is enough if that changes its edit.
        seen: "train", "val" or "test" as each row fitted the edit, chose it or did neither, or
            one of these for all rows. A fitted edit needs either this or `split`.
        fitted_on: the number of rows that fitted it, if not all are here.
        labels: `task`, `given`, `split`, `source`, `weights` and `copies`. They and the rest are
            as for `tcr.fit` and `tcr.scorecard`.

    >>> eraser = tcr.erasers.leace(features[:100], concept[:100])
    >>> tcr.audit.examine(eraser, features, concept, split=split, procedure="covariance").method
    'leace'
    """
    check_keywords(examine, labels)
    counting, seed = Procedure.preset(procedure), seed_of(key, "examine")
    if not isinstance(eraser, str) and is_method(eraser):
        raise ValueError("`eraser` must be fitted already, or a method's name, such as 'leace'.")
    split = features.split if isinstance(features, Dataset) else labels.get("split")
    if not isinstance(eraser, str) and seen is None and split is None:
        raise ValueError(
            "Only rows that the eraser never saw can be scored. Pass the `split` that fitted it, "
            "or `seen='test'` if it saw none of these rows."
        )
    encoding = getattr(eraser, "encoding", None)
    data = as_dataset(features, concept, encoding=encoding, **labels).for_fitting(seed)
    key = jax.random.key(seed)
    seen = np.broadcast_to(
        data.split if seen is None else split_codes(seen, "seen"), data.split.shape
    )
    roles = _roles(data, seen, seed)
    plan = plan_for(eraser, data) if isinstance(eraser, str) else None
    conditional = getattr(plan or eraser, "conditional", False)
    conditional &= not plan or bool(data.task or data.given)
    # A conditional method takes the label that it erases beyond as its task.
    task = data.given if conditional and data.given else data.task
    if plan:
        check_options(options or {}, plan)
        train = data.replace(task=task).part(TRAIN)
        method = functools.partial(plan.function(options or {}), weights=train.weights, key=key)
        eraser = method(train.features, train.concepts, task=train.task)
        data = data.with_notes(
            f"No fitted eraser was given, so {plan.name} was fitted on train rows."
        )
    elif hasattr(eraser, "for_centred"):
        eraser = eraser.for_centred(data.origin)
    elif data.origin is not None:
        as_features(data.features + data.origin[None])  # which refuses, and names the column
    edited = eraser(data.features)  # refuses features of another width before any work is done
    name, refit = getattr(eraser, "method", "a saved transform"), _refit(eraser, data)
    if refit is None:
        data = data.with_notes(
            f"Equivariance was not tested: {name} cannot be refitted from these rows."
        )

    rows = data.features, data.concepts
    shared: dict[str, Any] = {"key": key, "groups": data.source, "weights": data.weights}
    check_rows(*sourced_sample(*rows, data.weights, data.source), counting)  # before the long work
    how: Any = {"key": key, "limit": limit, "score_val": score_val}
    # The results carry their warnings, and each is given once.
    with warnings.catch_warnings(action="ignore", category=UserWarning), threads(1) as beside:
        # Compiling and refitting keep one core busy, so the counts and the panel run meanwhile.
        counted = beside.submit(erasure_count, *rows, counting, **shared)
        ranks = beside.submit(dimensions, *rows, **shared)
        panel = beside.submit(scorecard, data.replace(split=seen), edited, None, **how)
        progress("attacking with fresh rows", 1, 4)
        attack = fresh_attacker(eraser, *rows, roles=roles, fitted_on=fitted_on, **shared)
        progress("refitting in other coordinates", 2, 4)
        shared |= {"roles": _roles(data, data.split, seed), "task": task}
        mapped = None
        if refit and maps <= USUAL_MAPS and _is_trained(eraser):
            mapped = equivariance(refit, *rows, conditions=[FIRST_CONDITION], maps=1, **shared)
        if refit and (mapped is None or mapped.equivariant):
            mapped = equivariance(refit, *rows, maps=maps, **shared)
        elif refit:
            data = data.with_notes(
                f"Each map trains {name} again, so the test ended at the first that changed the "
                f"edit. With over {USUAL_MAPS} maps, every condition number is tried."
            )
        progress("counting directions, and running the scorecard's attackers", 3, 4)
        card = panel.result()
    cautions = [text for text in attack.warnings if "fitted_on" not in text]
    cautions += card.warnings
    if conditional:
        cautions.append(
            "The eraser removes only what goes beyond the task or label that it was given. "
            "The AUROC's linear attacker may still read the concept through that label."
        )
    counts = ranks.result(), counted.result()
    return Examination(name, card, attack, mapped, *counts, data.notes, (*cautions,))


def _refit(eraser: Any, data: Dataset) -> Callable[..., Eraser] | None:
    try:
        refit = eraser.refit if isinstance(eraser, Eraser) else None
        return refit if refit and plan_for("+".join(eraser.options), data) else None
    except ValueError:  # it is no method of the catalogue, or needs a label that these rows lack
        return None


def _is_trained(eraser: Eraser) -> bool:
    return eraser.history is not None and eraser.probe_scores is None


def _roles(data: Dataset, split: np.ndarray, seed: int) -> np.ndarray:
    """Validation rows attack and test rows judge. Without the former, the latter are halved."""
    roles, unseen = split.copy(), split == TEST
    if unseen.sum() < (1 if VAL in split else FEWEST_FRESH_ROWS):
        raise ValueError(
            f"{data.names.origin} has {unseen.sum()} rows that the eraser never saw. Audit it "
            f"on at least {FEWEST_FRESH_ROWS} such rows."
        )
    if VAL not in split:
        roles[unseen] = VAL + data.take(unseen).replace(task=None).draw(seed, (0.5, 0.5))
    return roles
