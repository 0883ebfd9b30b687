"""A Hugging Face text model with its own head, to be edited and saved again."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tcrjax.models._pretrained import (
    has_modules,
    pretrained,
    require_vocabulary,
    require_weights,
    sentence_transformer,
    transformers_library,
)

from ._atomic import replacing_folder
from ._encoders import _positions


class WholeModel:
    """`network` is of the class that it was saved as, in float32, on an accelerator if any."""

    def __init__(self, name: str) -> None:
        library, config = transformers_library(), pretrained("AutoConfig", name)
        import torch

        if config.is_encoder_decoder:
            raise ValueError(f"{name} has an encoder and a decoder. Give --model one or the other.")
        saved = (config.architectures or [""])[0]
        options = {"use_safetensors": True, "dtype": torch.float32, "output_loading_info": True}
        network, report = pretrained(
            saved if hasattr(library, saved) else "AutoModel", name, **options
        )
        require_weights(name, report["missing_keys"])
        if network.main_input_name != "input_ids":
            raise ValueError(f"{name} does not read text. For images, use `tcr.models` in Python.")
        device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
        self.name, self.network = name, network.to(device)
        self.tokenizer = pretrained("AutoTokenizer", name)
        require_vocabulary(name, self.tokenizer)
        self.most_tokens = min(_positions(network.base_model), self.tokenizer.model_max_length)
        masked = type(network).__name__.endswith("ForMaskedLM")
        self.mask_token = self.tokenizer.mask_token_id if masked else None

    @contextlib.contextmanager
    def saving(self, edited: Any, folder: Path) -> Iterator[None]:
        """Write any edited `network` as this one was published, and put it in place at the end."""
        if edited is None:
            yield
            return
        with replacing_folder(folder) as staged:
            if has_modules(self.name):  # its pooling; the weights are then written over
                sentence_transformer(self.name).save(str(staged), create_model_card=False)
            edited.save_pretrained(staged)
            self.tokenizer.save_pretrained(staged)
            yield
