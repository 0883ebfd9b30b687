"""What attackers' guesses amount to: a leakage, its interval, and where it is concentrated."""

from collections.abc import Mapping
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

from ._blend import Guesses
from ._trial import Trial
from ._views import sum_by

Z = 1.959964  # the normal quantile of a 95% interval
RISK = 0.05  # that an end of an interval is wrong
# Where nothing leaks, each pair of folds meets twice, and a blend has seen the folds that it mixes.
CHANCE_SPREAD = 2**0.5
QUARTERS = "lowest quarter", "second quarter", "third quarter", "highest quarter"
MOST_SEARCHED = 100  # classes, for one that leaks more than the others
FAR_MORE = 0.1


class Estimate(NamedTuple):
    """A figure and the ends of its interval.

    >>> tcr.evaluation.Estimate(0.5, 0.4, 0.6).high
    0.6
    """

    value: Any
    low: Any
    high: Any


def wilson(rate: Any, count: Any, z: float = Z) -> tuple[Any, Any]:
    """The ends of Wilson's interval for a rate among `count` rows, in NumPy or JAX."""
    middle = (rate * count + z**2 / 2) / (count + z**2)
    half = z * abs(count * rate * (1 - rate) + z**2 / 4) ** 0.5 / (count + z**2)
    return middle - half, middle + half


class Hotspot(NamedTuple):
    """A class of the "task" or of the "concept" that leaks far more than the mean."""

    of: str
    label: object
    leakage: Estimate


class Leakage(NamedTuple):
    """What the panel reads of one concept, as fractions with 0 for chance. NaN if it has no rows.

    Attributes:
        value, low, high: the strongest attacker's leakage. Each end holds with probability 95%.
        attacker: its name.
        attackers: each one's leakage, by name.
        bits: the largest V-information, given the task, with a 95% interval.
        hotspots: the classes that leak far more than `value`, the leakiest first.
        directions: the number in which the features vary.
        quarters: the leakage of a continuous concept's quarters as classes, if that was measured.

    >>> card = tcr.scorecard(features, features, concept, split=split)
    >>> sorted(card.findings["concept"].after.attackers)
    ['kernel', 'linear', 'network', 'quadratic', 'trees']
    """

    value: float
    low: float
    high: float
    attacker: str | None
    attackers: dict[str, float]
    bits: Estimate
    hotspots: tuple[Hotspot, ...]
    directions: int
    quarters: float | None = None


UNKNOWN = Estimate(np.nan, np.nan, np.nan)
UNREAD = Leakage(*UNKNOWN, None, {}, UNKNOWN, (), 0)


def _quantile(tests: int = 1) -> float:
    return NormalDist().inv_cdf(1 - RISK / tests)


def _error_costs(trial: Trial) -> Float[np.ndarray, "n"]:
    """What a wrong guess of each row takes from a leakage of 1. Task classes count by size."""
    if trial.continuous:
        return trial.weights / trial.weights.sum()
    totals = trial.totals(trial.weights)
    spare = (totals > 0).sum(axis=1) - 1
    sizes = totals.sum(axis=1) * (spare > 0)
    each = sizes / max(sizes.sum(), 1e-300) / np.maximum(spare, 1)
    return trial.weights * each[trial.task] / totals[trial.task, trial.classes]


def clustering(sources: Int[np.ndarray, "n"], terms: np.ndarray) -> float:
    """How much more the sum of `terms` varies, if a source's rows go together, than otherwise."""
    alone = (terms**2).sum()
    return max((sum_by(sources, terms) ** 2).sum() / alone, 1) if alone > 0 else 1


def independent_rows(trial: Trial) -> float:
    """The number of independent rows, in equal classes, that are as precise as these."""
    costs = _error_costs(trial)
    if not costs.any():
        return 0
    # At worst an attacker guesses alike for all rows of a source, so its labels decide.
    pulls = costs[:, None] * trial.beyond_task(trial.targets, costs)
    return costs.sum() ** 2 / (costs**2).sum() / clustering(trial.sources, pulls)


def margin(trial: Trial, rows: float | None = None) -> float:
    """Where the interval of an attacker that only guesses would end, on these or so many rows."""
    guesses = np.zeros(trial.targets.shape) if trial.continuous else None
    return _leakage(trial, guesses, rows or independent_rows(trial), 0, _quantile()).high


def _leakage(
    trial: Trial, guesses: np.ndarray | None, rows: float, below: float, above: float
) -> Estimate:
    """Of predicted values, or of whether each class was guessed, or for `None` of pure chance."""
    costs = _error_costs(trial)
    whole = costs.sum()
    if not whole:
        return Estimate(0.0, 0.0, 1.0)
    if trial.continuous:
        spread = (trial.targets**2).sum(axis=1)
        errors = ((trial.targets - guesses) ** 2).sum(axis=1)
        value = 1 - costs @ errors / (costs @ spread)
        terms = costs * (errors - (1 - value) * spread) / (costs @ spread)
        error = np.sqrt((terms**2).sum() * clustering(trial.sources, terms))
        # Near 0 the errors say nothing of the spread, and Fisher's transform does.
        angle = np.arctanh(np.sqrt(np.clip(value, 0, 1 - 1e-12)))
        low, high = np.tanh(np.maximum(angle + np.array([-below, above]) / rows**0.5, 0)) ** 2
        return Estimate(value, min(low, value - below * error), max(high, value + above * error))
    rate = 1 - 1 / whole
    if guesses is not None:
        rate = costs @ guesses / whole
        totals = np.maximum(np.bincount(trial.classes, costs), 1e-300)
        recalls = np.bincount(trial.classes, costs * guesses) / totals
        terms = costs * (guesses - recalls[trial.classes])
        rows = min(rows, whole**2 / (costs**2).sum() / clustering(trial.sources, terms))
    rates = rate, wilson(rate, rows, below)[0], wilson(rate, rows, above)[1]
    return Estimate(*(1 - whole * (1 - own) for own in rates))


def _strongest(trial: Trial, guesses: list[np.ndarray], tests: int) -> tuple[Estimate, np.ndarray]:
    """The largest leakage, and each.

    Any attacker may be lucky, so the lower end divides its risk among all. The upper end need not:
    it fails only if that of the one who is truly strongest does.
    """
    rows, below = independent_rows(trial), CHANCE_SPREAD * _quantile(tests * len(guesses))
    found = np.array([_leakage(trial, own, rows, below, _quantile()) for own in guesses])
    return Estimate(*np.clip(found.max(axis=0), 0, 1).tolist()), found[:, 0]


def read(
    trial: Trial,
    guesses: Mapping[str, Guesses],
    rank: int,
    task_classes: tuple[object, ...],
    classes: tuple[object, ...],
) -> Leakage:
    bits = max(v_information(trial, own) for own in guesses.values())
    answers = list(guesses.values())
    if not trial.continuous:
        absent = np.where(trial.totals(trial.weights) > 0, 0, -np.inf)[trial.task]
        answers = [(own + absent).argmax(axis=1) for own in answers]
    marked = answers if trial.continuous else [own == trial.classes for own in answers]
    whole, each = _strongest(trial, marked, 1)

    parts = {}
    for index in _largest(trial.task):
        own = trial.task == index
        parts["task", task_classes[index]] = trial.take(own), [one[own] for one in marked]
    for index in _largest(trial.classes) if len(classes) > 2 else ():
        inside = trial.classes == index
        parts["concept", classes[index]] = (
            _against_rest(trial, inside),
            [(one == index) == inside for one in answers],
        )
    spots = [Hotspot(*name, _strongest(*part, len(parts))[0]) for name, part in parts.items()]
    spots = [spot for spot in spots if spot.leakage.low > whole.value + FAR_MORE]
    return Leakage(
        *whole,
        list(guesses)[each.argmax()],
        dict(zip(guesses, each.tolist(), strict=True)),
        bits,
        tuple(sorted(spots, key=lambda spot: -spot.leakage.value)),
        rank,
    )


def stronger(found: Leakage, other: Leakage) -> Leakage:
    """Two readings of one concept, as one panel's."""
    best = max(found, other, key=lambda own: own.value)
    attackers = {
        name: max(own, found.attackers.get(name, own)) for name, own in other.attackers.items()
    }
    return found._replace(
        value=best.value,
        low=max(found.low, other.low),
        high=max(found.high, other.high),
        attacker=best.attacker,
        attackers=found.attackers | attackers,
    )


def with_quarters(found: Leakage, quarters: Leakage) -> Leakage:
    """R² sees only what shifts a concept's mean. Its quarters also show a U, or a spread."""
    whole = Hotspot("concept", "quarters", Estimate(*quarters[:3]))
    spots = [whole, *(spot for spot in quarters.hotspots if spot.of == "concept")]
    far = [spot for spot in spots if spot.leakage.low > found.value + FAR_MORE]
    both = sorted([*found.hotspots, *far], key=lambda spot: -spot.leakage.value)
    return found._replace(hotspots=tuple(both), quarters=quarters.value)


def _largest(codes: Int[np.ndarray, "n"]) -> Int[np.ndarray, "..."]:
    sizes = np.bincount(codes)
    count = np.count_nonzero(sizes)
    return np.argsort(-sizes, kind="stable")[: min(count, MOST_SEARCHED) if count > 1 else 0]


def _against_rest(trial: Trial, inside: Bool[np.ndarray, "n"]) -> Trial:
    return trial._replace(classes=inside.astype(int), targets=np.eye(2)[inside.astype(int)])


def v_information(trial: Trial, guesses: Guesses) -> Estimate:
    """The cross-entropy that the guesses save over knowing the task alone."""
    if trial.continuous:
        found = _leakage(trial, guesses, independent_rows(trial), Z, Z)
        share = np.clip(found, 0, 1 - 1e-9)
        return Estimate(*(trial.targets.shape[1] * np.log2(1 / (1 - share)) / 2).tolist())
    with np.errstate(divide="ignore"):
        prior = np.log(trial.totals(trial.weights))[trial.task]
    rows = np.arange(len(guesses))
    base, own = (
        scipy.special.log_softmax(logits, axis=1)[rows, trial.classes]
        for logits in (prior, prior + guesses)
    )
    shares, saved = trial.weights / trial.weights.sum(), (own - base) / np.log(2)
    terms = shares * (saved - shares @ saved)
    half = Z * np.sqrt((terms**2).sum() * clustering(trial.sources, terms))
    return Estimate(*np.maximum(shares @ saved + np.array([0, -half, half]), 0).tolist())
