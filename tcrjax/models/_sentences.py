"""Write a sentence-transformers model that ends in an eraser."""

import json
import textwrap
from pathlib import Path
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from tcrjax.editing import MLP, Affine, Chain, Projection, Scale, Transform
from tcrjax.erasers import Eraser

Dense = tuple[np.ndarray, np.ndarray, bool]  # a matrix, a bias, and whether ReLU follows
PASSES = 1 - 2.0**-10, 1  # of a projection: the second removes the rounding of the first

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


def save_encoder(encoder: Any, eraser: Transform, program: Any, folder: Path) -> bool:
    """Append the eraser, of which `program` is the PyTorch module. Say whether it loads as code."""
    import torch
    from sentence_transformers.sentence_transformer.modules import Dense as Layer

    layers = _dense_layers(eraser)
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
        _append_code(program, program(torch.zeros(1, eraser.widths[-1])).shape[-1], folder)
    return own_code or layers is None


def _forget_remote_code(folder: Path) -> None:
    """Trusting our code would also run any that the model names, which is not what was judged."""
    for path in folder.rglob("*config.json"):
        settings = json.loads(path.read_bytes())
        if settings.pop("auto_map", None):
            path.write_text(json.dumps(settings, indent=2))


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
    """The stage as that library's own layers, if it can be.

    They take the steps of its `apply`. The rounding of one merged layer would follow the concept.
    """
    match stage:
        case Eraser() | Chain():
            parts = [own for own in map(_dense_layers, stage.stages) if own]
            whole = len(parts) == len(stage.stages)
            return [layer for own in parts for layer in own] if whole else None
        case Affine():
            return [(np.asarray(stage.matrix), np.asarray(stage.bias), False)]
        case Scale():
            factor = np.asarray(stage.factor)
            return [_centring(stage.origin), (np.diag(factor), 0 * factor, False)]
        case Projection():
            return _projection_layers(stage)
        case MLP():
            return _network_layers(stage)
    return None


def _centring(origin: Any) -> Dense:
    return np.eye(len(origin)), -np.asarray(origin), False


def _projection_layers(stage: Projection) -> list[Dense]:
    mean, removed = np.asarray(stage.mean), np.asarray(stage.read, float) @ np.asarray(stage.write)
    first, second = (np.eye(len(mean)) - share * removed for share in PASSES)
    last = second * np.asarray(stage.survives)[None]
    return [_centring(mean), (first, 0 * mean, False), (last, mean, False)]


def _network_layers(stage: MLP) -> list[Dense]:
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
