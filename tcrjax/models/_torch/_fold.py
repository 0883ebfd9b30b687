"""Write edits into a PyTorch model's weights."""

import copy
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tcrjax.core import warn
from tcrjax.erasers import Eraser
from tcrjax.models._batches import POOLED, STATES

from ._hooks import HOOKED, module_lookup, network_of, unwrapped
from ._sites import is_linear

# The poolings of sentence-transformers that give the same rows before an edit and after it.
AVERAGES = "mean", "cls", "lasttoken", "weightedmean"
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
    model = _plain_copy(model, widen=True)
    network, find = unwrapped(model), module_lookup(model)
    # The last edit before a layer is the first that its weights take.
    for site, eraser, readers, obstacle in reversed(edits):
        matrix, bias = (
            torch.tensor(np.asarray(own, float)) for own in (eraser.matrix, eraser.bias)
        )
        if obstacle == STATES:
            _after_pooling(model, matrix, bias)
        for path in () if obstacle else readers:
            _fold(network, find, path, matrix, bias, writes=path == site)
    return model


def with_biases(model: Any, amounts: Sequence[tuple[str, Any]]) -> Any:
    """A copy of the model, with each amount added to the bias of that name."""
    model = _plain_copy(model, widen=False)
    network, find = unwrapped(model), module_lookup(model)
    for name, amount in amounts:
        layer = find(name.removesuffix(".bias").removesuffix(".base_layer"))
        if getattr(getattr(layer, "bias", None), "shape", None) != amount.shape:
            raise ValueError(f"The model has no bias {name!r}. Use the model that was steered.")
        _replace(network, layer, "bias", layer.bias.detach().cpu() + torch.tensor(amount))
    return model


def _plain_copy(model: Any, widen: bool) -> Any:
    """With its adapters merged, or `save_pretrained` would write only those."""
    if not {module for module, _ in HOOKED}.isdisjoint(model.modules()):
        raise ValueError("A copy would keep the hooks of `applied`. Fold outside that context.")
    adapted = [own for own in model.modules() if hasattr(own, "base_layer")]
    if hasattr(model, "peft_config") or adapted:
        off = any(getattr(own, "disable_adapters", False) for own in adapted)
        if off or not adapted or not hasattr(model, "merge_and_unload"):
            raise ValueError(
                "The model has adapters that cannot be merged into its weights, and saving it "
                "would write only those. Load them with peft's `PeftModel.from_pretrained` and "
                "leave them enabled, or use `applied`."
            )
    model = copy.deepcopy(model if adapted or network_of(model) is not model else unwrapped(model))
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if "_orig_mod" in child._modules:  # whose weights would be saved under that name
                setattr(parent, name, child._orig_mod)
    if widen and any(own.is_floating_point() and own.itemsize < 4 for own in model.parameters()):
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


def _fold(model: Any, find: Any, path: str, matrix: Any, bias: Any, writes: bool) -> None:
    """Into a layer that reads or `writes` the rows, or into a weight named "path.name[axis]"."""
    if bare := re.fullmatch(r"(?:(.*)\.)?(\w+)\[(\d)\]", path):
        layer, name, axis = find(bare[1] or ""), bare[2], int(bare[3])
    else:  # a weight is (outputs, inputs), but GPT-2's layer, without `in_features`, transposes it
        layer, name = find(path), "weight"
        axis = int(hasattr(layer, "in_features") != writes)
    weight = getattr(layer, name, None)
    if weight is None or not weight.is_floating_point() or not (bare or is_linear(layer)):
        raise ValueError(
            f"{path} is not a plain linear layer. Fold the model that the scrubber was fitted on, "
            "before quantising it."
        )
    kernel = weight.detach().cpu().double().movedim(axis, -1)
    if kernel.shape[-1] != len(matrix):
        raise ValueError(
            f"{path} has width {kernel.shape[-1]}, but the edit has {len(matrix)}. Use the model "
            "that the scrubber was fitted on."
        )
    if not bare and layer.bias is not None:
        old = layer.bias.detach().cpu().double()
        _replace(model, layer, "bias", old @ matrix + bias if writes else old + kernel @ bias)
    elif bias.any():
        raise ValueError(
            f"The edit has an offset, and {path} has no bias for it. Scrub again without "
            "`offset=True`."
        )
    _replace(model, layer, name, (kernel @ (matrix if writes else matrix.T)).movedim(-1, axis))


def _replace(model: Any, layer: Any, name: str, values: Any) -> None:
    """A new parameter, so that any layer that shared the old one keeps it."""
    old = getattr(layer, name)
    setattr(layer, name, torch.nn.Parameter(values.to(old).contiguous(), old.requires_grad))
    if hasattr(model, "config") and any(own is old for own in model.parameters()):
        model.config.tie_word_embeddings = False  # or loading would tie them again
