"""Files of rows, saved objects and built-in data."""

from ._choose import DEFAULT_FEATURES, FeatureRequest, Features
from ._digits import striped_digits
from ._image_files import SUFFIXES as IMAGE_SUFFIXES
from ._image_files import image_table, open_picture
from ._images import read_images
from ._match import check_order, matched
from ._memory import require_memory
from ._names import listed, matching, unnumbered
from ._read import read_table
from ._recipes import recipe_file, stored_recipe
from ._saved import (
    ERASER_FILE,
    SCRUBBER_FILE,
    STEERING_FILE,
    load,
    load_eraser,
    read_notes,
    save,
    serialise,
)
from ._table import Table
from ._word_lists import word_labels, word_lists
from ._write import as_csv, carried_columns, write_anndata, write_rows

__all__ = ["load", "save", "striped_digits"]
