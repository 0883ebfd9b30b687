"""A layer's latest rows, which make a small batch as good as a large one for any score."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from tcrjax.core import (
    Concepts,
    Labels,
    Layout,
    Sample,
    Status,
    as_array,
    check_count,
    compiled,
    safe_divide,
    status_of,
)

from ._arguments import check_method, check_score
from ._dependence import Dependence
from ._describe import describe_sample
from ._interactions import Interaction, Overlap
from ._mse import MSE
from ._penalty import as_batch, on_every_device, summed_dependence
from ._record import TCR
from ._score import JointScore

T = TypeVar("T")


class Memory(NamedTuple):
    """The latest rows of a layer, from `init_memory`. It holds only arrays.

    Each call measures a batch together with these rows, and returns the next memory too. The
    gradient reaches the batch alone, and is scaled to be as large as that of one batch of them all.
    A batch that is not finite gives NaN and is not kept.

    Attributes:
        hidden: the rows, the oldest first.
        labels, known: their class numbers or values, and whether they have them.
        weights: their weights, with 0 for a place that is still empty.

    >>> value, memory = tcr.init_memory(96, 4).penalty(features[:32], concept[:32] == 1)
    >>> int(memory.weights.sum())
    32
    """

    hidden: Float[Array, "size d"]
    labels: Float[Array, "size m"]
    known: Bool[Array, "size m"]
    weights: Float[Array, "size"]

    def penalty(
        self,
        hidden: Any,
        concept: Any,
        *,
        given: Any = None,
        weights: Any = None,
        axis_name: Hashable | None = None,
    ) -> tuple[Float[Array, ""], "Memory"]:
        """`tcr.penalty` of this batch and the remembered rows, and the next memory."""
        batch, score = self._checked(hidden, concept, given, weights, Dependence())
        return _measured(self, batch, axis_name, summed_dependence, score.given)

    def describe(
        self,
        hidden: Any,
        concepts: Any,
        score: JointScore = MSE(),
        interaction: Interaction = Overlap(),
        weights: Any = None,
        *,
        given: Any = None,
        axis_name: Hashable | None = None,
    ) -> tuple[TCR, "Memory"]:
        """`tcr.describe` of this batch and the remembered rows, and the next memory."""
        check_method(score, interaction)
        batch, score = self._checked(hidden, concepts, given, weights, score)
        check_score(batch, score)
        return _measured(self, batch, axis_name, _described, score, interaction)

    def _checked(
        self, hidden: Any, concept: Any, given: Any, weights: Any, score: JointScore
    ) -> tuple[Sample, JointScore]:
        several = isinstance(concept, Mapping) or hasattr(concept, "columns")
        for own in [*([concept[name] for name in concept] if several else [concept]), given]:
            if (
                not isinstance(own, Labels | str | int | None)
                and as_array(own).dtype.kind in "iuOUST"
            ):
                raise ValueError(
                    "A memory needs the same classes in every batch, but a batch may lack some. "
                    "Pass booleans, or `tcr.labels(values, num_classes=K)`."
                )
        batch, score = as_batch(hidden, concept, given, weights, score, batch=True)
        width, count = batch.features.shape[1], len(_owners(batch.layout))
        if self.hidden.shape[1:] != (width,) or count > self.labels.shape[1]:
            raise ValueError(
                f"The memory has rows of shape {self.hidden.shape[1:]} and room for "
                f"{self.labels.shape[-1]} columns of labels, but the batch has width {width} and "
                f"{count}. Give `init_memory` the layer's `dim` and `num_concepts`."
            )
        return batch, score


def init_memory(size: int, dim: int, num_concepts: int = 1) -> Memory:
    """An empty `Memory` for `size` rows of a layer with `dim` columns.

    Each component of a continuous concept counts in `num_concepts`, and `given` does not.

    >>> tcr.init_memory(224, 16).hidden.shape
    (224, 16)
    """
    size, dim = check_count(size, "size"), check_count(dim, "dim")
    labels = jnp.zeros((size, check_count(num_concepts, "num_concepts") + 1))
    return Memory(jnp.zeros((size, dim)), labels, labels != 0, jnp.zeros(size))


def _described(sample: Sample, score: JointScore, interaction: Interaction) -> TCR:
    return describe_sample(sample, score, interaction)[0]


def _owners(layout: Layout) -> np.ndarray:
    """The concept of each stored column. Classes are stored as one number."""
    return np.repeat(np.arange(len(layout)), [1 if own.classes else own.width for own in layout])


@compiled
def _measured(
    memory: Memory, batch: Sample, axis_name: Hashable | None, measure: Callable[..., T], *how: Any
) -> tuple[T, Memory]:
    memory, batch = jax.lax.stop_gradient(memory), on_every_device(batch, axis_name).clean()
    fixed = jax.lax.stop_gradient(batch.features)
    gain = 1 + safe_divide(memory.weights.sum(), batch.weights.sum()).astype(fixed.dtype)
    batch = batch.with_features(fixed + jax.lax.stop_gradient(gain) * (batch.features - fixed))

    new = _stored(batch, memory.labels.shape[1])
    rows = jax.tree.map(lambda old, own: jnp.concatenate([old, own.astype(old.dtype)]), memory, new)
    latest = jnp.argsort(rows.weights != 0, stable=True)[-len(memory.weights) :]
    sound = status_of(new) == Status.OK.value
    kept = jax.tree.map(lambda own, old: jnp.where(sound, own[latest], old), rows, memory)
    return measure(_restored(rows, batch), *how), jax.lax.stop_gradient(kept)


def _stored(batch: Sample, room: int) -> Memory:
    columns, known = [], batch.concepts.known
    for index, concept in enumerate(batch.layout):
        own = batch.concepts.select([index])
        numbers = jnp.arange(max(concept.width, 2), dtype=own.columns.dtype)[:, None]
        columns.append(own.one_hot() @ numbers if concept.classes else own.columns)
    labels = jnp.hstack(columns)
    known = jnp.ones(labels.shape, bool) if known is None else known[:, _owners(batch.layout)]
    spare = (0, 0), (0, room - labels.shape[1])
    return Memory(batch.features, jnp.pad(labels, spare), jnp.pad(known, spare), batch.weights)


def _restored(rows: Memory, like: Sample) -> Sample:
    owners, columns = _owners(like.layout), []
    for index, concept in enumerate(like.layout):
        own = rows.labels[:, np.flatnonzero(owners == index)]
        if concept.width > 1 and concept.classes:
            own = jax.nn.one_hot(own[:, 0].astype(int), concept.width, dtype=own.dtype) + 0 * own
        columns.append(own)
    first = np.unique(owners, return_index=True)[1]
    known = None if like.concepts.known is None else rows.known[:, first]
    return Sample(rows.hidden, Concepts(jnp.hstack(columns), known, like.layout), rows.weights)
