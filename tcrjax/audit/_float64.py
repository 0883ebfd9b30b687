"""Run a compiled routine in float64, whatever the caller's x64 setting.

An `enable_x64` block covers tracing only. A caller's `vmap` and `jit` batch and lower the routine
after the block has closed, and would truncate it, so both of those steps reopen the block.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jax.extend.core import Primitive
from jax.interpreters import mlir

from tcrjax.core import compiled, is_traced

T = TypeVar("T")

# A direction with less than this share of the variance is what float32 rounding leaves of none.
NEGLIGIBLE = 1e-13


def in_float64(function: Callable[..., T]) -> Callable[..., T]:
    """`compiled`, with floats widened on the way in and given the caller's types on the way out.

    The result must hold only arrays, and has no gradient.
    """

    @compiled
    def widened(args: tuple[Any, ...], caller_is_wide: bool) -> T:
        result = function(*_cast(args, jnp.floating, jnp.float64))
        result = _cast(result, jnp.signedinteger, jnp.int32)
        return result if caller_is_wide else _cast(result, jnp.floating, jnp.float32)

    @functools.wraps(function)
    def call(*args: Any) -> T:
        caller_is_wide = jax.dtypes.canonicalize_dtype(float) == jnp.float64
        arrays, rest = eqx.partition(args, eqx.is_array)
        with jax.enable_x64(True):
            if not is_traced(arrays):
                return widened(args, caller_is_wide)
            sealed = _seal(lambda own: widened(eqx.combine(own, rest), caller_is_wide))
            return sealed(jax.lax.stop_gradient(arrays))

    return call


def _cast(tree: T, kind: Any, dtype: Any) -> T:
    def cast(leaf: Any) -> Any:
        matches = eqx.is_array(leaf) and jnp.issubdtype(leaf.dtype, kind)
        return leaf.astype(dtype) if matches else leaf

    return jax.tree.map(cast, tree)


def _seal(function: Callable[[Any], T]) -> Callable[[Any], T]:
    """A function of a pytree of arrays, as one operation that transformations do not enter."""

    @custom_vmap
    def sealed(arrays: Any) -> T:
        leaves, structure = jax.tree.flatten(arrays)
        shapes, outline = jax.tree.flatten(jax.eval_shape(function, arrays))
        results = _sealed_call.bind(
            *leaves,
            run=lambda *own: jax.tree.leaves(function(jax.tree.unflatten(structure, own))),
            types=tuple(jax.core.ShapedArray(shape.shape, shape.dtype) for shape in shapes),
        )
        return jax.tree.unflatten(outline, results)

    @sealed.def_vmap
    def batch(size: int, batched: list[Any], arrays: Any) -> tuple[T, Any]:
        axes = jax.tree.map(lambda flag: 0 if flag else None, batched[0])
        with jax.enable_x64(True):
            result = _seal(jax.vmap(function, (axes,), axis_size=size))(arrays)
        return result, jax.tree.map(lambda _: True, result)

    return sealed


def _evaluate(*leaves: Any, run: Callable[..., list[Any]], types: Any) -> list[Any]:
    with jax.enable_x64(True):
        return run(*leaves)


def _lower(context: Any, *operands: Any, run: Callable[..., list[Any]], types: Any) -> Any:
    with jax.enable_x64(True):
        return mlir.lower_fun(run, multiple_results=True)(context, *operands)


_sealed_call = Primitive("in_float64")
_sealed_call.multiple_results = True
_sealed_call.def_impl(_evaluate)
_sealed_call.def_abstract_eval(lambda *_, run, types: types)
mlir.register_lowering(_sealed_call, _lower)
