"""The base of scores that compare every row with every other."""

import abc
from typing import Any

import equinox as eqx
from jaxtyping import Array, Float

from tcrjax.numerics import Sample

from ._score import JointScore, Measurement

MAX_ROWS = 8192  # one matrix of all pairs is then 256 MiB in float32


class PairwiseScore(JointScore):
    """A score that holds n × n matrices, and so refuses more than `max_rows` rows."""

    max_rows: int = eqx.field(default=MAX_ROWS, static=True, kw_only=True)

    @abc.abstractmethod
    def measure_one(self, one: Sample) -> Float[Array, ""]:
        """The score of a clean sample of one concept."""

    def check(self, sample: Sample) -> None:
        if len(sample.weights) > self.max_rows:
            raise ValueError(
                f"`{type(self).__name__}` compares all pairs of rows, and takes at most "
                f"{self.max_rows:,}, but `features` has {len(sample.weights):,}, masked ones "
                "included. Pass a subsample, or raise `max_rows` if memory allows."
            )

    def measure(self, sample: Sample, state: Any) -> Measurement:
        groups = sample.map_concepts(lambda one, _: self.measure_one(one))
        return Measurement(sample.layout.ungroup(groups))
