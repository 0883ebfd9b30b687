"""How the library traces and compiles: pinned precision, the choice of NumPy, and status codes."""

import enum
import functools
import gc
import math
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from ._host import fits_host, hosted, on_host, to_jax, using_numpy, xp

P = ParamSpec("P")
T = TypeVar("T")

MEMORY_MAPS, MOST_MAPS = Path("/proc/self/maps"), 40_000  # Linux allows a process 65,530
FEW_ENTRIES = 2**22
# Later releases have only the newer code generator.
OLDER_GENERATOR = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
UNOPTIMISED = {"xla_backend_optimization_level": 0, **OLDER_GENERATOR}
# Products that give tensor cores each float32 in several pieces, and so keep its digits.
IN_PIECES = "BF16_BF16_F32_X6", "BF16_BF16_F32_X9", "TF32_TF32_F32_X3"
_newly_traced = threading.Event()


class Status(enum.IntEnum):
    """What a result's `status` field holds, since compiled code cannot raise.

    `IMPRECISE` means that float32 could not resolve a direction in which the concept lies.

    >>> scores = jax.jit(tcr.describe)(features * jnp.nan, concept == 1)
    >>> tcr.Status(int(scores.status)).name
    'NON_FINITE'
    """

    OK = 0
    NON_FINITE = 1
    NOT_CONVERGED = 2
    IMPRECISE = 3


def status_of(result: Any, converged: Any = True, resolved: Any = True) -> Int[Array, ""]:
    """The `Status` code of a pytree of results."""
    finite = xp.array([xp.isfinite(leaf).all() for leaf in jax.tree.leaves(result)]).all()
    code = xp.where(resolved, Status.OK.value, Status.IMPRECISE.value)
    code = xp.where(converged, code, Status.NOT_CONVERGED.value)
    return xp.where(finite, code, Status.NON_FINITE.value).astype(jnp.int32)


def worst(codes: Any) -> Int[Array, ""]:
    """The gravest of several `Status` codes: `NON_FINITE`, and then the highest."""
    codes, broken = jnp.asarray(codes, jnp.int32), Status.NON_FINITE.value
    return jnp.where((codes == broken).any(), broken, codes.max())


def precise(function: Callable[P, T]) -> Callable[P, T]:
    """Run every product in `function` at full precision; accelerators default to less.

    A caller who has chosen one of `IN_PIECES` keeps it.
    Derivative rules need this too, because JAX traces them after their caller has returned.
    """

    @functools.wraps(function)
    def pinned(*args: P.args, **kwargs: P.kwargs) -> T:
        asked = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
        wide = jax.dtypes.canonicalize_dtype(float) == jnp.float64  # which those would round
        with jax.default_matmul_precision(asked if asked in IN_PIECES and not wide else "highest"):
            return function(*args, **kwargs)

    return pinned


def compiled(function: Callable[P, T], options: dict[str, Any] | None = None) -> Callable[P, T]:
    """Compile at full precision. Arrays are traced; every other argument is static."""

    @functools.wraps(function)
    def traced(*args: Any, **kwargs: Any) -> T:
        _newly_traced.set()
        with using_numpy(False):
            return function(*args, **kwargs)

    program = eqx.filter_jit(precise(traced), compiler_options=options)  # type: ignore[call-overload]

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        result = program(*args, **kwargs)
        if _newly_traced.is_set() and not is_traced(result):
            _newly_traced.clear()
            make_room()
        return cast(T, result)

    return call


def lightly_compiled(function: Callable[P, T]) -> Callable[P, T]:
    """`compiled`, for a program of many small steps that runs briefly, on a CPU and few rows.

    Its machine code is then not optimised: it compiles four times as fast, and runs half as fast.
    """
    return _eagerly_with(UNOPTIMISED, function, FEW_ENTRIES)


def promptly_compiled(function: Callable[P, T]) -> Callable[P, T]:
    """`compiled`, for a loop of small products. On a CPU it compiles a third sooner."""
    return _eagerly_with(OLDER_GENERATOR, function, math.inf)


def _eagerly_with(options: dict[str, Any], function: Callable[P, T], most: float) -> Callable[P, T]:
    usual, quick = compiled(function), compiled(function, options)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        entries = sum(getattr(leaf, "size", 0) for leaf in jax.tree.leaves((args, kwargs)))
        # Inside a caller's `jit` even a new array is traced, and only that `jit` may set options.
        eager = fits_host(args, kwargs, jax.device_put(0))
        return (quick if eager and entries <= most else usual)(*args, **kwargs)

    return call


def make_room() -> None:
    """Forget all compiled programs, before their memory maps reach the limit and JAX crashes."""
    if MEMORY_MAPS.exists() and MEMORY_MAPS.read_bytes().count(b"\n") > MOST_MAPS:
        jax.clear_caches()
        gc.collect()


def closed_form(function: Callable[P, T], keep_numpy: bool = False) -> Callable[P, T]:
    """For a function written with `xp`: NumPy runs it if it `fits_host`, else it is `compiled`.

    With `keep_numpy`, NumPy's result stays NumPy's, since JAX would round float64.
    """
    program, direct = compiled(function), hosted(function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if not (on_host() or fits_host(args, kwargs)):
            return program(*args, **kwargs)
        result = direct(*args, **kwargs)
        return result if keep_numpy or on_host() else to_jax(result)

    return call


def closed_step(function: Callable[P, T]) -> Callable[P, T]:
    """A `closed_form` whose result goes on to another, and so stays NumPy's."""
    return closed_form(function, keep_numpy=True)


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))
