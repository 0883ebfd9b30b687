"""Write a scrubber's edits into a PyTorch model's weights."""

import copy
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tcrjax.erasers import Eraser

from ._flow import is_linear
from ._hooks import HOOKED, module_at


def folded(model: Any, edits: Sequence[tuple[str, Eraser, Sequence[str]]]) -> Any:
    """A copy of the model, from each site in running order with its eraser and its readers."""
    if model in HOOKED:
        raise ValueError("A copy would keep the hooks of `applied`. Fold outside that context.")
    model = copy.deepcopy(model)
    if any(own.is_floating_point() and own.itemsize < 4 for own in model.parameters()):
        warnings.warn(
            "The folded model is in float32, because rounding its weights to 16 bits would put "
            "some of the concept back. If you round them, `trace` it again.",
            stacklevel=3,
        )
        model = model.float()
    # The last edit before a layer is the first that its weights take.
    for site, eraser, readers in reversed(edits):
        matrix, bias = (
            torch.tensor(np.asarray(own, float)) for own in (eraser.matrix, eraser.bias)
        )
        for path in readers:
            _fold(model, path, matrix, bias, writes=path == site)
    return model


def _fold(model: Any, path: str, matrix: Any, bias: Any, writes: bool) -> None:
    layer: Any = module_at(model, path)
    if not is_linear(layer) or not layer.weight.is_floating_point():
        raise ValueError(f"{path} is not a plain linear layer. Fold before quantising or adapting.")
    transposed = hasattr(layer, "in_features")  # which GPT-2's layer has not
    kernel = layer.weight.detach().cpu().double()
    kernel = kernel.T if transposed else kernel
    if kernel.shape[writes] != len(matrix):
        raise ValueError(
            f"{path} has width {kernel.shape[writes]}, but the edit has {len(matrix)}. Use the "
            "model that the scrubber was fitted on."
        )
    if layer.bias is not None:
        own = layer.bias.detach().cpu().double()
        _replace(model, layer, "bias", own @ matrix + bias if writes else own + bias @ kernel)
    elif bias.any():
        raise ValueError(
            f"The edit has an offset, and {path} has no bias to hold it. Scrub again without "
            "`offset=True`."
        )
    kernel = kernel @ matrix if writes else matrix @ kernel
    _replace(model, layer, "weight", kernel.T if transposed else kernel)


def _replace(model: Any, layer: Any, name: str, values: Any) -> None:
    """A new parameter, so that any layer that shared the old one keeps it."""
    old = getattr(layer, name)
    setattr(layer, name, torch.nn.Parameter(values.to(old).contiguous(), old.requires_grad))
    if hasattr(model, "config") and any(own is old for own in model.parameters()):
        model.config.tie_word_embeddings = False  # or loading would tie them again
