"""The erasers of a model's sites, and what can be done with them."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from tcrjax.core import Grid, Shown, as_sample, compiled, is_traced, require_key
from tcrjax.editing import Affine, Projection
from tcrjax.erasers import Eraser, leace, make_eraser
from tcrjax.numerics import Moments, sample_moments

from ._batches import as_batch, is_torch, tokens_at
from ._jax._passes import activations, family_of, wrap

ORTHOGONAL = {"leace": False, "sal": True}  # for each method that can scrub
METHODS = tuple(ORTHOGONAL)


def site_eraser(found: Moments, method: str, offset: Any, **options: Any) -> Eraser:
    """One site's eraser. `options` are those of `leace`."""
    xp: Any = jnp if is_traced(found, offset) else np
    # Without an offset, the least edit is that of rows whose mean is taken to be 0.
    kept = xp.asarray(offset, found.origin.dtype)
    covariance = found.covariance + (1 - kept) * xp.outer(found.mean, found.mean)
    if ORTHOGONAL[method]:  # LEACE is orthogonal if the covariance is a multiple of the identity
        covariance = xp.eye(len(covariance), dtype=covariance.dtype) * covariance.diagonal().mean()
    found = dataclasses.replace(
        found, origin=kept * found.origin, shift=kept * found.shift, covariance=covariance
    )
    eraser = leace(found, **options)
    settings = eraser.settings | {"offset": jnp.asarray(offset, bool)}
    # Sites are stacked, and fitted again under `jit`, so all must hold the same arrays.
    stages = (dataclasses.replace(eraser.stages[0], rest=None),)  # type: ignore[call-arg]
    return dataclasses.replace(eraser, stages=stages, settings=settings, method=method)


def settings_of(eraser: Eraser) -> dict[str, Any]:
    """The arguments of `site_eraser` that fitted it."""
    if eraser.method not in METHODS:
        raise ValueError("A random control cannot be fitted again. Use the fitted scrubber.")
    return {"method": eraser.method, **eraser.settings}


class Scrubber(Shown):
    """An eraser for each of some sites of a model, from `scrub`. `scrubber[site]` is one of them.

    Attributes:
        erasers, sites: in the order in which the model runs them.
        readers: for each site, the linear layers that can take its edit, or their weights as
            "path.name[axis]".
        obstacles: for each site, why they cannot; empty if they can.

    >>> model, batches = tiny_model
    >>> tcr.models.scrub(model, batches).sites
    ('layers.1', 'layers.3')
    """

    erasers: tuple[Eraser, ...]
    sites: tuple[str, ...] = eqx.field(static=True)
    readers: tuple[tuple[str, ...], ...] = eqx.field(static=True)
    obstacles: tuple[str, ...] = eqx.field(static=True)

    def __getitem__(self, site: str) -> Eraser:
        return self.only([site]).erasers[0]

    def only(self, sites: Sequence[str]) -> "Scrubber":
        """Some of the sites. Unless `in_turn` was false, each relies on all earlier ones."""
        wanted = [sites] if isinstance(sites, str) else list(sites)
        if unknown := [site for site in wanted if site not in self.sites]:
            raise ValueError(f"There is no site {unknown[0]!r}. Use any of {list(self.sites)}.")
        kept = [index for index, site in enumerate(self.sites) if site in wanted]
        parts: Any = self.erasers, self.sites, self.readers, self.obstacles
        return Scrubber(*(tuple(part[index] for index in kept) for part in parts))

    @contextlib.contextmanager
    def applied(self, model: Any) -> Iterator[Any]:
        """Within this context every pass of a PyTorch model is edited, also in `generate`.

        Compiled code runs uncompiled meanwhile. With gradient checkpointing, call `backward()`
        inside the context too.
        """
        if not is_torch(model):
            raise ValueError("A JAX model cannot change in place. Call `scrubber.wrap(model)`.")
        from ._torch._applied import applied

        with applied(model, self._changes()):
            yield model

    def _changes(self) -> list[tuple[str, Any]]:
        from ._torch._hooks import editor, places

        edits = zip(self.sites, map(editor, self.sites, self.erasers), self.readers, strict=True)
        return [(place, edit) for site, edit, readers in edits for place in places(site, readers)]

    def _stages(self) -> dict[str, Any]:
        return {site: own.stages[0] for site, own in zip(self.sites, self.erasers, strict=True)}

    def fold(self, model: Any) -> Any:
        """A copy of a PyTorch model with the edits in its weights. It raises if that is inexact.

        The copy is a plain model: adapters are merged into it, and it is not compiled.
        """
        if not is_torch(model):
            raise ValueError("Only PyTorch models fold. Call `scrubber.wrap(model)`.")
        from ._torch._fold import folded

        parts = self.sites, self.erasers, self.readers, self.obstacles
        return folded(model, list(zip(*parts, strict=True)))

    def wrap(self, model: Any) -> Any:
        """An NNX, Equinox or bound Linen model with the edits, to be called like the model.

        It works under `jit` and `grad`, and shares the model's parameters. No gradient reaches
        the erasers.

        >>> model, [(inputs, _)] = tiny_model
        >>> jax.vmap(tcr.models.scrub(*tiny_model).wrap(model))(inputs).shape
        (200, 8)
        """
        if is_torch(model):
            raise ValueError("For a PyTorch model, use `with scrubber.applied(model):`.")
        return wrap(model, self._stages())

    def refit(self, model: Any, inputs: Any, concept: Any, *, call: Any = None) -> "Scrubber":
        """The same sites of a JAX model, fitted in turn on one batch. It works under `jit`.

        >>> model, [(inputs, labels)] = tiny_model
        >>> tcr.models.scrub(*tiny_model).refit(model, inputs, labels).sites
        ('layers.1', 'layers.3')
        """
        if is_torch(model):
            raise ValueError("For a PyTorch model, call `tcr.models.scrub` again.")
        model = family_of(model).as_pytree(model)
        batch, erasers, stages = as_batch(inputs, concept), [], dict[str, Any]()
        for site, old in zip(self.sites, self.erasers, strict=True):
            values = activations(model, stages, batch.inputs, (site,), call)[site]
            values, used = tokens_at(site, jax.lax.stop_gradient(values), batch.mask)
            found = sample_moments(as_sample(values, batch.concept, used))
            erasers.append(site_eraser(found, **settings_of(old)))
            stages[site] = erasers[-1].stages[0]
        return dataclasses.replace(self, erasers=tuple(erasers))

    def control(self, key: PRNGKeyArray, *, same_size: bool = False) -> "Scrubber":
        """Random edits of the same ranks at the same sites, to show what any such edit costs.

        They remove a random subspace, orthogonally. With `same_size`, they move each row exactly
        as far as the eraser would, in a random direction.

        >>> tcr.models.scrub(*tiny_model).control(jax.random.key(0)).ranks
        (1, 1)
        """
        keys = jax.random.split(require_key(key, "control"), len(self.sites))
        draw = _random_direction if same_size else _random_subspace
        return dataclasses.replace(self, erasers=tuple(map(draw, self.erasers, keys)))

    @property
    def ranks(self) -> tuple[int, ...]:
        """How many directions each site's edit changes."""
        return tuple(round(float(_rank(eraser))) for eraser in self.erasers)

    def _text(self) -> list[str | Grid]:
        folds = ["no" if obstacle else "yes" for obstacle in self.obstacles]
        columns = self.sites, [own.widths[-1] for own in self.erasers], self.ranks, folds
        rows = [list(map(str, row)) for row in zip(*columns, strict=True)]
        return [f"Scrubber at {len(rows)} sites", Grid(["Site", "Width", "Rank", "Folds"], rows)]


def _projection(eraser: Eraser) -> Projection:
    (stage,) = eraser.stages
    if not isinstance(stage, Projection):
        raise ValueError("This is a random control already. Call `control` on the fitted scrubber.")
    return stage


def _rank(eraser: Eraser) -> Any:
    if "rank" in eraser.settings:
        return eraser.settings["rank"]
    stage = _projection(eraser)
    return (stage.read * stage.write.T).sum()  # the trace of a projection


def _random_basis(key: PRNGKeyArray, like: Array) -> Float[Array, "d r"]:
    return jnp.linalg.qr(jax.random.normal(key, like.shape, like.dtype))[0]


@compiled
def _random_subspace(eraser: Eraser, key: PRNGKeyArray) -> Eraser:
    stage = _projection(eraser)
    basis = _random_basis(key, stage.read)
    basis = basis * (np.arange(basis.shape[1]) < jnp.round(_rank(eraser)))[None]
    return make_eraser("random", [Projection(stage.mean, basis, basis.T, 1 + 0 * stage.mean)])


@compiled
def _random_direction(eraser: Eraser, key: PRNGKeyArray) -> Eraser:
    stage = _projection(eraser)
    # These rows have the lengths and angles of those of `write`, in a random subspace.
    write = (_random_basis(key, stage.read) @ jnp.linalg.qr(stage.write.T)[1]).T
    matrix = jnp.eye(len(stage.mean), dtype=write.dtype) - stage.read @ write
    edit = Affine(matrix, stage.mean @ stage.read @ write)
    return make_eraser("random", [edit], rank=jnp.round(_rank(eraser)))
