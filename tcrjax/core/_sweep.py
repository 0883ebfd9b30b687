"""Map a function over a batch too large for one `vmap`, on every device and process."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, PartitionSpec

from ._compile import is_traced
from ._inputs import check_count


def sweep(fn: Callable[..., Any], *batched_args: Any, chunk: int | None = None) -> Any:
    """`jax.vmap(fn)(*batched_args)`, compiled once, in chunks, over all devices.

    After `jax.distributed.initialize`, every process must make the same call. Each runs its share
    and receives the whole result.

    Args:
        fn: a function of one element of each argument, returning a pytree of arrays.
        batched_args: pytrees of arrays with the same leading length, which may be any.
        chunk: the most elements that a device holds at once. `None` runs all together, or
            as many as the device's memory turns out to hold.

    >>> def score(key):
    ...     return tcr.describe(features + jax.random.normal(key, features.shape), concept).scores
    >>> tcr.sweep(score, jax.random.split(jax.random.key(0), 5), chunk=2).shape
    (5, 1)
    """
    batched_args = jax.tree.map(
        lambda leaf: np.asarray(leaf) if isinstance(leaf, range) else leaf, batched_args
    )
    shapes = [np.shape(leaf)[:1] for leaf in jax.tree.leaves(batched_args)]
    if len(set(shapes)) != 1 or shapes[0] in ((), (0,)):
        raise ValueError(
            f"`batched_args` must be arrays with one non-zero leading length, but have {shapes}. "
            "Close over the arguments that do not vary, and stack lists into arrays."
        )
    (total,) = shapes[0]
    most = total if chunk is None else check_count(chunk, "chunk")
    if is_traced(batched_args):
        return jax.lax.map(lambda args: fn(*args), batched_args, batch_size=most)

    share = -(-total // jax.process_count())
    first = share * jax.process_index()
    devices = tuple(jax.local_devices()[:share])
    most = min(most, -(-share // len(devices)))

    def run_chunk(start: int, size: int) -> Any:
        # The last chunk repeats its final element, so that every chunk has one shape.
        rows = np.minimum(np.arange(start, start + size), total - 1)
        args = jax.tree.map(lambda leaf: leaf[rows], batched_args)
        return jax.block_until_ready(_run(fn, devices, args))

    while True:
        size = len(devices) * most
        try:
            results = [run_chunk(start, size) for start in range(first, first + share, size)]
            break
        except jax.errors.JaxRuntimeError as error:
            if chunk is not None or most == 1 or "RESOURCE_EXHAUSTED" not in str(error):
                raise
            most = -(-most // 4)  # each size compiles again, so the steps are long
    own = jax.tree.map(lambda *parts: jnp.concatenate(parts)[:share], *results)
    if jax.process_count() == 1:
        return own
    return jax.tree.map(lambda leaf: _gather(leaf)[:total], own)


def _gather(leaf: jax.Array) -> jax.Array:
    """The shares of all processes, in their order."""
    if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        data = _gather(jax.random.key_data(leaf))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
    return jnp.asarray(multihost_utils.process_allgather(np.asarray(leaf), tiled=True))


@eqx.filter_jit
def _run(fn: Callable[..., Any], devices: tuple[Any, ...], args: tuple[Any, ...]) -> Any:
    mapped = jax.vmap(fn)
    if len(devices) > 1:
        spec = PartitionSpec("sweep")
        mesh = Mesh(np.array(devices), ("sweep",))
        # `check_vma` would reject every loop whose carry starts from a constant.
        mapped = jax.shard_map(mapped, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    return mapped(*args)
