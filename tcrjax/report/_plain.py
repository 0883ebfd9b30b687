"""Results as the plain values that JSON holds and that reports are drawn from."""

import math
from typing import Any


def plain(value: Any) -> Any:
    """Arrays as lists and numbers, with `None` for what is not finite, as JSON needs."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def fields(result: Any, *names: str) -> dict[str, Any]:
    return plain({name: getattr(result, name) for name in names})
