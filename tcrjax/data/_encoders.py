"""Hugging Face encoders of text and images. PyTorch is imported only when one is made."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

LONGEST_BY_DEFAULT = 512


class TextEncoder:
    """Pools as a sentence-transformers model prescribes, and any other by the mean of its tokens.

    `shortened` counts the texts that were cut to `max_tokens`.
    """

    def __init__(self, name: str, pooling: str | None, max_tokens: int | None) -> None:
        model, _ = _model(name)
        model = model.get_encoder() if model.config.is_encoder_decoder else model
        self.model = getattr(model, "text_model", model)
        if self.model.main_input_name != "input_ids":
            raise ValueError(f"{name} does not encode text. Give --model a text encoder.")
        self.tokenizer = _pretrained("AutoTokenizer", name)
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.tokenizer.padding_side = "right"
        modules = {m["type"].rpartition(".")[2]: m["path"] for m in _config(name, "modules.json")}
        self.pooling = pooling or _prescribed_pooling(name, modules)
        self.normalize = "Normalize" in modules and not pooling
        usual = _config(name, "sentence_bert_config.json").get("max_seq_length") if modules else 0
        positions = getattr(self.model.config, "max_position_embeddings", None) or np.inf
        most = min(self.tokenizer.model_max_length, positions)
        self.max_tokens, self.shortened = max_tokens or min(usual or LONGEST_BY_DEFAULT, most), 0
        if self.max_tokens > most:
            raise ValueError(f"{name} reads at most {most} tokens. Lower --max-tokens.")

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        lengths = map(len, self.tokenizer(list(texts), verbose=False)["input_ids"])
        self.shortened += sum(length > self.max_tokens for length in lengths)
        inputs = self.tokenizer(
            list(texts),
            padding=True,
            truncation=True,
            max_length=self.max_tokens,
            return_tensors="pt",
        ).to(self.model.device)
        tokens = self.model(**inputs).last_hidden_state
        mask = inputs["attention_mask"][..., None]
        pooled = tokens[:, 0] if self.pooling == "cls" else (tokens * mask).sum(1) / mask.sum(1)
        return pooled.cpu().numpy()


class ImageEncoder:
    """Takes the model's own pooled output if that was trained, and else its class token."""

    def __init__(self, name: str, pooling: str | None, folder: Path) -> None:
        self.processor = _pretrained("AutoImageProcessor", name)
        model, has_trained_pooler = _model(name)
        self.model, self.folder = getattr(model, "vision_model", model), folder
        self.pooling = pooling or ("the model's own" if has_trained_pooler else "cls")
        self.normalize = False

    def __call__(self, files: Sequence[str]) -> np.ndarray:
        inputs = self.processor([self._open(file) for file in files], return_tensors="pt")
        output = self.model(**inputs.to(self.model.device))
        states = output.last_hidden_state
        if self.pooling not in ("cls", "mean") and output.get("pooler_output") is not None:
            pooled = output.pooler_output.flatten(1)
        elif states.ndim == 3:
            self.pooling = "mean" if self.pooling == "mean" else "cls"
            pooled = states.mean(1) if self.pooling == "mean" else states[:, 0]
        elif self.pooling == "cls":
            raise ValueError("This model is convolutional and has no class token. Drop --pooling.")
        else:
            pooled = states.mean((2, 3))
        return pooled.cpu().numpy()

    def _open(self, file: str) -> Any:
        from PIL import Image, ImageOps

        try:
            with Image.open(self.folder / file) as image:
                return ImageOps.exif_transpose(image).convert("RGB")
        except (OSError, Image.DecompressionBombError) as error:
            raise ValueError(
                f"{self.folder / file} is not a readable image ({error}). Replace or remove it."
            ) from error


def _transformers() -> Any:
    try:
        import PIL  # noqa: F401
        import torch  # noqa: F401
        import transformers
    except ImportError as error:
        raise ValueError(
            f"`tcrjax embed` needs {error.name}. Install tcrjax with its extra: 'tcrjax[embed]'."
        ) from error
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def _pretrained(kind: str, name: str, **options: Any) -> Any:
    loader = getattr(_transformers(), kind)
    try:
        return loader.from_pretrained(name, trust_remote_code=False, **options)
    except (OSError, ValueError, ImportError) as error:
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise ValueError(
            f"The model {name} cannot be loaded ({cause}). Give --model a Hugging Face name or a "
            "folder, with safetensors weights, that suits the input."
        ) from error


def _model(name: str) -> tuple[Any, bool]:
    """The frozen model, and whether its checkpoint has weights for any pooling layer."""
    import torch

    model, loading = _pretrained(
        "AutoModel", name, use_safetensors=True, dtype=torch.float32, output_loading_info=True
    )
    if untrained := [key for key in loading["missing_keys"] if "pooler" not in key]:
        raise ValueError(f"{name} has no weights for {min(untrained)}. Use another --model.")
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    return model.requires_grad_(False).to(device), not loading["missing_keys"]


def _config(name: str, file: str) -> Any:
    """One of sentence-transformers' files beside a model; empty if there is none."""
    try:
        return json.loads(Path(_transformers().utils.cached_file(name, file)).read_bytes())
    except OSError:
        return {}


def _prescribed_pooling(name: str, modules: dict[str, str]) -> str:
    if not modules:
        return "mean"
    config = _config(name, f"{modules.get('Pooling')}/config.json")
    modes = [key for key, on in config.items() if key.startswith("pooling_mode_") and on]
    mode = str(config.get("pooling_mode") or "+".join(modes)).removeprefix("pooling_mode_")
    pooling = {"cls_token": "cls", "mean_tokens": "mean"}.get(mode, mode)
    if pooling not in ("cls", "mean") or modules.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise ValueError(
            f"{name} ends in more than mean or class-token pooling. Choose one with --pooling, or "
            "encode with sentence-transformers and save the result."
        )
    return pooling
