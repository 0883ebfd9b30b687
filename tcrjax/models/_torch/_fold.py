"""Write a scrubber's edits into a PyTorch model's weights."""

import copy
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tcrjax.core import warn
from tcrjax.erasers import Eraser

from ._hooks import HOOKED, finder, network_of, unwrapped
from ._sites import POOLED, STATES, is_linear

# The poolings of sentence-transformers that give the same rows before an edit and after it.
AVERAGES = "mean", "cls", "lasttoken", "weightedmean"
NO_BIAS = "The edit has an offset, and {} has no bias for it. Scrub again without `offset=True`."
Edit = tuple[str, Eraser, Sequence[str], str]


def folded(model: Any, edits: Sequence[Edit]) -> Any:
    """A copy of the model, from each site in running order: its eraser, readers and obstacle."""
    pools = network_of(model) is not model
    for site, _, _, obstacle in edits:
        if obstacle and not (pools and obstacle in (STATES, POOLED)):
            mend = "scrub at sites that only linear layers read"
            if obstacle in (STATES, POOLED):
                mend = "fold the encoder as a `SentenceTransformer`, which gains a layer for it"
            raise ValueError(
                f"The edit at {site!r} cannot be folded exactly, because {obstacle}. Use "
                f"`scrubber.applied(model)`, or {mend}."
            )
    if not {module for module, _ in HOOKED}.isdisjoint(model.modules()):
        raise ValueError("A copy would keep the hooks of `applied`. Fold outside that context.")
    model = _plain_copy(model)
    network, find = unwrapped(model), finder(model)
    # The last edit before a layer is the first that its weights take.
    for site, eraser, readers, obstacle in reversed(edits):
        matrix, bias = (
            torch.tensor(np.asarray(own, float)) for own in (eraser.matrix, eraser.bias)
        )
        if obstacle == STATES:
            _after_pooling(model, matrix, bias)
        for path in () if obstacle else readers:
            if weight := re.fullmatch(r"(?:(.*)\.)?(\w+)\[(\d)\]", path):
                layer, name, axis = find(weight[1] or ""), weight[2], int(weight[3])
                _fold_weight(network, layer, path, name, axis, matrix, bias)
            else:
                _fold(network, find(path), path, matrix, bias, writes=path == site)
    return model


def _plain_copy(model: Any) -> Any:
    """With its adapters merged, or `save_pretrained` would write only those."""
    adapted = [own for own in model.modules() if hasattr(own, "base_layer")]
    if hasattr(model, "peft_config") or adapted:
        off = any(getattr(own, "disable_adapters", False) for own in adapted)
        if off or not adapted or not hasattr(model, "merge_and_unload"):
            raise ValueError(
                "The model has adapters that cannot be merged into its weights, and saving it "
                "would write only those. Load them with peft's `PeftModel.from_pretrained` and "
                "leave them enabled, or use `scrubber.applied(model)`."
            )
    model = copy.deepcopy(model if adapted or network_of(model) is not model else unwrapped(model))
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if "_orig_mod" in child._modules:  # whose weights would be saved under that name
                setattr(parent, name, child._orig_mod)
    if any(own.is_floating_point() and own.itemsize < 4 for own in model.parameters()):
        warn(
            "The folded model is in float32, because rounding its weights to 16 bits would put "
            "some of the concept back. If you round them, `trace` it again."
        )
        model = model.float()
    return model.merge_and_unload() if adapted else model


def _after_pooling(model: Any, matrix: Any, bias: Any) -> None:
    """An edit of every token is the same edit of their average."""
    from sentence_transformers.sentence_transformer.modules import Dense

    if getattr(model[min(1, len(model) - 1)], "pooling_mode", None) not in AVERAGES:
        raise ValueError(
            f"The edit of the output folds only after a pooling by one of {AVERAGES}. Use "
            "`scrubber.applied(model)`, or erase the embeddings and `export` that eraser."
        )
    weights = {"init_weight": matrix.T.float().contiguous(), "init_bias": bias.float()}
    dense = Dense(len(bias), len(bias), activation_function=None, **weights)
    model.insert(2, dense.to(model.device))


def _fold_weight(
    model: Any, layer: Any, path: str, name: str, axis: int, matrix: Any, bias: Any
) -> None:
    """Into a matrix, or a stack of experts' matrices, whose `axis` meets the rows."""
    weight = getattr(layer, name, None)
    if weight is None or not weight.is_floating_point() or weight.shape[axis] != len(matrix):
        raise ValueError(f"{path} does not fit the edit. Fold the model that it was fitted on.")
    if bias.any():
        raise ValueError(NO_BIAS.format(path))
    kernel = weight.detach().cpu().double().movedim(axis, -1)
    _replace(model, layer, name, (kernel @ matrix.T).movedim(-1, axis))


def _fold(model: Any, layer: Any, path: str, matrix: Any, bias: Any, writes: bool) -> None:
    if not is_linear(layer) or not layer.weight.is_floating_point():
        raise ValueError(f"{path} is not a plain linear layer. Fold before quantising.")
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
        raise ValueError(NO_BIAS.format(path))
    kernel = kernel @ matrix if writes else matrix @ kernel
    _replace(model, layer, "weight", kernel.T if transposed else kernel)


def _replace(model: Any, layer: Any, name: str, values: Any) -> None:
    """A new parameter, so that any layer that shared the old one keeps it."""
    old = getattr(layer, name)
    setattr(layer, name, torch.nn.Parameter(values.to(old).contiguous(), old.requires_grad))
    if hasattr(model, "config") and any(own is old for own in model.parameters()):
        model.config.tie_word_embeddings = False  # or loading would tie them again
