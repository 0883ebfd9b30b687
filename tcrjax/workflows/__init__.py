"""Whole jobs on the host, as the command line runs them: select settings, resume, write outputs."""

from ._apply import apply, check_arguments
from ._audit import audit
from ._check import check
from ._claim import Work, claim, outputs
from ._columns import Columns, load_dataset
from ._compare import compare
from ._describe import describe
from ._discover import discover
from ._distill import distill
from ._embed import embed
from ._erase import erase
from ._export import export
from ._fitted import with_split
from ._models import scrub, trace
from ._output import Options
from ._steer import steer
from ._sweep import sweep
from ._texts import Texts
