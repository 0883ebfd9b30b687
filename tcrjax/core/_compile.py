"""How the library traces and compiles: pinned precision, cheap branches and status codes."""

import enum
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap, sequential_vmap
from jaxtyping import Array, Bool, Int

P = ParamSpec("P")
T = TypeVar("T")


class Status(enum.IntEnum):
    """What a result's `status` field holds, since compiled code cannot raise.

    >>> scores = jax.jit(tcr.describe)(features * jnp.nan, concept == 1)
    >>> tcr.Status(int(scores.status)).name
    'NON_FINITE'
    """

    OK = 0
    NON_FINITE = 1
    NOT_CONVERGED = 2


def status_of(result: Any, converged: Bool[Array, ""] | bool = True) -> Int[Array, ""]:
    """The `Status` code of a pytree of results."""
    finite = jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(result)]).all()
    unless_broken = jnp.where(converged, Status.OK.value, Status.NOT_CONVERGED.value)
    return jnp.where(finite, unless_broken, Status.NON_FINITE.value).astype(jnp.int32)


def worst(codes: Any) -> Int[Array, ""]:
    """The gravest of several `Status` codes: `NON_FINITE`, and then `NOT_CONVERGED`."""
    codes, broken = jnp.asarray(codes, jnp.int32), Status.NON_FINITE.value
    return jnp.where((codes == broken).any(), broken, codes.max())


def precise(function: Callable[P, T]) -> Callable[P, T]:
    """Run every product in `function` at full precision; accelerators default to less.

    Derivative rules need this too, because JAX traces them after their caller has returned.
    """

    @functools.wraps(function)
    def pinned(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax.default_matmul_precision("highest"):
            return function(*args, **kwargs)

    return pinned


def compiled(function: Callable[P, T]) -> Callable[P, T]:
    """Compile at full precision. Arrays are traced; every other argument is static."""
    return cast(Callable[P, T], eqx.filter_jit(precise(function)))


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def replace_if(needed: Bool[Array, ""], compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` if needed, else `otherwise`.

    Under `vmap`, `lax.cond` runs both branches, while this skips one that no element needs.
    """

    def replace() -> T:
        return jax.tree.map(functools.partial(jnp.where, needed), compute(), otherwise)

    return jax.lax.cond(_anywhere(needed), replace, lambda: otherwise)


@custom_vmap
def _anywhere(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    return flag


_anywhere.def_vmap(lambda size, batched, flags: (_anywhere(flags.any()), False))


def in_turn(decompose: Callable[..., T]) -> Callable[..., T]:
    """For a function that calls LAPACK: under `vmap`, a CPU takes the elements one at a time.

    A batched call makes one of XLA's threads wait for the others, so as many such calls at once as
    there are cores never end. Use this wherever two may be independent of each other.
    """
    looped = sequential_vmap(lambda *arrays: decompose(*arrays))  # which would trace its defaults

    @jax.custom_jvp
    def call(*arrays: Array) -> T:
        return jax.lax.platform_dependent(*arrays, cpu=looped, default=decompose)

    call.defjvp(functools.partial(jax.jvp, decompose))  # the loop has no reverse-mode derivative
    return call
