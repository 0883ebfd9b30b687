"""Accept pandas arguments only if their indexes say that they hold the same rows."""

from collections.abc import Iterator, Mapping
from typing import Any


def check_aligned(**arguments: Any) -> None:
    """Refuse pandas arguments whose indexes say that their rows are not the same, one for one."""
    indexes = list(_indexes(arguments))
    for name, index in indexes[1:]:
        first, wanted = indexes[0]
        # Another length has a message of its own.
        if len(index) == len(wanted) and not index.equals(wanted):
            pairs = enumerate(zip(index.tolist(), wanted.tolist(), strict=True))
            row, (own, other) = next((p for p in pairs if p[1][0] != p[1][1]), (0, ("?", "?")))
            reorder = index.is_unique and wanted.isin(index).all()
            raise ValueError(
                f"`{name}` and `{first}` have different indexes: row {row} is {own!r} in one and "
                f"{other!r} in the other. "
                + (f"To match them, pass `{name}.loc[{first}.index]`. " if reorder else "")
                + f"If they are the same rows in the same order, pass `{name}.to_numpy()`."
            )


def _indexes(arguments: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in arguments.items():
        if isinstance(value, Mapping):
            yield from _indexes({f"{name}[{key!r}]": own for key, own in value.items()})
        elif (index := index_of(value)) is not None:
            yield name, index


def index_of(value: Any) -> Any:
    index = getattr(value, "index", None)
    return index if hasattr(index, "equals") else None
