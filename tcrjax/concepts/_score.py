"""What a concept score is, and the bases that scores share."""

import abc
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from tcrjax.core import Sample
from tcrjax.numerics import Removal

MAX_ROWS = 8192  # of a `PairwiseScore`: one matrix of all pairs is then 256 MiB in float32

# What a `Score` is given.
Features = Float[Array, "n d"]
Columns = Float[Array, "n m"]
Weights = Float[Array, "n"]


class Measurement(eqx.Module):
    """What a `JointScore` finds.

    Attributes:
        scores: one per concept, at least 0.
        signatures: vectors that say how each concept is encoded, if the score has them.
        converged: whether every iterative fit did.
        state: handed back at the next step of an edit, as a warm start. It starts as zeros.
        explained: the covariance of least-squares predictions, if it was computed on the way.
        rounding_error: the largest share of a concept's variance that rounding may have hidden.
        variance, chance: for least squares, each concept's variance, and the share of it that
            features of pure noise would explain.

    >>> tcr.Measurement(jnp.array([0.5, 0.1])).scores.shape
    (2,)
    """

    scores: Float[Array, "k"]
    signatures: Float[Array, "k r"] | None = None
    converged: Bool[Array, ""] | bool = True
    state: Any = None
    explained: Float[Array, "m m"] | None = None
    rounding_error: Float[Array, ""] | float = 0.0
    variance: Float[Array, "k"] | None = None
    chance: Float[Array, "k"] | None = None


class JointScore(eqx.Module):
    """A score that measures all concepts together, to share work. `Score` is the simpler base.

    Attributes:
        given: makes the score conditional, as `given` does in `describe`.

    >>> isinstance(tcr.MSE(given=task), tcr.JointScore)
    True
    """

    given: Any = eqx.field(default=None, kw_only=True)
    # Whether it depends on a concept only through covariances, and so can score a residual.
    linear: ClassVar[bool] = False
    # Whether it is known to ignore rows of weight 0, so that some may be added to share a program.
    masks: ClassVar[bool] = False

    def check(self, sample: Sample) -> None:
        """Raise, before compiling, if the score does not suit these rows."""

    @abc.abstractmethod
    def measure(self, sample: Sample, state: Any) -> Measurement:
        """Score every concept of a clean sample. `state` is `None` without a warm start."""

    def measure_after(self, removal: Removal, sample: Sample, state: Any) -> Measurement:
        """`measure` once a few directions are removed. Override it to avoid copying the rows."""
        return self.measure(sample.with_features(removal(sample.centred_features())), state)


class Score(JointScore):
    """The base of your own score: define `__call__` for one concept.

    >>> class MeanGap(tcr.Score):
    ...     def __call__(self, features, concept, weights):
    ...         inside, outside = weights * concept[:, 0], weights * (1 - concept[:, 0])
    ...         gap = (inside / inside.sum() - outside / outside.sum()) @ features
    ...         return gap @ gap
    >>> tcr.describe(features, concept, score=MeanGap()).scores.shape
    (1,)
    """

    @abc.abstractmethod
    def __call__(self, features: Features, concept: Columns, weights: Weights) -> Float[Array, ""]:
        """How strongly `features` encode `concept`, with 0 for not at all.

        `concept` is one 0/1 column for two classes, one per class for more, or the continuous
        values. Rows without a label have weight 0.
        """

    def signature(
        self, features: Features, concept: Columns, weights: Weights
    ) -> Float[Array, "..."] | None:
        """Optionally, an array that says how the concept is encoded."""
        return None

    def measure(self, sample: Sample, state: Any) -> Measurement:
        def measure_one(one: Sample, _: None) -> tuple[Array, Array | None]:
            arguments = one.features, one.concepts.columns, one.weights
            signature = self.signature(*arguments)
            if jnp.ndim(score := self(*arguments)):
                raise ValueError(
                    f"`{type(self).__name__}.__call__` must return one number, but returned shape "
                    f"{score.shape}. Sum or average it."
                )
            return score, None if signature is None else signature.ravel()

        groups: list[Any] = sample.map_concepts(measure_one)
        scores, signatures = zip(*groups, strict=True)
        if signatures[0] is None:
            return Measurement(sample.layout.ungroup(scores))
        longest = max(block.shape[1] for block in signatures)
        padded = [jnp.pad(block, ((0, 0), (0, longest - block.shape[1]))) for block in signatures]
        return Measurement(sample.layout.ungroup(scores), sample.layout.ungroup(padded))


class PairwiseScore(JointScore):
    """A score that compares all pairs of rows, and so refuses more than `max_rows` rows."""

    max_rows: int = eqx.field(default=MAX_ROWS, static=True, kw_only=True)

    @abc.abstractmethod
    def measure_one(self, one: Sample) -> Float[Array, ""]:
        """The score of a clean sample of one concept."""

    def check(self, sample: Sample) -> None:
        if len(sample.weights) > self.max_rows:
            raise ValueError(
                f"`{type(self).__name__}` compares all pairs of rows, and takes at most "
                f"{self.max_rows:,}, but `features` has {len(sample.weights):,}, masked ones "
                "included. Pass a subsample, or raise `max_rows` if time and memory allow."
            )

    def measure(self, sample: Sample, state: Any) -> Measurement:
        groups = sample.map_concepts(lambda one, _: self.measure_one(one))
        return Measurement(sample.layout.ungroup(groups))
