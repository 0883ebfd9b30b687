"""The Topological Concept Representation."""

import itertools
import math
import numbers
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, Int

from tcrjax.core import Grid, Layout, Shown, is_traced, status_of, stop_gradient, to_numpy, xp
from tcrjax.numerics import LARGE_ROUNDING_ERROR
from tcrjax.topology import Persistence, unchecked_persistence

from ._interactions import Interaction
from ._mse import MSE
from ._score import JointScore, Measurement


class TCR(Shown):
    """How a representation organises k concepts: the result of `describe`.

    Attributes:
        scores: how strongly each concept is encoded.
        interactions: how much each pair shares, from 0 to 1. Symmetric.
        saddles: the interaction times the lower of the two scores. Gradients treat that score
            as a constant, so that an edit cannot lower a saddle by dropping a concept.
        signatures: how each concept is encoded, for scores that say; otherwise `None`.
        status: a `Status` code.
        names: the concepts in order; "0", "1" and so on for the columns of an array.
        score: the score that was used, with `None` for any setting given as an array.
        interaction: the interaction that was used.
        chance: for `MSE`, the plain R² that pure noise of this rank would score; otherwise `None`.

    >>> described = tcr.describe(features, {"task": task, "concept": concept})
    >>> described.names, described.index("task"), described.diagram.shape
    (('concept', 'task'), 1, (2, 2))
    """

    scores: Float[Array, "k"]
    interactions: Float[Array, "k k"]
    saddles: Float[Array, "k k"]
    signatures: Float[Array, "k r"] | None
    status: Int[Array, ""]
    names: tuple[str, ...] = eqx.field(static=True)
    score: JointScore = eqx.field(static=True)
    interaction: Interaction = eqx.field(static=True)
    chance: Float[Array, "k"] | None = None

    @property
    def persistence(self) -> Persistence:
        """The diagram with its pairing and merge tree, computed when asked for."""
        compute: Callable[..., Persistence] = unchecked_persistence
        for _ in self.scores.shape[:-1]:
            compute = jax.vmap(compute)
        return compute(self.scores, self.saddles)

    @property
    def diagram(self) -> Float[Array, "k 2"]:
        """Row i is (the saddle at which concept i merges into a stronger one, its score)."""
        return self.persistence.diagram

    @property
    def adjusted(self) -> Float[Array, "k"] | None:
        """The R² beyond `chance`: near 0 for noise, and NaN if the rows are too few to tell."""
        if self.chance is None or not (isinstance(self.score, MSE) and self.score.normalize):
            return None
        scores, chance = self.scores, self.chance
        if not is_traced(self):  # so as to compile nothing
            scores, chance = to_numpy((scores, chance))
        room = scores.__array_namespace__().where(chance < 1, 1 - chance, np.nan)
        return scores + 0 * room if self.score.adjusted else (scores - chance).clip(0) / room

    def scalars(self, prefix: str = "") -> dict[str, Any]:
        """Each score, interaction and saddle under a flat name, for any logger.

        They are floats, or arrays if the TCR is traced or a stack.

        >>> list(tcr.describe(features, {"a": concept, "b": task}).scalars("val/"))
        ['val/score/a', 'val/score/b', 'val/interaction/a/b', 'val/saddle/a/b']
        """
        traced, tables = is_traced(self), (self.scores, self.interactions, self.saddles)
        scores, interactions, saddles = tables if traced else to_numpy(tables)
        found = {f"score/{name}": scores[..., i] for i, name in enumerate(self.names)}
        for (i, first), (j, second) in itertools.combinations(enumerate(self.names), 2):
            found[f"interaction/{first}/{second}"] = interactions[..., i, j]
            found[f"saddle/{first}/{second}"] = saddles[..., i, j]
        plain = not traced and scores.ndim == 1
        return {prefix + name: float(own) if plain else own for name, own in found.items()}

    def index(self, concept: int | str) -> int:
        """The position of a concept given by name or by index."""
        count = len(self.names)
        if isinstance(concept, numbers.Integral) and -count <= concept < count:
            return int(concept) % count
        if concept in self.names:
            return self.names.index(concept)
        raise ValueError(
            f"There is no concept {concept!r}. Use a name from {list(self.names)}, or an index "
            f"from 0 to {count - 1}."
        )

    def check_comparable(self, other: "TCR", name: str, *, same_concepts: bool = True) -> None:
        """Refuse a TCR, the argument called `name`, that was measured in another way."""
        if not isinstance(other, TCR):
            raise ValueError(f"`{name}` must be a result of `describe`, but is {type(other)}.")
        for part in ("score", "interaction"):
            own, theirs = getattr(self, part), getattr(other, part)
            if not _same_settings(own, theirs) or self.score.given != other.score.given:
                raise ValueError(
                    f"`{name}` was described with {part}={theirs}, but is compared with one that "
                    f"used {own}. Describe both in the same way."
                )
        if same_concepts and self.names != other.names:
            raise ValueError(
                f"`{name}` has the concepts {list(other.names)}, but is compared with "
                f"{list(self.names)}. Describe the same concepts in both."
            )

    def _text(self) -> list[str | Grid]:
        found = self.persistence
        elders = ["–" if elder < 0 else self.names[elder] for elder in found.elders.tolist()]
        title = f"TCR by {type(self.score).__name__} and {type(self.interaction).__name__}"
        columns = {"Score": self.scores, "Merges into": elders, "At": found.diagram[:, 0]}
        if (adjusted := self.adjusted) is not None:
            cells = ["too few rows" if math.isnan(own) else own for own in adjusted.tolist()]
            columns = {"Adjusted R²": cells} | columns
        return [title, self._table(columns)]

    def _table(self, columns: dict[str, Any]) -> Grid:
        """A row for each concept, from columns of numbers or of text."""
        rows = [
            [cell if isinstance(cell, str) else f"{cell:.4f}" for cell in row]
            for row in zip(self.names, *columns.values(), strict=True)
        ]
        return Grid(["Concept", *columns], rows)


def _same_settings(first: Any, second: Any) -> bool:
    """Equality, where `None` stands for a value that was traced and so is unknown."""
    (a, a_tree), (b, b_tree) = (
        jax.tree.flatten(x, is_leaf=lambda leaf: leaf is None) for x in (first, second)
    )
    return a_tree == b_tree and all(None in (x, y) or x == y for x, y in zip(a, b, strict=True))  # type: ignore[operator]


def assemble(
    measured: Measurement,
    pairs: Measurement,
    layout: Layout,
    score: JointScore,
    interaction: Interaction,
) -> TCR:
    """The TCR of measured scores and of their directed interactions."""
    scores = measured.scores
    directed = xp.where(xp.eye(len(scores), dtype=bool), 1, xp.clip(pairs.scores, 0, 1))
    lower = stop_gradient(xp.minimum(scores[:, None], scores[None]))
    interactions = xp.where(lower <= 0, 0, (directed + directed.T) / 2 + 0 * lower)
    return TCR(
        scores,
        interactions,
        lower * interactions,
        measured.signatures,
        status_of(
            (scores, interactions),
            measured.converged & pairs.converged,
            measured.rounding_error <= LARGE_ROUNDING_ERROR,
        ),
        layout.names,
        eqx.filter(score, eqx.is_array, inverse=True),
        eqx.filter(interaction, eqx.is_array, inverse=True),
        measured.chance,
    )
