"""Image classifiers for distillation: three of Tian et al. (2020), and two that suit a CPU."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from tcrjax.core import as_array, check_count, compiled, require_key
from tcrjax.editing import Affine, linear

from ._layers import ConvNorm, Seen, conv_norm, initialise, update_running

# CIFAR-100's, on a scale of 0 to 255.
PIXEL_MEAN = 255 * np.array([0.5071, 0.4867, 0.4408], np.float32)
PIXEL_SPREAD = 255 * np.array([0.2675, 0.2565, 0.2761], np.float32)
IMAGES_AT_ONCE = 250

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


class Architecture(NamedTuple):
    """`widths` and `strides` cover the stem and then each stage."""

    block: type[ResidualBlock] | type[ShuffleBlock]
    depths: tuple[int, ...]
    widths: tuple[int, ...]
    strides: tuple[int, ...]
    stem_size: int = 3
    head_width: int | None = None


ARCHITECTURES = {
    "resnet8x4": Architecture(ResidualBlock, (1, 1, 1), (32, 64, 128, 256), (1, 1, 2, 2)),
    "resnet32x4": Architecture(ResidualBlock, (5, 5, 5), (32, 64, 128, 256), (1, 1, 2, 2)),
    "shufflenetv2": Architecture(
        ShuffleBlock, (4, 8, 4), (24, 116, 232, 464), (1, 2, 2, 2), stem_size=1, head_width=1024
    ),
    "small-teacher": Architecture(ResidualBlock, (1, 1, 1), (32, 32, 64, 128), (4, 1, 2, 1), 5),
    "small-student": Architecture(ResidualBlock, (1, 1, 1), (16, 16, 32, 64), (4, 1, 2, 1), 5),
}


class Activations(NamedTuple):
    """What a `Network` computes: logits, penultimate features, and the maps after each stage.

    >>> network = tcr.distill.network("small-student", key=jax.random.key(0))
    >>> jax.eval_shape(network, np.zeros((5, 32, 32, 3))).features.shape
    (5, 64)
    """

    logits: Float[Array, "n classes"]
    features: Float[Array, "n d"]
    maps: tuple[Float[Array, "n h w c"], ...]


class Network(eqx.Module):
    """A classifier of batches of RGB images, (n, height, width, 3) from 0 to 255.

    Calling it normalises by the running statistics, as for evaluation.

    >>> network = tcr.distill.network("small-student", key=jax.random.key(0))
    >>> activations, network = jax.eval_shape(network.train_pass, np.zeros((5, 32, 32, 3)))
    >>> activations.logits.shape
    (5, 100)
    """

    stem: ConvNorm
    stages: tuple[tuple[ResidualBlock | ShuffleBlock, ...], ...]
    head: ConvNorm | None
    classifier: Affine

    def __call__(self, images: Any) -> Activations:
        return self._forward(images, None)

    def train_pass(self, images: Any) -> tuple[Activations, "Network"]:
        """Normalise by the batch, and also return the network with new running statistics."""
        seen: dict[str, Any] = {}
        return self._forward(images, seen), update_running(self, seen)

    def _forward(self, images: Any, seen: Seen) -> Activations:
        images = jnp.asarray(as_array(images), self.stem.kernel.dtype)
        if images.ndim != 4 or images.shape[-1] != 3:
            raise ValueError(
                f"`images` must have shape (n, height, width, 3), but has {images.shape}. "
                "Put the channels last."
            )
        images = (images - PIXEL_MEAN[None, None, None]) / PIXEL_SPREAD[None, None, None]
        maps, outputs = jax.nn.relu(self.stem(images, seen)), []
        for stage in self.stages:
            for block in stage:
                maps = block(maps, seen)
            outputs.append(maps)
        if self.head is not None:
            maps = jax.nn.relu(self.head(maps, seen))
        features = maps.mean(axis=(1, 2))
        return Activations(self.classifier.apply(features), features, tuple(outputs))


def network(name: str, num_classes: int = 100, *, key: PRNGKeyArray) -> Network:
    """An untrained resnet8x4, resnet32x4, shufflenetv2, small-teacher or small-student.

    >>> tcr.distill.network("small-student", key=jax.random.key(0)).classifier.matrix.shape
    (64, 100)
    """
    if name not in ARCHITECTURES:
        raise ValueError(f"There is no network {name!r}. Use one of: {', '.join(ARCHITECTURES)}.")
    return _build(name, check_count(num_classes, "num_classes"), require_key(key, "network"))


@compiled
def _build(name: str, classes: int, key: PRNGKeyArray) -> Network:
    block, depths, widths, strides, stem_size, head_width = ARCHITECTURES[name]
    stem = conv_norm(("conv1", "bn1"), 3, widths[0], stem_size, strides[0])
    stages = tuple(
        (
            block(f"layer{s}.0", widths[s - 1], widths[s], strides[s]),
            *(block(f"layer{s}.{i}", widths[s], widths[s], 1) for i in range(1, depth)),
        )
        for s, depth in enumerate(depths, start=1)
    )
    head = conv_norm(("conv2", "bn2"), widths[-1], head_width, 1) if head_width else None
    kernel_key, classifier_key = jax.random.split(key)
    classifier = linear(head_width or widths[-1], classes, key=classifier_key)
    return initialise(
        Network(stem, stages, head, classifier), kernel_key, he=block is ResidualBlock
    )


def predict(network: Network, images: Any) -> tuple[np.ndarray, np.ndarray]:
    """The logits and features of any number of images, computed in batches of one shape.

    >>> network = tcr.distill.network("small-student", key=jax.random.key(0))
    >>> [part.shape for part in tcr.distill.predict(network, np.zeros((5, 8, 8, 3), np.uint8))]
    [(5, 100), (5, 64)]
    """
    images = as_array(images)
    if not images.ndim or not len(images):
        raise ValueError(f"`images` has shape {images.shape}. Pass at least one image.")
    batches = (
        images[np.minimum(np.arange(start, start + IMAGES_AT_ONCE), len(images) - 1)]
        for start in range(0, len(images), IMAGES_AT_ONCE)
    )
    logits, features = zip(*(forward(network, batch)[:2] for batch in batches), strict=True)
    return np.concatenate(logits)[: len(images)], np.concatenate(features)[: len(images)]


@jax.jit
def forward(network: Network, images: Any) -> Activations:
    return network(images)
