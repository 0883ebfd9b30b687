"""Erasers behind one signature. Each returns an `Eraser`, a callable pytree."""

from ._eraser import Eraser
from ._leace import leace
from ._tcr import tcr_dis, tcr_era

__all__ = ["Eraser", "leace", "tcr_dis", "tcr_era"]
