"""What is done to a JAX module's output, and how that is put into an Equinox model."""

import functools
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, Float

from tcrjax.editing import Transform

from ._capture import mark

NORMS = "LayerNorm", "RMSNorm"


class Offset(eqx.Module):
    """Adds a vector. Unless it is being `trained`, no gradient reaches it inside a model."""

    vector: Float[Array, "d"]
    trained: bool = eqx.field(static=True, default=False)

    @property
    def widths(self) -> tuple[int, ...]:
        return self.vector.shape

    def __call__(self, values: Float[Array, "... d"]) -> Float[Array, "... d"]:
        if values.shape[-1:] != self.widths:
            raise ValueError(
                f"A site has width {values.shape[-1]}, but its vector has {len(self.vector)}. Use "
                "the model that the edit was fitted on."
            )
        vector = self.vector.reshape((1,) * (values.ndim - 1) + self.widths)
        return (values.astype(vector.dtype) + vector).astype(values.dtype)


class Tap(eqx.Module):
    """An edit of a module's output, and then perhaps a mark.

    In a scan over layers the edits are stacked like the layers' own arrays, and sliced with them.
    """

    stage: Transform | Offset | None
    path: str = eqx.field(static=True)
    marked: bool = eqx.field(static=True)

    def __call__(self, output: Any) -> Any:
        if type(output) in (tuple, list) and output:
            return type(output)([self(output[0]), *output[1:]])
        if not eqx.is_inexact_array(output):
            raise ValueError(f"The site {self.path!r} gives no array of floats. Name another.")
        if self.stage is not None:
            if len(self.stage.widths) > 1:
                raise ValueError(
                    f"The site {self.path!r} has an edit for each layer of a scan, which did not "
                    "slice them. Scan over all of the block's arrays, along their first axis."
                )
            trained = getattr(self.stage, "trained", False)
            output = (self.stage if trained else jax.lax.stop_gradient(self.stage))(output)
        return mark(self.path, output) if self.marked else output


def follow(model: Any, path: str) -> Any:
    """The module at a path of attributes, indices and keys."""

    def step(node: Any, part: str) -> Any:
        if isinstance(node, Mapping):
            return node[part]
        return node[int(part)] if part.isdigit() else getattr(node, part)

    try:
        return functools.reduce(step, path.split("."), model)
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError(
            f"The model has no module {path!r}. Write its attributes and indices with dots, as in "
            "'blocks.0.norm'."
        ) from error


class Forwarding:
    """For a module that wraps an `inner` one, and has its attributes."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("inner", "tap"):
            raise AttributeError(name)
        return getattr(self.inner, name)


class _Tapped(Forwarding, eqx.Module):
    inner: Any
    tap: Tap

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.tap(self.inner(*args, **kwargs))


def is_norm(module: Any) -> bool:
    """Also if it has been wrapped."""
    return type(module).__name__.endswith(NORMS) or (
        hasattr(module, "tap") and is_norm(getattr(module, "inner", None))
    )


class EquinoxModels:
    """How to find and wrap the modules of one kind of model. Flax's two kinds have the same."""

    @staticmethod
    def as_pytree(model: Any) -> Any:
        return model

    @staticmethod
    def evaluating(model: Any) -> Any:
        return eqx.nn.inference_mode(model)

    @staticmethod
    def norms(model: Any, run: Any) -> list[str]:
        leaves = jax.tree.leaves_with_path(model, is_leaf=is_norm)
        name = functools.partial(jax.tree_util.keystr, simple=True, separator=".")
        return [name(path) for path, leaf in leaves if is_norm(leaf)]

    @staticmethod
    def tapped(model: Any, taps: Mapping[str, Tap]) -> Any:
        for path in sorted(taps, key=len, reverse=True):  # inner modules first
            wrapped = _Tapped(follow(model, path), taps[path])
            model = eqx.tree_at(functools.partial(follow, path=path), model, wrapped)
        return model
