"""Write an eraser in a form that runs without tcrjax and JAX."""

import contextlib
import copy
import importlib.util
import io
import logging
import tempfile
import warnings
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from tcrjax.editing import MLP, Chain, Transform
from tcrjax.erasers import Eraser
from tcrjax.erasers._torch import to_torch

# What each needs to be written.
FORMATS = {
    "onnx": ("torch", "onnxscript"),
    "torch": ("torch",),
    "sentence-transformers": ("torch", "sentence_transformers"),
}
Dense = tuple[np.ndarray, np.ndarray, bool]  # a matrix, a bias, and whether ReLU follows


def export(eraser: Transform, path: str | PathLike[str], to: str, model: Any = None) -> None:
    """Write an eraser for another runtime. `path` appears only once it is whole.

    Args:
        eraser: any that needs no label, or another transform.
        path: the file, or for sentence-transformers a new folder.
        to: "onnx", for a graph from `features` to `edited`; "torch", for `torch.export.load`;
            both take float32 of shape (rows, width). Or "sentence-transformers".
        model: for the last, the encoder whose output the eraser was fitted on: its name, its
            folder or the loaded model. The eraser is appended to a copy.
    """
    if to not in FORMATS:
        raise ValueError(f"`to` must be one of {', '.join(FORMATS)}, but is {to!r}.")
    if not isinstance(eraser, Transform):
        raise ValueError(
            f"Only an eraser can be exported, and this is a {type(eraser).__name__}. A scrubber "
            "ships inside its model: use `scrubber.fold(model)`."
        )
    if (model is None) == (to == "sentence-transformers"):
        raise ValueError("Name the encoder as the model for sentence-transformers, and only then.")
    for name in FORMATS[to]:
        if not importlib.util.find_spec(name):
            raise ValueError(f"Exporting to {to} needs {name}. Install 'tcrjax[embed,export]'.")
    path = Path(path)
    if path.is_dir() and (model is None or any(path.iterdir())):
        raise ValueError(f"{path} is a folder that exists. Name a new file or folder to write.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
        staged = Path(folder, "export")
        if model is None:
            staged.write_bytes(_program(eraser, to))
        else:
            _ending_in(eraser, model).save(str(staged), create_model_card=False)
        staged.replace(path)


def _program(eraser: Transform, to: str) -> bytes:
    import torch

    rows = {0: torch.export.Dim("rows")}
    example = (torch.zeros(3, eraser.widths[-1]),)
    program = torch.export.export(to_torch(eraser).eval(), example, dynamic_shapes=(rows,))
    if to == "torch":
        torch.export.save(program, file := io.BytesIO())
        return file.getvalue()
    names: Any = {"input_names": ["features"], "output_names": ["edited"]}
    with _quietly():
        # Its optimiser takes constants that are close to 0 or 1 for exactly that.
        graph: Any = torch.onnx.export(program, verbose=False, optimize=False, **names)
    return graph.model_proto.SerializeToString()


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter reports on packages that it could also use."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            yield
    finally:
        logger.setLevel(level)


def _ending_in(eraser: Transform, model: Any) -> Any:
    import torch
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense as Layer

    layers = _dense_layers(eraser)
    named = isinstance(model, str | PathLike)
    encoder = SentenceTransformer(str(model), device="cpu") if named else copy.deepcopy(model)
    if (width := encoder.get_embedding_dimension()) != eraser.widths[-1]:
        raise ValueError(
            f"The encoder gives {width} columns, but the eraser was fitted on {eraser.widths[-1]}. "
            "Name the encoder that made its features."
        )
    for matrix, bias, rectified in layers:
        weight, shift = (torch.tensor(own, dtype=torch.float32) for own in (matrix.T.copy(), bias))
        activation = torch.nn.ReLU() if rectified else torch.nn.Identity()  # the default is Tanh
        encoder.append(Layer(len(matrix), len(bias), True, activation, weight, shift))
    return encoder.float()


def _dense_layers(stage: Transform) -> list[Dense]:
    if isinstance(stage, Eraser | Chain):
        return [layer for own in stage.stages for layer in _dense_layers(own)]
    if (affine := stage.as_affine()) is not None:
        return [(np.asarray(affine.matrix), np.asarray(affine.bias), False)]
    if not isinstance(stage, MLP):
        raise ValueError(
            f"sentence-transformers has no layer for this eraser's {type(stage).__name__}. "
            "Export it to onnx or torch, and apply that to the embeddings."
        )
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
