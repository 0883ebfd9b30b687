"""Rebuild the encoder of a recipe as a sentence-transformers model, and refuse any other."""

import copy
import dataclasses
from collections.abc import Sequence
from os import PathLike
from typing import Any

import numpy as np

from tcrjax.erasers import Recipe

from ._export_check import Rows, disagreement
from ._fingerprint import fingerprint
from ._pretrained import has_modules, loading, repool, require_vocabulary, sentence_transformer

SAME_RUN = 1e-2  # of the rows' spread, with room for an accelerator's shortened products
SAME_ENCODER = 3e-2  # with room for rows that were made or kept in 16 bits


def rebuilt(recipe: Recipe, model: Any = None) -> tuple[Any, Recipe]:
    """A model whose plain `encode` follows the recipe, and the recipe with its blanks filled.

    `model` may be another name or folder for the recipe's, or a loaded one, which is copied.
    """
    import torch
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize

    if model is None or isinstance(model, str | PathLike):
        recipe = dataclasses.replace(recipe, model=str(model or recipe.model))
        own = has_modules(recipe.model)
        encoder = sentence_transformer(recipe.model) if own else _plain(recipe)
    else:
        encoder = copy.deepcopy(model)
    encoder.to("cpu").float()
    repool(encoder, recipe.model, recipe.pooling, recipe.normalize)

    default = encoder.prompts.get(encoder.default_prompt_name or "") or ""
    prefix = default if recipe.prefix is None else recipe.prefix
    # `encode_query` and `encode_document` look for these names, and no other prompt was judged.
    encoder.prompts = {"query": prefix, "document": prefix}
    encoder.default_prompt_name = "document" if prefix else None
    if recipe.max_tokens:
        encoder.max_seq_length = recipe.max_tokens
    if hasattr(tokenizer := getattr(encoder[0], "tokenizer", None), "padding_side"):
        _pad_unseen(tokenizer, getattr(encoder[0], "transformer_task", None))
    if recipe.weights:
        _require_fingerprint(encoder, recipe)

    if encoder.truncate_dim:  # which the library would apply last, after the eraser
        kept, encoder.truncate_dim = encoder.get_embedding_dimension(), None
        width = encoder.get_embedding_dimension()
        encoder.append(Dense(width, kept, False, torch.nn.Identity(), torch.eye(kept, width)))
    if recipe.normalize:
        encoder.append(Normalize())
    return encoder, dataclasses.replace(recipe, prefix=prefix)


def _plain(recipe: Recipe) -> Any:
    """A model that the library did not save, to which its defaults would do more than `embed`."""
    import torch
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    weights = {"dtype": torch.float32, "use_safetensors": True, "trust_remote_code": False}
    with loading(recipe.model):
        network = Transformer(
            recipe.model,
            model_kwargs=weights,
            processor_kwargs={"trust_remote_code": False},
            config_kwargs={"trust_remote_code": False},
        )
    if recipe.modality == "text" and network.tokenizer is not None:
        require_vocabulary(recipe.model, network.tokenizer)
    # A chat model's texts would be put in its template.
    network.modality_config = {k: v for k, v in network.modality_config.items() if k != "message"}
    modules: list[Any] = [network]
    if network.module_output_name == "token_embeddings":
        mode: Any = "mean" if recipe.modality == "text" else "cls"
        modules.append(Pooling(network.get_embedding_dimension(), mode))
    return SentenceTransformer(modules=modules, device="cpu")


def _pad_unseen(tokenizer: Any, task: str | None) -> None:
    """`embed` pads nothing, and a server must. On the left, padding would move the positions."""
    if tokenizer.pad_token is None and tokenizer.all_special_tokens:
        tokenizer.pad_token = tokenizer.all_special_tokens[0]
    if task == "feature-extraction":
        tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"


def unit_rows(rows: Rows) -> Rows:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-12)


def encoded(encoder: Any, items: Sequence[Any], size: int, method: str = "encode") -> Rows:
    # A model that takes images too would open a bare text that looks like a path or a URL.
    named = len(encoder.modalities) > 1
    inputs = [{"text": item} if named and isinstance(item, str) else item for item in items]
    return np.asarray(getattr(encoder, method)(inputs, batch_size=size, show_progress_bar=False))


def _require_fingerprint(encoder: Any, recipe: Recipe) -> None:
    fault: str | None = f"it does not encode {recipe.modality}"
    if encoder.supports(recipe.modality):
        weights, rows = fingerprint(encoder, lambda own: encoded(encoder, own, 1), recipe.modality)
        fault = disagreement(
            unit_rows(rows) if recipe.normalize else rows, recipe.probe_rows, SAME_RUN
        )
        if weights != recipe.weights:
            fault = "it runs other weights"
    if fault:
        raise ValueError(
            f"This is not the encoder that the eraser was fitted on: {fault}. Drop --model, or if "
            "the model has moved or changed since, give it a copy as it was then. If this is that "
            "model, sentence-transformers cannot run it as `tcrjax embed` did, so export the "
            "eraser alone, to onnx or torch."
        )


def require_rows(rows: Rows, features: Rows) -> None:
    """`rows` are the encoder's, for the texts of the user's `features`."""
    if fault := disagreement(rows, features, SAME_ENCODER):
        raise ValueError(
            f"This encoder does not make these features from these texts: {fault}. Name the model "
            "that did, and give the --prefix, --pooling, --normalize and --max-tokens that it had."
        )
