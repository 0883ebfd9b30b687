"""Replay a program that JAX has traced, and translate a transform into a PyTorch module."""

from ._replay import as_traced, called, replay
from ._torch import to_torch, usable_with_tensors
