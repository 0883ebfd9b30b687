"""Erasers behind one signature, and their catalogue. An eraser enters it by its import."""

from ._align import Offsets
from ._align import align as align
from ._align_edits import ClassMoments
from ._blur import Channel, Channels, best_channel, blurred, channels
from ._blur import blur as blur
from ._catalogue import (
    ALIGN,
    AUTO,
    CATALOGUE,
    Method,
    Options,
    Plan,
    catalogue_table,
    catalogued,
    check_options,
    next_method,
    plan_of,
)
from ._cells import cells as cells
from ._cells import quantiser
from ._clusters import clustered, small_cells
from ._clusters import clusters as clusters
from ._comparison import Comparison, comparison_table, verdicts_table
from ._eraser import Eraser, make_eraser
from ._erasure import Erasure, first_screen, provisos
from ._inlp import inlp as inlp
from ._kram import kram as kram
from ._labelled import Oracle, layout_of
from ._leace import leace as leace
from ._leopard import leopard as leopard
from ._network import USUAL_BATCH
from ._obliviator import KernelStage
from ._obliviator import obliviator as obliviator
from ._oracle import oracle_leace as oracle_leace
from ._oracle import qleace as qleace
from ._pca import pca
from ._provenance import Judgement, Recipe
from ._release import check_leakage, check_secret, holds_secret, parts
from ._rlace import rlace as rlace
from ._rounds import first_rounds
from ._sal import sal as sal
from ._secret_noise import Secret, as_secret, crowded_share
from ._splince import splince as splince
from ._tcr_dis import tcr_dis as tcr_dis
from ._tcr_era import tcr_era as tcr_era
from ._tcr_guard import tcr_guard as tcr_guard
from ._trim import spread_axes, trimmed
from ._trim import trim as trim
from ._white import Whitened, first_stage, whitened

__all__ = [
    "CATALOGUE",
    "Comparison",
    "Eraser",
    "Erasure",
    "Judgement",
    "Method",
    "catalogued",
    "first_rounds",
    "pca",
]
__all__ += sorted({method.fit.__name__ for method in CATALOGUE.values()})
