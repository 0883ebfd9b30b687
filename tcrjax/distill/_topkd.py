"""TopKD's RipsNet: a network that estimates the persistence image of a batch (Kim et al., 2024)."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from tcrjax.core import compiled, safe_sqrt
from tcrjax.editing import MLP, mlp
from tcrjax.numerics import squared_distances, training_step
from tcrjax.topology import unchecked_persistence

RESOLUTION = 20
CLOUDS_AT_ONCE = 64
PATIENCE = 50
OPTIMIZER = optax.adamax(5e-4)


class RipsNet(eqx.Module):
    """A network of each point, the mean over points, and a network of that mean."""

    each_point: MLP
    pooled: tuple[Float[Array, "inputs outputs"], ...]

    def __call__(self, cloud: Float[Array, "n d"]) -> Float[Array, "pixels"]:
        hidden = self.each_point.apply(cloud)
        hidden = jax.nn.relu(hidden).mean(axis=0)
        for matrix in self.pooled[:-1]:
            hidden = jax.nn.relu(hidden @ matrix)
        return jax.nn.sigmoid(hidden @ self.pooled[-1])


@compiled
def rips_net(width: int, key: PRNGKeyArray) -> RipsNet:
    first, second = jax.random.split(key)
    pooled = mlp(128, RESOLUTION**2, hidden=(50, 100, 200), key=second)
    return RipsNet(
        mlp(width, 128, hidden=(256, 128), key=first), tuple(one.matrix for one in pooled.layers)
    )


@compiled
def bar_lengths(clouds: Float[Array, "m n d"]) -> Float[Array, "m n-1"]:
    """The finite bars of each cloud's zero-dimensional Rips persistence, all born at 0."""

    def of(cloud: Array) -> Array:
        distances = safe_sqrt(squared_distances(cloud - cloud.mean(axis=0, keepdims=True)))
        return -unchecked_persistence(jnp.zeros(len(cloud)), -distances).tree.heights

    return jax.vmap(of)(clouds)


def persistence_profiles(bars: Float[np.ndarray, "m b"]) -> Float[np.ndarray, "m resolution"]:
    """One column of each persistence image, with the largest value 1. The others are the same."""
    first = bars.ravel()[:200]
    gaps = np.abs(first[:, None] - first[None])
    bandwidth = np.quantile(gaps[gaps > 1e-5], 0.2) if (gaps > 1e-5).any() else 1.0
    levels = np.linspace(bars.min(), bars.max(), RESOLUTION, dtype=bars.dtype)
    weights = np.tanh(bars)
    profiles = np.stack(
        [(weights * np.exp(-(((bars - y) / bandwidth) ** 2) / 2)).sum(axis=1) for y in levels], 1
    )
    return profiles / max(profiles.max(), np.finfo(bars.dtype).tiny)


def fit_rips_net(
    features: Float[np.ndarray, "n d"], points: int, clouds: int, epochs: int, seed: int
) -> RipsNet:
    """Train on random clouds of the teacher's rows, and keep the best on a held-out quarter."""
    random = np.random.default_rng(seed)
    batches = max(clouds // CLOUDS_AT_ONCE, 4)
    members = random.integers(len(features), size=(batches, CLOUDS_AT_ONCE, points))
    bars = np.concatenate([bar_lengths(features[batch]) for batch in members])
    profiles = persistence_profiles(bars).reshape(batches, CLOUDS_AT_ONCE, RESOLUTION)
    held_out, trained = np.split(np.arange(batches), [batches // 4])

    rows = jax.device_put((features, members, profiles))
    net = best = rips_net(features.shape[1], jax.random.key(seed))
    moments, least, waited = jax.jit(OPTIMIZER.init)(net), np.inf, 0
    for _ in range(epochs):
        net, moments, error = _epoch(net, moments, rows, random.permutation(trained), held_out)
        best, least, waited = (net, error, 0) if error < least else (best, least, waited + 1)
        if waited == PATIENCE:
            break
    return best


@jax.jit
def _epoch(
    net: RipsNet, moments: optax.OptState, rows: tuple, order: Int[Array, "steps"], held_out: Array
) -> tuple[RipsNet, optax.OptState, Float[Array, ""]]:
    """The network after one pass over the batches in `order`, and its held-out error."""
    features, members, profiles = rows

    def error(net: RipsNet, batch: Array) -> Array:
        images = jax.vmap(net)(features[members[batch]]).reshape(-1, RESOLUTION, RESOLUTION)
        return ((images - profiles[batch][..., None]) ** 2).mean()

    (net, moments, _), _ = jax.lax.scan(
        training_step(error, OPTIMIZER), (net, moments, None), order
    )
    return net, moments, jax.lax.map(lambda batch: error(net, batch), held_out).mean()
