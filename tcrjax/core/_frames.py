"""Let public calls take data frames: columns by name, and rows only if their indexes agree."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, cast

import numpy as np

from ._encoding import Encoding, from_frame
from ._inputs import as_numbers, centred
from ._origin import less

F = TypeVar("F", bound=Callable[..., Any])

OTHER_ROWS = "validation", "fitted_on", "roles"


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


def takes_frames(function: F, centres: bool = True) -> F:
    """Check the arguments' indexes, and encode the first whose name ends in "features".

    The encoding is that of a fitted `eraser`, if one is passed. It also serves the arguments that
    hold other rows, and a result that has `with_encoding` keeps it.

    If it `centres`, the function gets the features `centred`, and a result that has `about` is
    moved back. An `eraser` argument may have been fitted already, so its rows are never moved.
    """
    names = list(inspect.signature(function).parameters)
    main = next((name for name in names if name.endswith("features")), "features")

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        check_aligned(**{name: own for name, own in given.items() if name not in OTHER_ROWS})
        known = getattr(given.get("eraser", given.get(main)), "encoding", None)
        known = known if isinstance(known, Encoding) else None
        given[main], encoding = from_frame(given.get(main), known)
        origin = None
        if centres and "eraser" not in names:
            given[main], origin = centred(given[main], main)
        if "fitted_on" in given:
            given["fitted_on"] = from_frame(given["fitted_on"], encoding)[0]
        if isinstance(other := given.get("validation"), tuple | list) and other:
            check_aligned(validation=dict(enumerate(other)))
            rows = from_frame(other[0], encoding)[0]
            if origin is not None and np.shape(rows)[-1:] == origin.shape:
                rows = less(as_numbers(rows, "validation", keep_wide=True), origin)
            given["validation"] = (rows, *other[1:])
        result = function(
            *(given[name] for name in names[: len(args)]),
            *args[len(names) :],
            **{name: given[name] for name in kwargs},
        )
        if origin is not None and hasattr(result, "about"):
            result = result.about(origin)
        keeps = encoding is not None and hasattr(result, "with_encoding")
        return result.with_encoding(encoding) if keeps else result

    return cast(F, call)
