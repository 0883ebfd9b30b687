"""Separate rows for the eraser, the attacker and the evaluation, and notice when they overlap."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from tcrjax.core import (
    Concepts,
    as_array,
    as_concepts,
    as_features,
    as_sample,
    check_width,
    is_traced,
    source_codes,
    spread_over,
)
from tcrjax.datasets import draw_split, split_codes, split_units

ROLES = ("eraser", "attacker", "evaluation")
SHARES = (0.4, 0.3, 0.3)

Indices = Int[np.ndarray, "..."]


class Rows(NamedTuple):
    """An audit's data, flat and on the host.

    `targets` is what the attacker guesses: each class, and whether each continuous column is
    above its median. `given` holds the labels and weights in the form that an eraser takes.
    """

    features: Float[np.ndarray, "n d"]
    targets: Float[np.ndarray, "n m"]
    weights: Float[np.ndarray, "n"]
    sources: Int[np.ndarray, "n"]
    given: dict[str, Any]
    shape: tuple[int, ...]
    grouped: bool

    def labels_of(self, rows: Indices) -> dict[str, Any]:
        return {name: _take(values, rows) for name, values in self.given.items()}


class Roles(NamedTuple):
    eraser: Indices
    attacker: Indices
    evaluation: Indices


def as_rows(features: Any, concept: Any, task: Any, groups: Any, weights: Any, caller: str) -> Rows:
    if is_traced(features, concept, task, groups, weights):
        raise ValueError(
            f"`{caller}` runs any eraser on the host. Call it outside `jit` and `vmap`."
        )
    features = as_features(features)
    check_width(features.shape[-1])
    shape = features.shape[:-1]
    sample = as_sample(features, concept, weights, "concept")
    own = np.asarray(sample.weights, np.float64)
    given = {"concept": concept, "task": task, "weights": None if weights is None else own}
    if task is not None:
        tasks = as_concepts(task, shape, "task", own.reshape(shape) != 0)
        given["task"] = task if len(shape) == 1 else tasks
    if len(shape) > 1:
        given["concept"] = sample.concepts

    known = sample.concepts.known
    labelled = own if known is None else own * np.asarray(known).all(axis=1)
    flat = np.where(own[:, None] != 0, np.asarray(sample.features), 0).astype(features.dtype)
    targets, sources = _binary_targets(sample.concepts, labelled != 0), source_codes(groups, shape)
    used = labelled != 0
    units = split_units(sources[used], flat[used], [targets[used]])
    # Each unit keeps the number of its first source, so without copies nothing changes.
    _, first, unit = np.unique(units, return_index=True, return_inverse=True)  # type: ignore[call-overload]
    sources = sources.copy()
    sources[used] = sources[used][first][unit]
    given = {name: values for name, values in given.items() if values is not None}
    return Rows(flat, targets, labelled, sources, given, shape, groups is not None)


def _binary_targets(concepts: Concepts, used: Bool[np.ndarray, "n"]) -> Float[np.ndarray, "n m"]:
    columns = np.asarray(concepts.columns, np.float64)
    median, top = np.median(columns[used], axis=0), columns[used].max(axis=0)
    # Cutting below the largest value keeps a 0/1 column as it is, whichever value is commoner.
    above = np.where(median < top, columns > median, columns >= top)
    return (above & used[:, None]).astype(np.float64)


def _take(values: Any, rows: Indices) -> Any:
    if isinstance(values, eqx.Module):
        return jax.tree.map(lambda leaf: leaf[rows], values)
    if isinstance(values, Mapping):
        return {name: _take(column, rows) for name, column in values.items()}
    return values.iloc[rows] if hasattr(values, "iloc") else as_array(values)[rows]


def assign_roles(
    rows: Rows, roles: Any, key: PRNGKeyArray, seen: Bool[np.ndarray, "n"] | None = None
) -> Roles:
    """The caller's `roles`, or a draw of whole sources. `seen` marks a fitted eraser's rows."""
    if roles is None:
        masks = _drawn(rows, key, seen)
    elif isinstance(roles, Mapping):
        masks = _listed(roles, rows.shape)
    else:
        names = np.asarray(as_array(roles)).astype(str)
        for code, role in enumerate(ROLES):
            names = np.where(names == role, str(code), names)
        codes = spread_over(split_codes(names, "roles"), rows.shape, "roles").ravel()
        masks = [codes == code for code in range(len(ROLES))]
    assigned = Roles(*(np.flatnonzero(mask & (rows.weights != 0)) for mask in masks))
    for role, own in list(zip(ROLES, assigned, strict=True))[seen is not None :]:
        if not (rows.targets[own] != rows.targets[own[:1]]).any():
            raise ValueError(
                f"The {role} has {len(own)} rows, among which `concept` does not vary. Each of the "
                "three roles needs both values: use more rows or sources, or set `roles`."
            )
    return assigned


def _drawn(rows: Rows, key: PRNGKeyArray, seen: Any) -> list[Bool[np.ndarray, "n"]]:
    codes = np.zeros(len(rows.weights), int)
    free = rows.weights != 0
    if seen is not None:
        free &= ~np.isin(rows.sources, rows.sources[seen])
    if free.any():
        shares = SHARES if seen is None else (0.5, 0.5)
        strata = list(rows.targets[free].T)
        drawn = draw_split(strata, int(free.sum()), seed_of(key), rows.sources[free], shares)
        codes[free] = drawn + len(ROLES) - len(shares)
    return [codes == 0 if seen is None else seen, codes == 1, codes == 2]


def _listed(roles: Mapping[str, Any], shape: tuple[int, ...]) -> list[Bool[np.ndarray, "n"]]:
    if set(roles) != set(ROLES):
        raise ValueError(f"`roles` must have the keys {list(ROLES)}, but has {list(roles)}.")
    masks = np.zeros((len(ROLES), *shape), bool)
    for mask, role in zip(masks, ROLES, strict=True):
        try:
            mask[as_array(roles[role]) if len(roles[role]) else []] = True
        except IndexError as error:
            raise ValueError(
                f"`roles[{role!r}]` must be row indices or a mask: {error}."
            ) from error
    return list(masks.reshape(len(ROLES), -1))


def seed_of(key: PRNGKeyArray) -> int:
    return int(jax.random.bits(key, dtype=np.uint32))


def overlaps(members: list[Indices], noun: str) -> tuple[int, tuple[str, ...]]:
    """How many identities serve in more than one role, and a warning for each such pair."""
    pairs = itertools.combinations(zip(ROLES, members, strict=True), 2)
    shared = {(first, second): np.intersect1d(a, b) for (first, a), (second, b) in pairs}
    return len(np.unique(np.concatenate(list(shared.values())))), tuple(
        f"The {first} and the {second} share {len(both)} of their {noun}, so the AUROC is not that "
        f"of a fresh attack, and may be too high or too low. Give each role its own {noun}."
        for (first, second), both in shared.items()
        if len(both)
    )


def shared_between(rows: Rows, roles: Roles, identities: list[Indices]) -> tuple[int, int, Any]:
    """The number of rows and of sources that roles share, and the warnings that say so."""
    shared_rows, warnings = overlaps(identities, "rows")
    sources = [rows.sources[own] for own in roles]
    shared_sources, more = overlaps(sources, "sources") if rows.grouped else (0, ())
    return shared_rows, shared_sources, warnings + more
