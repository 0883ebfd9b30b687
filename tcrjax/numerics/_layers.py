"""Dense layers as plain arrays, for the networks that edit and those that attack."""

import itertools
from collections.abc import Sequence

import jax
from jaxtyping import Array, Float, PRNGKeyArray

from tcrjax.core import relu

Layer = tuple[Float[Array, "d e"], Float[Array, "e"]]  # a matrix and a bias


def random_layer(width: int, out: int, key: PRNGKeyArray) -> Layer:
    """PyTorch's initialisation, which the published settings assume."""
    both = jax.random.uniform(key, (width + 1, out), minval=-(width**-0.5), maxval=width**-0.5)
    return both[:-1], both[-1]


def random_layers(widths: Sequence[int], key: PRNGKeyArray) -> list[Layer]:
    keys = jax.random.split(key, len(widths) - 1)
    return [
        random_layer(*pair, own) for pair, own in zip(itertools.pairwise(widths), keys, strict=True)
    ]


def relu_network(layers: Sequence[Layer], rows: Float[Array, "n d"]) -> Float[Array, "n e"]:
    for index, (matrix, bias) in enumerate(layers):
        rows = (relu(rows) if index else rows) @ matrix + bias[None]
    return rows
