"""Sizes past which a call would run for hours or exhaust memory, and so is refused at once."""

MOST_COLUMNS = 16_384
MOST_ATTACKED_CLASSES = 200  # of one concept, since each takes a column for every row
MOST_CLASSES = 10_000


def check_width(width: int, subject: str = "The features") -> None:
    """For work that factors a covariance, whose cost is the cube of the width."""
    if width > MOST_COLUMNS:
        raise ValueError(
            f"{subject} have width {width:,}, and the limit is {MOST_COLUMNS:,}. Pool them, or "
            "reduce them first, as with scikit-learn's `TruncatedSVD`."
        )


def check_classes(count: int, name: str) -> None:
    """Each class takes a column for every row."""
    if count > MOST_CLASSES:
        raise ValueError(
            f"`{name}` has {count:,} classes, and the limit is {MOST_CLASSES:,}. Merge the rare "
            "ones, or if it is a quantity, pass it as floats."
        )
