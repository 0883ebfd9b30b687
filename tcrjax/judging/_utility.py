"""What a linear head for the task achieves, overall and for each group of a concept."""

from collections.abc import Callable, Mapping, Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from tcrjax.attackers import Estimate, Z, sum_by, wilson

MOST_FOR_NEWTON = 600  # coefficients
FEWEST_IN_GROUP = 20  # test rows, for a group to count toward the worst group and the gaps
NEXT_TO_NOTHING = 0.05  # of the variance
SMALLEST_GAIN = 0.01  # over the baseline, for a task to be learnable
LEAST_GAIN_KEPT = 0.25  # of the task's accuracy above its baseline

Codes = Int[np.ndarray, "n"]  # classes, with -1 where a row has none
Weights = Float[np.ndarray, "n"]


class Fairness(NamedTuple):
    """How a head treats the classes of one concept, as fractions with 95% intervals.

    Attributes:
        tpr_gaps: by task class and concept class, the true-positive rate less that of the concept's
            other classes. NaN where either has no rows.
        tpr_gap: the root mean square, over task classes, of the range of true-positive rates.
        demographic_parity: the widest range, over task classes, of how often one is predicted.
        equalised_odds: the widest range of any true-positive or false-positive rate.

    >>> card = tcr.scorecard(features, features, concept, task=task, split=split)
    >>> card.after["plain"].fairness["concept"].tpr_gaps.value.shape
    (2, 2)
    """

    tpr_gaps: Estimate
    tpr_gap: Estimate
    demographic_parity: Estimate
    equalised_odds: Estimate


class Head(NamedTuple):
    """A logistic probe for the task, on the test rows.

    Attributes:
        accuracy: on all that have the task's label.
        wga: the least over the combinations of task and concept classes that have 20 rows or more.
            If there are not two such groups, the least over all.
        fairness: for each concept that has classes.
        balanced_accuracy: the mean over the task's classes.
        small_groups: how many combinations `wga` leaves out.

    >>> head = tcr.scorecard(features, features, concept, task=task, split=split).after["balanced"]
    >>> head.wga.value <= head.accuracy.value
    True
    """

    accuracy: Estimate
    wga: Estimate
    fairness: dict[str, Fairness]
    balanced_accuracy: Estimate
    small_groups: int


def equalised(groups: Codes, weights: Weights) -> Weights:
    """Weights with the same sum, of which each group has an equal part."""
    weights = weights * (groups >= 0)
    if not weights.any():
        return weights
    own = np.unique(groups, return_inverse=True)[1]
    totals = np.bincount(own, weights)
    return weights * weights.sum() / np.count_nonzero(totals) / np.where(totals, totals, 1)[own]


def combined(*labels: Codes) -> Codes:
    """A class for each combination that occurs."""
    codes = np.zeros(len(labels[0]), int)
    for own in labels:
        codes = np.unique(codes * (own.max() + 2) + own + 1, return_inverse=True)[1]
    return np.where(np.min(labels, axis=0) < 0, -1, codes)


def predict(
    features: Sequence[Float[np.ndarray, "n d"]],
    classes: Sequence[Codes],
    weights: Sequence[Weights],
    penalties: Sequence[float],
) -> Codes:
    """The test rows' classes by `evaluate`'s protocol, but with nothing to compile.

    Each argument has the train, validation and test rows, and `penalties` are values of C.
    """
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import StandardScaler

    used = weights[0] > 0
    known, labels, own = np.asarray(features[0][used], float), classes[0][used], weights[0][used]
    kinds = len(np.unique(labels))
    if kinds < 2:
        return np.full(len(features[2]), labels[0])
    with np.errstate(invalid="ignore"):  # a constant column's weighted variance may round below 0
        scale = StandardScaler().fit(known, sample_weight=own)
    known, val, test = (
        (part - scale.mean_) * (np.ptp(known, axis=0) > 0) / scale.scale_
        for part in (known, *features[1:])
    )
    small = kinds * known.shape[1] <= MOST_FOR_NEWTON
    solver = {"solver": "newton-cholesky", "tol": 1e-5} if small else {"max_iter": 200}
    probe, best = LogisticRegression(warm_start=True, **solver), (-1.0, labels)
    for C in penalties if weights[1].any() or len(penalties) == 1 else [1.0]:
        probe.fit(known, labels, sample_weight=C * own)  # which is a penalty of 1 / C
        merit = weights[1] @ (probe.predict(val) == classes[1]) if len(val) else 0
        if merit > best[0] + 1e-9:
            best = merit, probe.predict(test)
    return best[1]


def judge_head(
    predicted: Codes,
    task: Codes,
    class_count: int,
    concepts: Mapping[str, tuple[Codes, int]],
    weights: Weights,
    sources: Codes,
) -> Head:
    """`concepts` holds the classes of each, and their number."""

    def rates(hits: np.ndarray, groups: Codes, count: int = 0, z: float = Z) -> Estimate:
        return _rates(hits, groups, count, weights * (task >= 0), sources, z)

    def overall(weights: Weights) -> Estimate:
        return Estimate(*np.ravel(_rates(right, 0 * task, 1, weights, sources, Z)).tolist())

    right = predicted == task
    groups = combined(task, *(own for own, _ in concepts.values()))
    counted = _without_small(groups)
    by_group, small = rates(right, counted), len(np.unique(groups[counted != groups]))
    fairness = {}
    for name, (codes, count) in concepts.items():
        codes = np.where(_without_small(combined(task, codes)) < 0, -1, codes)
        # A widest range is the largest of many, so each of those is given a part of the risk.
        pairs = count * (count - 1) // 2
        tests = pairs, pairs * (1 if class_count == 2 else class_count), 2 * pairs * class_count
        tpr_z, parity_z, odds_z = (NormalDist().inv_cdf(1 - 0.025 / max(n, 1)) for n in tests)
        gaps, recalls, parities, odds = [], [], [], []
        for label in range(class_count):
            said = predicted == label
            inside, outside = (np.where(own, codes, -1) for own in (task == label, task != label))
            gaps.append([_gap(rates(said, _against_rest(inside, k), 2)) for k in range(count)])
            recalls.append(_range(rates(said, inside, count, tpr_z)))
            parities.append(_range(rates(said, _without_small(concepts[name][0]), count, parity_z)))
            odds += [_range(rates(said, own, count, odds_z)) for own in (inside, outside)]
        fairness[name] = Fairness(
            Estimate(*np.moveaxis(np.array(gaps), 2, 0)),
            _over(recalls, lambda ranges: np.sqrt(np.mean(ranges**2, axis=0))),
            _over(parities, lambda ranges: ranges.max(axis=0)),
            _over(odds, lambda ranges: ranges.max(axis=0)),
        )
    worst = _over(np.transpose(by_group), lambda rates: rates.min(axis=0))
    accuracy, balanced = overall(weights * (task >= 0)), overall(equalised(task, weights))
    return Head(accuracy, worst, fairness, balanced, small)


def _without_small(groups: Codes) -> Codes:
    """A group of a few rows is often all right or all wrong, and would decide every extreme."""
    large = np.flatnonzero(np.bincount(groups[groups >= 0]) >= FEWEST_IN_GROUP)
    return np.where(np.isin(groups, large), groups, -1) if len(large) > 1 else groups


def uselessness(
    before: Mapping[str, Head],
    after: Mapping[str, Head],
    majority: float,
    classes: int,
    retained: float,
) -> str | None:
    """What an edit lost, if it is of no use: the "task", or with none to learn, the "variance"."""
    # A rare class may be learnable though no head beats always answering the common one.
    for figure, baseline in (("accuracy", majority), ("balanced_accuracy", 1 / max(classes, 1))):
        if not (before and after):
            break
        first, last = (
            max(getattr(own, figure) for own in side.values()) for side in (before, after)
        )
        if first.low > baseline + SMALLEST_GAIN:
            least = baseline + LEAST_GAIN_KEPT * (first.value - baseline)
            return None if last.low > baseline and last.value > least else "task"
    return "variance" if retained < NEXT_TO_NOTHING else None


def _rates(
    hits: np.ndarray, groups: Codes, count: int, weights: Weights, sources: Codes, z: float
) -> Estimate:
    """Each group's rate, with Wilson's interval for as many independent rows as it is worth."""
    used = (groups >= 0) & (weights > 0)
    hits, groups, weights, sources = (part[used] for part in (hits, groups, weights, sources))
    totals = np.bincount(groups, weights, count)
    with np.errstate(divide="ignore", invalid="ignore"):
        rate = np.bincount(groups, weights * hits, count) / totals
        terms = weights * (hits - rate[groups])
        pairs, own = np.unique(sources * len(totals) + groups, return_inverse=True)
        together = np.bincount(pairs % max(len(totals), 1), sum_by(own, terms) ** 2, count)
        inflation = np.fmax(together / np.bincount(groups, terms**2, count), 1)
        rows = totals**2 / np.bincount(groups, weights**2, count) / inflation
        return Estimate(rate, *wilson(rate, rows, z))


def _against_rest(codes: Codes, label: int) -> Codes:
    return np.where(codes < 0, -1, codes == label)


def _differences(rates: Estimate) -> Estimate:
    """Each group's rate less each other's, with Newcombe's interval."""
    value, low, high = rates
    difference = value[:, None] - value[None]
    below = np.hypot((value - low)[:, None], (high - value)[None])
    return Estimate(difference, difference - below, difference + below.T)


def _gap(rates: Estimate) -> Estimate:
    return Estimate(*(part[1, 0] for part in _differences(rates)))


def _range(rates: Estimate) -> Estimate:
    present = ~np.isnan(rates.value)
    if present.sum() < 2:
        return Estimate(np.nan, np.nan, np.nan)
    pairs = present[:, None] & present[None] & ~np.eye(len(present), dtype=bool)
    return Estimate(*(np.clip(part[pairs].max(), 0, 1) for part in _differences(rates)))


def _over(estimates: Any, reduce: Callable[[np.ndarray], np.ndarray]) -> Estimate:
    """The same rising function of the values and of each end, over those that are known."""
    table = np.reshape(estimates, (-1, 3))
    table = table[~np.isnan(table[:, 0])]
    return Estimate(*(reduce(table).tolist() if len(table) else [np.nan] * 3))
