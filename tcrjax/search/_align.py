"""Choose the edit that best mixes a concept's classes while it keeps each row's neighbours."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from tcrjax.attackers import at_most
from tcrjax.core import Labels, Progress, to_jax
from tcrjax.datasets import TEST, TRAIN, VAL, Dataset, as_limit, class_codes
from tcrjax.editing import Scale
from tcrjax.erasers import ALIGN, ClassMoments, Eraser, align, leace, make_eraser
from tcrjax.judging import Judge, without_outliers

from ._choose import Candidate, Choice, choose
from ._search import applied

FLOOR_OPTION, LEAST_KEPT = "min_neighbours", 0.85
PRICE = 0.1  # the weight of neighbours kept, and with pairs also of mixing
RIDGES = 8.0, 1.0, 0.1
FINE = 0.03  # a softness for many clusters that lie close together
MOST_FITTED = 20_000  # train rows for a candidate; the choice is fitted on all
# The share of a row's links that stay in its private cluster, and the most of a class that one is.
ENCLOSED, MOST_PRIVATE = 0.7, 0.8
FEWEST_PRIVATE, MOST_CHECKED, MOST_INTRUDING = 10, 4000, 0.01


class Edit(NamedTuple):
    """An affine step, with its ridge if it whitens, and whether local offsets follow."""

    first: str | None
    ridge: float | None = None
    offsets: bool = False
    softness: float | None = None  # of the offsets, if not their default

    @property
    def name(self) -> str:
        return "+".join(filter(None, [self.first, "offsets" if self.offsets else None]))

    @property
    def settings(self) -> dict[str, Any]:
        return {name: own for name in ("ridge", "softness") if (own := getattr(self, name))}


UNEDITED, OFFSETS = Edit("unedited"), Edit(None, offsets=True)
EDITS = (
    *(UNEDITED, Edit("leace"), Edit("centre"), *(Edit("whiten", own) for own in RIDGES)),
    *(OFFSETS, OFFSETS._replace(softness=FINE), Edit("leace", offsets=True)),
    *(Edit("whiten", own, True) for own in RIDGES),
)


def for_alignment(data: Dataset) -> Dataset:
    """The same rows, checked to have one class each, and without classes that no row has."""
    (name, labels), *others = data.concepts.items()
    title = repr(data.names.concept or name)
    if others:
        raise ValueError(
            "align takes one concept. Make one of several with --intersect, or in Python with "
            "`tcr.evaluation.intersect`."
        )
    if not labels.classes:
        raise ValueError(f"align needs classes, but {title} is continuous. Bin its values.")
    if ((codes := class_codes(labels)) < 0).any():
        raise ValueError(
            f"align needs each row's class, but {(codes < 0).sum():,} rows have no {title}. Label "
            "them, or leave them out."
        )
    present, codes = np.unique(codes, return_inverse=True)
    classes = tuple(labels.classes[code] for code in present)
    for code in np.setdiff1d(codes, codes[data.split == TRAIN]):
        raise ValueError(
            f"align cannot learn the class {classes[code]!r} of {title}, which has no train rows. "
            "Give every class some. A class is not a `source`, whose rows all stay on one side."
        )
    return data.replace(concepts={name: Labels(codes.astype(np.int32), None, classes)})  # type: ignore[arg-type]


def best_alignment(
    data: Dataset, options: Mapping[str, Any], seed: int, progress: Progress
) -> Choice:
    """Fit each edit on the train rows, choose on the validation rows, and fit that one on both."""
    options = {name.removeprefix("align."): value for name, value in options.items()}
    floor = as_limit(options.pop(FLOOR_OPTION, LEAST_KEPT), FLOOR_OPTION)
    local = functools.partial(align, key=jax.random.key(seed), **options)
    val = data.part(VAL)
    val = val.replace(split=np.full(len(val.split), TEST))
    search = Judge(val, key=jax.random.key(seed), attack=False).neighbours
    val = val.take(search.rows)
    fitting = without_outliers(data.take(data.split != TEST))
    edits = Edits(_thinned(fitting.part(TRAIN), MOST_FITTED, seed), local)
    tried = [own for own in EDITS if edits.allows(own)]
    tried = [own for own in tried if not (own.softness and "softness" in options)]
    reference = edits.fit(OFFSETS)
    # A small cluster shows only among many rows, and this check needs none to be held out.
    some = _thinned(fitting, MOST_CHECKED, seed)
    (classes,) = map(class_codes, some.concepts.values())
    private = private_clusters(applied(reference, some), classes, search.nearest)
    own = np.flatnonzero(private >= 0)

    def measured(edit: Edit) -> tuple[Any, float]:
        progress(edit.name, tried.index(edit), len(tried))
        eraser = reference if edit == OFFSETS else edits.fit(edit)
        apart = 1.0
        if len(own):
            near = search.nearest(applied(eraser, some), own)
            apart = (private[near] == private[own, None]).mean()
        return search.after(applied(eraser, val)), apart

    found = {edit: measured(edit) for edit in tried}
    by_recall, candidates = not np.isnan(search.before.recall), []
    for edit, (after, apart) in found.items():
        (mixing,) = after.mixing.values()
        intruding = found[OFFSETS][1] - apart
        shortfall = max(floor - after.neighbours, intruding - MOST_INTRUDING)
        mixed = after.recall + PRICE * min(mixing, 1) if by_recall else min(mixing, 1)
        merit = mixed + PRICE * after.neighbours
        figures = {"val_mixing": mixing, "val_neighbours": after.neighbours}
        figures |= {"val_recall": after.recall, "val_apart": apart if len(own) else None}
        how = 0 if edit == UNEDITED else shortfall, float(np.nan_to_num(merit))
        # The choice is fitted again, so no candidate's own eraser is kept.
        candidates.append(Candidate(reference, edit.name, edit.settings, *how, figures))
    choice = choose(candidates)
    best = tried[[each["chosen"] for each in choice.candidates].index(True)]
    progress(f"{best.name}, on all fitting rows", len(tried), len(tried))
    notes = [f"Each edit was measured among {len(search.rows):,} validation rows."]
    if not edits.moments.can_whiten:
        notes.append("With so many classes and columns, whitening each class was not tried.")
    if left_out := (data.split != TEST).sum() - len(fitting.split):
        notes.append(f"Rows that lie far from their whole class did not fit the edit: {left_out}.")
    eraser = Edits(fitting, local).fit(best)
    settings = {"edit": best.name} | best.settings | options
    return Choice(eraser, ALIGN, settings, choice.candidates, choice.feasible, tuple(notes))


def _thinned(data: Dataset, most: int, seed: int) -> Dataset:
    """Fewer rows of the largest classes, if there are many."""
    (labels,) = data.concepts.values()
    return data.take(at_most(class_codes(labels), most, seed)[0])


class Edits:
    """Fits any `Edit` on one set of rows. All but no edit centre the rows, which cosines need."""

    def __init__(self, data: Dataset, local: Callable[..., Eraser]) -> None:
        mean = np.average(data.features.astype(float), 0, data.weights).astype(data.features.dtype)
        self.centre = make_eraser("centre", [to_jax(Scale(mean, np.ones_like(mean)))])  # type: ignore[arg-type]
        self.data, self.local = data.replace(features=data.features - mean), local
        self.moments = ClassMoments(self.data)

    def allows(self, edit: Edit) -> bool:
        """LEACE takes a direction for each class but one, and must leave some."""
        if edit.first == "leace":
            return len(self.moments.labels.classes or ()) <= self.data.features.shape[1]
        return self.moments.can_whiten or edit.first != "whiten"

    def fit(self, edit: Edit) -> Eraser:
        data, steps = self.data, []
        match edit.first:
            case "unedited":
                return self.moments.unedited()
            case "leace":
                steps = [leace(data.features, data.concepts, weights=data.weights)]
            case "centre":
                steps = [self.moments.centring]
            case "whiten" if edit.ridge:
                steps = [self.moments.whitening(edit.ridge)]
        if edit.offsets:
            rows = applied(steps[0], data) if steps else data.features
            own = {"softness": edit.softness} if edit.softness else {}
            steps.append(self.local(rows, data.concepts, weights=data.weights, **own))
        whole = functools.reduce(Eraser.followed_by, steps, self.centre)
        if whole.needs_label:
            return whole
        return dataclasses.replace(whole, stages=whole.stages + self.moments.unedited().stages)


def private_clusters(
    rows: Float[np.ndarray, "n d"], classes: Int[np.ndarray, "n"], nearest: Callable[..., Any]
) -> Int[np.ndarray, "n"]:
    """Each row's class if it is in a cluster that only that class has, and otherwise -1.

    Mixing rises when an edit folds such a cluster into the rest, so the choice must look for that.
    Rows are peeled off until nearly all links to and from each that is left join it to others left
    of its class. That takes away a mere fringe of a class, and leaves what stands apart.
    """
    private, places = classes.copy(), np.arange(len(rows))
    if len(rows) <= 2 * FEWEST_PRIVATE:
        return np.full(len(rows), -1)
    found = nearest(rows, places)
    ends = np.repeat(places, found.shape[1]), found.ravel()
    one, other = np.concatenate(ends), np.concatenate(ends[::-1])
    while True:
        inside = np.bincount(one, private[one] == private[other]) / np.bincount(one)
        if not (peeled := (private >= 0) & (inside < ENCLOSED)).any():
            break
        private[peeled] = -1
    left = np.bincount(classes, private >= 0)
    # A class that stands apart as a whole has not been aligned yet.
    counts = (left >= FEWEST_PRIVATE) & (left <= MOST_PRIVATE * np.bincount(classes))
    return np.where(counts[classes], private, -1)
