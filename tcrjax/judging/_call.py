"""The public call that judges an edit."""

from typing import Any

from jaxtyping import PRNGKeyArray

from tcrjax.core import check_aligned

from ._judge import Judge
from ._stack import as_stack, scorecards, with_judges


def scorecard(
    original: Any,
    edited: Any,
    concept: Any,
    *,
    task: Any = None,
    split: Any = None,
    key: PRNGKeyArray | None = None,
    limit: float = 0.1,
    source: Any = None,
    given: Any = None,
    weights: Any = None,
    score_val: bool = False,
    copies: bool | None = None,
    pairs: Any = None,
    stack: Any = None,
) -> Any:
    """Say whether an edit removed each concept, and what it cost. It runs on the host.

    Linear, quadratic, kernel, tree and network attackers learn from all labelled rows, and are
    scored on the held-out ones, before and after the edit.
    "Removed" needs the strongest one's interval to end under `limit`,
    the same panel to read the unedited features, and enough rows to have found a leak.

    Args:
        original, edited: the same rows before and after any eraser, as (..., d) and (..., e).
        concept: one concept, which is then called "concept", or several as for `describe`. A
            named Series is printed by its name, which also serves as a key.
        task: the classes to keep. Leakage is then what the features say beyond them.
        split: "train", "val" or "test" for each row. The test rows must not have fitted or
            chosen the eraser. Leave it out only if none of these rows did.
        key: the source of randomness. By default, that of seed 0.
        limit: the leakage that can be borne, where 0 is guessing and 1 is never wrong.
        source: each row's text, person or video, whose rows stay on one side of every split.
            By default the first axis, so that the tokens of a sequence do.
        given: classes within which to measure leakage, in place of the task's.
        weights: one per row. 0 masks it, as for padding.
        score_val: whether the validation rows are held out too, having chosen nothing.
        copies: whether equal rows are one person's. By default they may be different people's, so
            an attacker who has the label of one reads the others.
        pairs: an id for each row, shared by rows that mean the same, such as translations.
        stack: names the leading axes of `edited` that hold many runs, as `("seed", "weight")`, or
            with their values as `{"seed": 8, "weight": [0, 1, 3]}`. The result is then a `Stack`
            of scorecards, which averages over "seed". `original` may have those axes too.

    >>> erased = tcr.erasers.leace(features[:100], concept[:100])(features)
    >>> tcr.scorecard(features, erased, concept, split=split, score_val=True).verdicts
    {'concept': 'reduced'}
    """
    rows = {"task": task, "split": split, "source": source, "given": given, "weights": weights}
    rows["pairs"] = pairs
    check_aligned(original=original, edited=edited, concept=concept, **rows)

    def judge_of(unedited: Any) -> Judge:
        how: Any = {"key": key, "limit": limit, "score_val": score_val, "copies": copies}
        return Judge(unedited, concept, **how, **rows)

    if stack is not None:
        edited, axes = as_stack(edited, stack, "edited")
        members = with_judges(original, edited, axes, judge_of)
        return scorecards(axes, [judge.scorecard(own) for judge, own in members])
    judge = judge_of(original)
    shape, found = judge.data.shape, getattr(edited, "shape", ())[:-1]
    if len(found) > len(shape) and found[-len(shape) :] == shape:
        raise ValueError(
            f"`edited` has rows of shape {found}, but `original` has {shape}. If the leading axes "
            "hold several runs, name them, as in `stack=('seed', 'weight')`."
        )
    return judge.scorecard(edited)
