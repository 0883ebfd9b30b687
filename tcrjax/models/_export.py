"""Write an eraser in a form that runs without tcrjax and JAX."""

import contextlib
import importlib.util
import io
import logging
import tempfile
import warnings
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any

from tcrjax.editing import Transform
from tcrjax.erasers import check_leakage, check_secret, holds_secret
from tcrjax.erasers._torch import to_torch

from ._sentences import save_encoder

# What each needs to be written.
FORMATS = {
    "onnx": ("torch", "onnxscript"),
    "torch": ("torch",),
    "sentence-transformers": ("torch", "sentence_transformers"),
}


def export(
    eraser: Transform,
    path: str | PathLike[str],
    to: str,
    model: Any = None,
    *,
    accept_leakage: bool = False,
    with_secret: bool = False,
) -> None:
    """Write an eraser for another runtime. `path` appears only once it is whole.

    Args:
        eraser: any that needs no label, or another transform.
        path: the file, or for sentence-transformers a new folder.
        to: "onnx", for a graph from `features` to `edited`; "torch", for `torch.export.load`;
            both take float32 of shape (rows, width). Or "sentence-transformers".
        model: for the last, the encoder whose output the eraser was fitted on: its name, its
            folder or the loaded model. The eraser is appended to a copy. Unless it is linear or a
            ReLU network, it is written as code, which `trust_remote_code=True` loads.
        accept_leakage: write it even if it records a `miss`.
        with_secret: write it even if it adds noise, which whoever reads the result can take off.
            Only the owner can then read what is written.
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
    check_leakage(eraser, accept_leakage)
    check_secret(eraser, with_secret)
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
            save_encoder(eraser, model, staged)
        if holds_secret(eraser):  # until here, the temporary folder has kept others out
            for own in (staged, *staged.rglob("*")):
                own.chmod(0o700 if own.is_dir() else 0o600)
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
