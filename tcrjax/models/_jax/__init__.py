"""Equinox, Flax NNX and Linen models."""

from ._outputs import JaxOutputs
from ._passes import JaxPasses, refit, wrap
