"""Transfer a teacher's concepts to a student. Flax loads only with `.nnx` or `.linen`."""

import importlib
from typing import Any

from ._bank import Bank, init_bank
from ._dictionary import Dictionary, discover
from ._loss import loss
from ._recoverability import recoverability

__all__ = [
    "Activations",
    "Bank",
    "Dictionary",
    "Network",
    "crops",
    "discover",
    "init_bank",
    "kd_loss",
    "load_torch",
    "loss",
    "network",
    "predict",
    "recoverability",
    "top_crops",
]


def __getattr__(name: str) -> Any:
    if name in ("linen", "nnx"):
        return importlib.import_module(f"{__name__}.{name}")
    if name in __all__:  # The image tools are `distill`'s, which lies below: load it by name.
        return getattr(importlib.import_module("tcrjax.distill"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
