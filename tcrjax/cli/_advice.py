"""Turn a failure into one message, whose advice suits the command that was run."""

import re
from collections.abc import Collection

FLAG = re.compile(r"(?<![\w'\"/-])--[a-z][a-z-]*")


def explained(error: Exception) -> str | None:
    """The message for a user's mistake or a full machine. `None` for a fault of ours."""
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    if isinstance(error, ValueError | OSError) and "RESOURCE_EXHAUSTED" not in str(error):
        return str(error)
    # JAX and PyTorch have no type of their own for this.
    if isinstance(error, MemoryError) or re.search(
        "RESOURCE_EXHAUSTED|[Oo]ut of memory|can't allocate memory", str(error)
    ):
        cause = f"out of memory. {error}".splitlines()[0].rstrip(". ")
        return (
            f"{cause}. Use fewer rows, columns or classes. --pca narrows the features. "
            "A lower --batch-size needs less. A lower --chunk needs less."
        )
    return None


def without_flags(message: str, absent: Collection[str]) -> str:
    """Commands share messages. Drop each mend that needs a flag which this one lacks."""
    cause, *mends = re.split(r"(?<=[.?]) (?=[A-Z-])", message)
    usable = [
        mend
        for mend in mends
        if "`tcrjax " in mend or not any(flag in absent for flag in FLAG.findall(mend))
    ]
    return " ".join([cause, *usable])
