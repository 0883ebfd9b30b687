"""Keep the old name of an argument or a field working."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def renamed(**names: str) -> Callable[[F], F]:
    """`@renamed(old="new")` takes the keyword `old` as `new`. The signature shows only `new`."""

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            for old in names.keys() & kwargs.keys():
                if names[old] in kwargs:
                    raise ValueError(f"`{old}` is the old name of `{names[old]}`. Pass only one.")
                kwargs[names[old]] = kwargs.pop(old)
            return function(*args, **kwargs)

        call.old_names = names  # type: ignore[attr-defined]
        return cast(F, call)

    return decorate


def alias(field: str) -> Any:
    """A better name for a field, whose released name its class's constructor must keep."""
    return property(lambda self: getattr(self, field))
