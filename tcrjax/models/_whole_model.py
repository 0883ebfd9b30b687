"""A Hugging Face text model with its own head, to be edited and saved again."""

from pathlib import Path
from typing import Any

import numpy as np

from tcrjax.pretrained import (
    ExportCheck,
    _positions,
    encoded,
    has_modules,
    passed,
    pretrained,
    require_vocabulary,
    require_weights,
    sentence_transformer,
    transformers_library,
)

from ._scrubber import Scrubber

FOLD_TOLERANCE = 1e-2  # of what the edits change in the output
TRIED_TOKENS = 256  # each of which may have a logit for every word


class WholeModel:
    """`network` is of the class that it was saved as, in float32, on an accelerator if any."""

    def __init__(self, name: str) -> None:
        library, config = transformers_library(), pretrained("AutoConfig", name)
        import torch

        saved = (config.architectures or [""])[0]
        options = {"use_safetensors": True, "dtype": torch.float32, "output_loading_info": True}
        network, report = pretrained(
            saved if hasattr(library, saved) else "AutoModel", name, **options
        )
        require_weights(name, report["missing_keys"])
        if has_modules(name):  # its product is the pooled state, whatever head it was saved with
            network = network.base_model
        if network.main_input_name != "input_ids":
            raise ValueError(f"{name} does not read text. For images, use `tcr.models` in Python.")
        device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
        self.name, self.network = name, network.to(device)
        self.tokenizer = pretrained("AutoTokenizer", name)
        require_vocabulary(name, self.tokenizer)
        self.most_tokens = min(_positions(network.base_model), self.tokenizer.model_max_length)
        masked = type(network).__name__.endswith("ForMaskedLM")
        self.mask_token = self.tokenizer.mask_token_id if masked else None

    def folded(self, scrubber: Scrubber) -> Any:
        """A copy with the edits in its weights. A sentence encoder keeps its other modules."""
        return scrubber.fold(self._encoder() if has_modules(self.name) else self.network)

    def _encoder(self) -> Any:
        encoder = sentence_transformer(self.name)
        encoder[0].model = self.network
        return encoder

    def save(
        self, edited: Any, folder: Path, scrubber: Scrubber, inputs: Any
    ) -> tuple[str, ExportCheck]:
        """Write a `folded` model as this one was published, and try it on a batch of `inputs`.

        It returns the line that loads it, and how that compares with the scrubber's own edits.
        """
        if has_modules(self.name):
            return self._save_sentences(edited, folder, scrubber, inputs)
        edited.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        loaded = WholeModel(str(folder))
        stock, found = (_token_rows(own.network, inputs) for own in (self, loaded))
        with scrubber.applied(self.network):
            judged = _token_rows(self.network, inputs)
        tried = f"{len(inputs['input_ids'])} held-out texts"
        usage = f"model = transformers.{type(loaded.network).__name__}.from_pretrained(folder)"
        return usage, passed("transformers", tried, found, judged, FOLD_TOLERANCE, judged - stock)

    def _save_sentences(
        self, edited: Any, folder: Path, scrubber: Scrubber, inputs: Any
    ) -> tuple[str, ExportCheck]:
        texts = self.tokenizer.batch_decode(inputs["input_ids"], skip_special_tokens=True)
        edited.save(str(folder), create_model_card=False)
        encoder = self._encoder()
        stock = encoded(encoder, texts, len(texts))
        found = encoded(sentence_transformer(str(folder)), texts, len(texts))
        with scrubber.applied(self.network):
            judged = encoded(encoder, texts, len(texts))
        library, tried = "sentence-transformers", f"{len(texts)} held-out texts"
        trial = passed(library, tried, found, judged, FOLD_TOLERANCE, judged - stock)
        return "rows = SentenceTransformer(folder).encode(texts)", trial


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
