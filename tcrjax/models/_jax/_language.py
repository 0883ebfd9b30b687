"""What steering needs of an Equinox, Flax NNX or Linen language model."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from tcrjax.core import compiled
from tcrjax.models._batches import Batch, arguments
from tcrjax.models._language import LanguageModel, Logits, Vectors

from ._passes import STEP, JaxPasses, activations, family_of, run_edited
from ._taps import Offset

DECODER_IDS = "decoder_input_ids"


def _name(path: Any) -> str:
    """A leaf's path among modules, without what Linen, NNX or an earlier edit puts around it."""
    name = jax.tree_util.keystr(path, simple=True, separator=".")
    return re.sub(r"^variables\.params\.|\.inner(?=\.)|\.(raw_|_raw_|_)?value$", "", name)


def _weights(model: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(model)
    return {_name(path): leaf for path, leaf in leaves if eqx.is_inexact_array(leaf)}


def _blocks(model: Any) -> list[str]:
    """The largest family of modules that are numbered alike, or stacked for a scan.

    A block has modules of its own. A decoder's come before any others.
    """
    families: dict[str, dict[str, list[Any]]] = {}
    for name, leaf in _weights(model).items():
        parts = name.split(".")
        for path in (".".join(parts[:end]) for end in range(1, len(parts) - 1)):
            members = families.setdefault(re.sub(r"\d+$", "*", path), {})
            members.setdefault(path, []).append(leaf.shape)

    def rank(pattern: str) -> tuple[bool, bool, bool, int]:
        shapes = [shape for own in families[pattern].values() for shape in own]
        axes = [len(own) for own in shapes]
        shared = min(axes) > 1 and any(len({own[at] for own in shapes}) == 1 for at in (0, 1))
        repeated = len(families[pattern]) > 1 or (shared and max(axes) > 2)
        size = sum(int(np.prod(own)) for own in shapes)
        return repeated or "*" in pattern, repeated, "decoder" in pattern.lower(), size

    best = max(families, key=rank, default="")
    return list(families[best]) if best and rank(best)[0] else []


def with_biases(model: Any, amounts: Iterable[tuple[str, Any]]) -> Any:
    """A copy with these amounts added. Layer i of a stack of n is written "name[i/n]"."""
    tree = family_of(model).as_pytree(model)
    changed = _weights(tree)
    for name, amount in amounts:
        path = step[1] if (step := STEP.fullmatch(name)) else name
        if path not in changed or len(amount) not in (bias := changed[path]).shape:
            raise ValueError(f"The model has no bias {name!r}. Use the model that was steered.")
        if step:
            amount = np.outer(np.arange(int(step[3])) == int(step[2]), amount)
            amount = amount if amount.shape == bias.shape else amount.T
        changed[path] = (bias + jnp.asarray(amount, bias.dtype)).astype(bias.dtype)
    folded = jax.tree.map_with_path(lambda path, leaf: changed.get(_name(path), leaf), tree)
    return folded if tree is model else folded.module.bind(folded.variables, rngs=folded.rngs)


def _offsets(sites: Sequence[str], vectors: Any) -> dict[str, Any]:
    return {site: Offset(vectors[index], trained=True) for index, site in enumerate(sites)}


@compiled
def _logits(vectors: Any, model: Any, inputs: Any, sites: tuple[str, ...], call: Any) -> Any:
    output = run_edited(model, _offsets(sites, vectors), inputs, (), call)
    if not eqx.is_inexact_array(output):
        raise ValueError(
            "The model must return one array, with the logits of each next token. Pass a "
            "`call(model, inputs)` that does."
        )
    return output.astype(jnp.float32)


class JaxLanguageModel(LanguageModel):
    def __init__(self, model: Any, first: Batch, sites: Sequence[str] | None, call: Any) -> None:
        self.model, self.call = family_of(model).as_pytree(model), call
        self.has_encoder = DECODER_IDS in arguments(first.inputs)[1]
        blocks: list[str] = []
        try:
            if not (paths := _blocks(self.model)):
                raise ValueError("The model has no list of blocks. Name modules with `sites=`.")
            blocks = list(JaxPasses(self.model, iter([first]), paths, call).sites)
        except ValueError:
            if sites is None:
                raise
        passes = JaxPasses(self.model, iter([first]), sites or blocks[1:] or blocks, call)
        self.sites, self.paths = tuple(passes.sites), passes.paths
        self.zeros = np.zeros((len(self.sites), passes.widths[self.sites[0]]), np.float32)
        if len(set(passes.widths.values())) > 1:
            raise ValueError("The sites differ in width. Name the outputs of blocks with `sites=`.")
        numbers = {} if self.has_encoder else {own: index for index, own in enumerate(blocks)}
        self.layers = tuple(numbers.get(site, -1) for site in self.sites)

    def prepared(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            inputs, mask = batch.inputs, batch.mask
            if isinstance(inputs, dict):
                inputs = {name: own for name, own in inputs.items() if name != "labels"}
            if self.has_encoder:
                mask = inputs.get("decoder_attention_mask")
            yield batch._replace(
                inputs=inputs, mask=None if mask is None else np.asarray(mask) != 0
            )

    def token_input(self, inputs: Any) -> Any:
        args, kwargs = arguments(inputs)
        others = (own for name, own in kwargs.items() if not re.search("mask|position", name))
        each: list[Any] = [kwargs.get(DECODER_IDS), kwargs.get("input_ids"), *args, *others]
        return next((own for own in each if eqx.is_array(own) and own.dtype.kind in "iu"), None)

    def values(self, vectors: Any, inputs: Any, biases: Mapping[str, Any]) -> list[Any]:
        model = with_biases(self.model, biases.items()) if biases else self.model
        edits = _offsets(self.sites, self._array(vectors))
        found = activations(model, edits, inputs, self.paths, self.call)
        return [found[site] for site in self.sites]

    def biases(self, site: str, width: int) -> list[str]:
        path = step[1] if (step := STEP.fullmatch(site)) else site
        shape = sorted([width, int(step[3])] if step else [width])
        return [
            name + site.removeprefix(path)
            for name, leaf in _weights(self.model).items()
            if name.startswith(f"{path}.") and "bias" in name and sorted(leaf.shape) == shape
        ]

    def _array(self, vectors: Any) -> Vectors:
        return (self.zeros + vectors).astype(np.float32)

    def logits(self, vectors: Any, inputs: Any) -> Logits:
        return np.asarray(_logits(self._array(vectors), self.model, inputs, self.sites, self.call))

    def linearised(self, vectors: Vectors, inputs: Any) -> tuple[Logits, Callable[..., Vectors]]:
        rest = self.model, inputs, self.sites, self.call
        logits, pull = jax.vjp(lambda own: _logits(own, *rest), self._array(vectors))
        return np.asarray(logits), lambda cotangent: np.asarray(pull(cotangent)[0])
