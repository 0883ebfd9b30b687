"""Whether every branch of a JAX model reads its residual stream through a marked site."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend.core import Literal, jaxprs_in_params

from tcrjax.models._streams import Graph, Lineage, union

from ._capture import site_of

PRODUCTS = "dot_general", "ragged_dot_general", "conv_general_dilated"
# With one operand that depends on the data, these only copy, scale or mask it.
COPIES = (
    "broadcast_in_dim", "convert_element_type", "copy", "div", "dynamic_slice", "gather", "mul",
    "reshape", "select_n", "sharding_constraint", "slice", "squeeze", "transpose",
)  # fmt: skip


class _Value(NamedTuple):
    lineage: Lineage = Lineage()
    marked: bool = False


def unmarked_readers(function: Callable[[Any], Any], data: Any) -> int:
    """How many weight matrices in `function(data)` read a stream that has passed no mark."""
    graph, unmarked = Graph(), set()

    def run(jaxpr: Any, arguments: list[_Value]) -> list[_Value]:
        values = dict(zip(jaxpr.invars, arguments, strict=True))

        def value(own: Any) -> _Value:
            return _Value() if isinstance(own, Literal) else values.get(own, _Value())

        for step in jaxpr.eqns:
            given, inner = list(map(value, step.invars)), list(jaxprs_in_params(step.params))
            ends = [(len(own.invars), len(own.outvars)) for own in (step, *inner)]
            if inner and ends[0] == ends[1]:
                results = run(inner[0], given)  # of a scan, its first step
            else:
                results = [compute(step, given)] * len(step.outvars)
            values.update(zip(step.outvars, results, strict=True))
        return list(map(value, jaxpr.outvars))

    def compute(step: Any, given: list[_Value]) -> _Value:
        name, whole = step.primitive.name, union(own.lineage for own in given)
        pairs = zip(given, step.invars, strict=True)
        data = [own for own, var in pairs if own.lineage.carried and _is(var, jnp.floating)]
        if not step.outvars or not _is(step.outvars[0], jnp.floating):
            # Masks and the choices of a router carry no stream. Token ids do.
            are_ids = not data and all(_is(own, jnp.integer) for own in step.outvars)
            return _Value(whole if are_ids else Lineage(0, whole.ancestors))
        if not data:
            return _Value(graph.source(whole) if whole.carried else whole)
        if name in PRODUCTS and len(data) == 1:
            result = graph.product(data[0].lineage)
            if not data[0].marked:
                unmarked.add(result.carried)
            return _Value(result)
        if name in ("add", "sub") and len(data) == 2:
            return _Value(graph.add([own.lineage for own in data]))
        copied = name in COPIES and len(data) == 1 and data[0].marked
        return _Value(whole, copied or site_of(step) is not None)

    jaxpr = jax.make_jaxpr(lambda own: jax.tree.leaves(eqx.filter(function(own), eqx.is_array)))(
        data
    ).jaxpr
    outputs = run(jaxpr, [_Value(graph.source()) for _ in jaxpr.invars])
    return len(graph.streams(union(own.lineage for own in outputs)).readers & unmarked)


def _is(variable: Any, kind: Any) -> bool:
    return jnp.issubdtype(getattr(variable.aval, "dtype", bool), kind)
