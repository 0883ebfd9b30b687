"""The blocks of the CIFAR ResNets and of ShuffleNetV2, as in Tian et al. (2020)."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ._layers import ConvNorm, Seen, conv_norm

Maps = Float[Array, "n h w c"]


def _numbered(prefix: str, number: int) -> tuple[str, str]:
    return f"{prefix}.conv{number}", f"{prefix}.bn{number}"


class ResidualBlock(eqx.Module):
    first: ConvNorm
    second: ConvNorm
    shortcut: ConvNorm | None

    def __init__(self, prefix: str, inputs: int, outputs: int, stride: int) -> None:
        self.first = conv_norm(_numbered(prefix, 1), inputs, outputs, 3, stride)
        self.second = conv_norm(_numbered(prefix, 2), outputs, outputs, 3)
        names = f"{prefix}.downsample.0", f"{prefix}.downsample.1"
        same_shape = stride == 1 and inputs == outputs
        self.shortcut = None if same_shape else conv_norm(names, inputs, outputs, 1, stride)

    def __call__(self, maps: Maps, seen: Seen) -> Maps:
        passed = maps if self.shortcut is None else self.shortcut(maps, seen)
        return jax.nn.relu(self.second(jax.nn.relu(self.first(maps, seen)), seen) + passed)


class ShuffleBlock(eqx.Module):
    """At stride 2 both branches see the whole input; at 1, half of it passes unchanged."""

    left: tuple[ConvNorm, ConvNorm] | None
    right: tuple[ConvNorm, ConvNorm, ConvNorm]

    def __init__(self, prefix: str, inputs: int, outputs: int, stride: int) -> None:
        half = outputs // 2
        if stride == 1:
            self.left, first, entering = None, 1, half
        else:
            self.left = (
                conv_norm(_numbered(prefix, 1), inputs, inputs, 3, stride, "depthwise"),
                conv_norm(_numbered(prefix, 2), inputs, half, 1),
            )
            first, entering = 3, inputs
        self.right = (
            conv_norm(_numbered(prefix, first), entering, half, 1),
            conv_norm(_numbered(prefix, first + 1), half, half, 3, stride, "depthwise"),
            conv_norm(_numbered(prefix, first + 2), half, half, 1),
        )

    def __call__(self, maps: Maps, seen: Seen) -> Maps:
        if self.left is None:
            left, right = jnp.split(maps, 2, axis=-1)
        else:
            left, right = jax.nn.relu(self.left[1](self.left[0](maps, seen), seen)), maps
        enter, mix, leave = self.right
        right = jax.nn.relu(leave(mix(jax.nn.relu(enter(right, seen)), seen), seen))
        return jnp.stack([left, right], axis=-1).reshape(*left.shape[:-1], -1)  # interleaved
