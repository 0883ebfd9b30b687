"""The candidates of `auto` for one set of fitting rows, which share their decompositions."""

import functools
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float

from tcrjax import erasers
from tcrjax.core import to_jax
from tcrjax.datasets import Dataset
from tcrjax.erasers import Channel, Channels, Eraser, Options, Secret


class Step(NamedTuple):
    """One candidate. `level` is its log strength, to base 2, and `drop` is as for `trim`."""

    method: str
    level: float | None = None
    drop: int = 0

    @property
    def settings(self) -> Options:
        strength = {} if self.level is None else {"strength": float(f"{2**self.level:.3g}")}
        return strength | ({"drop": self.drop} if self.drop else {})


class Family:
    """It keeps whatever it has computed. `first` is its LEACE, if more rows have fitted that."""

    def __init__(
        self, rows: Dataset, after_leace: bool = True, first: Eraser | None = None
    ) -> None:
        labels = rows.concepts, rows.task, rows.other_given, rows.weights, rows.units
        self.white = erasers.whitened(rows.features, *labels, after_leace, first)
        self.shared: dict[int, Channels] = {}
        self.solved: dict[Step, Channel] = {}

    @functools.cached_property
    def spread(self) -> tuple[Float[Array, "k k"], Any]:
        return erasers.spread_axes(self.white)

    @functools.cached_property
    def cells(self) -> Any:
        return erasers.small_cells(self.white)

    def channels(self, drop: int) -> Channels:
        if drop not in self.shared:
            dropped = self.spread[0][:, :drop] if drop else None
            self.shared[drop] = erasers.channels(self.white, dropped)
        return self.shared[drop]

    def channel(self, step: Step) -> Channel:
        if step not in self.solved:
            self.solved[step] = erasers.best_channel(self.channels(step.drop), _strength(step))
        return self.solved[step]

    def passing(self, step: Step) -> Float[np.ndarray, "k k"]:
        """The matrix that takes white rows to the candidate's signal, padded with zeros."""
        width = self.white.read.shape[1]
        if step.level is not None:
            found: Any = self.channel(step).amplitude
        else:
            found = self.spread[0][:, step.drop :] if step.drop else np.eye(width)
        # Compiled code keeps directions that do not vary, and those must not count.
        found = found * np.asarray(self.white.read).any(axis=0, keepdims=True).T
        return np.pad(np.asarray(found, np.float32), ((0, 0), (0, width - found.shape[1])))

    def eraser(self, step: Step, secret: Secret) -> Eraser:
        if step.method == "blur":
            return erasers.blurred(self.white, self.channels(step.drop), self.channel(step), secret)
        if step.method == "clusters":
            return erasers.clustered(self.white, self.cells, _strength(step))
        if step.method == "trim":
            return erasers.trimmed(self.white, self.spread[0], np.int32(step.drop))
        return (
            erasers.quantiser(self.white, 1)
            if step.method == "cells"
            else to_jax(self.white.linear)
        )


def streamed_leace(rows: Dataset) -> Eraser:
    """The `first_stage` of all rows of a stream, from one pass over them."""
    own = rows.for_moments()
    return erasers.first_stage(own.features, own.concepts, own.task, own.other_given, own.weights)


def _strength(step: Step) -> np.float32:
    return np.float32(step.settings["strength"])
