"""The rows of a whole job on the host: checked, labelled, and split into train, val and test."""

from ._dataset import (
    TEST,
    TRAIN,
    VAL,
    Dataset,
    Names,
    as_dataset,
    as_limit,
    check_keywords,
    class_codes,
    is_constant,
    known_rows,
)
from ._draw import crossed, draw_split, split_units
from ._scan import is_large
from ._splits import SPELLINGS, SPLITS, Splits, as_splits, split_codes, split_sample
