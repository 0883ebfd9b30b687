"""What steering needs of a PyTorch language model."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from tcrjax.models._batches import Batch
from tcrjax.models._language import LanguageModel, Logits, Vectors

from ._hooks import adder, evaluating, float_tensors, hooked, on_device, run
from ._passes import WatchedModel


class TorchLanguageModel(LanguageModel):
    def __init__(self, model: Any, first: Batch, sites: Sequence[str] | None) -> None:
        self.model, self.watched = model, WatchedModel(model, first)
        self.order, self.finder = self.watched.tokens, self.watched.finder
        inner, self.has_encoder = self.order.inner, self.order.has_decoder
        self.generates = hasattr(inner, "can_generate")
        if self.generates:
            if not inner.can_generate():
                raise ValueError(
                    f"A {type(inner).__name__} writes no text, so it cannot be steered. Load a "
                    "causal or an encoder-decoder language model, with its head."
                )
            self.architecture, ends = inner.config.model_type, inner.generation_config.eos_token_id
            self.ends = [] if ends is None else np.ravel(ends).tolist()
        blocks = (self.finder.blocks() or [[]])[-1]
        if sites is None and not blocks:
            self.finder.stream()  # which says why
        self.found = self.watched.find_sites(sites or blocks[1:] or blocks, stream=False)
        self.sites = tuple(site.place for site in self.found)
        numbers = {} if self.has_encoder else {own: int(own.rpartition(".")[2]) for own in blocks}
        self.layers = tuple(numbers.get(site, -1) for site in self.sites)

    def prepared(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in self.watched.each(batches, self.found):
            inputs, mask = batch.inputs, self.order.mask(batch.inputs, self.has_encoder)
            if isinstance(inputs, dict) and "labels" in inputs:
                inputs = dict(inputs)
                labels = inputs.pop("labels")
                if self.has_encoder and "decoder_input_ids" not in inputs:
                    shift = self.order.inner.prepare_decoder_input_ids_from_labels
                    inputs["decoder_input_ids"] = shift(labels)
            concept = self.order.concept_at(self.sites[-1], batch.concept, self.has_encoder)
            yield Batch(inputs, concept, batch.source, mask)

    def token_input(self, inputs: Any) -> Any:
        return self.order.named(inputs).get(self.order.main(inputs).get(self.has_encoder, ""))

    def _edits(self, vectors: Any) -> list[Any]:
        pairs = () if isinstance(vectors, int) else zip(self.sites, vectors, strict=True)
        return [(site, adder(site, vector)) for site, vector in pairs]

    def values(self, vectors: Any, inputs: Any, biases: Mapping[str, Any]) -> list[Any]:
        layers = ((name.removesuffix(".bias"), amount) for name, amount in biases.items())
        edits = [*((path, adder(path, amount)) for path, amount in layers), *self._edits(vectors)]
        found = self.watched.values(Batch(_tensors(inputs), {}), self.sites, edits)
        return [found[site][1] for site in self.sites]

    def biases(self, site: str, width: int) -> list[str]:
        flow = self.finder.flow
        return [
            f"{path}.bias"
            for path in flow.marks  # in running order
            if f"{path}.".startswith(f"{site}.") and flow.runs[path] == 1
            if getattr(getattr(flow.modules.get(path), "bias", None), "shape", None) == (width,)
        ]

    def _forward(self, vectors: Any, inputs: Any) -> torch.Tensor:
        with hooked(self.model, self._edits(vectors)):
            output = float_tensors(run(self.model, _tensors(inputs)))
        return output.get("logits", output.get(None, torch.zeros(0))).float()

    def logits(self, vectors: Any, inputs: Any) -> Logits:
        with evaluating(self.model):
            return self._forward(vectors, inputs).cpu().numpy()

    def linearised(self, vectors: Vectors, inputs: Any) -> tuple[Logits, Callable[..., Vectors]]:
        with evaluating(self.model), torch.inference_mode(False), torch.enable_grad():
            leaf = torch.tensor(vectors, dtype=torch.float32, requires_grad=True)
            logits = self._forward(leaf, inputs)

        def pull(cotangent: Logits) -> Vectors:
            given = torch.from_numpy(cotangent).to(logits.device)
            return torch.autograd.grad(logits, leaf, given)[0].numpy()

        return logits.detach().cpu().numpy(), pull

    def generated(
        self, vectors: Any, batch: Batch, openings: list[Any], count: int, top: int, seed: int
    ) -> tuple[Batch, np.ndarray]:
        """With the model's own `generate`, and so its cache, if it has one."""
        if not self.generates:
            return super().generated(vectors, batch, openings, count, top, seed)
        inner, lengths = self.order.inner, np.array([len(own) for own in openings])
        mask = np.arange(longest := lengths.max())[::-1] < lengths[:, None]
        ids = np.zeros(mask.shape, int)
        ids[mask] = np.concatenate(openings)
        side = "decoder_" if self.has_encoder else ""
        inputs = dict(self.order.named(batch.inputs)) if self.has_encoder else {}
        names = f"{side}input_ids", f"{side}attention_mask"
        given = _tensors(inputs | dict(zip(names, (ids, mask.astype(int)), strict=True)))
        count = min(count, getattr(inner.config, "max_position_embeddings", 2**31) - longest)
        # Plain sampling, whatever the model's settings say. No token ends it.
        settings = {"do_sample": True, "top_k": top, "top_p": 1.0, "temperature": 1.0}
        settings |= {"num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0}
        settings |= {"eos_token_id": 2**31 - 1, "pad_token_id": 0, "min_length": 0}
        with contextlib.ExitStack() as stack:
            for context in (evaluating(self.model), torch.random.fork_rng()):
                stack.enter_context(context)
            stack.enter_context(hooked(self.model, self._edits(vectors)))
            torch.manual_seed(seed)
            given = on_device(self.model, given)
            new = inner.generate(**given, max_new_tokens=count, **settings)[:, longest:].cpu()
        # An answer is over at its end, but a text without an encoder goes on to the next.
        over = np.isin(new, self.ends if self.has_encoder else ()).cumsum(1) > 0
        whole: Any = np.hstack([ids, new]), np.hstack([mask, ~over]).astype(int)
        inputs |= dict(zip(names, whole, strict=True))
        return next(self.prepared([Batch(inputs, {})])), new.numpy()


def _tensors(inputs: Any) -> Any:
    return tree_map_only(np.ndarray, torch.as_tensor, inputs)
