"""Try candidates on validation rows, choose one, and judge it: `fit` and `compare`."""

from ._compare import compare
from ._discover import Discovery, discover, discovery_summary, discovery_table
from ._fit import fit
from ._search import plan_for
from ._weight import ChosenWeight, choose_weight
