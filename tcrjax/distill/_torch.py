"""Fill a network from a PyTorch checkpoint, without running code from the file."""

import dataclasses
import pickle
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tcrjax.core import as_array
from tcrjax.editing import Affine

from ._layers import ConvNorm, Running, map_layers
from ._networks import Network


class OtherNetworkError(ValueError):
    """Weights that do not fit. A caller may reword the mend, and keep the cause in `args[0]`."""

    def __str__(self) -> str:
        return f"{self.args[0]} Give `like` the network that it was saved from."


def load_torch(source: str | PathLike[str] | Mapping[str, Any], like: Network) -> Network:
    """The network `like` with the weights of a checkpoint in RepDistiller's layout.

    `source` is a file, which needs PyTorch to read, or a state dict of tensors or arrays. In
    either, the state dict may be under "model".

    >>> like = tcr.distill.network("small-student", key=jax.random.key(0))
    >>> try:
    ...     tcr.distill.load_torch({"model": {}}, like)
    ... except ValueError as error:
    ...     print(error)
    The state dict has no 'conv1.weight'. Give `like` the network that it was saved from.
    """
    origin = "The state dict" if isinstance(source, Mapping) else str(source)
    saved = source if isinstance(source, Mapping) else _read(Path(source))
    unused = {n: t for n, t in saved.get("model", saved).items() if "num_batches" not in str(n)}

    def take(name: str, own: Array, axes: tuple[int, ...] = (0,)) -> Array:
        if name not in unused:
            raise OtherNetworkError(f"{origin} has no {name!r}.")
        array = np.asarray(as_array(unused.pop(name)))
        wanted = tuple(own.shape[axis] for axis in np.argsort(axes))
        if array.shape != wanted:
            raise OtherNetworkError(f"{origin} has {name!r} of shape {array.shape}, not {wanted}.")
        return jnp.asarray(array.transpose(axes), own.dtype)

    def fill(layer: ConvNorm) -> ConvNorm:
        conv, norm = layer.names
        kernel = take(f"{conv}.weight", layer.kernel, (2, 3, 1, 0))
        parts = "weight", "bias", "running_mean", "running_var"
        scale, offset, *running = (take(f"{norm}.{part}", layer.scale) for part in parts)
        return dataclasses.replace(
            layer, kernel=kernel, scale=scale, offset=offset, running=Running(*running)
        )

    filled, last = map_layers(fill, like), "fc" if like.head is None else "linear"
    classifier = Affine(
        take(f"{last}.weight", like.classifier.matrix, (1, 0)),
        take(f"{last}.bias", like.classifier.bias),
    )
    if unused:
        raise OtherNetworkError(f"{origin} has {next(iter(unused))!r}, which the network lacks.")
    return dataclasses.replace(filled, classifier=classifier)


def _read(path: Path) -> Mapping[str, Any]:
    with path.open("rb") as file:
        try:
            import torch

            with torch.serialization.safe_globals(_numpy_scalars()):
                saved = torch.load(file, map_location="cpu", weights_only=True)
        except ImportError as error:
            raise ValueError(f"Reading {path} needs PyTorch. Run `pip install torch`.") from error
        except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, OSError) as error:
            raise ValueError(
                f"{path} is damaged, or holds more than tensors, and pickled objects are never "
                "loaded. Save it with `torch.save({'model': model.state_dict()}, path)`."
            ) from error
    if not isinstance(saved, Mapping) or not isinstance(saved.get("model", saved), Mapping):
        raise ValueError(f"{path} holds no state dict. Save `model.state_dict()` in it.")
    return saved


def _numpy_scalars() -> list[Any]:
    """What rebuilds a NumPy number, such as the learning rate that RepDistiller saves."""
    rebuild = np.float64().__reduce__()[0]
    types = [type(np.dtype(code)) for code in "?" + np.typecodes["AllInteger"] + "efd"]
    return [rebuild, (rebuild, "numpy.core.multiarray.scalar"), np.dtype, *types]  # and NumPy 1's
