"""INLP: iterative null-space projection (Ravfogel et al., 2020)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from tcrjax.core import (
    Concepts,
    Layout,
    Sample,
    as_sample,
    as_setting,
    cast_like,
    centre,
    check_count,
    padded,
    promptly_compiled,
    require_key,
    safe_divide,
    safe_sqrt,
)

from ._catalogue import catalogued
from ._eraser import Eraser, concept_and_task, make_eraser
from ._projections import fit_probe, probe_score, project_out
from ._rows import (
    each_concept,
    independent_columns,
    nan_unless_finite,
    require_one_label,
    typical_spread,
    validation_sample,
)

USUAL_ROUNDS = 35
NEW_DIRECTION = 1e-3  # the share of a probe's length that must lie outside what is removed
# The strongest penalty, in units of the features' total variance. The loss curves by at most that
# variance, so the probe then lies along the concept's covariance, whatever the rows and spectrum.
STRONGEST = 1e5


@catalogued(
    "inlp",
    linear=True,
    # A strong penalty turns the probe toward the class means, which fewer rounds remove. How small
    # a C that takes depends on the rows, so the grid ends at the limit.
    grid=lambda width, rank: [
        {"C": C, "rounds": max(min(120, (width - 1) // rank), 1)} for C in (1.0, 1e-4, 0.0)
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
    by_class: bool = False,
    dropout: Any = None,
    autoregressive: bool = True,
) -> Eraser:
    """Fit a linear probe, project out its weights, and repeat.

    The result is an orthogonal projection, with no guarantee. A round removes one direction per
    continuous column, and one fewer than there are classes. `first_rounds` gives the eraser of
    fewer rounds without refitting, and `history` holds the probes' best score in each round.

    Args:
        features, concept, weights: as for `leace`.
        task: one label with classes, for `by_class`.
        key: the source of randomness, for `by_class` and `dropout`.
        validation: `(features, concept)`, on which `min_score` is judged instead of the
            fitting rows. With `by_class` it needs the task too, as a third part.
        rounds: the most rounds; 35 by default, or the width if that is less.
        C: the inverse penalty of the logistic or ridge probe, on features scaled to order 1.
            0 is the limit of a strong penalty, in which one round removes the class means' span.
        min_score: discard a probe that saves no more than this share of the best constant's
            loss, and stop once all are discarded. With 0 and `validation`, it stops at chance.
        by_class: fit each round on the rows of one task class, drawn at random, so that the probe
            cannot read the concept through the task.
        dropout: the share of the probe's inputs that are set to their mean, afresh in each round.
        autoregressive: whether a probe sees what earlier rounds left, or the features as they
            came. Without `by_class` or `dropout`, the latter finds one probe only.

    >>> eraser = tcr.erasers.inlp(features, concept, rounds=2)
    >>> round(float(jnp.trace(eraser(jnp.eye(4)))))
    2
    """
    sample, tasks = concept_and_task(features, concept, task if by_class else None, weights)
    usual = min(USUAL_ROUNDS, sample.features.shape[1])
    settings = {"C": as_setting(C, "C")}
    if dropout is not None:
        settings["dropout"] = as_setting(dropout, "dropout", 0, 1)
    if by_class:
        require_one_label(tasks, "task", "by_class")
    parts = [(sample, tasks)]
    if min_score is not None:
        settings["min_score"] = as_setting(min_score, "min_score", -np.inf, 1)
        if validation is not None:
            held_out = validation_sample(validation, sample)
            parts.append((held_out, tasks and _validation_task(validation, tasks.layout)))
    key = require_key(key, "inlp") if by_class or dropout is not None else None
    rounds = check_count(usual if rounds is None else rounds, "rounds")
    return _fit(list(map(padded, parts)), rounds, bool(autoregressive), settings, key)


def _validation_task(validation: Any, like: Layout) -> Concepts:
    if len(validation) < 3 or validation[2] is None:
        raise ValueError("`by_class` needs the task too: `validation=(features, concept, task)`.")
    task = as_sample(validation[0], validation[2], None, "validation", like=like).concepts
    require_one_label(task, "validation[2]", "by_class")
    return task


def _members(sample: Sample, task: Concepts | None) -> Float[Array, "n classes"]:
    """The weight of each row in each task class. Without a task, all are of one class."""
    if task is None:
        return sample.weights[:, None]
    labelled = sample.with_concepts(task).clean().pooled()
    return labelled.concepts.one_hot() * labelled.weights[:, None]


class _Round(NamedTuple):
    basis: Float[Array, "d r"]
    history: Float[Array, "rounds"]
    played: Int[Array, ""]
    goes_on: Bool[Array, ""]
    remaining: list[Float[Array, "_ d"]]  # of the fitting rows, and of any held-out rows


@promptly_compiled
def _fit(
    parts: list[tuple[Sample, Concepts | None]],
    rounds: int,
    autoregressive: bool,
    settings: dict[str, Any],
    key: PRNGKeyArray | None,
) -> Eraser:
    """`parts` holds the fitting rows and any held-out rows, each with its task if `by_class`."""
    parts = [(own.clean(), task) for own, task in parts]
    (sample, task), (judged, _) = parts[0], parts[-1]
    settings = cast_like(settings, sample.features)
    weights = sample.pooled().weights
    centred, mean = centre(sample.features, weights)
    rows = [centred, judged.features.astype(mean.dtype) - mean[None]][: len(parts)]
    members = [_members(*part) for part in parts]
    C = jnp.maximum(settings["C"], 1 / (STRONGEST * len(mean) * weights.sum()))
    rounding = 30 * jnp.finfo(mean.dtype).eps * typical_spread(centred, weights)
    independent = np.array(independent_columns(sample.layout))

    def play_round(state: _Round) -> _Round:
        basis, history, index, _, remaining = state
        left, judged_left = remaining[0], remaining[-1]
        # Rescaling each round keeps a removed column of large units from hiding the rest.
        spread = typical_spread(left, weights)
        factor = safe_divide(1, jnp.where(spread <= rounding, 0, spread))
        inputs, drawn = left * factor, jnp.array(0)
        if key is not None:
            class_key, dropout_key = jax.random.split(jax.random.fold_in(key, index))
            present = weights @ members[0] > 0
            drawn = jax.random.categorical(class_key, jnp.where(present, 0.0, -jnp.inf))
            if "dropout" in settings:
                kept = jax.random.bernoulli(dropout_key, 1 - settings["dropout"], inputs.shape)
                inputs = safe_divide(jnp.where(kept, inputs, 0), 1 - settings["dropout"])
        slopes, scores = [], []
        for one, judge in zip(
            each_concept(Sample(inputs, sample.concepts, members[0][:, drawn])),
            each_concept(Sample(judged_left * factor, judged.concepts, members[-1][:, drawn])),
            strict=True,
        ):
            probe = fit_probe(one, C)
            if key is not None:  # the class drawn may hold no label of this concept
                probe = jnp.where(one.weights.sum() == 0, 0, probe)
            scores.append(probe_score(probe, judge))
            slopes.append(jnp.where(scores[-1] <= settings.get("min_score", -jnp.inf), 0, probe))
        found = jnp.concatenate(slopes)[independent, :-1]
        grown = _extend(basis, found, index * len(independent))
        history = history.at[index].set(jnp.stack(scores).max())
        new = jax.lax.dynamic_slice_in_dim(grown, index * len(found), len(found), axis=1)
        if autoregressive:
            remaining = [part - part @ new @ new.T for part in remaining]
        # Without randomness, a round that removes nothing would repeat forever.
        return _Round(grown, history, index + 1, (new != 0).any() | (key is not None), remaining)

    empty = jnp.zeros((len(mean), rounds * len(independent)), mean.dtype)
    basis, history, played, *_ = jax.lax.while_loop(
        lambda state: state.goes_on & (state.played < rounds),
        play_round,
        _Round(empty, jnp.zeros(rounds, mean.dtype), jnp.array(0), jnp.array(True), rows),
    )
    history = history[jnp.minimum(jnp.arange(rounds), played - 1)]
    basis = jnp.where(jnp.isfinite(members[0]).all(), basis, jnp.nan)
    stage = project_out(nan_unless_finite(nan_unless_finite(basis, sample), judged))
    modes = {} if autoregressive else {"autoregressive": False}
    modes |= {} if task is None else {"by_class": True}
    return make_eraser("inlp", [stage], history, rounds=rounds, **settings, **modes)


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
