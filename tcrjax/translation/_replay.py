"""Run a traced program again, step by step, so that some steps can be done in another way."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax.extend.core import Literal

CALLS = "jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "remat2"


def replay(
    program: Any, arguments: list[Any], run_step: Callable[[Any, list[Any]], list[Any]]
) -> list[Any]:
    """The outputs of a jaxpr, where `run_step` gives each step's results from its inputs."""
    jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(variable: Any) -> Any:
        if isinstance(variable, Literal):
            return np.array(variable.val, variable.aval.dtype)  # type: ignore[attr-defined, unused-ignore]
        return values[variable]

    for step in jaxpr.eqns:
        results = run_step(step, list(map(read, step.invars)))
        values.update(zip(step.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def as_traced(step: Any, inputs: list[Any]) -> list[Any]:
    """A step's results, as JAX computes them."""
    result = step.primitive.bind(*inputs, **step.primitive.get_bind_params(step.params))
    return result if step.primitive.multiple_results else [result]


def called(step: Any) -> Any:
    """The program that a step merely calls, or `None` if it does anything else."""
    if step.primitive.name not in CALLS:
        return None
    return next(step.params[key] for key in ("jaxpr", "call_jaxpr", "call") if key in step.params)
