"""Choose how to run a model to its sites, by its framework."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

from ._batches import each_batch, is_torch
from ._jax import JaxPasses


def passes_of(
    model: Any, batches: Iterable[Any], sites: Sequence[str] | None, call: Any, stream: bool
) -> Any:
    """With `stream`, a PyTorch model's default sites are its residual stream."""
    if sites is not None:
        sites = [sites] if isinstance(sites, str) else list(dict.fromkeys(sites))
        if not sites or not all(isinstance(site, str) for site in sites):
            raise ValueError("`sites` must be a list of module paths, such as ['blocks.0.norm'].")
    if not is_torch(model):
        return JaxPasses(model, each_batch(batches), sites, call)
    if call is not None:
        raise ValueError("`call` is for JAX models. Put a PyTorch model's arguments in `inputs`.")
    from ._torch._passes import TorchPasses

    return TorchPasses(model, each_batch(batches), sites, stream)


def count_of(batches: Iterable[Any]) -> int:
    """For progress; 0 if it cannot be known."""
    return operator.length_hint(batches)
