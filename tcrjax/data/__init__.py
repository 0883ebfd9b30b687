"""Files of rows, saved objects and built-in data."""

from ._atomic import write_files
from ._digits import striped_digits
from ._saved import load, save, serialise
from ._split import draw_split
from ._table import Table, read_table

__all__ = ["load", "save", "striped_digits"]
