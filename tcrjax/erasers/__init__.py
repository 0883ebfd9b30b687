"""Erasers behind one signature. Each returns an `Eraser`, a callable pytree."""

from ._eraser import Eraser
from ._eraser import make_eraser as make_eraser
from ._inlp import inlp
from ._kernel_stage import KernelStage as KernelStage
from ._kram import kram
from ._leace import leace
from ._leopard import leopard
from ._network import USUAL_BATCH as USUAL_BATCH
from ._obliviator import obliviator
from ._pca import pca
from ._rlace import rlace
from ._rounds import first_rounds
from ._splince import splince
from ._tcr_dis import tcr_dis
from ._tcr_era import tcr_era
from ._tcr_guard import tcr_guard

__all__ = [
    "Eraser",
    "first_rounds",
    "inlp",
    "kram",
    "leace",
    "leopard",
    "obliviator",
    "pca",
    "rlace",
    "splince",
    "tcr_dis",
    "tcr_era",
    "tcr_guard",
]
