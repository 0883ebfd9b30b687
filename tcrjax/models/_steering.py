"""Steering vectors, and what can be done with them."""

import contextlib
from collections.abc import Iterator
from os import PathLike
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tcrjax.core import Grid, Shown, as_scalar, is_traced
from tcrjax.exporting import ExportCheck

from ._batches import is_torch
from ._gguf import write_control_vector
from ._jax._language import with_biases
from ._jax._passes import wrap
from ._jax._taps import Offset


class Steering(Shown):
    """A vector to add at each of some sites of a model, from `steer`.

    Attributes:
        vectors, reverse: what is added at strength 1, and at strength -1. Each was fitted to the
            budget, so one is not the other's negative.
        means, spread: each site's difference of means, and the typical spread of its values.
        sites, concept, toward, keep, method, max_kl: as `steer` was given or chose them.
        kl: the measured KL divergence of `vectors` and of `reverse`, in nats for each token.
        drift: the most that a kept concept's readout moved at any site, as a share of the gap
            between its classes.
        layers: for each site, the number of the decoder-only model's block that it ends, or -1.
        biases: for each site, the bias that can take its vector; empty if none can.
        architecture: the model's type in transformers, if it has one.

    >>> model, batches, plain = tiny_language_model
    >>> tcr.models.steer(model, batches, "high", plain).vectors.shape
    (2, 16)
    """

    vectors: Float[Array, "sites d"]
    reverse: Float[Array, "sites d"]
    means: Float[Array, "sites d"]
    spread: Float[Array, "sites 1"]
    sites: tuple[str, ...] = eqx.field(static=True)
    concept: str = eqx.field(static=True)
    toward: str = eqx.field(static=True)
    keep: tuple[str, ...] = eqx.field(static=True)
    method: str = eqx.field(static=True)
    max_kl: float = eqx.field(static=True)
    kl: tuple[float, ...] = eqx.field(static=True)
    drift: float = eqx.field(static=True)
    layers: tuple[int, ...] = eqx.field(static=True)
    biases: tuple[str, ...] = eqx.field(static=True)
    architecture: str = eqx.field(static=True)

    def __getitem__(self, site: str) -> Offset:
        if site not in self.sites:
            raise ValueError(f"There is no site {site!r}. Use any of {list(self.sites)}.")
        return Offset(self.vectors[self.sites.index(site)])

    def at(self, strength: Any = 1.0) -> Float[Array, "sites d"]:
        """What is added at this strength. The KL grows about as its square."""
        strength = as_scalar(strength, "strength", -np.inf)
        xp: Any = jnp if is_traced(self, strength) else np
        return xp.abs(strength) * xp.where(strength < 0, self.reverse, self.vectors)

    @contextlib.contextmanager
    def applied(self, model: Any, strength: float = 1.0) -> Iterator[Any]:
        """Within this context every pass of a PyTorch model is steered, also in `generate`.

        Compiled code runs uncompiled meanwhile. It raises if a pass misses a site.
        """
        if not is_torch(model):
            raise ValueError("A JAX model cannot change in place. Call `steering.wrap(model)`.")
        from ._torch._applied import applied
        from ._torch._hooks import adder

        pairs = zip(self.sites, np.array(self.at(strength)), strict=True)
        with applied(model, [(site, adder(site, vector)) for site, vector in pairs]):
            yield model

    def wrap(self, model: Any, strength: Any = 1.0) -> Any:
        """An NNX, Equinox or bound Linen model with the edit, to be called like the model.

        It shares the model's parameters and caches. Under `jit`, `strength` may be traced.

        >>> model, batches, plain = tiny_language_model
        >>> steering = tcr.models.steer(model, batches, "high", plain)
        >>> jax.vmap(steering.wrap(model, strength=-1))(plain[0]).shape
        (64, 12, 20)
        """
        if is_torch(model):
            raise ValueError("For a PyTorch model, use `with steering.applied(model):`.")
        offsets = map(Offset, jnp.asarray(self.at(strength)))
        return wrap(model, dict(zip(self.sites, offsets, strict=True)))

    def fold(self, model: Any, strength: float = 1.0) -> Any:
        """A plain copy of the model with the vectors in its biases. It raises if it has none."""
        if "" in self.biases:
            raise ValueError(
                f"The edit at {self.sites[self.biases.index('')]!r} cannot be folded, because that "
                "module does not end by adding a bias. Use `applied` or `wrap`, or export to gguf."
            )
        amounts = list(zip(self.biases, np.array(self.at(strength)), strict=True))
        if not is_torch(model):
            return with_biases(model, amounts)
        from ._torch._fold import with_biases as with_torch_biases

        return with_torch_biases(model, amounts)

    def to_gguf(self, path: str | PathLike[str], strength: float = 1.0) -> ExportCheck:
        """Write a control vector for llama.cpp, once it has been read back and compared."""
        for site, layer in zip(self.sites, self.layers, strict=True):
            if layer < 1:
                raise ValueError(
                    "llama.cpp adds vectors only after the blocks of a model without an encoder, "
                    f"and not after the first, so it cannot steer at {site!r}. Steer such a model "
                    "at the default sites, or use `fold`."
                )
        vectors = dict(zip(self.layers, np.array(self.at(strength), np.float32), strict=True))
        about = f"At strength {strength:g}. {' '.join(self.headlines)}"
        return write_control_vector(path, vectors, self.architecture, about)

    @property
    def headlines(self) -> list[str]:
        """What was measured in the fit, as sentences."""
        lines = [
            f"It steers {self.concept!r} toward {self.toward!r} at a KL of {self.kl[0]:.3g} nats "
            f"for each token, and away at {self.kl[1]:.3g}, within a budget of {self.max_kl:g}."
        ]
        if self.keep:
            lines.append(
                f"No readout of {', '.join(map(repr, self.keep))} moves by more than "
                f"{self.drift:.1%} of the gap between classes."
            )
        return lines

    def _text(self) -> list[str | Grid]:
        sizes = np.sqrt(np.square(self.vectors).mean(1)) / np.asarray(self.spread)[:, 0]
        columns = self.sites, [f"{own:.2f}" for own in sizes], [own or "–" for own in self.biases]
        rows = [list(row) for row in zip(*columns, strict=True)]
        return [*self.headlines, Grid(["Site", "Size over the spread", "Folds into"], rows)]
