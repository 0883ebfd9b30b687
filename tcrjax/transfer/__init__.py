"""Transfer a teacher's concepts to a student. Flax loads only with `.nnx` or `.linen`."""

import lazy_loader

from ._bank import Bank, init_bank
from ._dictionary import Dictionary, discover
from ._loss import loss
from ._recoverability import recoverability

__all__ = ["Bank", "Dictionary", "discover", "init_bank", "loss", "recoverability"]

__getattr__, _, _ = lazy_loader.attach(__name__, submodules=["linen", "nnx"])
