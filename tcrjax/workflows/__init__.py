"""Whole jobs on the host, as the command line runs them: select settings, resume, write outputs."""

from ._apply import apply
from ._audit import audit
from ._check import check
from ._columns import Columns
from ._compare import DEFAULT_METHODS, compare
from ._dataset import Dataset, load_dataset
from ._describe import describe
from ._distill import distill
from ._embed import Encoding, embed
from ._erase import erase
from ._output import Progress, as_json, prepare_folder, quiet, refuse_other_output
from ._search import Options
from ._sweep import sweep
