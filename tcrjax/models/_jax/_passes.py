"""Put erasers and marks into Equinox, Flax NNX and Linen models, and fit through them."""

import contextlib
import dataclasses
import functools
import itertools
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from tcrjax.core import as_sample, compiled
from tcrjax.editing import Projection
from tcrjax.erasers import Eraser
from tcrjax.models._batches import Batch, Seen, arguments, tokens_at
from tcrjax.models._solve import Recipe
from tcrjax.numerics import sample_moments

from ._capture import capture
from ._flow import unmarked_readers
from ._taps import EquinoxModels, Tap

STEP = re.compile(r"(.*)\[(\d+)/(\d+)\]")  # a layer of a scan, and how many it has


def _family(model: Any) -> Any:
    """What knows how to find and wrap the modules of this kind of model."""
    if "flax" in sys.modules:
        from ._flax import family_of

        if family := family_of(model):
            return family
    if isinstance(model, eqx.Module):
        return EquinoxModels
    raise ValueError(
        "`model` must be a PyTorch, Flax NNX, Linen or Equinox module, but is a "
        f"{type(model).__name__}."
    )


def _path(site: str) -> str:
    return step[1] if (step := STEP.fullmatch(site)) else site


def wrap(model: Any, erasers: Mapping[str, Eraser], marked: Sequence[str] = ()) -> Any:
    """The model with these edits, and with marks after them at the `marked` paths."""
    stages: dict[str, Any] = dict.fromkeys(marked)
    for site, eraser in erasers.items():
        stage = eraser.stages[0]
        if step := STEP.fullmatch(site):
            stack = stages.get(step[1]) or _idle_stack(stage, int(step[3]))
            stage = jax.tree.map(lambda a, b, i=int(step[2]): a.at[i].set(b), stack, stage)
        stages[_path(site)] = stage
    taps = {path: Tap(stage, path, path in marked) for path, stage in stages.items()}
    family = _family(model)
    return family.tapped(family.as_pytree(model), taps)


def _idle_stack(like: Any, layers: int) -> Any:
    """Edits of this kind and shape that change nothing."""
    zeros = jax.tree.map(jnp.zeros_like, like)
    if isinstance(like, Projection):
        idle: Any = dataclasses.replace(zeros, survives=zeros.survives + 1)
    else:
        idle = dataclasses.replace(zeros, matrix=jnp.eye(len(like.bias), dtype=like.bias.dtype))
    return jax.tree.map(lambda leaf: jnp.stack([leaf] * layers), idle)


def _activations(
    model: Any, erasers: Mapping[str, Eraser], inputs: Any, paths: tuple[str, ...], call: Any
) -> list[tuple[str, Array]]:
    evaluating = _family(model).evaluating
    return capture(lambda: _call(wrap(evaluating(model), erasers, paths), inputs, call))


def _call(model: Any, inputs: Any, call: Any) -> Any:
    if call is not None:
        return call(model, inputs)
    args, kwargs = arguments(inputs)
    return (jax.vmap(model) if _family(model) is EquinoxModels else model)(*args, **kwargs)


@compiled
def _values(*same: Any) -> dict[str, Array]:
    return dict(_activations(*same))


class JaxPasses:
    """What `scrub` and `trace` need of a JAX model. Every pass runs it from its inputs."""

    def __init__(
        self, model: Any, batches: Iterator[Batch], sites: Sequence[str] | None, call: Any
    ) -> None:
        family, first = _family(model), next(batches)
        self.model, self.call, self.first = family.as_pytree(model), call, first
        self.batches: Iterable[Batch] = itertools.chain([first], batches)
        probe = functools.partial(_call, inputs=first.inputs, call=call)
        self.paths = tuple(dict.fromkeys(map(_path, sites or family.norms(self.model, probe))))
        if not self.paths:
            raise ValueError("The model has no LayerNorm or RMSNorm. Name modules with `sites=`.")
        found: list[tuple[str, int]] = []

        def look(model: Any, inputs: Any) -> None:
            pairs = _activations(model, {}, inputs, self.paths, call)
            found.extend((site, values.shape[-1]) for site, values in pairs)

        eqx.filter_eval_shape(look, self.model, first.inputs)
        found = [own for own in found if not sites or {own[0], _path(own[0])} & set(sites)]
        self.widths, names = dict(found), [site for site, _ in found]
        for site in [*names, *(sites or ())]:
            runs = names.count(site) or any(_path(own) == site for own in names)
            if runs != 1 or STEP.fullmatch(_path(site)):
                raise ValueError(
                    f"The site {site!r} must run once in a forward pass, or once in each step of "
                    "one scan, but does not. Name another module with `sites=`."
                )
        self.sites = names

    def require_every_branch(self) -> None:
        """Norms guard only the branches that they feed."""

        def is_data(path: Any, leaf: Any) -> bool:
            name = jax.tree_util.keystr(path)
            return eqx.is_array(leaf) and "mask" not in name and "position" not in name

        inputs = self.first.inputs
        data, rest = eqx.partition(inputs, jax.tree.map_with_path(is_data, inputs))

        def run(data: Any) -> Any:
            model = wrap(_family(self.model).evaluating(self.model), {}, self.paths)
            return _call(model, eqx.combine(data, rest), self.call)

        if count := unmarked_readers(run, data):
            raise ValueError(
                f"{count} of the model's weight matrices read the residual stream through no norm, "
                "so edits of the norms would not guard them. Name the module that gives each "
                "branch its input with `sites=`."
            )

    def readers(self, site: str) -> tuple[str, ...]:
        return ()

    def obstacle(self, site: str) -> str:
        return "it was fitted on a JAX model"

    def takes_offset(self, site: str) -> bool:
        return True

    def is_output(self, site: str) -> bool:
        return False

    def together(self) -> Iterator[dict[str, Seen]]:
        return self.edited({}, self.sites)

    @contextlib.contextmanager
    def holding(self, cache: int) -> Iterator[None]:
        self.batches = list(self.batches)
        yield

    def edited(self, erasers: Mapping[str, Eraser], sites: Sequence[str]) -> Iterator[Any]:
        for batch in self.batches:
            found = _values(self.model, erasers, batch.inputs, self.paths, self.call)
            yield {site: (batch, found[site]) for site in sites}

    def in_turn(self, erasers: dict[str, Eraser]) -> Iterator[tuple[str, Iterable[Seen]]]:
        for site in self.sites:
            # Idle erasers at the later sites let every pass after the first share one program.
            like = next(iter(erasers.values()), None)
            idle = {own: _idle(like, width) for own, width in self.widths.items()} if like else {}
            yield site, (own[site] for own in self.edited(idle | erasers, [site]))


def _idle(like: Eraser, width: int) -> Eraser:
    stage: Any = like.stages[0]
    nothing = jnp.zeros((width, stage.read.shape[1]), stage.read.dtype)
    idle = Projection(nothing[:, 0], nothing, nothing.T, nothing[:, 0] + 1)
    return eqx.tree_at(lambda own: own.stages, like, (idle,))


def refit(model: Any, batch: Batch, recipes: Mapping[str, Recipe], call: Any) -> tuple[Eraser, ...]:
    model = _family(model).as_pytree(model)
    erasers: dict[str, Eraser] = {}
    for site, recipe in recipes.items():
        values = _values(model, erasers, batch.inputs, (_path(site),), call)[site]
        values, used = tokens_at(site, jax.lax.stop_gradient(values), batch.mask)
        erasers[site] = recipe.solve(sample_moments(as_sample(values, batch.concept, used)))
    return tuple(erasers.values())
