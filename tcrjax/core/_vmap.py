"""Rules for `vmap`, where its own would waste work, deadlock or outgrow a CPU's cache."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap, sequential_vmap
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool

from ._host import on_host

T = TypeVar("T")
Leaves = Sequence[Any]


def replace_if(needed: Bool[Array, ""], compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` if needed, else `otherwise`.

    Under `vmap`, `lax.cond` runs both branches, while this skips one that no element needs.
    """
    if on_host():
        return compute() if needed else otherwise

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
    return lambda *arrays: (decompose if on_host() else call)(*arrays)


def in_groups(work: Callable[[], T], most: int) -> T:
    """`work()`. Under `vmap`, a lone CPU finishes `most` elements before it starts on the next."""
    if jax.default_backend() != "cpu" or jax.device_count() > 1:
        return work()
    # Tracing reveals all that `work` closes over, such as a rate inside the user's optimiser.
    traced, shapes = jax.make_jaxpr(work, return_shape=True)()

    def run(inputs: Leaves) -> Leaves:
        return jax.core.eval_jaxpr(traced.jaxpr, inputs)

    # A sum over a named `vmap` axis counts as an effect, and needs the whole batch.
    outputs = (run if traced.effects else _grouped(run, most))(list(traced.consts))
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def _grouped(run: Callable[[Leaves], Leaves], most: int) -> Callable[[Leaves], Leaves]:
    def map_groups(count: int, batched: list[Leaves], inputs: Leaves) -> tuple[Leaves, Leaves]:
        # A remainder would compile the work a second time.
        size = max(size for size in range(1, max(most, 1) + 1) if count % size == 0)
        varied, fixed = eqx.partition(inputs, batched[0])
        outputs = jax.lax.map(
            lambda own: run(eqx.combine(own, fixed)), varied, batch_size=size if size > 1 else None
        )
        return outputs, [True] * len(outputs)

    def differentiate(primals: tuple[Leaves], tangents: tuple[Leaves]) -> tuple[Leaves, Leaves]:
        moving = [not isinstance(tangent, SymbolicZero) for tangent in tangents[0]]
        varied, fixed = eqx.partition(primals[0], moving)
        changes = eqx.filter(tangents[0], moving)
        return jax.jvp(lambda own: run(eqx.combine(own, fixed)), (varied,), (changes,))

    mapped = custom_vmap(run)
    mapped.def_vmap(map_groups)
    call = jax.custom_jvp(lambda inputs: mapped(inputs))
    call.defjvp(differentiate, symbolic_zeros=True)  # `custom_vmap` has no reverse mode
    return call
