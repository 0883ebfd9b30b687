"""Encoders of text and images, each run as its own library runs it."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tcrjax.erasers import Recipe

from ._fingerprint import fingerprint, unit_rows
from ._load import (
    UNLIMITED,
    configure,
    has_modules,
    load_network,
    most_positions,
    no_tokens_to_pool,
    pretrained,
    require_vocabulary,
    require_weights,
    sentence_transformer,
    token_limit,
)

OWN = "the model's own"
UNSTATED_LIMIT = 512
ROUNDING = 1e-2  # of a row's length, with room for an accelerator's lower precision


class Encoder(abc.ABC):
    """Runs a model as the user `asked`, where whatever is `None` is left to the model.

    `cut` and `unknown` count the texts that were too long, or mostly outside the vocabulary.
    """

    asked: Recipe
    model: Any
    pooling: str
    tokenizer: Any = None
    max_tokens, prefix, normalizes = UNLIMITED, "", False
    done = cut = unknown = 0

    @abc.abstractmethod
    def __call__(self, batch: Sequence[Any]) -> np.ndarray:
        """Rows for pictures, or for texts of one length."""

    def batches(self, items: Sequence[str], size: int) -> list[np.ndarray]:
        """Positions of items of one length, which need no padding, since some models can see it.

        The longest come first, to run out of memory early.
        """
        lengths = np.zeros(len(items)) if self.tokenizer is None else self._lengths(items)
        groups = [np.flatnonzero(lengths == length) for length in np.unique(lengths)[::-1]]
        return [group[at : at + size] for group in groups for at in range(0, len(group), size)]

    def checked_rows(self, items: Sequence[str], read: Callable[[str], Any]) -> np.ndarray:
        """The rows of one batch. `read` gives an item's text or picture."""
        rows, name = self(list(map(read, items))), self.asked.model
        if not (finite := np.isfinite(rows).all(axis=1)).all():
            item = items[finite.argmin()][:80]
            raise ValueError(f"{name} gives NaN or infinity for {item!r}. Use another --model.")
        again = rows[0] if self.done else self([read(items[0])])[0]
        if np.linalg.norm(rows[0] - again) > ROUNDING * np.linalg.norm(rows[0]):
            raise ValueError(
                f"{name} gives the same input another row each time, or in each batch. Use "
                "another --model."
            )
        self.done += len(items)
        return unit_rows(rows) if self.asked.normalize else rows

    def _lengths(self, items: Sequence[str]) -> np.ndarray:
        texts = self.tokenizer([self.prefix + item for item in items], verbose=False)["input_ids"]
        lengths = np.array([len(tokens) for tokens in texts])
        unknown = np.array([tokens.count(self.tokenizer.unk_token_id) for tokens in texts])
        words = lengths - self.tokenizer.num_special_tokens_to_add()
        if self.tokenizer.unk_token_id != self.tokenizer.eos_token_id:
            self.unknown += int((unknown > words / 2).sum())
        self.cut += int((lengths > self.max_tokens).sum())
        return np.minimum(lengths, self.max_tokens)

    def recipe(self) -> Recipe:
        """What it does, with all that was left to a plain model spelled out."""
        asked = self.asked
        weights, rows = fingerprint(self.model, self, asked)
        spelled = not isinstance(self, SentenceEncoder) and self.pooling != OWN
        return dataclasses.replace(
            asked.with_fingerprint(weights, rows),
            model=str(Path(asked.model).resolve()) if Path(asked.model).is_dir() else asked.model,
            pooling=self.pooling if spelled else asked.pooling,
            max_tokens=self.max_tokens if self.tokenizer else None,
            prefix=self.prefix,
        )

    def _use_tokenizer(self, tokenizer: Any, usual: int, most: int) -> None:
        require_vocabulary(self.asked.model, tokenizer)
        self.tokenizer = tokenizer
        self.max_tokens = token_limit(self.asked.model, self.asked.max_tokens, usual, most)
        if self.max_tokens >= UNLIMITED:
            self.max_tokens = UNSTATED_LIMIT
        if self.prefix and len(tokenizer(self.prefix.strip())["input_ids"]) >= self.max_tokens:
            raise ValueError(
                f"The prefix {self.prefix!r} leaves none of {self.max_tokens} tokens for the "
                "text. Shorten --prefix, or raise --max-tokens."
            )

    def _require_class_token(self) -> None:
        """A first token that does not see the rest gives one row for texts that start alike."""
        first = self.tokenizer("the")["input_ids"][0]
        one, other = (self([text]) for text in ("the cat sat", "the dog ran"))
        if np.allclose(one, other, atol=1e-5 * np.abs(one).max()):
            cause = "reads from left to right, so its first token says nothing of the text"
        elif first not in self.tokenizer.all_special_ids:
            cause = "puts no class token before a text"
        else:
            return
        raise ValueError(f"{self.asked.model} {cause}. Use --pooling mean or last.")


def load_encoder(asked: Recipe) -> Encoder:
    if asked.modality == "image" and asked.pooling == "last":
        raise ValueError("An image has no last token. Use --pooling mean or cls, or drop it.")
    if has_modules(asked.model):
        return SentenceEncoder(asked)
    return TextEncoder(asked) if asked.modality == "text" else ImageEncoder(asked)


def encoded(model: Any, items: Sequence[Any], size: int, method: str = "encode", **how: Any) -> Any:
    """A sentence-transformers model's rows for texts or pictures, in batches of this `size`."""
    # A model that takes images too would open a bare text that looks like a path or a URL.
    named = len(model.modalities) > 1
    inputs = [{"text": item} if named and isinstance(item, str) else item for item in items]
    return getattr(model, method)(inputs, batch_size=size, show_progress_bar=False, **how)


class SentenceEncoder(Encoder):
    """A sentence-transformers model, run by that library."""

    def __init__(self, asked: Recipe) -> None:
        model = sentence_transformer(name := asked.model)
        from sentence_transformers.sentence_transformer.modules import Normalize, Pooling

        self.asked, self.model = asked, model
        if not model.supports(asked.modality):
            raise ValueError(f"{name} does not encode {asked.modality}. Use another --model.")
        if (network := model.transformers_model) is not None:
            loaded = {k: hasattr(v, "_is_hf_initialized") for k, v in network.named_parameters()}
            require_weights(name, [k for k in loaded if not loaded[k] and any(loaded.values())])

        self.prefix = configure(model, asked)
        modes = [module.pooling_mode for module in model if isinstance(module, Pooling)]
        self.pooling = asked.pooling or (modes[0] if modes and isinstance(modes[0], str) else OWN)
        self.normalizes = isinstance(model[-1], Normalize) and not model.truncate_dim

        if network is None and asked.max_tokens:
            raise ValueError(f"{name} has no limit on tokens to set. Drop --max-tokens.")
        if network is not None and asked.modality == "text":
            self._use_tokenizer(model.tokenizer, model.max_seq_length, most_positions(network))
            model.max_seq_length = self.max_tokens
            if asked.pooling == "cls":
                self._require_class_token()

    def __call__(self, batch: Sequence[Any]) -> np.ndarray:
        return encoded(self.model, batch, len(batch), prompt=self.prefix)


class TextEncoder(Encoder):
    """A model's own vector for a text if it has one, as CLIP does, and else its tokens' mean."""

    def __init__(self, asked: Recipe) -> None:
        model, _ = load_network(name := asked.model)
        whole = model.get_encoder() if model.config.is_encoder_decoder else model
        tokens = getattr(whole, "text_model", whole)
        if tokens.main_input_name != "input_ids" or model.main_input_name == "input_features":
            raise ValueError(f"{name} does not encode text. Give --model a text encoder.")
        self.asked, self.model = asked, model.requires_grad_(False)
        self.prefix = asked.prefix or ""
        self.projects = hasattr(model, "get_text_features") and not asked.pooling
        self.run = model.get_text_features if self.projects else whole
        self.run = tokens if asked.pooling else self.run
        self.pooling = asked.pooling or "mean"

        tokenizer = pretrained("AutoTokenizer", name)
        most = min(tokenizer.model_max_length, most_positions(tokens))
        self._use_tokenizer(tokenizer, most, most)
        # SigLIP was trained on texts padded to its limit, and pools the last position.
        self.padded_to = most if "siglip" in model.config.model_type and not asked.pooling else None
        if asked.pooling == "cls":
            self._require_class_token()

    def __call__(self, batch: Sequence[str]) -> np.ndarray:
        texts = [self.prefix + text for text in batch]
        inputs = self.tokenizer(texts, truncation=True, max_length=self.max_tokens)
        if self.padded_to:
            inputs = self.tokenizer.pad(inputs, padding="max_length", max_length=self.padded_to)
        output = self.run(**inputs.convert_to_tensors("pt").to(self.model.device))
        states = output.get("last_hidden_state")
        own = output.pooler_output if self.projects or states is None else output.get("text_embeds")
        if own is not None and not self.asked.pooling:
            self.pooling = OWN
            return own.cpu().numpy()
        if states is None:
            raise no_tokens_to_pool(self.asked.model)
        return _pooled(states, self.pooling)


class ImageEncoder(Encoder):
    """A model's own vector if that was trained, or else its class token, or else the mean."""

    def __init__(self, asked: Recipe) -> None:
        self.processor = pretrained("AutoImageProcessor", name := asked.model)
        model, trained = load_network(name)
        tokens = getattr(model, "vision_model", model)
        has_class = any(
            key.endswith(("cls_token", "class_embedding")) for key, _ in tokens.named_parameters()
        )
        if asked.pooling == "cls" and not has_class:
            raise ValueError(f"{name} has no class token. Use --pooling mean, or drop it.")
        if hasattr(model.config, "mask_ratio"):  # a masked autoencoder hides patches at random
            model.config.mask_ratio = 0.0
        self.run = tokens if asked.pooling else model
        if hasattr(model, "get_text_features") and not asked.pooling:
            self.run = model.get_image_features
        self.asked, self.model = asked, model.requires_grad_(False)
        self.has_own_vector = trained and not asked.pooling
        self.pooling = asked.pooling or ("cls" if has_class else "mean")

    def __call__(self, batch: Sequence[Any]) -> np.ndarray:
        import torch

        # One at a time, since a processor pads a batch to its largest picture.
        inputs = [self.processor([picture], return_tensors="pt") for picture in batch]
        if len({one["pixel_values"].shape for one in inputs}) == 1:
            inputs = [{key: torch.cat([one[key] for one in inputs]) for key in inputs[0]}]
        return np.concatenate(list(map(self._rows, inputs)))

    def _rows(self, inputs: Any) -> np.ndarray:
        output = self.run(**{key: value.to(self.model.device) for key, value in inputs.items()})
        own = output.get("image_embeds", output.get("pooler_output"))
        if self.has_own_vector and own is not None:
            self.pooling = OWN
            return own.flatten(1).cpu().numpy()
        states = output.last_hidden_state
        return _pooled(states if states.ndim == 3 else states.flatten(2).mT, self.pooling)


def _pooled(states: Any, pooling: str) -> np.ndarray:
    pooled = states.mean(1) if pooling == "mean" else states[:, 0 if pooling == "cls" else -1]
    return pooled.cpu().numpy()
