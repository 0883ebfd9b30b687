"""Run a formula in NumPy when its arrays are concrete and on the CPU, so that nothing compiles.

Such a formula is written once, with `xp` in place of `jnp`. The few operations that the two
libraries spell differently are here, so that a formula need not ask which of them runs it.
"""

import contextvars
import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

P = ParamSpec("P")
T = TypeVar("T")

MOST_KEPT = 2**24  # entries; for more, an accelerator is worth a program of their own

_ON_HOST = contextvars.ContextVar("on_host", default=False)


def on_host() -> bool:
    """Whether `xp` is NumPy just now."""
    return _ON_HOST.get()


class _Namespace:
    def __getattribute__(self, name: str) -> Any:
        return getattr(np if _ON_HOST.get() else jnp, name)


if TYPE_CHECKING:
    xp = jnp
else:
    xp = _Namespace()


class using_numpy:
    """A block in which `xp` is NumPy, or is not. A generator would slow the edit of one row."""

    def __init__(self, wanted: bool = True) -> None:
        self.wanted = wanted
        self.silence = np.errstate(all="ignore")  # NaN is passed on, as in compiled code

    def __enter__(self) -> None:
        self.token = _ON_HOST.set(self.wanted)
        self.silence.__enter__()

    def __exit__(self, *failure: Any) -> None:
        self.silence.__exit__(*failure)
        _ON_HOST.reset(self.token)


def fits_host(*trees: Any) -> bool:
    """Whether the arrays are concrete, and JAX would compute with them on one CPU device."""
    arrays = [leaf for leaf in jax.tree.leaves(trees) if isinstance(leaf, jax.Array)]
    if any(isinstance(array, jax.core.Tracer) for array in arrays):
        return False
    if jax.default_backend() == "cpu" and jax.device_count() == 1:
        return True
    default = jax.config.jax_default_device or jax.default_backend()  # type: ignore[attr-defined]
    places = {device for array in arrays for device in array.devices()}
    platforms = {getattr(place, "platform", place) for place in (default, *places)}
    return platforms == {"cpu"} and len(places) <= 1


def stays_on_host(rows: Any) -> bool:
    """Whether NumPy may pad or edit these rows: even beside an accelerator, if they are its own."""
    leaves = jax.tree.leaves(rows)
    own = all(isinstance(leaf, np.ndarray) for leaf in leaves)
    return (own and sum(leaf.size for leaf in leaves) <= MOST_KEPT) or fits_host(rows)


def to_numpy(tree: T) -> T:
    """Views of the arrays, if they are on the CPU."""
    return jax.tree.map(lambda x: np.asarray(x) if isinstance(x, jax.Array) else x, tree)


def to_jax(tree: T) -> T:
    leaves, structure = jax.tree.flatten(tree)
    held = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, np.ndarray | np.generic)}
    moved = jax.device_put(held)  # one call for all is quicker
    return jax.tree.unflatten(structure, [moved.get(i, leaf) for i, leaf in enumerate(leaves)])


def hosted(function: Callable[P, T]) -> Callable[P, T]:
    """`function` in NumPy, on any concrete arrays. It returns NumPy's."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        args, kwargs = to_numpy((args, kwargs))
        with using_numpy():
            return function(*args, **kwargs)

    return call


def by_backend(
    *arrays: Any,
    numpy: Callable[..., T],
    default: Callable[..., T],
    cpu: Callable[..., T] | None = None,
) -> T:
    """One result from `arrays`, by NumPy or else by JAX, which may have a faster way on a CPU."""
    if on_host():
        return numpy(*arrays)
    if cpu is None:
        return default(*arrays)
    return jax.lax.platform_dependent(*arrays, cpu=cpu, default=default)


def widest_float() -> np.dtype:
    """Float64, unless JAX computes and has it turned off."""
    return np.dtype(float if on_host() else jax.dtypes.canonicalize_dtype(float))


def stop_gradient(tree: T) -> T:
    return tree if on_host() else jax.lax.stop_gradient(tree)


def map_rows(function: Callable[..., Any], *arrays: Any) -> Any:
    """`jax.vmap` for a function that returns one array."""
    if on_host():
        return np.stack([function(*row) for row in zip(*arrays, strict=True)])
    return jax.vmap(function)(*map(jnp.asarray, arrays))


def relu(rows: Any) -> Any:
    return np.maximum(rows, 0) if on_host() else jax.nn.relu(rows)


def masked(rows: Any, used: Any) -> Any:
    """The rows, with zeros in those that are not used. NumPy copies them only if it must."""
    return rows if on_host() and used.all() else xp.where(used[:, None], rows, 0)


def needed(mask: Any) -> Any:
    """An index by which NumPy skips entries that count for nothing. Compiled code keeps all."""
    return mask if on_host() and not mask.all() else slice(None)


def iterate(step: Callable[[T, Any], tuple[T, Any]], state: Any, count: int) -> tuple[T, Any]:
    """`jax.lax.scan` over the steps' numbers."""
    if not on_host():
        return jax.lax.scan(step, state, jnp.arange(count))
    outputs = []
    for index in range(count):
        state, output = step(state, index)
        outputs.append(output)
    return state, jax.tree.map(lambda *leaves: np.array(leaves), *outputs)


def repeat_while(going: Callable[[T], Any], step: Callable[[T], T], state: Any) -> T:
    """`jax.lax.while_loop`."""
    if not on_host():
        return jax.lax.while_loop(going, step, state)
    while going(state):
        state = step(state)
    return state


def run_of(rows: Any, start: Any, size: int) -> Any:
    """`rows[start : start + size]`, where `start` may be traced."""
    if on_host():
        return rows[start : start + size]
    return jax.lax.dynamic_slice_in_dim(rows, start, size)


def sum_over(terms: Callable[[Any], list[Any]], count: int) -> list[Any]:
    """The sums of `terms(index)` over `range(count)`, in place."""

    def add(index: Any, sums: list[Any]) -> list[Any]:
        return list(map(operator.iadd, sums, terms(index)))

    if on_host():
        return functools.reduce(lambda sums, index: add(index, sums), range(1, count), terms(0))
    return jax.lax.fori_loop(0, count, add, list(map(jnp.zeros_like, jax.eval_shape(terms, 0))))


def epsilon(dtype: Any) -> float:
    """The rounding in the values behind an array of this type.

    Unless JAX has float64 on, the host's float64 holds sums of values that came as float32.
    """
    return float(jnp.finfo(jax.dtypes.canonicalize_dtype(dtype)).eps)
