"""Put erasers and marks into Equinox, Flax NNX and Linen models, and run them."""

import contextlib
import functools
import itertools
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from scipy.special import log_softmax

from tcrjax.core import compiled
from tcrjax.editing import Affine, Projection, Transform
from tcrjax.erasers import Eraser
from tcrjax.models._batches import Activations, Batch, Site, arguments

from ._capture import capture
from ._flow import unmarked_readers
from ._taps import EquinoxModels, Offset, Tap

STEP = re.compile(r"(.*)\[(\d+)/(\d+)\]")  # a layer of a scan, and how many it has


def family_of(model: Any) -> Any:
    """The class that knows how to find and wrap the modules of this kind of model."""
    if "flax" in sys.modules:
        from ._flax import flax_family

        if family := flax_family(model):
            return family
    if isinstance(model, eqx.Module):
        return EquinoxModels
    raise ValueError(
        "`model` must be a PyTorch, Flax NNX, Linen or Equinox module, but is a "
        f"{type(model).__name__}."
    )


def _path(site: str) -> str:
    return step[1] if (step := STEP.fullmatch(site)) else site


def wrap(model: Any, edits: Mapping[str, Any], marked: Sequence[str] = ()) -> Any:
    """The model with these edits, and with marks after them at the `marked` paths."""
    stages: dict[str, Any] = dict.fromkeys(marked)
    for site, stage in edits.items():
        if step := STEP.fullmatch(site):
            identities = [_identity(stage, stage.widths[-1])] * int(step[3])
            stack = stages.get(step[1]) or jax.tree.map(lambda *own: jnp.stack(own), *identities)
            stage = jax.tree.map(lambda a, b, i=int(step[2]): a.at[i].set(b), stack, stage)
        stages[_path(site)] = stage
    taps = {path: Tap(stage, path, path in marked) for path, stage in stages.items()}
    family = family_of(model)
    return family.tapped(family.as_pytree(model), taps)


def _identity(like: Any, width: int) -> Any:
    """An edit of the same kind and rank that changes nothing."""
    if isinstance(like, Offset):
        return jax.tree.map(jnp.zeros_like, like)
    if isinstance(like, Affine):
        return Affine(jnp.eye(width, dtype=like.bias.dtype), jnp.zeros(width, like.bias.dtype))
    zeros = jnp.zeros((width, like.read.shape[1]), like.read.dtype)
    return Projection(zeros[:, 0], zeros, zeros.T, zeros[:, 0] + 1)


def run_edited(model: Any, edits: Any, inputs: Any, sites: Sequence[str], call: Any) -> Any:
    """The output of the edited model in evaluation mode, with marks at the `sites`."""
    edited = wrap(family_of(model).evaluating(model), edits, list(map(_path, sites)))
    return _call(edited, inputs, call)


def _call(model: Any, inputs: Any, call: Any) -> Any:
    if call is not None:
        return call(model, inputs)
    args, kwargs = arguments(inputs)
    return (jax.vmap(model) if family_of(model) is EquinoxModels else model)(*args, **kwargs)


@compiled
def activations(*same: Any) -> dict[str, Array]:
    """The values at the sites, from the arguments of `run_edited`."""
    return dict(capture(lambda: run_edited(*same)))


_output = compiled(run_edited)


class JaxPasses:
    """What `scrub` and `trace` need of a JAX model. Every pass runs it from its inputs."""

    def __init__(
        self, model: Any, batches: Iterator[Batch], sites: Sequence[str] | None, call: Any
    ) -> None:
        family, first = family_of(model), next(batches)
        self.model, self.call, self.first = family.as_pytree(model), call, first
        self.batches: Iterable[Batch] = itertools.chain([first], batches)
        probe = functools.partial(_call, inputs=first.inputs, call=call)
        self.paths = tuple(dict.fromkeys(map(_path, sites or family.norms(self.model, probe))))
        if not self.paths:
            raise ValueError("The model has no LayerNorm or RMSNorm. Name modules with `sites=`.")
        found: list[tuple[str, int]] = []

        def look(model: Any, inputs: Any) -> None:
            pairs = capture(lambda: run_edited(model, {}, inputs, self.paths, call))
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
        self.sites = {name: Site(name, name, "it was fitted on a JAX model") for name in names}
        self.edits: dict[str, Transform] = {}

    def require_every_branch(self) -> None:
        """Norms guard only the branches that they feed."""

        def is_data(path: Any, leaf: Any) -> bool:
            name = jax.tree_util.keystr(path)
            return eqx.is_array(leaf) and "mask" not in name and "position" not in name

        inputs = self.first.inputs
        data, rest = eqx.partition(inputs, jax.tree.map_with_path(is_data, inputs))

        def run(data: Any) -> Any:
            return run_edited(self.model, {}, eqx.combine(data, rest), self.paths, self.call)

        if count := unmarked_readers(run, data):
            raise ValueError(
                f"{count} of the model's weight matrices read the residual stream through no norm, "
                "so edits of the norms would not guard them. Name the module that gives each "
                "branch its input with `sites=`."
            )

    def edited(self, sites: Iterable[str]) -> Iterator[dict[str, Activations]]:
        """Each batch's values at these sites, with the edits that `in_turn` has made so far."""
        for batch in self.batches:
            found = activations(self.model, self.edits, batch.inputs, self.paths, self.call)
            yield {site: (batch, found[site]) for site in sites}

    def unedited(self) -> Iterator[dict[str, Activations]]:
        return self.edited(self.sites)

    @contextlib.contextmanager
    def holding(self, cache: int) -> Iterator[None]:
        self.batches = list(self.batches)
        yield

    def in_turn(self, erasers: Mapping[str, Eraser]) -> Iterator[tuple[str, Iterable[Activations]]]:
        for site in self.sites:
            yield site, (found[site] for found in self.edited([site]))
            edit = erasers[site].stages[0]
            # Identities at the later sites let every pass after the first share one program.
            self.edits = self.edits or {at: _identity(edit, d) for at, d in self.widths.items()}
            self.edits[site] = edit


class JaxOutputs:
    """What `effects` needs of a JAX model."""

    causal = False  # it cannot be told, so `labels` are already those of each output
    has_decoder = False
    exp = staticmethod(np.exp)
    log_softmax = staticmethod(functools.partial(log_softmax, axis=-1))

    def __init__(self, model: Any, batches: list[Batch], output: str | None, call: Any) -> None:
        self.batches = batches
        self.model, self.output, self.call = family_of(model).as_pytree(model), output, call

    def prepare(self, scrubber: Any) -> Any:
        return scrubber._stages()

    def predictions(self, edit: Any, inputs: Any) -> tuple[np.ndarray, bool]:
        """What the model returns, and whether that can be logits."""
        values = _output(self.model, edit, inputs, (), self.call)
        if not eqx.is_inexact_array(values) or values.ndim < 2:
            raise ValueError(
                "The model must return one array of logits, with a row for each sequence or token. "
                "Pass a `call(model, inputs)` that does."
            )
        return np.asarray(values, np.float32), values.shape[-1] > 1

    def states(self, edit: Any, batch: Batch) -> tuple[str, Activations]:
        """The site that is attacked, and its values."""
        if (site := self.output) is None:
            return "the output", (batch, self.predictions(edit, batch.inputs)[0])
        found = activations(self.model, edit, batch.inputs, (site,), self.call)
        if site not in found:
            raise ValueError(f"`output` is {site!r}, but must be one of {list(found)}.")
        return site, (batch, np.asarray(found[site], np.float32))
