"""A Hugging Face text model with its own head, to be edited and saved again."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from tcrjax.exporting import SENTENCES, ExportCheck, check_export
from tcrjax.pretrained import (
    encoded,
    has_modules,
    load_network,
    most_positions,
    pretrained,
    require_vocabulary,
    sentence_transformer,
)

from ._scrubber import Scrubber
from ._steering import Steering

FOLD_TOLERANCE = 1e-2  # of what the edits change in the output
TRIED_TOKENS = 256  # each of which may have a logit for every word


class TextModel:
    """`network` is of the class that it was saved as, in float32, on an accelerator if any."""

    def __init__(self, name: str) -> None:
        network, _ = load_network(name, with_head=True)
        if has_modules(name):  # its product is the pooled state, whatever head it was saved with
            network = network.base_model
        if network.main_input_name != "input_ids":
            raise ValueError(f"{name} does not read text. For images, use `tcr.models` in Python.")
        self.name, self.network = name, network
        self.tokenizer = pretrained("AutoTokenizer", name)
        require_vocabulary(name, self.tokenizer)
        self.most_tokens = min(most_positions(network.base_model), self.tokenizer.model_max_length)
        masked = type(network).__name__.endswith("ForMaskedLM")
        self.mask_token = self.tokenizer.mask_token_id if masked else None

    def published(self) -> Any:
        """The network, with its other modules if it is a sentence encoder."""
        if not has_modules(self.name):
            return self.network
        encoder = sentence_transformer(self.name)
        encoder[0].model = self.network
        return encoder

    def save(
        self, edited: Any, folder: Path, edit: Scrubber | Steering, inputs: Any
    ) -> tuple[str, ExportCheck]:
        """Write the folded model as this one was published, and try it on a batch of `inputs`.

        It returns the line that loads it, and how that compares with the edit as hooks apply it.
        """
        tokens = inputs["input_ids"]
        if has_modules(self.name):
            edited.save(str(folder), create_model_card=False)
            texts = self.tokenizer.batch_decode(tokens, skip_special_tokens=True)
            run = functools.partial(encoded, items=texts, size=len(texts))
            library, loaded = SENTENCES, sentence_transformer(str(folder))
            usage = "rows = SentenceTransformer(folder).encode(texts)"
        else:
            edited.save_pretrained(folder)
            self.tokenizer.save_pretrained(folder)
            run = functools.partial(_token_rows, inputs=inputs)
            library, loaded = "transformers", TextModel(str(folder)).network
            usage = f"model = transformers.{type(loaded).__name__}.from_pretrained(folder)"
        found, stock = run(loaded), run(original := self.published())
        with edit.applied(self.network):
            judged = run(original)
        tried = f"{len(tokens)} held-out texts"
        return usage, check_export(library, tried, found, judged, FOLD_TOLERANCE, judged - stock)


def _token_rows(network: Any, inputs: Any) -> np.ndarray:
    """The model's first output, for some of the tokens or for each text."""
    import torch

    inputs = {name: own.to(network.device) for name, own in inputs.items()}
    with torch.no_grad():
        output = network(**inputs)
    output = output["logits" if "logits" in output else 0]
    mask = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).bool()
    rows = output[mask] if output.shape[:2] == mask.shape and output.ndim > 2 else output.flatten(1)
    return rows[:: len(rows) // TRIED_TOKENS + 1].cpu().numpy()
