"""Scores from rows of other sources than those that fitted the probe."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from tcrjax.core import Sample, centre, column_means, gram_rows, is_traced, safe_divide, standardise
from tcrjax.numerics import ridge_regression

from ._interactions import overlap
from ._score import Measurement

FOLDS = 5
PENALTIES = 1e-4, 1e-2, 1.0, 1e2  # on standardised columns, beside the mean squared error


def source_folds(sources: Int[np.ndarray, "n"], weights: Float[Array, "n"]) -> Int[Array, "n"]:
    """Whole sources, dealt in a fixed random order."""
    if not is_traced(sources, weights):
        count = len(np.unique(sources[np.asarray(weights) != 0]))
        if count < FOLDS:
            raise ValueError(
                f"Held-out scores need at least {FOLDS} sources, but there are {count}. Add rows "
                "of others, or name a finer `source`."
            )
        sources = np.unique(np.where(weights != 0, sources, sources.max()), return_inverse=True)[1]
        return np.random.default_rng(0).permutation(sources.max() + 1)[sources] % FOLDS
    return jnp.asarray(np.random.default_rng(0).permutation(len(sources)) % FOLDS)[sources]


def measure_held_out(
    sample: Sample, folds: Int[Array, "n"], normalize: bool
) -> tuple[Measurement, Measurement]:
    """The variance that ridge probes explain in folds that they did not see, and its overlap."""
    layout, columns, known = sample.layout, sample.concepts.columns, sample.concepts.known
    labelled = jnp.ones(columns.shape, bool) if known is None else known[:, layout.owners]
    weights = jnp.where(labelled, sample.weights[:, None], 0)
    sample = sample.with_features(standardise(sample.features, sample.weights)[0])
    if known is None:
        guesses = _guesses(sample, folds)
    else:
        parts = sample.map_concepts(lambda one, _: _guesses(one, folds))
        side_by_side = [jnp.moveaxis(part, 0, 2).reshape(*part.shape[1:3], -1) for part in parts]
        order = np.argsort(layout.columns_of(np.concatenate(layout.groups())))
        guesses = jnp.concatenate(side_by_side, axis=2)[..., order]

    def error(guess: Float[Array, "n m"]) -> Float[Array, "k"]:
        return layout.total(safe_divide((weights * (columns - guess) ** 2).sum(0), weights.sum(0)))

    total = error(safe_divide((weights * columns).sum(0), weights.sum(0))[None])
    errors = jax.vmap(error)(guesses)
    gained = jnp.maximum(total - errors.min(axis=0), 0) + 0 * errors.sum()
    best = jnp.take_along_axis(guesses, errors.argmin(axis=0)[layout.owners][None, None], axis=0)
    fitted = gram_rows(best[0], sample.weights)
    scores = Measurement(safe_divide(gained, total) if normalize else gained)
    return scores, Measurement(overlap(fitted.T @ fitted, layout))


def _guesses(sample: Sample, folds: Int[Array, "n"]) -> Float[Array, "penalties n m"]:
    inputs, columns = sample.features, sample.concepts.columns
    penalties = jnp.array(PENALTIES, inputs.dtype)

    def add_fold(guesses: Array, fold: Array) -> tuple[Array, None]:
        weights = jnp.where(folds == fold, 0, sample.weights)
        pair = gram_rows(inputs, weights), gram_rows(columns, weights)
        slopes = jax.lax.map(lambda penalty: ridge_regression(*pair, penalty), penalties)
        found = jnp.einsum("nd,pdm->pnm", inputs - column_means(inputs, weights)[None], slopes)
        found += centre(columns, weights)[1][None, None]
        return jnp.where((folds == fold)[None, :, None], found, guesses), None

    empty = jnp.zeros((len(PENALTIES), *columns.shape), inputs.dtype)
    return jax.lax.scan(add_fold, empty, jnp.arange(FOLDS, dtype=folds.dtype))[0]
