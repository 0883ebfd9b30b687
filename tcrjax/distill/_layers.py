"""Layers that act on whole batches of (n, height, width, channels), as PyTorch computes them."""

import dataclasses
import math
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

T = TypeVar("T")

EPSILON = 1e-5
MOMENTUM = 0.1


class Running(NamedTuple):
    """What batch normalisation remembers. It is not trained by gradient."""

    mean: Float[Array, "c"]
    variance: Float[Array, "c"]


# In training, each layer normalises by its batch and notes what it saw here, under its name.
Seen = dict[str, Running] | None


class ConvNorm(eqx.Module):
    """A convolution without bias, then batch normalisation. `names` are PyTorch's for the two."""

    kernel: Float[Array, "size size inputs outputs"]
    scale: Float[Array, "outputs"]
    offset: Float[Array, "outputs"]
    running: Running
    names: tuple[str, str] = eqx.field(static=True)
    stride: int = eqx.field(static=True)
    kind: str = eqx.field(static=True)

    def __call__(self, maps: Float[Array, "n h w c"], seen: Seen) -> Array:
        maps = self._convolve(maps)
        mean, variance = self.running
        if seen is not None:
            mean, variance = maps.mean(axis=(0, 1, 2)), maps.var(axis=(0, 1, 2))
            count = math.prod(maps.shape[:-1])
            seen[self.names[1]] = Running(mean, variance * count / (count - 1))
        factor, each = self.scale * jax.lax.rsqrt(variance + EPSILON), (None, None, None)
        return (maps - mean[each]) * factor[each] + self.offset[each]

    def _convolve(self, maps: Float[Array, "n h w c"]) -> Array:
        size, stride = len(self.kernel), self.stride
        if size == 1:
            return maps[:, ::stride, ::stride] @ self.kernel[0, 0]
        padding = [(size // 2, size // 2)] * 2  # "SAME" would pad one side more at stride 2
        if self.kind == "depthwise":
            # A grouped convolution is far slower on a CPU than these shifted products.
            padded, (_, height, width, _) = jnp.pad(maps, [(0, 0), *padding, (0, 0)]), maps.shape
            parts = [
                padded[:, i : i + height : stride, j : j + width : stride] * self.kernel[i, j]
                for i in range(size)
                for j in range(size)
            ]
            return sum(parts[1:], parts[0])
        steps, spread = (1, stride) if self.kind == "transposed" else (stride, 1)
        return jax.lax.conv_general_dilated(
            maps,
            self.kernel,
            (steps, steps),
            padding,
            lhs_dilation=(spread, spread),
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        )


def conv_norm(
    names: tuple[str, str],
    inputs: int,
    outputs: int,
    size: int,
    stride: int = 1,
    kind: str = "dense",
) -> ConvNorm:
    """A layer whose kernel `initialise` has yet to draw. `kind` may be depthwise or transposed."""
    kernel = jnp.zeros((size, size, 1 if kind == "depthwise" else inputs, outputs))
    ones, zeros = jnp.ones(outputs), jnp.zeros(outputs)
    return ConvNorm(kernel, ones, zeros, Running(zeros, ones), names, stride, kind)


def layers_of(tree: Any) -> list[ConvNorm]:
    return [node for node in jax.tree.leaves(tree, is_leaf=_is_layer) if _is_layer(node)]


def map_layers(change: Any, tree: T) -> T:
    return jax.tree.map(lambda n: change(n) if _is_layer(n) else n, tree, is_leaf=_is_layer)


def _is_layer(node: Any) -> bool:
    return isinstance(node, ConvNorm)


def initialise(tree: T, key: PRNGKeyArray, *, he: bool) -> T:
    """Draw every kernel: normal with variance 2 / fan-out if `he`, else as PyTorch does."""
    shape = (sum(layer.kernel.size for layer in layers_of(tree)),)
    # One draw for all layers compiles much sooner than one for each.
    noise = jax.random.normal(key, shape) if he else jax.random.uniform(key, shape, minval=-1)
    start = 0

    def draw(layer: ConvNorm) -> ConvNorm:
        nonlocal start
        size, _, inputs, outputs = layer.kernel.shape
        fan = outputs / 2 if he else outputs if layer.kind == "transposed" else inputs
        own = noise[start : start + layer.kernel.size].reshape(layer.kernel.shape)
        start += own.size
        return dataclasses.replace(layer, kernel=own / (size * math.sqrt(fan)))

    return map_layers(draw, tree)


def update_running(tree: T, seen: dict[str, Running]) -> T:
    """Move every layer's running statistics towards those of the batch that it saw."""

    def move(layer: ConvNorm) -> ConvNorm:
        pairs = zip(layer.running, seen[layer.names[1]], strict=True)
        running = Running(*(old + MOMENTUM * (new - old) for old, new in pairs))
        return dataclasses.replace(layer, running=running)

    return map_layers(move, tree)


def split_trained(tree: T) -> tuple[T, T]:
    """The parameters and the running statistics, which `eqx.combine` joins again."""

    def is_running(node: Any) -> bool:
        return isinstance(node, Running)

    return eqx.partition(tree, jax.tree.map(lambda n: not is_running(n), tree, is_leaf=is_running))
