"""Find concepts without labels, and measure how far they can be trusted."""

import dataclasses
import functools
import itertools
from typing import Any, Self

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray

from tcrjax import transfer
from tcrjax.concepts import MSE, TCR, describe
from tcrjax.core import (
    Grid,
    Progress,
    Shown,
    as_features,
    as_weights,
    check_count,
    check_finite,
    few,
    hosted,
    percent,
    plain,
    quiet,
    require_concrete,
    seed_of,
    shares,
    standardise,
    widen,
)
from tcrjax.frames import Encoding, takes_frames
from tcrjax.numerics import unit_rows

LEAST_ROWS_EACH, MOST_ROWS_EACH, MOST_ROWS = 5, 200, 10_000  # of a fit, for each concept and in all
POOLS = 1, 4, 16, 64  # for each start, the rows among which each atom is chosen
MEDIAN_STEPS = 10
CENTRING_GAIN = 0.05  # the share of the variance for which the paper's uncentred fit is given up
STABLE, MERGED = 0.8, 0.5


class Discovery(Shown):
    """The concepts that `discover` found, the most used first.

    Attributes:
        dictionary: its `encode` gives the codes of new rows.
        codes: how strongly each row expresses each concept, from 0 up.
        described: the TCR of the codes.
        stability: for each concept, the least correlation among its codes and the closest ones of
            two more fits, each on its own half of the rows.
        explained: the share of the features' variance that the codes rebuild.
        held_out: whether the scores are held-out R², as for few rows, or else adjusted R².

    >>> found = tcr.discover(features, 2)
    >>> found.described.names, found.top_rows(3)["concept_0"].shape
    (('concept_0', 'concept_1'), (3,))
    """

    dictionary: transfer.Dictionary
    codes: Float[np.ndarray, "n k"]
    described: TCR
    stability: Float[np.ndarray, "k"]
    explained: float
    held_out: bool = eqx.field(static=True)

    @property
    def status(self) -> Any:
        return self.dictionary.status

    def top_rows(self, count: int = 8) -> dict[str, Int[np.ndarray, "count"]]:
        """For each concept, the numbers of the rows with its highest codes above 0."""
        return {
            name: np.argsort(-own, stable=True)[: min(count, np.count_nonzero(own))]
            for name, own in zip(self.described.names, self.codes.T, strict=True)
        }

    def labels(self) -> dict[str, np.ndarray]:
        """The codes by name, and the same as classes.

        `has_NAME` is "yes" where a code is above its mean. `strongest` names each row's highest
        code, and is "none" where all are 0.
        """
        codes = dict(zip(self.described.names, self.codes.T, strict=True))
        has = {f"has_{n}": np.where(own > own.mean(), "yes", "no") for n, own in codes.items()}
        highest = np.where(self.codes.any(axis=1), self.codes.argmax(axis=1), -1)
        return codes | has | {"strongest": np.take([*codes, "none"], highest)}

    def with_encoding(self, encoding: Encoding | None) -> Self:
        return dataclasses.replace(self, dictionary=self.dictionary.with_encoding(encoding))

    def _text(self) -> list[str | Grid]:
        summary = discovery_summary(self)
        return [*summary["headlines"], discovery_table(summary)]

    def _drawn(self) -> TCR:
        return self.described


@functools.partial(takes_frames, centres=False)  # codes depend on the origin
def discover(
    features: Any,
    count: int,
    *,
    key: PRNGKeyArray | None = None,
    weights: Any = None,
    progress: Progress = quiet,
) -> Discovery:
    """Find `count` concepts without labels, with each row's codes and their TCR.

    It keeps the best of several starts of `transfer.discover`. The features are centred if that
    rebuilds clearly more of their variance, as it does when they have a large offset.

    Args:
        features: an array of shape (..., d), whose rows are numbered as if it were flattened.
        count: the number of concepts.
        key: chooses the starts. By default it is `jax.random.key(0)`.
        weights: one per row. A row of weight 0 has codes of 0.
        progress: is called with what is being done, how many steps are done, and of how many.

    >>> found = tcr.discover(features, 2)
    >>> found.codes.shape, bool(found.stability.min() > 0.9)
    ((200, 2), True)
    """
    require_concrete("discover", features, weights)
    features = as_features(features)
    weights = as_weights(weights, features.shape[:-1])
    check_finite(features, "features", weights != 0)
    rows, weights = np.asarray(widen(features)).reshape(weights.size, -1), np.ravel(weights)
    used, count = np.flatnonzero(weights), check_count(count, "count")
    if len(used) < LEAST_ROWS_EACH * count:
        raise ValueError(
            f"{count} concepts need at least {LEAST_ROWS_EACH * count} rows, but there are "
            f"{len(used)}. Lower the count, or add rows."
        )
    random = np.random.default_rng(seed_of(key, "discover"))
    some = random.permutation(used)[: max(MOST_ROWS, MOST_ROWS_EACH * count)]
    sample, share, steps = rows[some], weights[some], itertools.count()
    mean = np.average(sample, 0, share.astype(float)).astype(rows.dtype)
    if not (variance := np.average(((sample - mean) ** 2).sum(axis=1), weights=share)):
        raise ValueError("The rows are all the same, so they hold no concepts. Check the features.")

    def fit(origin: Any, weights: np.ndarray) -> transfer.Dictionary:
        progress("finding concepts", next(steps), 4)
        return _best_start(sample, origin, weights, count, random)

    def unexplained(found: transfer.Dictionary) -> float:
        rebuilt = np.asarray(found.encode(sample)) @ np.asarray(found.atoms)
        rest = sample - (0 if found.origin is None else np.asarray(found.origin)) - rebuilt
        return float(np.average((rest**2).sum(axis=1), weights=share) / variance)

    fits = fit(None, share), fit(_geometric_median(sample, share, mean), share)
    errors = list(map(unexplained, fits))
    centred = errors[0] - errors[1] > CENTRING_GAIN
    dictionary, codes = fits[centred], np.zeros((len(rows), count), rows.dtype)
    codes[used] = dictionary.encode(rows if len(used) == len(rows) else rows[used])
    if (varying := np.count_nonzero(np.ptp(codes[used], axis=0))) < count:
        raise ValueError(
            f"Only {varying} of {count} concepts vary between the rows. Lower the count, or add "
            "rows that differ."
        )
    odd = np.arange(len(some)) % 2 == 1
    halves = (fit(dictionary.origin, share * half) for half in (odd, ~odd))
    stability = _stability(codes[some], *(own.encode(sample) for own in halves), weights=share)

    named = {f"concept_{i:0{len(str(count - 1))}}": own for i, own in enumerate(codes.T)}
    wide = len(used) < 2 * rows.shape[1]  # where the adjusted R² is erratic
    described = describe(rows, named, MSE(adjusted=not wide), weights=weights, held_out=wide)
    return Discovery(dictionary, codes, described, stability, 1 - errors[centred], wide)


def _geometric_median(rows: np.ndarray, weights: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """By Weiszfeld's steps. It is nearer than the mean to the rows that have no concept."""
    rows, point = rows - mean, 0 * mean
    for _ in range(MEDIAN_STEPS):
        distances = np.linalg.norm(rows - point, axis=1)
        point = shares(weights / (distances + 1e-3 * distances.mean())) @ rows
    return mean + point


def _best_start(
    rows: Float[np.ndarray, "n d"], origin: Any, weights: np.ndarray, count: int, random: Any
) -> transfer.Dictionary:
    """The starts run from random rows to rows far apart, since each kind fails on some data."""
    rows, fits = rows if origin is None else rows - np.asarray(origin), []
    odds = weights * np.linalg.norm(rows, axis=1).astype(float) + 1e-300  # short rows are noise
    for size in POOLS:
        pool: Any = hosted(unit_rows)(random.choice(rows, size * count, p=odds / odds.sum()))
        chosen, closest = [], np.full(len(pool), -np.inf)
        for _ in range(count):
            chosen.append(closest.argmin())
            closest = np.maximum(closest, pool @ pool[chosen[-1]])
            closest[chosen[-1]] = np.inf
        key = jax.random.key(random.integers(2**31))
        fits.append(transfer.discover(rows, count, key=key, weights=weights, start=pool[chosen]))
    best = min(fits, key=lambda own: float(own.objective))
    return dataclasses.replace(best, origin=jax.device_put(origin))


def _stability(codes: Any, first: Any, second: Any, *, weights: Any) -> Float[np.ndarray, "k"]:
    """The halves must also agree with each other, since each shares noise with the whole."""
    a, b = (_correlations(codes, own, weights) for own in (first, second))
    between = _correlations(first, second, weights)[a.argmax(axis=1), b.argmax(axis=1)]
    return np.min([a.max(axis=1), b.max(axis=1), between], axis=0)


@hosted
def _correlations(first: Any, second: Any, weights: Any) -> Any:
    first, second = (standardise(own, weights)[0] for own in (first, second))
    return first.T @ (second * weights[:, None]) / weights.sum()


def discovery_summary(found: Discovery) -> dict[str, Any]:
    """As plain values, with one entry for each concept in every list but `merged`."""
    described, names, codes = found.described, found.described.names, found.codes
    tree, shared = described.persistence, np.asarray(described.interactions)
    signs = _correlations(codes, codes, np.ones(len(codes)))
    pairs = sorted(np.argwhere(np.triu(shared, 1) >= MERGED).tolist(), key=lambda p: -shared[*p])
    merged = [f"{names[i]} {'with' if signs[i, j] > 0 else 'against'} {names[j]}" for i, j in pairs]
    unstable = [name for name, own in zip(names, found.stability, strict=True) if own < STABLE]
    headlines = [
        f"{len(names)} concepts rebuild {found.explained:.0%} of the variance of {len(codes):,} "
        f"{'rows' if found.dictionary.origin is None else 'centred rows'}.",
        f"Not found again in halves of the rows, and so perhaps arbitrary: {few(unstable)}."
        if unstable
        else "Each is found again in halves of the rows.",
        f"These merge, since their probes share at least half: {few(merged)}."
        if merged
        else "No two overlap much: the probes of each pair share less than half.",
    ]
    return plain(
        {
            "concepts": names,
            "unit": "held-out R²" if found.held_out else "adjusted R²",
            "explained": found.explained,
            "centred": found.dictionary.origin is not None,
            "shares": (codes > codes.mean(axis=0)).mean(axis=0),
            "stability": found.stability,
            "scores": described.scores,
            "diagram": tree.diagram,
            "merges_into": [None if elder < 0 else names[elder] for elder in tree.elders.tolist()],
            "interactions": shared,
            "merged": [[names[i], names[j]] for i, j in pairs],
            "headlines": headlines,
        }
    )


def discovery_table(summary: dict[str, Any]) -> Grid:
    columns = (summary[n] for n in ("concepts", "shares", "stability", "diagram", "merges_into"))
    rows = []
    for name, share, stability, (saddle, score), elder in zip(*columns, strict=True):
        merge = [elder, f"{saddle:.2f}"] if elder else ["–", "–"]
        rows.append([name, percent(share), f"{stability:.2f}", f"{score:.2f}", *merge])
    titles = ["Concept", "Rows", "Stability", f"Score ({summary['unit']})", "Merges into", "At"]
    return Grid(titles, rows)
