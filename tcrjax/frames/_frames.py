"""Let public calls take data frames, whose columns go by name."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from tcrjax.core import as_numbers, centred, check_aligned, less

from ._encoding import Encoding, from_frame

F = TypeVar("F", bound=Callable[..., Any])

OTHER_ROWS = "validation", "fitted_on", "roles"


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
