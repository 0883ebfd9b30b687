"""Choose how to run a model, by its framework."""

from collections.abc import Iterable, Sequence
from typing import Any

from ._batches import Batch, each_batch, is_torch
from ._jax._language import JaxLanguageModel
from ._jax._passes import JaxOutputs, JaxPasses
from ._language import LanguageModel


def passes_of(
    model: Any, batches: Iterable[Any], sites: Sequence[str] | None, call: Any, stream: bool
) -> Any:
    """With `stream`, a PyTorch model's default sites are its residual stream."""
    sites = _checked(sites)
    if _is_jax(model, call):
        passes = JaxPasses(model, each_batch(batches), sites, call)
        if sites is None and not stream:
            passes.require_every_branch()
        return passes
    from ._torch._passes import TorchPasses

    return TorchPasses(model, each_batch(batches), sites, stream)


def outputs_of(model: Any, held_out: Iterable[Any], output: str | None, call: Any) -> Any:
    batches = list(each_batch(held_out, "held_out"))
    if _is_jax(model, call):
        return JaxOutputs(model, batches, output, call)
    from ._torch._passes import TorchOutputs

    return TorchOutputs(model, batches, output)


def language_model(
    model: Any, first: Batch, sites: Sequence[str] | None, call: Any
) -> LanguageModel:
    if _is_jax(model, call):
        return JaxLanguageModel(model, first, _checked(sites), call)
    from ._torch._language import TorchLanguageModel

    return TorchLanguageModel(model, first, _checked(sites))


def _checked(sites: Sequence[str] | None) -> list[str] | None:
    if sites is None:
        return None
    sites = [sites] if isinstance(sites, str) else list(dict.fromkeys(sites))
    if not sites or not all(isinstance(site, str) for site in sites):
        raise ValueError("`sites` must be a list of module paths, such as ['blocks.0.norm'].")
    return sites


def _is_jax(model: Any, call: Any) -> bool:
    if is_torch(model) and call is not None:
        raise ValueError("`call` is for JAX models. Put a PyTorch model's arguments in `inputs`.")
    return not is_torch(model)
