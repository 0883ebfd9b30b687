"""Equinox, Flax NNX and Linen models."""
