"""Rebuild the encoder of a recipe, refusing any other, and write it with an eraser at its end."""

import copy
import dataclasses
import json
import textwrap
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from tcrjax.editing import Noise, Transform, apply_on_host
from tcrjax.erasers import Recipe, parts
from tcrjax.pretrained import (
    configure,
    encoded,
    fingerprint,
    has_modules,
    modality_of,
    probe_inputs,
    require_vocabulary,
    sentence_transformer,
    transformers_library,
)
from tcrjax.translation import to_torch

from ._card import FOLDER_CARD, eraser_card
from ._check import ExportCheck, Vectors, check_export, disagreement, tolerance
from ._dense import dense_layers

SENTENCES = "sentence-transformers"
TRIED_TEXTS = 32
SAME_RUN = 1e-2  # of the rows' spread, with room for an accelerator's lower precision
SAME_ENCODER = 3e-2  # with room for rows that were made or kept in 16 bits

SOURCE = '''"""The concept eraser that this model ends in. Its arrays are in the folder {folder}."""

import shutil
from os import PathLike
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from sentence_transformers.base.modules import Module


class Eraser(Module):
    @classmethod
    def load(cls, model_name_or_path, subfolder="", **options):
        wanted = "token", "cache_folder", "revision", "local_files_only"
        hub = {{name: options[name] for name in wanted if name in options}}
        path = cls.load_file_path(model_name_or_path, "model.safetensors", subfolder, **hub)
        module = cls()
        module.arrays = load_file(path)  # not buffers, which a cast of the model would round
        return module

    def save(self, output_path, *_, **__):
        save_file(self.arrays, Path(output_path, "model.safetensors"))
        shutil.copyfile(__file__, Path(output_path).parent / "eraser.py")

    def get_embedding_dimension(self):
        return {width}

    def forward(self, features, **_):
        rows = features["sentence_embedding"].float()
        for name, array in self.arrays.items():
            setattr(self, name, getattr(self, name, array).to(rows.device))
        features["sentence_embedding"] = self.erase(rows)
        return features

{erase}
'''


def write_encoder(
    eraser: Transform,
    folder: Path,
    recipe: Recipe | None,
    model: Any,
    features: Vectors | None,
    texts: Sequence[Any] | None,
) -> ExportCheck:
    """Write the encoder, the eraser and a card in `folder`, and try them."""
    texts = [] if texts is None else list(texts)
    _check_sources(eraser, recipe, model, features, texts)
    transformers_library()
    from sentence_transformers import SentenceTransformer

    recipe = recipe or Recipe("the given encoder", modality=modality_of(texts[0]))
    encoder, built = _rebuilt(recipe, model)
    # The shortest, the longest and an even choice between them.
    order = np.argsort([len(str(text)) for text in texts], kind="stable")
    chosen = order[np.linspace(0, len(texts) - 1, min(len(texts), TRIED_TEXTS)).astype(int)]
    probes = probe_inputs(recipe.modality)
    items = [*probes, *(texts[index] for index in chosen)]
    rows = encoded(encoder, items, 1)  # so that none is padded
    made = rows[len(probes) :]
    if features is not None and (fault := disagreement(made, features[chosen], SAME_ENCODER)):
        raise ValueError(
            f"This encoder does not make these features from these texts: {fault}. Name the model "
            "that did, and give the --prefix, --pooling, --normalize and --max-tokens that it had."
        )
    judged, limit = apply_on_host(eraser, rows), encoder.max_seq_length

    as_code = _save(encoder, eraser, folder)
    del encoder
    loaded = SentenceTransformer(str(folder), device="cpu", trust_remote_code=as_code)
    if loaded.max_seq_length != limit:
        raise ValueError(
            f"Nothing was written: loaded again, it cuts texts at {loaded.max_seq_length} tokens, "
            f"and not at {limit}. Embed the texts again with that as --max-tokens."
        )
    # Some models take another route for queries, so each way of encoding is tried.
    others = [encoded(loaded, probes, 1, name) for name in ("encode_query", "encode_document")]
    found = np.concatenate([encoded(loaded, items, 8), *others])
    judged = np.concatenate([judged, *[judged[: len(probes)]] * len(others)])
    own = f" and {len(chosen)} of the user's" if texts else ""
    inputs = f"{len(probes)} fixed inputs{own}"
    check = check_export(SENTENCES, inputs, found, judged, tolerance(eraser))

    trust = ", trust_remote_code=True" if as_code else ""
    usage = f"edited = SentenceTransformer(folder{trust}).encode({recipe.modality}s)"
    if built.prefix:
        usage += "  # which adds the prefix"
    built = dataclasses.replace(built, max_tokens=limit)
    card = eraser_card("An encoder with a concept eraser", eraser, usage, check, built)
    (folder / FOLDER_CARD).write_text(card, "utf-8")
    return check


def _check_sources(
    eraser: Transform, recipe: Recipe | None, model: Any, features: Vectors | None, texts: list[Any]
) -> None:
    if parts(eraser, Noise):
        raise ValueError(
            "This eraser's noise changes with the last bit of a row, so an encoder would give a "
            "text new noise in each batch. Fit the eraser again, which makes noise that is smooth."
        )
    known = recipe is not None and recipe.weights is not None
    if not known and (features is None or not texts or (recipe is None and model is None)):
        raise ValueError(
            "This eraser does not know its encoder, since its rows were not written by `tcrjax "
            "embed`, or were changed afterwards. Name that with --model, and give --sample a file "
            "with some of the rows and their texts, to check it against. In Python, these are "
            "`model=`, `features=` and `texts=`."
        )
    if features is not None and len(features) != len(texts):
        raise ValueError(
            f"There are {len(texts)} texts for {len(features)} rows. Give one text per row."
        )


def _rebuilt(recipe: Recipe, model: Any = None) -> tuple[Any, Recipe]:
    """A model whose plain `encode` follows the recipe, and the recipe with its blanks filled.

    `model` may be another name or folder for the recipe's, or a loaded one, which is copied.
    """
    import torch
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize

    if model is None or isinstance(model, str | PathLike):
        recipe = dataclasses.replace(recipe, model=str(model or recipe.model))
        encoder = sentence_transformer(recipe.model)
        if not has_modules(recipe.model):
            _undo_defaults(encoder, recipe)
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


def _undo_defaults(encoder: Any, recipe: Recipe) -> None:
    """Make the library run a plain transformers model as `embed` does."""
    from sentence_transformers.sentence_transformer.modules import Pooling

    network = encoder[0]
    if recipe.modality == "text" and network.tokenizer is not None:
        require_vocabulary(recipe.model, network.tokenizer)
    # A chat model's texts would be put in its template.
    network.modality_config = {k: v for k, v in network.modality_config.items() if k != "message"}
    if network.module_output_name == "token_embeddings":
        mode: Any = "mean" if recipe.modality == "text" else "cls"
        encoder[1] = Pooling(network.get_embedding_dimension(), mode)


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


def _save(encoder: Any, eraser: Transform, folder: Path) -> bool:
    """Append the eraser and save both. It returns whether loading them must trust their code."""
    import torch
    from sentence_transformers.sentence_transformer.modules import Dense as Layer

    layers = dense_layers(eraser)
    for matrix, bias, rectified in layers or ():
        weight, shift = (torch.tensor(own, dtype=torch.float32) for own in (matrix.T.copy(), bias))
        activation = torch.nn.ReLU() if rectified else torch.nn.Identity()  # the default is Tanh
        encoder.append(Layer(len(matrix), len(bias), True, activation, weight, shift))
    own_code = any(
        type(own).__module__.startswith("transformers_modules") for own in encoder.modules()
    )
    encoder.save(str(folder), create_model_card=False)
    if not own_code:
        _forget_remote_code(folder)
    if layers is None:
        _append_code(eraser, folder)
    return own_code or layers is None


def _forget_remote_code(folder: Path) -> None:
    """Trusting our code would also run any that the model names, which is not what was judged."""
    for path in folder.rglob("*config.json"):
        settings = json.loads(path.read_bytes())
        if settings.pop("auto_map", None):
            path.write_text(json.dumps(settings, indent=2))


def _append_code(eraser: Transform, folder: Path) -> None:
    import torch
    from safetensors.torch import save_file

    program = to_torch(eraser)
    width = program(torch.zeros(1, eraser.widths[-1])).shape[-1]
    modules = json.loads((listing := folder / "modules.json").read_text())
    index, own = len(modules), f"{len(modules)}_Eraser"
    modules.append({"idx": index, "name": str(index), "path": own, "type": "eraser.Eraser"})
    listing.write_text(json.dumps(modules, indent=2))
    (folder / own).mkdir()
    arrays = {name: array.contiguous() for name, array in program.state_dict().items()}
    save_file(arrays, folder / own / "model.safetensors")
    erase = textwrap.indent(program.code.strip().replace("forward", "erase", 1), "    ")
    (folder / "eraser.py").write_text(SOURCE.format(folder=own, width=width, erase=erase))
