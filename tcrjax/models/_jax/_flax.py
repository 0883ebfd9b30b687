"""How to find and wrap the modules of Flax NNX and Linen models."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from flax import core, linen, nnx

from ._taps import Forwarding, Tap, follow, is_norm

STEP, CALL, CALLS = "tcrjax_step", "tcrjax_call", itertools.count()


def flax_family(model: Any) -> Any:
    if isinstance(model, nnx.Module):
        return NnxModels
    return LinenModels if isinstance(model, linen.Module | Bound) else None


class Edit(nnx.Variable):
    """Holds an eraser, apart from the `nnx.Param`s that an optimiser trains."""


class _Tapped(Forwarding, nnx.Module):
    def __init__(self, inner: Any, tap: Tap) -> None:
        self.inner, self.tap = nnx.data(inner), Edit(tap)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.tap.get_value()(self.inner(*args, **kwargs))


class NnxModels:
    @staticmethod
    def as_pytree(model: Any) -> Any:
        return model

    @staticmethod
    def evaluating(model: Any) -> Any:
        model = nnx.clone(model)
        model.eval()
        return model

    @staticmethod
    def norms(model: Any, run: Any) -> list[str]:
        found = [".".join(map(str, path)) for path, own in nnx.iter_modules(model) if is_norm(own)]
        return [path for path in found if path.removesuffix(".inner") not in set(found) - {path}]

    @staticmethod
    def tapped(model: Any, taps: Mapping[str, Tap]) -> Any:
        model = nnx.clone(model, variables=False)
        for path in sorted(taps, key=len, reverse=True):  # inner modules first
            wrapped = _Tapped(follow(model, path), taps[path])
            above, _, name = path.rpartition(".")
            parent = follow(model, above) if above else model
            while isinstance(parent, _Tapped):
                parent = parent.inner
            if name.isdigit() or isinstance(parent, Mapping):
                parent[int(name) if name.isdigit() else name] = wrapped
            else:
                setattr(parent, name, wrapped)
        return model


class Bound(eqx.Module):
    """A Linen module with its variables, keys and taps. Calling it is `apply`."""

    module: Any = eqx.field(static=True)
    variables: Any
    rngs: dict[str, Any]
    taps: tuple[Tap, ...] = ()

    def __call__(self, *args: Any, method: Any = None, rngs: Any = None, **kwargs: Any) -> Any:
        variables, missed = core.unfreeze(self.variables), {tap.path for tap in self.taps}
        # A scan slices only the collections that it was told of, so among the parameters goes
        # a table, of which any row or column starts with its own number.
        for tap in self.taps:
            if tap.stage is not None and len(tap.stage.widths) > 1:
                place, steps = variables.setdefault("params", {}), jnp.arange(tap.stage.widths[0])
                for part in tap.path.split("."):
                    place = place.setdefault(part, {})
                place[STEP] = steps[:, None] + steps[None]

        def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            output, module = call(*args, **kwargs), context.module
            for tap in self.taps if context.method_name == "__call__" else ():
                if tap.path == ".".join(module.path):
                    missed.discard(tap.path)
                    output = _this_step(tap, module.get_variable("params", STEP))(output)
            return output

        def run(module: Any, *args: Any, **kwargs: Any) -> Any:
            # `linen.jit` would share one trace among calls with other edits, or with none. The
            # scope's flags are part of its cache key.
            module.scope.flags = module.scope.flags.copy({CALL: next(CALLS)})
            own = method or "__call__"
            if isinstance(own, str):
                return getattr(module, own)(*args, **kwargs)
            return getattr(own, "__func__", own)(module, *args, **kwargs)

        keys = self.rngs if rngs is None else rngs
        with linen.intercept_methods(intercept):
            output = self.module.apply(variables, *args, method=run, rngs=keys, **kwargs)
        if missed:
            raise ValueError(
                f"No module {min(missed)!r} ran. Write a path of `variables['params']` with dots, "
                "as in 'Block_0.LayerNorm_0'."
            )
        return output


def _this_step(tap: Tap, row: Any) -> Tap:
    stacked = tap.stage is not None and len(tap.stage.widths) > 1
    return jax.tree.map(lambda leaf: leaf[row[0]], tap) if stacked and row.ndim == 1 else tap


class LinenModels:
    @staticmethod
    def as_pytree(model: Any) -> Bound:
        if isinstance(model, Bound):
            return model
        if model.scope is None:
            raise ValueError("A Linen module needs its variables. Pass `module.bind(variables)`.")
        module, variables = model.unbind()
        keys = {name: own.as_jax_rng() for name, own in model.scope.rngs.items()}
        return Bound(module, variables, keys)

    @staticmethod
    def evaluating(model: Bound) -> Bound:
        return model

    @staticmethod
    def norms(model: Bound, run: Callable[[Bound], Any]) -> list[str]:
        found = []

        def note(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            if is_norm(context.module) and context.method_name == "__call__":
                found.append(".".join(context.module.path))
            return call(*args, **kwargs)

        with linen.intercept_methods(note):
            jax.eval_shape(lambda: run(model))
        return found

    @staticmethod
    def tapped(model: Bound, taps: Mapping[str, Tap]) -> Bound:
        return dataclasses.replace(model, taps=(*model.taps, *taps.values()))
