"""Warn at the user's own line, however deep in the library the cause was found."""

import inspect
import itertools
import traceback
import warnings


def warn(message: str) -> None:
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    modules = (frame.f_globals.get("__name__", "") for frame in frames)
    inside = itertools.takewhile(lambda name: name.startswith("tcrjax."), modules)
    warnings.warn(message, stacklevel=1 + len(list(inside)))
