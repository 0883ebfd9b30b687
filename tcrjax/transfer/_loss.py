"""The term that draws a student's TCR towards its teacher's."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tcrjax import editing
from tcrjax.concepts import MSE, TCR, Interference, Overlap, describe, on_every_device
from tcrjax.core import (
    Status,
    as_features,
    as_numbers,
    as_rows,
    as_weights,
    check_aligned,
    compiled,
    fits_host,
    padded,
    spread_over,
    status_of,
)

from ._bank import Bank, push


def loss(
    bank: Bank,
    student_features: Any,
    concepts: Any,
    teacher_tcr: TCR,
    axis_name: Hashable | None = None,
    *,
    weights: Any = None,
    q: float = 2,
) -> tuple[Float[Array, ""], Bank]:
    """Add a batch to the bank, and return W_q^q from the bank's TCR to the teacher's, and the bank.

    The loss is 0 until the bank is full, and its gradient reaches this batch alone. A batch that
    is not finite gives NaN and leaves the bank as it was.

    Args:
        bank: from `init_bank`, or from the last call.
        student_features: shape (..., d), of any float type and any number of rows.
        concepts: numbers of shape (..., k) in the teacher's order, or a mapping from its names.
        teacher_tcr: `describe` of the teacher's features with an `MSE` score. The student is scored
            in the same way, so use `MSE(adjusted=True)` there for a wide student.
        axis_name: the mapped axis over which the batch is split. Every device then has the same
            bank and loss, which behaves under `grad` as a `pmean` does.
        weights: one per row. A row of weight 0 is left out, even if it holds NaN.
        q: the order, a plain number of at least 1.

    >>> codes = np.stack([concept, task], axis=1).astype(float)
    >>> teacher, bank = tcr.describe(features, codes), tcr.transfer.init_bank(200, 2, 2)
    >>> value, bank = tcr.transfer.loss(bank, features[:, 2:], codes, teacher)
    >>> bool(bank.full), bool(value > 0.5)
    (True, True)
    """
    _check_state(bank, teacher_tcr)
    check_aligned(student_features=student_features, concepts=concepts, weights=weights)
    features = as_features(student_features, "student_features")
    rows, width = features.shape[:-1], bank.features.shape[1]
    if features.shape[-1] != width:
        raise ValueError(
            f"`student_features` has {features.shape[-1]} columns, but the bank was made for "
            f"{width}. Give `init_bank` the student's width."
        )
    columns = _as_columns(concepts, rows, teacher_tcr.names)
    if width >= len(bank.features) - 1:
        raise ValueError(
            f"{width} features fit any {len(bank.features)} rows exactly, so the loss would teach "
            "nothing. Give `init_bank` several times as many rows as features."
        )
    batch = features, columns, as_weights(weights, rows)
    if axis_name is None and fits_host(batch):
        batch = padded((as_rows(features), as_rows(columns), np.ravel(batch[2])))
    return _loss(bank, *batch, teacher_tcr, axis_name, q)


def _check_state(bank: Bank, teacher: TCR) -> None:
    if not isinstance(bank, Bank) or bank.features.ndim != 2:
        raise ValueError("`bank` must be one result of `init_bank`. Use `jax.vmap` for a batch.")
    if not isinstance(teacher, TCR) or teacher.scores.ndim != 1:
        raise ValueError("`teacher_tcr` must be one result of `describe(features, concepts)`.")
    overlap = isinstance(teacher.interaction, Overlap | Interference)  # equal under MSE
    if not isinstance(teacher.score, MSE) or not overlap:
        raise ValueError(
            f"`teacher_tcr` was described with {teacher.score} and {teacher.interaction}, but a "
            "bank supports only `MSE` and `Overlap`. Describe the teacher with those."
        )
    if len(teacher.names) != bank.concepts.shape[1]:
        raise ValueError(
            f"`teacher_tcr` has {len(teacher.names)} concepts, but the bank was made for "
            f"{bank.concepts.shape[1]}. Describe the teacher with one concept per column."
        )


def _as_columns(concepts: Any, rows: tuple[int, ...], names: tuple[str, ...]) -> Any:
    if isinstance(concepts, Mapping) or hasattr(concepts, "columns"):
        given = {str(name): concepts[name] for name in concepts}
        if set(given) != set(names):
            raise ValueError(
                f"`concepts` has {sorted(given)}, but the teacher has {list(names)}. Pass the same."
            )
        parts = (as_numbers(given[name], f"concepts[{name!r}]") for name in names)
        concepts = jnp.stack([spread_over(part, rows, "concepts") for part in parts], axis=-1)
    columns = as_numbers(concepts, "concepts")
    if len(names) == 1 and (columns.shape == rows or columns.ndim == 1):
        columns = columns[..., None]
    if columns.shape[-1:] != (len(names),):
        raise ValueError(
            f"`concepts` has shape {columns.shape}, but the teacher has {len(names)} concepts. "
            "Pass one numeric column for each."
        )
    return spread_over(columns, rows, "concepts", trailing=1)


@compiled
def _loss(
    bank: Bank,
    features: Float[Array, "... d"],
    concepts: Float[Array, "... k"],
    weights: Float[Array, "..."],
    teacher: TCR,
    axis_name: Hashable | None,
    q: float,
) -> tuple[Float[Array, ""], Bank]:
    features, concepts, weights = (
        on_every_device(part.astype(bank.features.dtype), axis_name)
        for part in (features, concepts, weights)
    )
    weights = weights.ravel()
    features, concepts = (
        jnp.where(weights[:, None] == 0, 0, part.reshape(len(weights), -1))
        for part in (features, concepts)
    )
    updated, merged = push(bank, features, concepts, weights)
    student = describe(merged, None, teacher.score, teacher.interaction)
    target = editing.match(dataclasses.replace(teacher, names=student.names))
    cost = jnp.where(updated.full, editing.loss(student, target, q=q), 0)

    sound = status_of((features, concepts, merged)) == Status.OK.value
    kept = jax.tree.map(lambda new, old: jnp.where(sound, new, old), updated, bank)
    return cost * jnp.where(sound, 1, jnp.nan), jax.lax.stop_gradient(kept)
