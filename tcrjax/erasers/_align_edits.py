"""The affine edits that `fit("align")` tries beside local offsets, on the host."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Float

from tcrjax.core import hosted, to_jax
from tcrjax.datasets import Dataset, class_codes
from tcrjax.numerics import principal_axes

from ._eraser import Eraser, make_eraser
from ._oracle import oracle_leace

PRIOR_ROWS = 50  # by which each class's covariance is shrunk toward the pooled one
MOST_WHITENED = 2**25  # classes × columns × columns


class ClassMoments:
    """The means and covariances of the classes of a data set's one concept."""

    def __init__(self, data: Dataset) -> None:
        (labels,) = data.concepts.values()
        self.centring = oracle_leace(data.features, data.concepts, weights=data.weights)
        self.data, self.labels = data, labels
        self.can_whiten = len(labels.classes or ()) * data.features.shape[1] ** 2 <= MOST_WHITENED
        self._axes: list[Any] = []

    def unedited(self) -> Eraser:
        """No edit, but like the others it takes each row's class and refuses a new one."""
        stage: Any = self.centring.stages[0]
        zeros = to_jax(np.zeros(stage.slopes.shape, stage.slopes.dtype))
        return make_eraser("unedited", [dataclasses.replace(stage, slopes=zeros)])

    def whitening(self, ridge: float) -> Eraser:
        """Whiten each class, and then give it the pooled covariance.

        `ridge` times the mean variance is added to both covariances. The more it is, the fewer
        directions change: only the widest, which are also the best estimated.
        """
        self._axes = self._axes or list(map(hosted(principal_axes), self._covariances()))  # type: ignore[arg-type]
        pooled, *each = self._axes
        floor = ridge * pooled[0].mean() or 1

        def power(decomposed: Any, exponent: float) -> np.ndarray:
            values, axes = decomposed
            return (axes * (1 + np.maximum(values, 0) / floor) ** exponent) @ axes.T

        colouring = power(pooled, 0.5)
        maps = np.stack([power(own, -0.5) @ colouring for own in each])
        stage: Any = self.centring.stages[0]
        stage = dataclasses.replace(stage, maps=to_jax(maps))
        return to_jax(hosted(make_eraser)("whiten", [stage], ridge=ridge))

    def _covariances(self) -> list[Float[np.ndarray, "d d"]]:
        """The pooled one, and then each class's."""
        rows, codes = self.data.features, class_codes(self.labels)
        weights = np.ones(len(rows)) if self.data.weights is None else self.data.weights
        weights, scatters = weights.astype(self.centring.stages[0].mean.dtype), []  # type: ignore[attr-defined]
        for own in (codes == code for code in range(len(self.labels.classes or ()))):
            centred = rows[own] - np.average(rows[own], 0, weights[own].astype(float))
            centred = (centred * np.sqrt(weights[own, None] / weights.sum())).astype(weights.dtype)
            scatters.append((centred.T @ centred, weights[own].sum() / weights.sum()))
        pooled, prior = np.sum([own for own, _ in scatters], axis=0), PRIOR_ROWS / len(rows)
        return [pooled, *((own + prior * pooled) / (share + prior) for own, share in scatters)]
