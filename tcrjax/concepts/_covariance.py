"""The criterion of LEACE and SPLINCE as a score."""

from typing import ClassVar

from jaxtyping import Array, Float

from tcrjax.core import gram_rows, safe_sqrt

from ._score import Columns, Features, Score, Weights


class Covariance(Score):
    """The norm of the features' covariance with a concept, with that covariance as its signature.

    It is 0 exactly when the concept is linearly guarded. It is in the features' units, so an edit
    can lower it by shrinking them; `preserve(task, signature_weight=...)` prevents that.

    >>> described = tcr.describe([(0, 0), (4, 3), (0, 0), (4, 3)], [0, 1, 0, 1], tcr.Covariance())
    >>> described.scores.tolist(), described.signatures.tolist()
    ([1.25], [[1.0, 0.75]])
    """

    linear: ClassVar[bool] = True
    masks: ClassVar[bool] = True

    def __call__(self, features: Features, concept: Columns, weights: Weights) -> Float[Array, ""]:
        return safe_sqrt((self.signature(features, concept, weights) ** 2).sum())

    def signature(
        self, features: Features, concept: Columns, weights: Weights
    ) -> Float[Array, "m d"]:
        return gram_rows(concept, weights).T @ gram_rows(features, weights)
