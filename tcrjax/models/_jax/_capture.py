"""Read marked values out of a JAX function, from inside `vmap`, `scan`, `jit` and `checkpoint`.

A Python list would only catch tracers there. So the function is traced with its marks, and the
trace is run again with the marked values as further outputs.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_batching import custom_vmap
from jax.extend.core import jaxprs_in_params
from jaxtyping import Array

from tcrjax.translation import as_traced, called, replay

PREFIX = "tcrjax:"
Found = list[tuple[str, Array]]


def mark(site: str, values: Array) -> Array:
    """The same values. Each `vmap` around them adds a leading axis to what is captured."""
    marked: Any = custom_vmap(functools.partial(checkpoint_name, name=PREFIX + site))
    marked.def_vmap(lambda _, __, stack: (mark(site, stack), True))
    return marked(values)


def capture(function: Callable[[], Any]) -> Found:
    """The marked values in running order. Step i of a scan of n adds "[i/n]" to their names."""
    return _run(jax.make_jaxpr(lambda: jax.tree.leaves(function())[:0])(), [])[1]


def site_of(step: Any) -> str | None:
    name = step.params["name"] if step.primitive.name == "name" else ""
    return name.removeprefix(PREFIX) if name.startswith(PREFIX) else None


def _holds_mark(step: Any) -> bool:
    inner = (own for jaxpr in jaxprs_in_params(step.params) for own in jaxpr.eqns)
    return site_of(step) is not None or any(map(_holds_mark, inner))


def _run(program: Any, arguments: list[Any]) -> tuple[list[Any], Found]:
    found: Found = []

    def run_step(step: Any, inputs: list[Any]) -> list[Any]:
        results, more = _step(step, inputs)
        found.extend(more)
        return results

    return replay(program, arguments, run_step), found


def _step(step: Any, inputs: list[Any]) -> tuple[list[Any], Found]:
    if (name := site_of(step)) is not None:
        return inputs, [(name, inputs[0])]
    if not _holds_mark(step):
        return as_traced(step, inputs), []
    if step.primitive.name == "scan":
        return _scan(step, inputs)
    if (inner := called(step)) is not None:
        return _run(inner, inputs)
    raise ValueError(
        f"A site lies inside JAX's `{step.primitive.name}`, so it need not run exactly once. Name "
        "a module outside it."
    )


def _scan(step: Any, inputs: list[Any]) -> tuple[list[Any], Found]:
    jaxpr, length, reverse = (step.params[name] for name in ("jaxpr", "length", "reverse"))
    inner = getattr(jaxpr, "jaxpr", jaxpr)

    def unstacked(outside: Any, inside: Any) -> int:
        return sum(a.aval.shape == b.aval.shape for a, b in zip(outside, inside, strict=True))

    # Shapes tell constants and the carry from what is scanned, in every version of JAX.
    num_carry = unstacked(step.outvars, inner.outvars)
    num_consts = unstacked(step.invars, inner.invars) - num_carry
    constants, rest = inputs[:num_consts], inputs[num_consts:]
    names: list[str] = []

    def body(carry: list[Any], sliced: list[Any]) -> tuple[list[Any], Any]:
        results, found = _run(jaxpr, [*constants, *carry, *sliced])
        names[:] = [name for name, _ in found]
        return results[:num_carry], (results[num_carry:], [values for _, values in found])

    start, stacks = rest[:num_carry], rest[num_carry:]
    carry, (outputs, marked) = jax.lax.scan(body, start, stacks, length, reverse)
    steps = range(length)[:: -1 if reverse else 1]
    pairs = list(zip(names, marked, strict=True))
    found = [(f"{name}[{i}/{length}]", stack[i]) for i in steps for name, stack in pairs]
    return [*carry, *outputs], found
