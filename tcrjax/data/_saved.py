"""Save erasers and transforms as safetensors with a JSON header. See docs/files.md."""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

import tcrjax
from tcrjax.core import Private, write_files
from tcrjax.editing import (
    MLP,
    Affine,
    Cells,
    Chain,
    Noise,
    NoisyLinear,
    Projection,
    Rowwise,
    Scale,
    Shift,
    Transform,
)
from tcrjax.erasers import Eraser, Judgement, KernelStage, Offsets, Oracle, Recipe, holds_secret
from tcrjax.frames import Column, Encoding
from tcrjax.models import Scrubber, Steering
from tcrjax.transfer import Dictionary

FORMAT = 3
HEADER = "tcrjax"
ERASER_FILE, SCRUBBER_FILE = "eraser.safetensors", "scrubber.safetensors"
STEERING_FILE = "steering.safetensors"
OPTIONAL = "chance", "rest"  # arrays that a saved value may lack
DAMAGE = safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError, AttributeError

# The only classes that a file can ask for. These names and their fields are the file format.
KINDS: dict[str, type] = {
    "affine": Affine,
    "cells": Cells,
    "chain": Chain,
    "column": Column,
    "dictionary": Dictionary,
    "encoding": Encoding,
    "eraser": Eraser,
    "judgement": Judgement,
    "kernel_stage": KernelStage,
    "mlp": MLP,
    "noise": Noise,
    "noisy_linear": NoisyLinear,
    "offsets": Offsets,
    "oracle": Oracle,
    "projection": Projection,
    "recipe": Recipe,
    "scale": Scale,
    "scrubber": Scrubber,
    "shift": Shift,
    "steering": Steering,
}


def save(path: str | PathLike[str], value: Any, *, notes: Mapping[str, Any] | None = None) -> None:
    """Save an eraser, a transform or any pytree of arrays, replacing the file in one step.

    `notes` is any JSON that should be kept in the header. If the value adds noise, only the file's
    owner can read it, since it holds that noise's secret.

    >>> tcr.save(tmp_path / "eraser.safetensors", tcr.erasers.leace(features, concept))
    """
    if not isinstance(path, str | PathLike):
        raise ValueError("The path comes first, as in `tcr.save('eraser.safetensors', eraser)`.")
    write_files({Path(path): serialise(value, notes)})


def serialise(value: Any, notes: Mapping[str, Any] | None = None) -> bytes:
    tensors = {name: np.array(leaf, order="C") for name, leaf in _named_arrays(value).items()}
    if not tensors:
        raise ValueError(f"`value` holds no arrays to save: {value!r}.")
    header = {
        "format": FORMAT,
        "written_by": tcrjax.__version__,
        "method": value.method if isinstance(value, Eraser) else None,
        "settings": value.settings if isinstance(value, Eraser) else {},
        "notes": dict(notes or {}),
        "structure": _outline(value),
    }
    header = json.loads(json.dumps(header, default=lambda array: np.asarray(array).tolist()))
    header["checksum"] = _checksum(header, tensors)
    content = safetensors.numpy.save(tensors, {HEADER: json.dumps(header)})
    return Private(content) if holds_secret(value) else content


def _checksum(header: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> str:
    """Saved files hold this, so the method must never change."""
    digest = hashlib.sha256(json.dumps(header).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, tensor.dtype.name, tensor.shape]).encode())
        digest.update(tensor.tobytes())
    return digest.hexdigest()


def load(path: str | PathLike[str], like: Any = None) -> Any:
    """Load what `save` wrote. No code is loaded from the file.

    Args:
        path: the file, or a folder that `tcrjax erase` wrote.
        like: needed if the value holds a class of your own: a value of the same structure,
            whose arrays are replaced. For a trained module, the untrained one will do.

    >>> tcr.save(tmp_path / "eraser.safetensors", tcr.erasers.leace(features, concept))
    >>> tcr.load(tmp_path / "eraser.safetensors").method
    'leace'
    """
    with _opened(path) as (saved, header):
        tensors = {name: jnp.asarray(tensor) for name, tensor in saved.items()}
        if like is not None:
            return _fill(like, tensors, header["structure"], path)
        return _rebuild(header["structure"], "", tensors, path)


def load_eraser(path: Path) -> Transform:
    eraser = load(path)
    if not isinstance(eraser, Transform):
        raise ValueError(f"{path} holds no eraser. Use a file written by `tcrjax erase`.")
    return eraser


def read_notes(path: str | PathLike[str]) -> dict[str, Any]:
    """The `notes` that a file was saved with."""
    with _opened(path) as (_, header):
        return header["notes"]


@contextlib.contextmanager
def _opened(path: str | PathLike[str]) -> Iterator[tuple[dict[str, np.ndarray], dict[str, Any]]]:
    """A file's tensors and header, once its checksum holds."""
    others = (own for own in (SCRUBBER_FILE, STEERING_FILE) if Path(path, own).exists())
    name = next(others, ERASER_FILE)
    path = Path(path, name) if Path(path).is_dir() else Path(path)
    path.open("rb").close()  # names the path and the cause, which safetensors does not
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {})[HEADER])
            if header["format"] > FORMAT:
                raise ValueError(
                    f"{path} has format {header['format']}, and this tcrjax reads up to {FORMAT}. "
                    "Upgrade tcrjax."
                )
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
        # Format 1 has no checksum. One that is there is checked, whatever the number has become.
        checksum = header.pop("checksum", None)
        if (checksum or header["format"] != 1) and checksum != _checksum(header, tensors):
            raise ValueError(
                f"{path} is damaged: it has changed since it was saved, and fails its checksum. "
                "Restore it from a copy, or delete it and make it again."
            )
        yield tensors, header
    except DAMAGE as error:
        raise ValueError(
            f"{path} is cut short, damaged or not saved by tcrjax ({error}). "
            "Use a file written by `tcrjax erase` or `tcr.save`. In `tcrjax apply`, the eraser "
            "comes first."
        ) from error


def _named_arrays(value: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="/") or "value": leaf
        for path, leaf in jax.tree.leaves_with_path(value)
        if eqx.is_array(leaf)
    }


def _outline(node: Any) -> Any:
    """The structure of a value as JSON, with each array's shape in place of the array."""
    if eqx.is_array(node):
        return {"kind": "array", "shape": list(node.shape)}
    if node is None or isinstance(node, bool | int | float | str):
        return node
    if type(node) is tuple:
        return [_outline(item) for item in node]
    if type(node) is dict and all(isinstance(name, str) for name in node):
        return {"kind": "dict", "fields": {name: _outline(item) for name, item in node.items()}}
    if isinstance(node, Rowwise):
        return {"kind": "rowwise", "width": node.width}
    for kind, known in KINDS.items():
        if type(node) is known:
            names = [field.name for field in dataclasses.fields(known)]
            return {"kind": kind, "fields": {name: _outline(getattr(node, name)) for name in names}}
    return {"kind": "foreign"}


def _rebuild(outline: Any, name: str, tensors: dict[str, Any], path: Any) -> Any:
    def child(key: Any, inner: Any) -> Any:
        return _rebuild(inner, f"{name}/{key}" if name else str(key), tensors, path)

    if isinstance(outline, list):
        return tuple(child(*item) for item in enumerate(outline))
    if not isinstance(outline, dict):
        return outline
    kind = outline["kind"]
    if kind == "array":
        return jnp.reshape(tensors[name or "value"], outline["shape"])
    if kind in ("foreign", "rowwise"):
        raise ValueError(
            f"{path} holds a class that is not one of tcrjax's transforms, and no code is loaded "
            "from files. In Python, use `tcr.load(path, like=...)` with a value of the same "
            "structure."
        )
    if kind != "dict" and kind not in KINDS:
        raise ValueError(f"{path} holds a {kind!r}, which this tcrjax lacks. Upgrade tcrjax.")
    fields = {key: child(key, inner) for key, inner in outline["fields"].items()}
    if kind == "eraser":
        fields["settings"] = _migrated(fields["method"], fields["settings"])
    return fields if kind == "dict" else KINDS[kind](**fields)


def _migrated(method: str, settings: dict[str, Any]) -> dict[str, Any]:
    """LEOPARD once saved `keep` as `rank`. A later method's settings start with its name."""

    def current(name: str) -> str:
        *_, owner, option = method, *name.split(".")
        old = owner.split("+")[0] == "leopard" and option == "rank"
        return name.removesuffix("rank") + "keep" if old else name

    return {current(name): value for name, value in settings.items()}


def _fill(like: Any, tensors: dict[str, Any], outline: Any, path: Any) -> Any:
    if isinstance(outline, dict) and outline["kind"] == "rowwise" and not isinstance(like, Rowwise):
        like = Rowwise(like, outline["width"])
    lacking = [
        own
        for name, own in _named_arrays(like).items()
        if name not in tensors and name.split("/")[-1] in OPTIONAL
    ]
    like = jax.tree.map(lambda leaf: None if any(leaf is own for own in lacking) else leaf, like)
    wanted = {name: leaf.shape for name, leaf in _named_arrays(like).items()}
    for name in wanted.keys() - tensors.keys():  # see `_migrated`
        if name.endswith("keep") and (old := name.removesuffix("keep") + "rank") in tensors:
            tensors[name] = tensors.pop(old)
    found = {name: tensor.shape for name, tensor in tensors.items()}
    if wanted != found:
        name = min(name for name, _ in wanted.items() ^ found.items())
        raise ValueError(
            f"`like` does not match {path}: {name!r} is {wanted.get(name, 'absent')} in `like` and "
            f"{found.get(name, 'absent')} in the file. Build it as the saved value was built."
        )
    arrays, rest = eqx.partition(like, eqx.is_array)
    return eqx.combine(
        jax.tree.unflatten(jax.tree.structure(arrays), map(tensors.get, wanted)), rest
    )
