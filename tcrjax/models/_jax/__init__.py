"""Equinox, Flax NNX and Linen models."""

from ._passes import JaxPasses, refit, wrap
