"""A tiny language model, labelled texts for it, and an oracle for what an edit does."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import log_softmax

WORDS, WIDTH, LENGTH, BLOCKS = 20, 16, 12, 3
HIGH, LOW, ODD, EVEN = [16, 17], [18, 19], [12, 13], [14, 15]


def weights():
    """The embedding, each block's two matrices and bias, and the output layer."""
    random = np.random.default_rng(0)

    def draw(*shape):
        return random.normal(size=shape).astype(np.float32)

    inner = draw(BLOCKS, WIDTH, WIDTH) / 4, draw(BLOCKS, WIDTH, WIDTH) / 4, draw(BLOCKS, WIDTH) / 4
    return (table := draw(WORDS, WIDTH)), inner, table.T / 8


def mixing(length):
    """Each token reads the mean of those so far."""
    return np.float32(np.tri(length) / np.arange(1, length + 1)[:, None])


class Layer(eqx.Module):
    kernel: jax.Array
    bias: jax.Array | None = None


class Block(eqx.Module):
    up: Layer
    down: Layer

    def __call__(self, stream):
        read = jnp.tanh(mixing(len(stream)) @ stream @ self.up.kernel)
        return stream + read @ self.down.kernel + self.down.bias[None]


class Model(eqx.Module):
    table: jax.Array
    blocks: list[Block]
    head: jax.Array

    def __call__(self, ids):
        stream = self.table[ids]
        for block in self.blocks:
            stream = block(stream)
        return stream @ self.head


def texts(seed, agree=0.5):
    """Each text has words of its level and of its kind, which `agree` in that share of them."""
    random = np.random.default_rng(seed)
    ids, high = random.integers(1, 12, (64, LENGTH)), np.arange(64) % 2 == 0
    odd = high == (np.arange(64) < 64 * agree)
    for rows, first, second, places in [(high, HIGH, LOW, [2, 6, 9]), (odd, ODD, EVEN, [3, 5, 10])]:
        drawn = (random.choice(own, (64, 3)) for own in (first, second))
        ids[:, places] = np.where(rows[:, None], *drawn)
    return ids, {"level": np.where(high, "high", "low"), "kind": np.where(odd, "odd", "even")}


def ordinary(seed):
    return np.random.default_rng(seed).integers(1, WORDS, (64, LENGTH))


def tiny_language_model():
    """An Equinox model, one labelled batch, and one of ordinary text."""
    table, inner, head = jax.tree.map(jnp.asarray, weights())
    blocks = [Block(Layer(up), Layer(down, bias)) for up, down, bias in zip(*inner, strict=True)]
    ids, labels = texts(0)
    return Model(table, blocks, head), [(ids, labels["level"])], [ordinary(1)]


def divergence(before, after):
    before, after = (log_softmax(np.asarray(own, float), -1) for own in (before, after))
    return (np.exp(before) * (before - after)).sum(-1).mean()


def odds(logits, first=HIGH, second=LOW):
    """The log of how much more likely some words are than others."""
    shares = np.exp(log_softmax(np.asarray(logits, float), -1)).mean((0, 1))
    return np.log(shares[first].sum() / shares[second].sum())
