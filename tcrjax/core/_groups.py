"""Take a `vmap` batch in groups, so that the arrays of a long loop stay in a CPU's cache."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero

T = TypeVar("T")
Leaves = Sequence[Any]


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
