"""Encoders of text and images, each run as its own library runs it."""

import abc
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tcrjax.erasers import Recipe

from ._encoder import unit_rows
from ._fingerprint import fingerprint
from ._pretrained import (
    frozen_encoder,
    has_modules,
    pretrained,
    repool,
    require_vocabulary,
    require_weights,
    sentence_transformer,
)

OWN = "the model's own"
UNSTATED_LIMIT, UNLIMITED = 512, 10**9


@dataclasses.dataclass(frozen=True)
class Encoding:
    """How to encode. What is `None` is left to the model."""

    model: str | None = None
    pooling: str | None = None
    normalize: bool | None = None
    max_tokens: int | None = None
    batch_size: int = 32
    prefix: str | None = None


class Encoder(abc.ABC):
    """`cut` and `unknown` count texts that were too long, or mostly outside the vocabulary."""

    model: Any
    pooling: str
    modality = "text"
    tokenizer: Any = None
    max_tokens, prefix, normalizes, cut, unknown = UNLIMITED, "", False, 0, 0

    @abc.abstractmethod
    def __call__(self, batch: Sequence[Any]) -> np.ndarray:
        """Rows for pictures, or for texts of one length."""

    def lengths(self, items: Sequence[str]) -> np.ndarray:
        """Each text's tokens, once cut. Equal ones need no padding, which some models can see."""
        if self.tokenizer is None:
            return np.zeros(len(items), int)
        texts = self.tokenizer([self.prefix + item for item in items], verbose=False)["input_ids"]
        lengths = np.array([len(tokens) for tokens in texts])
        unknown = np.array([tokens.count(self.tokenizer.unk_token_id) for tokens in texts])
        words = lengths - self.tokenizer.num_special_tokens_to_add()
        if self.tokenizer.unk_token_id != self.tokenizer.eos_token_id:
            self.unknown += int((unknown > words / 2).sum())
        self.cut += int((lengths > self.max_tokens).sum())
        return np.minimum(lengths, self.max_tokens)

    def recipe(self, name: str, how: Encoding) -> Recipe:
        """What it does, with all that `how` left to a plain model spelled out."""
        weights, rows = fingerprint(self.model, self, self.modality)
        spelled = not isinstance(self, SentenceEncoder) and self.pooling != OWN
        recipe = Recipe(
            str(Path(name).resolve()) if Path(name).is_dir() else name,
            self.pooling if spelled else how.pooling,
            how.normalize,
            self.max_tokens if self.tokenizer else None,
            self.prefix,
            self.modality,
        )
        return recipe.with_fingerprint(weights, unit_rows(rows) if how.normalize else rows)

    def _read_texts(self, name: str, tokenizer: Any, how: Encoding, own: int, most: int) -> None:
        """Set the limit to the one asked for, or else to the model's `own`."""
        require_vocabulary(name, tokenizer)
        self.tokenizer = tokenizer
        self.max_tokens = how.max_tokens or min(own, most)
        if self.max_tokens > most:
            raise ValueError(f"{name} reads at most {most} tokens. Lower --max-tokens.")
        if self.max_tokens >= UNLIMITED:
            self.max_tokens = UNSTATED_LIMIT
        if self.prefix and len(tokenizer(self.prefix.strip())["input_ids"]) >= self.max_tokens:
            raise ValueError(
                f"The prefix {self.prefix!r} leaves none of {self.max_tokens} tokens for the "
                "text. Shorten --prefix, or raise --max-tokens."
            )

    def _require_class_token(self, name: str) -> None:
        """A first token that does not see the rest gives one row for texts that start alike."""
        first = self.tokenizer("the")["input_ids"][0]
        one, other = (self([text]) for text in ("the cat sat", "the dog ran"))
        if np.allclose(one, other, atol=1e-5 * np.abs(one).max()):
            cause = "reads from left to right, so its first token says nothing of the text"
        elif first not in self.tokenizer.all_special_ids:
            cause = "puts no class token before a text"
        else:
            return
        raise ValueError(f"{name} {cause}. Use --pooling mean or last.")


def load_encoder(name: str, how: Encoding, images: bool) -> Encoder:
    if images and how.pooling == "last":
        raise ValueError("An image has no last token. Use --pooling mean or cls, or drop it.")
    if not has_modules(name):
        return ImageEncoder(name, how) if images else TextEncoder(name, how)
    return SentenceEncoder(name, how, images)


class SentenceEncoder(Encoder):
    """A sentence-transformers model, run by that library."""

    def __init__(self, name: str, how: Encoding, images: bool) -> None:
        model = sentence_transformer(name)
        from sentence_transformers.sentence_transformer.modules import Normalize, Pooling

        self.model, self.modality = model, "image" if images else "text"
        if not model.supports(self.modality):
            raise ValueError(f"{name} does not encode {self.modality}. Use another --model.")
        if (network := model.transformers_model) is not None:
            loaded = {k: hasattr(v, "_is_hf_initialized") for k, v in network.named_parameters()}
            require_weights(name, [k for k in loaded if not loaded[k] and any(loaded.values())])

        repool(model, name, how.pooling, how.normalize)
        modes = [module.pooling_mode for module in model if isinstance(module, Pooling)]
        self.pooling = how.pooling or (modes[0] if modes and isinstance(modes[0], str) else OWN)
        self.normalizes = isinstance(model[-1], Normalize) and not model.truncate_dim

        default = model.prompts.get(model.default_prompt_name or "") or ""
        self.prefix = default if how.prefix is None else how.prefix
        if network is None and how.max_tokens:
            raise ValueError(f"{name} has no limit on tokens to set. Drop --max-tokens.")
        if network is not None and not images:
            self._read_texts(name, model.tokenizer, how, model.max_seq_length, _positions(network))
            model.max_seq_length = self.max_tokens
            if how.pooling == "cls":
                self._require_class_token(name)

    def __call__(self, batch: Sequence[Any]) -> np.ndarray:
        # A model that takes images too would open a bare text that looks like a path or a URL.
        named = len(self.model.modalities) > 1
        items: Any = [{self.modality: item} if named else item for item in batch]
        return np.asarray(
            self.model.encode(
                items, prompt=self.prefix, batch_size=len(items), show_progress_bar=False
            )
        )


class TextEncoder(Encoder):
    """A model's own vector for a text if it has one, as CLIP does, and else its tokens' mean."""

    def __init__(self, name: str, how: Encoding) -> None:
        model, _ = frozen_encoder(name)
        whole = model.get_encoder() if model.config.is_encoder_decoder else model
        tokens = getattr(whole, "text_model", whole)
        if tokens.main_input_name != "input_ids" or model.main_input_name == "input_features":
            raise ValueError(f"{name} does not encode text. Give --model a text encoder.")
        self.name, self.model, self.device = name, model, model.device
        self.prefix = how.prefix or ""
        self.projects = hasattr(model, "get_text_features") and not how.pooling
        self.run = model.get_text_features if self.projects else whole
        self.run = tokens if how.pooling else self.run
        self.pooling = how.pooling or "mean"

        tokenizer = pretrained("AutoTokenizer", name)
        most = min(tokenizer.model_max_length, _positions(tokens))
        self._read_texts(name, tokenizer, how, most, most)
        # SigLIP was trained on texts padded to its limit, and pools the last position.
        self.padded_to = most if "siglip" in model.config.model_type and not how.pooling else None
        self.chosen = how.pooling
        if how.pooling == "cls":
            self._require_class_token(name)

    def __call__(self, batch: Sequence[str]) -> np.ndarray:
        texts = [self.prefix + text for text in batch]
        inputs = self.tokenizer(texts, truncation=True, max_length=self.max_tokens)
        if self.padded_to:
            inputs = self.tokenizer.pad(inputs, padding="max_length", max_length=self.padded_to)
        output = self.run(**inputs.convert_to_tensors("pt").to(self.device))
        states = output.get("last_hidden_state")
        own = output.pooler_output if self.projects or states is None else output.get("text_embeds")
        if own is not None and not self.chosen:
            self.pooling = OWN
            return own.cpu().numpy()
        if states is None:
            raise ValueError(
                f"{self.name} gives one vector, and no tokens to pool. Drop --pooling."
            )
        return _pooled(states, self.pooling)


class ImageEncoder(Encoder):
    """A model's own vector if that was trained, or else its class token, or else the mean."""

    def __init__(self, name: str, how: Encoding) -> None:
        self.processor = pretrained("AutoImageProcessor", name)
        model, trained = frozen_encoder(name)
        tokens = getattr(model, "vision_model", model)
        has_class = any(
            key.endswith(("cls_token", "class_embedding")) for key, _ in tokens.named_parameters()
        )
        if how.pooling == "cls" and not has_class:
            raise ValueError(f"{name} has no class token. Use --pooling mean, or drop it.")
        if hasattr(model.config, "mask_ratio"):  # a masked autoencoder hides patches at random
            model.config.mask_ratio = 0.0
        self.run = tokens if how.pooling else model
        if hasattr(model, "get_text_features") and not how.pooling:
            self.run = model.get_image_features
        self.model, self.modality = model, "image"
        self.device, self.own = model.device, trained and not how.pooling
        self.pooling = how.pooling or ("cls" if has_class else "mean")

    def __call__(self, batch: Sequence[Any]) -> np.ndarray:
        import torch

        # One at a time, since a processor pads a batch to its largest picture.
        inputs = [self.processor([picture], return_tensors="pt") for picture in batch]
        if len({one["pixel_values"].shape for one in inputs}) == 1:
            inputs = [{key: torch.cat([one[key] for one in inputs]) for key in inputs[0]}]
        return np.concatenate(list(map(self._rows, inputs)))

    def _rows(self, inputs: Any) -> np.ndarray:
        output = self.run(**{key: value.to(self.device) for key, value in inputs.items()})
        own = output.get("image_embeds", output.get("pooler_output"))
        if self.own and own is not None:
            self.pooling = OWN
            return own.flatten(1).cpu().numpy()
        states = output.last_hidden_state
        return _pooled(states if states.ndim == 3 else states.flatten(2).mT, self.pooling)


def _pooled(states: Any, pooling: str) -> np.ndarray:
    pooled = states.mean(1) if pooling == "mean" else states[:, 0 if pooling == "cls" else -1]
    return pooled.cpu().numpy()


def _positions(model: Any) -> int:
    """The most tokens that a model has positions for. RoBERTa's start after its padding's."""
    count = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    unused = getattr(table, "padding_idx", None)
    return UNLIMITED if count <= 0 else count if unused is None else count - unused - 1
