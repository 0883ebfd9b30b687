"""INLP: iterative null-space projection (Ravfogel et al., 2020)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from tcrjax.core import (
    Sample,
    as_sample,
    as_setting,
    cast_like,
    centre,
    check_count,
    compiled,
    safe_divide,
    safe_sqrt,
)

from ._catalogue import catalogued
from ._eraser import Eraser, make_eraser
from ._linear_probe import fit_probe, probe_score
from ._orthogonal import project_out
from ._rows import (
    each_concept,
    independent_columns,
    nan_unless_finite,
    typical_spread,
    validation_sample,
)

USUAL_ROUNDS = 35
NEW_DIRECTION = 1e-3  # the share of a probe's length that must lie outside what is removed


@catalogued(
    "inlp",
    linear=True,
    # A strong penalty turns the probe toward the class means, which fewer rounds remove.
    grid=lambda width, rank: [
        {"C": C, "rounds": max(min(120, (width - 1) // rank), 1)} for C in (1.0, 1e-4)
    ],
    rounds=(1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 35, 50, 70, 95),
    probed=True,
    compared=3,
)
def inlp(
    features: Any,
    concept: Any,
    *,
    task: Any = None,
    weights: Any = None,
    key: Any = None,
    validation: Any = None,
    rounds: int | None = None,
    C: Any = 1.0,
    min_score: Any = None,
) -> Eraser:
    """Fit a linear probe, project out its weights, and repeat.

    The result is an orthogonal projection, with no guarantee. A round removes one direction per
    continuous column, and one fewer than there are classes. `first_rounds` gives the eraser of
    fewer rounds without refitting, and `history` holds the probes' best score in each round.

    Args:
        features, concept, weights: as for `leace`.
        task, key: not used.
        validation: `(features, concept)`, on which `min_score` is judged instead of the
            fitting rows.
        rounds: the most rounds; 35 by default, or the width if that is less.
        C: the inverse penalty of the logistic or ridge probe, on features scaled to order 1.
        min_score: discard a probe that saves no more than this share of the best constant's
            loss, and stop once all are discarded. With 0 and `validation`, it stops at chance.

    >>> eraser = tcr.erasers.inlp(features, concept, rounds=2)
    >>> round(float(jnp.trace(eraser(jnp.eye(4)))))
    2
    """
    sample = as_sample(features, concept, weights, "concept")
    usual = min(USUAL_ROUNDS, sample.features.shape[1])
    settings = {"C": as_setting(C, "C", strict=True)}
    held_out = None
    if min_score is not None:
        settings["min_score"] = as_setting(min_score, "min_score", -np.inf, 1)
        held_out = None if validation is None else validation_sample(validation, sample)
    return _fit(
        sample, held_out, check_count(usual if rounds is None else rounds, "rounds"), settings
    )


class _Round(NamedTuple):
    basis: Float[Array, "d r"]
    history: Float[Array, "rounds"]
    played: Int[Array, ""]
    removed_any: Bool[Array, ""]
    remaining: list[Float[Array, "_ d"]]  # of the fitting rows, and of any held-out rows


@compiled
def _fit(sample: Sample, held_out: Sample | None, rounds: int, settings: dict[str, Any]) -> Eraser:
    sample = sample.clean()
    settings = cast_like(settings, sample.features)
    weights = sample.pooled().weights
    centred, mean = centre(sample.features, weights)
    judged = sample if held_out is None else held_out.clean()
    rows = (
        [centred]
        if held_out is None
        else [centred, judged.features.astype(mean.dtype) - mean[None]]
    )
    rounding = 30 * jnp.finfo(mean.dtype).eps * typical_spread(centred, weights)
    independent = np.array(independent_columns(sample.layout))

    def play_round(state: _Round) -> _Round:
        basis, history, index, _, remaining = state
        left, judged_left = remaining[0], remaining[-1]
        # Rescaling each round keeps a removed column of large units from hiding the rest.
        spread = typical_spread(left, weights)
        factor = safe_divide(1, jnp.where(spread <= rounding, 0, spread))
        slopes, scores = [], []
        for one, judge in zip(
            each_concept(sample.with_features(left * factor)),
            each_concept(judged.with_features(judged_left * factor)),
            strict=True,
        ):
            probe = fit_probe(one, settings["C"])
            scores.append(probe_score(probe, judge))
            slopes.append(jnp.where(scores[-1] <= settings.get("min_score", -jnp.inf), 0, probe))
        found = jnp.concatenate(slopes)[independent, :-1]
        grown = _extend(basis, found, index * len(independent))
        history = history.at[index].set(jnp.stack(scores).max())
        new = jax.lax.dynamic_slice_in_dim(grown, index * len(found), len(found), axis=1)
        remaining = [part - part @ new @ new.T for part in remaining]
        # The probes are deterministic, so a round that removes nothing would repeat forever.
        return _Round(grown, history, index + 1, (new != 0).any(), remaining)

    empty = jnp.zeros((len(mean), rounds * len(independent)), mean.dtype)
    basis, history, played, *_ = jax.lax.while_loop(
        lambda state: state.removed_any & (state.played < rounds),
        play_round,
        _Round(empty, jnp.zeros(rounds, mean.dtype), jnp.array(0), jnp.array(True), rows),
    )
    history = history[jnp.minimum(jnp.arange(rounds), played - 1)]
    stage = project_out(nan_unless_finite(nan_unless_finite(basis, sample), judged))
    return make_eraser("inlp", [stage], history, rounds=rounds, **settings)


def _extend(
    basis: Float[Array, "d r"], directions: Float[Array, "m d"], start: Array
) -> Float[Array, "d r"]:
    """Gram-Schmidt into the columns from `start` on. One that adds nothing is left at zero."""

    def add(index: Array, basis: Array) -> Array:
        direction = new = directions[index]
        for _ in range(2):  # once is not orthogonal in floating point
            new = new - basis @ (new @ basis)
        length = safe_sqrt(new @ new)
        known = length <= NEW_DIRECTION * safe_sqrt(direction @ direction)
        return basis.at[:, start + index].set(safe_divide(new, jnp.where(known, 0, length)))

    return jax.lax.fori_loop(0, len(directions), add, basis)
