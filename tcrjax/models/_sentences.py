"""Write a sentence-transformers model that ends in an eraser."""

import copy
import json
import textwrap
import warnings
from os import PathLike
from pathlib import Path
from typing import Any

import jax
import numpy as np
from scipy.linalg import block_diag

from tcrjax.editing import MLP, Chain, Noise, Transform
from tcrjax.erasers import Eraser
from tcrjax.erasers._torch import to_torch

Dense = tuple[np.ndarray, np.ndarray, bool]  # a matrix, a bias, and whether ReLU follows

SOURCE = '''"""The concept eraser that this model ends in. Its arrays are in the folder {folder}."""

import shutil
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
        for name, array in load_file(path).items():
            module.register_buffer(name, array)
        return module

    def save(self, output_path, *_, **__):
        save_file(self.state_dict(), Path(output_path, "model.safetensors"))
        shutil.copyfile(__file__, Path(output_path).parent / "eraser.py")

    def get_embedding_dimension(self):
        return {width}

    def forward(self, features, **_):
        features["sentence_embedding"] = self.erase(features["sentence_embedding"])
        return features

{erase}
'''


def save_encoder(eraser: Transform, model: Any, folder: Path) -> None:
    import torch
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense as Layer

    layers = _dense_layers(eraser)
    program = None if layers else to_torch(eraser)
    named = isinstance(model, str | PathLike)
    encoder = SentenceTransformer(str(model), device="cpu") if named else copy.deepcopy(model)
    if (width := encoder.get_embedding_dimension()) != eraser.widths[-1]:
        raise ValueError(
            f"The encoder gives {width} columns, but the eraser was fitted on {eraser.widths[-1]}. "
            "Name the encoder that made its features."
        )
    if encoder.truncate_dim is not None:
        raise ValueError(
            "The encoder has a `truncate_dim`, which would cut its rows after the eraser and not "
            "before. Fit the eraser on whole rows, and load the encoder without it."
        )
    if any(map(_is_noise, jax.tree.leaves(eraser, is_leaf=_is_noise))):
        warnings.warn(
            "The encoder rounds a text differently in each batch, which gives it new noise, and "
            "averaging such outputs removes the noise. Encode each text once, and keep the result.",
            stacklevel=3,
        )
    for matrix, bias, rectified in layers or ():
        weight, shift = (torch.tensor(own, dtype=torch.float32) for own in (matrix.T.copy(), bias))
        activation = torch.nn.ReLU() if rectified else torch.nn.Identity()  # the default is Tanh
        encoder.append(Layer(len(matrix), len(bias), True, activation, weight, shift))
    encoder.float().save(str(folder), create_model_card=False)
    if program is not None:
        _append_code(program, program(torch.zeros(1, width)).shape[-1], folder)


def _is_noise(stage: Any) -> bool:
    return isinstance(stage, Noise)


def _append_code(program: Any, width: int, folder: Path) -> None:
    from safetensors.torch import save_file

    modules = json.loads((listing := folder / "modules.json").read_text())
    index, own = len(modules), f"{len(modules)}_Eraser"
    modules.append({"idx": index, "name": str(index), "path": own, "type": "eraser.Eraser"})
    listing.write_text(json.dumps(modules, indent=2))
    (folder / own).mkdir()
    arrays = {name: array.contiguous() for name, array in program.state_dict().items()}
    save_file(arrays, folder / own / "model.safetensors")
    erase = textwrap.indent(program.code.strip().replace("forward", "erase", 1), "    ")
    (folder / "eraser.py").write_text(SOURCE.format(folder=own, width=width, erase=erase))


def _dense_layers(stage: Transform) -> list[Dense] | None:
    """The stage as that library's own layers, if it can be."""
    if isinstance(stage, Eraser | Chain):
        parts = [own for own in map(_dense_layers, stage.stages) if own]
        return (
            [layer for own in parts for layer in own] if len(parts) == len(stage.stages) else None
        )
    if (affine := stage.as_affine()) is not None:
        return [(np.asarray(affine.matrix), np.asarray(affine.bias), False)]
    if not isinstance(stage, MLP):
        return None
    layers = [(np.asarray(own.matrix), np.asarray(own.bias), True) for own in stage.layers]
    layers[-1] = (*layers[-1][:2], False)
    if not stage.residual:
        return layers
    # The input passes the ReLUs beside the hidden units, as its positive and negative parts.
    identity = np.eye(stage.widths[-1])
    both, (first, *middle, last) = np.hstack([identity, -identity]), layers
    zeros = np.zeros(both.shape[1])
    return [
        (np.hstack([first[0], both]), np.r_[first[1], zeros], True),
        *((block_diag(m, np.eye(len(zeros))), np.r_[b, zeros], True) for m, b, _ in middle),
        (np.vstack([last[0], both.T]), last[1], False),
    ]
