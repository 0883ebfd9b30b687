"""Pair a PyTorch model's rows with their tokens, however its inputs are padded and ordered."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from tcrjax.core import PADDING, Labels
from tcrjax.models._batches import Batch, arguments, for_tokens, on_host

from ._hooks import parameters_of, read, unwrapped

DECODER = "decoder_"
TARGETS = "decoder_input_ids", "decoder_inputs_embeds", "labels", "tgt"


class TokenOrder:
    """Knows a model's inputs, and finds along which axis each place holds its sequences."""

    def __init__(self, model: Any) -> None:
        self.model, self.inner, self.takes = model, unwrapped(model), parameters_of(model)
        self.has_decoder = "decoder_input_ids" in self.takes or {"src", "tgt"} <= set(self.takes)
        self.tokens_first: dict[str, bool] = {}  # by place, and under "" for the inputs
        self.labels_first: dict[str, bool] = {}
        self.order_found = False

    def named(self, inputs: Any) -> dict[str, torch.Tensor]:
        args, kwargs = arguments(inputs)
        names = itertools.chain(self.takes, map(str, itertools.count()))
        given = dict(zip(names, args, strict=False)) | kwargs
        return {name: own for name, own in given.items() if isinstance(own, torch.Tensor)}

    def is_decoders(self, name: str) -> bool:
        return self.has_decoder and (name in TARGETS or name.startswith((DECODER, "tgt_")))

    def data(self, inputs: Any) -> dict[str, torch.Tensor]:
        """The inputs that are no mask, position or target."""
        other = "mask", "position", *(() if self.has_decoder else ("labels",))
        named = self.named(inputs).items()
        return {name: own for name, own in named if not any(word in name for word in other)}

    def main(self, inputs: Any) -> dict[bool, str]:
        """The name of the chief input, and under `True` that of a decoder."""
        names = ["input_ids", "inputs_embeds", *TARGETS, *(data := self.data(inputs))]
        return {self.is_decoders(name): name for name in reversed(names) if name in data}

    def mask(self, inputs: Any, decoder: bool) -> Any:
        """True for the tokens that count, as (sequences, tokens)."""
        own = {k: v for k, v in self.named(inputs).items() if self.is_decoders(k) == decoder}
        for name, mask in own.items():
            if name.removeprefix(DECODER) == "attention_mask" and mask.ndim == 2:
                return on_host(mask != 0)
            if name.endswith("key_padding_mask") and not name.startswith("memory"):
                return on_host(mask == 0)
        if decoder and "labels" in own and own["labels"].ndim == 2:  # up to the last target
            return on_host((own["labels"] != PADDING).flip(1).cumsum(1).flip(1) > 0)
        return None

    def prepared(self, batch: Batch) -> Batch:
        """With tensors, and padded on the right, since few models move their positions."""
        inputs = tree_map_only(np.ndarray, torch.as_tensor, batch.inputs)
        if not isinstance(inputs, dict):
            return batch._replace(inputs=inputs)
        concept = dict(batch.concept)
        has_positions = "position_ids" in self.takes or hasattr(self.inner, "config")
        for decoder in (False, True) if has_positions else ():
            prefix = DECODER if decoder else ""
            mask = inputs.get(f"{prefix}attention_mask")
            has_own_positions = f"{prefix}position_ids" in inputs
            if has_own_positions or mask is None or mask.ndim != 2 or mask[:, 0].all():
                continue
            (count, length), starts = mask.shape, on_host(mask != 0).argmax(1)[:, None]
            order = np.arange(count)[:, None], (starts + np.arange(length)) % length
            for name, own in self.named(inputs).items():
                per_token = own.shape[:2] == mask.shape and not name.startswith("pixel")
                if self.is_decoders(name) == decoder and per_token:
                    inputs[name] = own[order]
            for name, own in concept.items():
                if self.is_decoders(name) == decoder and np.shape(own)[:2] == mask.shape:
                    concept[name] = (own if isinstance(own, Labels) else np.asarray(own))[order]
        return batch._replace(inputs=inputs, concept=concept, mask=self.mask(inputs, False))

    def sample(self, batch: Batch) -> Batch:
        """Two of a batch's texts, if all inputs are (sequences, tokens). Its labels stay whole."""
        if batch.mask is None or not hasattr(self.inner, "config"):
            return batch
        named = self.named(batch.inputs)
        if any(own.ndim != 2 or len(own) != len(batch.mask) for own in named.values()):
            return batch
        few = batch.inputs | {name: own[:2] for name, own in named.items()}
        return batch._replace(inputs=few, mask=batch.mask[:2])

    def find_order(self, batch: Batch, shapes: Mapping[str, Sequence[int]], later: bool) -> None:
        """Change one token. The rows that then change are those of its sequence.

        `shapes` are of the first batch, and `later` says whether this is another.
        """
        data, main = self.data(batch.inputs), self.main(batch.inputs)
        first = data[main[False]] if False in main else None
        if self.order_found or first is None or first.ndim < 2 + first.is_floating_point():
            return
        grid, masks = first.shape[:2], [self.mask(batch.inputs, side) for side in main]
        plain = [own.shape for own in masks if own is not None and len(set(own.shape)) == 2]
        if not later and grid in plain and all(own[:-1] in plain for own in shapes.values()):
            self.order_found = True
            return
        if batch.mask is not None and grid[0] != grid[1]:
            self.tokens_first[""] = batch.mask.shape == grid[::-1]
        if min(grid) < 2:
            return
        self.order_found, changes = True, {}
        changed = {id(data[name]): _perturbed(data[name]) for name in main.values()}
        other = tree_map_only(torch.Tensor, lambda own: changed.get(id(own), own), batch.inputs)
        before = read(self.model, batch.inputs, list(shapes))
        with contextlib.suppress(ValueError, RuntimeError):  # as when it counts its image tokens
            after = read(self.model, other, list(shapes))
            changes = {at: (after[at] - own).float().square().sum(-1) for at, own in before.items()}
        fits = {}
        for swapped in [self.tokens_first[""]] if "" in self.tokens_first else (False, True):
            fits[swapped] = {
                place: [_share(own, grid[swapped], int(swapped), order) for order in (False, True)]
                for place, own in changes.items()
            }
        best = max(fits, key=lambda swapped: sum(map(max, fits[swapped].values())))
        self.tokens_first = {"": best} | {at: b > a for at, (a, b) in fits[best].items()}

    def arranged(self, place: str, values: torch.Tensor, batch: Batch, decoder: bool) -> Any:
        """The batch as this place sees it, and its values with their sequences first."""
        data, main = self.data(batch.inputs), self.main(batch.inputs)
        mask, swapped = self.mask(batch.inputs, decoder), self.tokens_first.get("", False)
        concept = self.concept_at(place, batch.concept, decoder)
        if decoder in main and (shape := data[main[decoder]].shape)[1:]:
            grid = tuple(shape[1::-1] if swapped else shape[:2])
            if mask is not None and swapped and mask.shape != grid:
                mask = mask.T
            flat = values.ndim == 2 and len(values) == grid[0] * grid[1] != grid[0]
            if flat or values.ndim == 3:
                transposed = self.tokens_first.get(place, not flat and len(values) != grid[0])
                if transposed and (flat or values.shape[1] == grid[0]):
                    values = values.reshape(-1, grid[0], values.shape[-1]).transpose(0, 1)
                elif flat:
                    values = values.reshape(*grid, -1)
            if swapped:
                concept = {
                    name: self._sequences_first(name, own, grid) for name, own in concept.items()
                }
        return batch._replace(concept=concept, mask=mask), values

    def concept_at(self, place: str, concept: Mapping[str, Any], decoder: bool) -> dict[str, Any]:
        """A sequence's label serves both sides. Labels of tokens serve their own."""
        if not self.has_decoder:
            return dict(concept)
        found = {}
        for name in dict.fromkeys(own.removeprefix(DECODER) for own in concept):
            if (own := DECODER + name if decoder else name) in concept:
                found[name] = concept[own]
            elif name in concept and not for_tokens(concept[name]):
                found[name] = concept[name]
            else:
                raise ValueError(
                    f"The site {place!r} is in the {'de' if decoder else 'en'}coder, whose tokens "
                    f"have no labels of {name!r}. Give them as the concept {own!r}, or pass one "
                    "half, such as `model.get_encoder()`."
                )
        return found

    def _sequences_first(self, name: str, labels: Any, grid: tuple[int, ...]) -> Any:
        """Where the inputs have their tokens first, labels may come in either order."""
        if not for_tokens(labels):
            return labels
        if grid[0] != grid[1]:
            self.labels_first[name] = np.shape(labels)[:2] != grid
        if name not in self.labels_first:
            raise ValueError(
                f"The inputs have their tokens first, and as many sequences as tokens, so the "
                f"labels of {name!r} could have either order. Start with a batch of another size."
            )
        if not self.labels_first[name]:
            return labels
        labels = labels if isinstance(labels, Labels) else np.asarray(labels)
        return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), labels)


def _perturbed(tensor: torch.Tensor) -> torch.Tensor:
    """With another value at [0, 1]."""
    tensor = tensor.clone()
    if tensor.ndim < 2 or tensor.shape[1] < 2:
        return tensor
    if tensor.is_floating_point():
        tensor[0, 1] += torch.linspace(-1, 1, tensor.shape[-1]).to(tensor)
    elif len(others := tensor[(tensor != tensor[0, 1]) & (tensor >= 0)]):
        tensor[0, 1] = others[0]
    return tensor


def _share(change: torch.Tensor, sequences: int, index: int, tokens_first: bool) -> float:
    """How much of a change lies in one sequence, if its rows have this order."""
    flat = change.ndim == 1 and len(change) % sequences == 0
    if not (flat or (change.ndim == 2 and change.shape[tokens_first] == sequences)):
        return -1.0
    change = change.reshape(-1, sequences).T if tokens_first else change.reshape(sequences, -1)
    return round(float(change[index].sum() / change.sum().clamp_min(1e-30)), 2)
