"""From a site's moments to its eraser."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tcrjax.core import Layout
from tcrjax.erasers import Eraser, leace
from tcrjax.numerics import Moments

from ._tally import Tally, require_labels

METHODS = "leace", "sal"
# A LayerNorm's output has a direction of rounding error alone, which float64 would read from.
ROUNDING = 1e-8


class Recipe(NamedTuple):
    """`options` are those of `leace`."""

    method: str
    offset: Any
    options: dict[str, Any]

    @staticmethod
    def of(eraser: Eraser) -> "Recipe":
        if eraser.method not in METHODS:
            raise ValueError("A control has no fit to repeat. Use the fitted scrubber.")
        options = dict(eraser.settings)
        return Recipe(eraser.method, options.pop("offset"), options)

    def solve(self, found: Moments) -> Eraser:
        # Without an offset, the least edit is that of rows whose mean is taken to be 0.
        kept = jnp.asarray(self.offset, found.origin.dtype)
        about_zero = found.covariance + (1 - kept) * jnp.outer(found.mean, found.mean)
        white = jnp.eye(len(about_zero), dtype=about_zero.dtype)
        found = dataclasses.replace(
            found,
            origin=kept * found.origin,
            shift=kept * found.shift,
            covariance=white if self.method == "sal" else about_zero,
        )
        eraser = leace(found, **self.options)
        settings = eraser.settings | {"offset": jnp.asarray(self.offset, bool)}
        return dataclasses.replace(eraser, settings=settings, method=self.method)

    def fit(self, tally: Tally) -> Eraser:
        """The least edit of all rows, after which no concept covaries with its own."""
        with jax.enable_x64(True):
            parts = [require_labels(name, tally.of(name)) for name in tally.names]
            whole: Any = tally.all_rows()
            variance = np.concatenate([part.concept_variance for part in parts])
            mean = jnp.asarray(np.concatenate([whole.mean, 0 * variance]))
            cross = jnp.asarray(np.hstack([part.cross for part in parts]))
            layout = Layout(part.layout[0] for part in parts)
            covariance = whole.covariance + jnp.diag(ROUNDING * jnp.diag(whole.covariance))
            sizes = whole.count, mean, 0 * mean, covariance, cross, jnp.asarray(variance)
            eraser = jax.tree.map(np.asarray, self.solve(Moments(*sizes, layout)))
        return jax.tree.map(jnp.asarray, eraser)  # in float32, unless x64 is on
