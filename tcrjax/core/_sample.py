"""Checked, flattened rows: the form in which every compiled routine takes its data."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float

from ._centre import centre, gram_rows, safe_divide, safe_sqrt, shares
from ._compile import is_traced
from ._concepts import Concepts, Layout, as_concepts, join
from ._host import fits_host, stays_on_host, xp
from ._inputs import as_features, as_weights, check_range, widen

T = TypeVar("T")

FEWEST_PADDED, MOST_DOUBLED, CLOSEST_STEP = 256, 4096, 64


class Sample(eqx.Module):
    """Features, concepts and row weights. Compiled code calls `clean` on it first.

    `centred` is the features less their mean, if that is already at hand.
    """

    features: Float[Array, "n d"]
    concepts: Concepts
    weights: Float[Array, "n"]
    centred: Float[Array, "n d"] | None = None
    __getattribute__ = object.__getattribute__  # Equinox's own is slow for methods

    @property
    def layout(self) -> Layout:
        return self.concepts.layout

    def clean(self) -> "Sample":
        """One float type, zeros in masked entries, and NaN for a negative weight."""
        features = widen(self.features)
        weights = xp.where(self.weights < 0, xp.nan, self.weights).astype(features.dtype)
        used = weights[:, None] != 0
        known = self.concepts.known
        labelled = used if known is None else used & known[:, self.layout.owners]
        columns = xp.where(labelled, self.concepts.columns, 0).astype(features.dtype)
        return Sample(xp.where(used, features, 0), Concepts(columns, known, self.layout), weights)

    def with_centred(self) -> "Sample":
        return dataclasses.replace(self, centred=self.centred_features())

    def centred_features(self) -> Float[Array, "n d"]:
        return centre(self.features, self.weights)[0] if self.centred is None else self.centred

    def gram_pair(self) -> tuple[Float[Array, "n d"], Float[Array, "n m"]]:
        """The `gram_rows` of the features and of the concept columns."""
        features = self.centred_features() * safe_sqrt(shares(self.weights))[:, None]
        return features, gram_rows(self.concepts.columns, self.weights)

    def with_features(self, features: Float[Array, "n e"]) -> "Sample":
        return Sample(features, self.concepts, self.weights)

    def with_concepts(self, *parts: Concepts) -> "Sample":
        return Sample(self.features, join(parts), self.weights)

    def pooled(self) -> "Sample":
        """The sample without masks, keeping each concept's covariance on its labelled rows.

        Rows with no label at all get weight 0. Other gaps take their concept's mean.
        """
        known = self.concepts.known
        if known is None:
            return self
        labelled = known[:, self.layout.owners]
        weights = xp.where(labelled, self.weights[:, None], 0)
        means = safe_divide((weights * self.concepts.columns).sum(0), weights.sum(0))
        columns = xp.where(labelled, self.concepts.columns, means[None])
        kept = xp.where(known.any(axis=1), self.weights, 0)
        return Sample(self.features, Concepts(columns, None, self.layout), kept)

    def map_concepts(
        self, function: Callable[["Sample", Any], T], states: list[Any] | None = None
    ) -> list[T]:
        """Call `function(sample of one concept, its state)` for each, stacked by layout group.

        The concept's mask is folded into the weights.
        """

        def map_group(group: np.ndarray, state: Any) -> T:
            members = self.concepts.select(group)
            columns = members.columns.reshape(len(self.weights), len(group), -1).swapaxes(0, 1)

            def call(member: tuple[Array, Array | None, Any]) -> T:
                own_columns, known, own_state = member
                weights = self.weights if known is None else xp.where(known, self.weights, 0)
                concept = Concepts(own_columns, None, Layout(members.layout[:1]))
                centred = self.centred if known is None else None
                return function(Sample(self.features, concept, weights, centred), own_state)

            masks = None if members.known is None else members.known.T
            return jax.lax.map(call, (columns, masks, state))

        groups = self.layout.groups()
        return list(map(map_group, groups, states or [None] * len(groups)))


def as_sample(
    features: Any,
    concepts: Any,
    weights: Any = None,
    name: str = "concepts",
    like: Layout | None = None,
    features_name: str = "features",
    batch: bool = False,
) -> Sample:
    """Check a public call's arguments; `name` is what that call names its labels."""
    features = as_features(features, features_name)
    rows = features.shape[:-1]
    weights = as_weights(weights, rows)
    used = weights != 0
    check_range(features, features_name, used)
    encoded = checked_concepts(concepts, rows, name, used, like=like, batch=batch)
    return Sample(as_rows(features), encoded, weights.reshape(-1))


def as_rows(features: Any) -> Any:
    """Features as a matrix. JAX's own reshape would compile for each shape."""
    if features.ndim == 2:
        return features
    features = np.asarray(features) if fits_host(features) else features
    return features.reshape(-1, features.shape[-1])


def padded(rows: T, length: int | None = None, batch_size: int = 0) -> T:
    """A concrete `Sample`, or any tree of rows, filled up with zeros, which have weight 0.

    By default the lengths are powers of two, and then four to each doubling, so that few compile.
    Rows that are fewer than `batch_size` stay as they are, since padding would change the batches.
    """
    count = len(jax.tree.leaves(rows)[0])
    step = max(1 << (count - 1).bit_length(), FEWEST_PADDED)
    missing = -count % (length or (step if count <= MOST_DOUBLED else step // 8))
    if not missing or count < batch_size or not (length or stays_on_host(rows)):
        return rows
    return jax.tree.map(
        lambda leaf: np.pad(np.asarray(leaf), [(0, missing)] + [(0, 0)] * (leaf.ndim - 1)), rows
    )


def closely_padded(rows: T, tokens: int = 1) -> T:
    """`padded` for a program whose time goes on its rows: to one of 16 lengths in each doubling.

    Runs of `tokens` rows, which are sequences, are added whole.
    """
    count = len(jax.tree.leaves(rows)[0]) // tokens
    step = max((1 << (count - 1).bit_length()) // 32, CLOSEST_STEP // tokens, 1)
    return padded(rows, step * tokens) if stays_on_host(rows) else rows


def checked_concepts(
    concepts: Any, rows: tuple[int, ...], name: str, used: Any, **how: Any
) -> Concepts:
    encoded = as_concepts(concepts, rows, name, used, **how)
    for index, concept in enumerate(encoded.layout):
        if concept.classes is None and not is_traced(encoded, used):
            own = encoded.select([index])
            labelled = np.ravel(used) & (True if own.known is None else own.known[:, 0])
            check_range(own.columns, name, labelled)
    if encoded.known is not None and not is_traced(encoded.known, used):
        unlabelled = ~(encoded.known & used.reshape(-1, 1)).any(axis=0)
        if unlabelled.any():
            raise ValueError(
                f"`{name}` has no labelled row for concept "
                f"{encoded.layout[unlabelled.argmax()].name!r}. Label some, or leave it out."
            )
    return encoded
