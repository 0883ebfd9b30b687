"""Files of rows, saved objects and built-in data."""

from ._atomic import write_files
from ._digits import striped_digits
from ._images import Images, read_images
from ._saved import load, read_notes, save, serialise
from ._table import Table, as_npz, read_table

__all__ = ["load", "save", "striped_digits"]
