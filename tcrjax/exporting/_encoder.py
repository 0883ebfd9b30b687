"""Rebuild the encoder of a recipe as a sentence-transformers model, and refuse any other."""

import copy
import dataclasses
from os import PathLike
from typing import Any

from tcrjax.erasers import Recipe
from tcrjax.pretrained import (
    configure,
    encoded,
    fingerprint,
    has_modules,
    loading,
    require_vocabulary,
    sentence_transformer,
)

from ._check import disagreement

SAME_RUN = 1e-2  # of the rows' spread, with room for an accelerator's lower precision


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
    prefix = configure(encoder, recipe)

    # `encode_query` and `encode_document` look for these names, and no other prompt was judged.
    encoder.prompts = {"query": prefix, "document": prefix}
    encoder.default_prompt_name = "document" if prefix else None
    if recipe.max_tokens:
        encoder.max_seq_length = recipe.max_tokens
    if hasattr(tokenizer := getattr(encoder[0], "tokenizer", None), "padding_side"):
        _pad_on_the_right(tokenizer, getattr(encoder[0], "transformer_task", None))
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
    """A plain transformers model, without the defaults that would set it apart from `embed`."""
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


def _pad_on_the_right(tokenizer: Any, task: str | None) -> None:
    """`embed` pads nothing, and a server must. On the left, padding would move the positions."""
    if tokenizer.pad_token is None and tokenizer.all_special_tokens:
        tokenizer.pad_token = tokenizer.all_special_tokens[0]
    if task == "feature-extraction":
        tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"


def _require_fingerprint(encoder: Any, recipe: Recipe) -> None:
    fault: str | None = f"it does not encode {recipe.modality}"
    if encoder.supports(recipe.modality):
        weights, rows = fingerprint(encoder, lambda own: encoded(encoder, own, 1), recipe)
        fault = disagreement(rows, recipe.probe_rows, SAME_RUN)
        if weights != recipe.weights:
            fault = "it runs other weights"
    if fault:
        raise ValueError(
            f"This is not the encoder that the eraser was fitted on: {fault}. Drop --model, or "
            "give it a copy of the model as it was then. If it is the same model, then "
            "sentence-transformers cannot run it as `tcrjax embed` did, so export the eraser "
            "alone, to onnx or torch."
        )
