"""The audit's attacker: a logistic probe with rows of its own, judged by AUROC on yet others."""

import itertools
from collections.abc import Mapping
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from tcrjax.core import (
    as_array,
    as_concepts,
    as_features,
    as_setting,
    centre,
    check_width,
    compiled,
    lightly_compiled,
    require_concrete,
    row_identities,
    source_codes,
    spread_over,
    standardise,
    status_of,
)
from tcrjax.datasets import as_dataset, draw_split, known_rows, split_codes, split_units
from tcrjax.numerics import fit_logistic, logits

PAPER_C = 0.01
ROLES = ("eraser", "attacker", "evaluation")
SHARES = (0.4, 0.3, 0.3)

T = TypeVar("T")
Indices = Int[np.ndarray, "..."]


class Audit:
    """The labelled rows of an audit, and the attacker that is fitted and judged on some of them.

    Attributes:
        data: the rows, less those that have weight 0 or lack a label.
        targets: what the attacker guesses: each class, and whether each continuous column is
            above its median.
        sources: of each row. Copies of a row are one source.
        roles: the eraser's, the attacker's and the evaluation rows, once `assign` has set them.
        statuses: of every fit so far.
    """

    def __init__(
        self,
        features: Any,
        concept: Any,
        task: Any,
        groups: Any,
        weights: Any,
        C: Any,
        standardize: bool = True,
    ) -> None:
        require_concrete(None, features, concept, task, groups, weights)
        data = as_dataset(as_features(features), concept, weights=weights)
        check_width(data.features.shape[1])
        self.data = data = data.take(np.all([*map(known_rows, data.concepts.values())], axis=0))
        self.weights = np.ones(len(data.places)) if data.weights is None else data.weights
        self.C, self.standardize = as_setting(C, "C", strict=True), standardize
        self.grouped = groups is not None
        self.statuses: list[int] = []

        # An eraser gets its labels as the caller passed them, unless tokens had to be flattened.
        self._labels = {} if weights is None else {"weights": self.weights}
        used = np.isin(np.arange(np.prod(data.shape)), data.places).reshape(data.shape)
        for name, values in {"concept": concept, "task": task}.items():
            if values is not None:
                flat = as_concepts(values, data.shape, name, used)
                self._labels[name] = _take(values if used.ndim == 1 else flat, data.places)

        columns = np.asarray(as_concepts(data.concepts, data.places.shape, "concept").columns)
        median, top = np.median(columns, axis=0), columns.max(axis=0)
        # Cutting below the largest value keeps a 0/1 column as it is, whichever value is commoner.
        self.targets = np.where(median < top, columns > median, columns >= top).astype(np.float32)
        sources = source_codes(groups, data.shape)[data.places]
        self.sources: Any = split_units(sources, data.features, [self.targets])

    def assign(self, roles: Any, seed: int, seen: Bool[np.ndarray, "n"] | None = None) -> None:
        """Take the caller's `roles`, or draw whole sources. `seen` marks a fitted eraser's rows."""
        if roles is not None:
            names = np.asarray(as_array(roles)).astype(str)
            if not names.ndim:
                raise ValueError(f"`roles` must give the role of each row, one of {list(ROLES)}.")
            for code, role in enumerate(ROLES):
                names = np.where(names == role, str(code), names)
            codes = spread_over(split_codes(names, "roles"), self.data.shape, "roles")
            codes = codes.ravel()[self.data.places]
        elif seen is None:
            codes = draw_split([*self.targets.T], len(self.sources), seed, self.sources, SHARES)
        else:
            codes, free = np.where(seen, 0, -1), ~np.isin(self.sources, self.sources[seen])
            if free.any():
                strata, sources = [*self.targets[free].T], self.sources[free]
                codes[free] = 1 + draw_split(strata, len(sources), seed, sources, (0.5, 0.5))
        self.roles = [np.flatnonzero(codes == code) for code in range(len(ROLES))]
        for role, own in zip(ROLES, self.roles, strict=True):
            needed = seen is None or role != "eraser"  # a fitted eraser needs no rows here
            if needed and (self.targets[own] == self.targets[own[:1]]).all():
                raise ValueError(
                    f"The {role} has {len(own)} rows, among which `concept` does not vary. Each "
                    "of the three roles needs both values: use more rows or sources, or set "
                    "`roles`."
                )

    def eraser_labels(self) -> dict[str, Any]:
        """The `concept`, and any `task` and `weights`, of the eraser's rows."""
        return {name: _take(values, self.roles[0]) for name, values in self._labels.items()}

    def overlap(self, fitted_on: Float[np.ndarray, "m d"]) -> tuple[int, int, tuple[str, ...]]:
        """How many rows and how many sources serve in two roles, and warnings that say so.

        The rows of `fitted_on` count as the eraser's.
        """
        here, earlier = row_identities(self.data.features), row_identities(fitted_on)
        rows, sources = ([names[own] for own in self.roles] for names in (here, self.sources))
        rows[0] = np.append(rows[0], earlier)
        sources[0] = np.append(sources[0], self.sources[np.isin(here, earlier)])
        shared_rows, cautions = _shared(rows, "rows")
        shared_sources, more = _shared(sources, "sources") if self.grouped else (0, ())
        return shared_rows, shared_sources, cautions + more

    def record_status(self, result: T) -> T:
        """Keep the status of a result, and return the result. A user's eraser may have none."""
        if eqx.is_array(status := getattr(result, "status", 0)):
            self.statuses.append(int(status))
        return result

    def attack(self, edited: Any, keys: PRNGKeyArray) -> Float[np.ndarray, "1+resamples"]:
        """The AUROC on the evaluation rows, then in one resample of their sources for each key."""
        _, train, test = self.roles
        edited = edited - edited[train[0]]  # an offset would use up float32's digits
        rows = [np.asarray(part, np.float32) for part in (edited, self.targets, self.weights)]
        known, (features, *truth) = ([part[own] for part in rows] for own in (train, test))
        scores, status = _probe_scores(known, features, self.C, self.standardize)
        self.statuses.append(int(status))
        names, sources = np.unique(self.sources[test], return_inverse=True)
        aurocs = _bootstrap_auroc(scores, truth, jnp.asarray(sources), len(names), keys)
        return np.append(*aurocs).astype(np.float64)


def _take(values: Any, rows: Indices) -> Any:
    if isinstance(values, eqx.Module):
        return jax.tree.map(lambda leaf: leaf[rows], values)
    if isinstance(values, Mapping):
        return {name: _take(column, rows) for name, column in values.items()}
    return values.iloc[rows] if hasattr(values, "iloc") else as_array(values)[rows]


def _shared(members: list[Indices], noun: str) -> tuple[int, tuple[str, ...]]:
    """How many identities serve in more than one role, and a warning for each such pair."""
    pairs = itertools.combinations(zip(ROLES, members, strict=True), 2)
    shared = {(first, second): np.intersect1d(a, b) for (first, a), (second, b) in pairs}
    return len(np.unique(np.concatenate(list(shared.values())))), tuple(
        f"The {first} and the {second} share {len(both)} of their {noun}, so the AUROC is not that "
        f"of a fresh attack, and may be too high or too low. Give each role its own {noun}."
        for (first, second), both in shared.items()
        if len(both)
    )


@lightly_compiled
def _probe_scores(
    known: list[Any], features: Float[Any, "n d"], C: Array, standardize: bool
) -> tuple[Float[Array, "n m"], Int[Array, ""]]:
    """The logits of each target against the rest, and their status."""
    inputs, targets, weights = known
    scaled, mean, factor = standardise(inputs, weights)
    if not standardize:
        scaled, factor = centre(inputs, weights)[0], jnp.ones_like(factor)
    probes, converged = jax.lax.map(
        lambda target: fit_logistic(scaled, target[:, None], weights, C), targets.T
    )
    scores = logits(probes[:, 0], (features - mean[None]) * factor[None]).T
    return scores, status_of(scores, converged.all())


def auroc(
    scores: Float[Array, "n m"], targets: Float[Array, "n m"], weights: Float[Array, "n"]
) -> Float[Array, ""]:
    """The mean AUROC of the 0/1 target columns that hold both values. Ties count a half."""

    def of_column(score: Float[Array, "n"], target: Float[Array, "n"]) -> Float[Array, ""]:
        order = jnp.argsort(score)
        positive, negative = weights * target, weights * (1 - target)
        below = jnp.cumulative_sum(negative[order], include_initial=True)
        first, last = (jnp.searchsorted(score[order], score, side) for side in ("left", "right"))
        return positive @ (below[first] + below[last]) / (2 * positive.sum() * negative.sum())

    return jnp.nanmean(jax.vmap(of_column, 1)(scores, targets)) + 0 * scores.sum()


@compiled
def _bootstrap_auroc(
    scores: Float[Array, "n m"], truth: list[Any], sources: Array, count: int, keys: PRNGKeyArray
) -> tuple[Float[Array, ""], Float[Array, "resamples"]]:
    """The AUROC, and its value in a resample of the sources per key. Equal keys pair two calls."""
    targets, weights = truth

    def resampled(key: PRNGKeyArray) -> Float[Array, ""]:
        drawn = jnp.bincount(jax.random.randint(key, (count,), 0, count), length=count)
        return auroc(scores, targets, weights * drawn[sources])

    return auroc(scores, targets, weights), jax.lax.map(resampled, keys, batch_size=100)


def interval(resampled: Float[np.ndarray, "... resamples"]) -> Float[np.ndarray, "... 2"]:
    """The 95% percentile interval. A resample that lacks a class has no AUROC, and is skipped."""
    return np.moveaxis(np.nanquantile(resampled, [0.025, 0.975], axis=-1), 0, -1)
