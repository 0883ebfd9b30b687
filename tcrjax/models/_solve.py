"""From a site's moments to its eraser."""

import dataclasses
import warnings
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from tcrjax.core import Layout, is_traced
from tcrjax.erasers import Eraser, leace
from tcrjax.numerics import Moments

from ._tally import Tally, require_labels

ORTHOGONAL = {"leace": False, "sal": True}
METHODS = tuple(ORTHOGONAL)
# A much lower cap turns the edit onto a stream's massive activations, which the model needs.
RESTRAINT = {"shrinkage": True, "max_norm": 16}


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
        xp: Any = jnp if is_traced(found, self.offset) else np
        # Without an offset, the least edit is that of rows whose mean is taken to be 0.
        kept = xp.asarray(self.offset, found.origin.dtype)
        about_zero = found.covariance + (1 - kept) * xp.outer(found.mean, found.mean)
        white = xp.eye(len(about_zero), dtype=about_zero.dtype) * about_zero.diagonal().mean()
        found = dataclasses.replace(
            found,
            origin=kept * found.origin,
            shift=kept * found.shift,
            covariance=white if ORTHOGONAL[self.method] else about_zero,
        )
        eraser = leace(found, **self.options)
        settings = eraser.settings | {"offset": jnp.asarray(self.offset, bool)}
        # Sites are stacked, and fitted again under `jit`, so all must hold the same arrays.
        stages = (dataclasses.replace(eraser.stages[0], rest=None),)  # type: ignore[call-arg]
        return dataclasses.replace(eraser, stages=stages, settings=settings, method=self.method)

    def fit(self, tally: Tally, *pooled: Tally) -> Eraser:
        """The least edit of `tally`'s rows, after which no concept covaries with its own rows."""
        parts = [require_labels(n, own.of(n)) for own in (tally, *pooled) for n in own.names]
        whole: Any = tally.all_rows()
        variance: Any = np.concatenate([part.concept_variance for part in parts])
        mean: Any = np.concatenate([whole.mean, 0 * variance])  # the labels' means are not used
        cross: Any = np.hstack([part.cross for part in parts])
        layout = Layout(part.layout[0] for part in parts)
        found = Moments(whole.count, mean, 0 * mean, whole.covariance, cross, variance, layout)
        with warnings.catch_warnings():  # `scrub` goes on to measure what this could only doubt
            warnings.filterwarnings("ignore", "Precision was lost")
            return self.solve(found)
