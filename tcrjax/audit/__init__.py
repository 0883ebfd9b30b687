"""Is an erasure result a fact about the concept, or about the coordinates?"""

from ._count import Count, erasure_count, population_erasure
from ._dimensions import Dimensions, dimensions
from ._envelope import Envelope, expected_residual_auroc
from ._equivariance import (
    Equivariance,
    changes_table,
    coordinates_verdict,
    equivariance,
    equivariance_summary,
)
from ._examine import Examination, examine
from ._fresh_attacker import Attack, attack_rows, attack_summary, attack_table, fresh_attacker
from ._maps import random_map, shear
from ._procedure import Procedure
from ._sweep import AXES, ShearSweep, shear_sweep, sweep_table

__all__ = [
    "Attack",
    "Count",
    "Dimensions",
    "Envelope",
    "Equivariance",
    "Examination",
    "Procedure",
    "ShearSweep",
    "dimensions",
    "equivariance",
    "erasure_count",
    "examine",
    "expected_residual_auroc",
    "fresh_attacker",
    "population_erasure",
    "random_map",
    "shear",
    "shear_sweep",
]
