"""RLACE: relaxed linear adversarial concept erasure (Ravfogel et al., 2022)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from tcrjax.core import (
    Sample,
    as_sample,
    as_settings,
    cast_like,
    check_count,
    check_width,
    padded,
    promptly_compiled,
    require_key,
)
from tcrjax.editing import linear
from tcrjax.numerics import batch_drawer

from ._catalogue import Options, catalogued
from ._eraser import Eraser, make_eraser
from ._projections import Probe, fit_probe, probe_loss, probe_score, project_out
from ._rows import each_concept, independent_columns, isotropic, nan_unless_finite, require_classes

CHECK_EVERY = 500  # steps between fresh probes of the rounded projection
JUDGE_PENALTY = 1e-4  # of those probes, on the mean loss


@catalogued(
    "rlace",
    linear=True,
    needs_key=True,
    needs_classes=True,
    fallback=[{"steps": 75_000}],
    probed=True,
)
def rlace(
    features: Any,
    concept: Any,
    *,
    task: Any = None,
    weights: Any = None,
    key: PRNGKeyArray | None = None,
    validation: Any = None,
    rank: int | None = None,
    steps: int = 10_000,
    batch_size: int = 128,
    learning_rate: Any = 0.005,
    weight_decay: Any = 1e-4,
    tolerance: Any = 1e-3,
    spare_rank: int = 8,
) -> Eraser:
    """Find the `rank` directions whose removal most hurts a logistic probe that fights back.

    The probe and a relaxed projection take turns at gradient steps. At intervals the projection
    is rounded to an orthogonal one and judged by a fresh probe on the fitting rows; the best is
    returned, and `history` holds those probes' scores. There is no guarantee.

    Args:
        features, weights: as for `leace`.
        concept: classes, or several concepts of classes.
        task, validation: not used.
        key: the source of randomness. Required.
        rank: the number of directions removed; by default one fewer than there are classes.
        steps: the most turns that each player takes.
        batch_size: the rows in each turn.
        learning_rate, weight_decay: of both players' SGD, on features scaled to order 1.
        tolerance: stop once a fresh probe saves no more than this share of the labels' entropy.
        spare_rank: how far the rank of the relaxed projection may exceed `rank`. A step costs
            width × (`rank` + `spare_rank`)², and the width itself lifts the limit.

    >>> eraser = tcr.erasers.rlace(features, concept, key=jax.random.key(0))
    >>> bool(tcr.describe(eraser(features), concept).scores[0] < 0.01)
    True
    """
    sample = as_sample(features, concept, weights, "concept")
    check_width(sample.features.shape[1])
    require_classes(sample.layout, "rlace")
    width = sample.features.shape[1]
    rank = check_count(len(independent_columns(sample.layout)) if rank is None else rank, "rank")
    if rank >= width:
        raise ValueError(f"`rank` is {rank}, which leaves none of the {width} columns. Lower it.")
    sizes = {
        "rank": rank,
        "steps": check_count(steps, "steps"),
        "batch_size": check_count(batch_size, "batch_size"),
        "spare_rank": check_count(spare_rank, "spare_rank", 0),
    }
    settings = as_settings(
        learning_rate=learning_rate, weight_decay=weight_decay, tolerance=tolerance
    )
    sample = padded(sample, batch_size=batch_size)
    return _fit(sample, sizes, settings, require_key(key, "rlace"))


class Relaxed(NamedTuple):
    """A point of the Fantope by its leading eigenpairs, in ascending order."""

    values: Float[Array, "t"]
    vectors: Float[Array, "d t"]

    def remove(self, rows: Float[Array, "m d"]) -> Float[Array, "m d"]:
        return rows - (rows @ self.vectors * self.values[None]) @ self.vectors.T

    def moved(self, shrink: Array, left: Array, right: Array, rank: int) -> "Relaxed":
        """`shrink * Q + sym(leftᵀ right)`, projected. Only the span of those terms is searched."""
        span, _ = jnp.linalg.qr(jnp.concatenate([self.vectors, left.T, right.T], axis=1))
        old, change = span.T @ self.vectors, (left @ span).T @ (right @ span)
        small = shrink * (old * self.values[None]) @ old.T + change
        values, vectors = nearest_relaxed(small, rank, len(self.values))
        return Relaxed(values, span @ vectors)


def nearest_relaxed(matrix: Float[Array, "d d"], rank: int, tracked: int) -> Relaxed:
    """Project onto the matrices with trace `rank` and at most `tracked` eigenvalues in (0, 1]."""
    values, vectors = jnp.linalg.eigh(matrix, symmetrize_input=True)
    values, vectors = values[-tracked:], vectors[:, -tracked:]
    # The trace is piecewise linear in the shift, so interpolating between its kinks is exact.
    kinks = -jnp.sort(-jnp.concatenate([values, values - 1]))
    traces = jnp.clip(values[None] - kinks[:, None], 0, 1).sum(axis=1)
    return Relaxed(jnp.clip(values - jnp.interp(rank, traces, kinks), 0, 1), vectors)


@promptly_compiled
def _fit(sample: Sample, sizes: Options, settings: Options, key: PRNGKeyArray) -> Eraser:
    sample = isotropic(sample.clean())
    rows, layout = sample.features, sample.layout
    width, settings = rows.shape[1], cast_like(settings, rows)
    rank, steps, rate = sizes["rank"], sizes["steps"], settings["learning_rate"]
    shrink = 1 - rate * settings["weight_decay"]
    eraser_key, probe_key, steps_key = jax.random.split(key, 3)
    draw = batch_drawer(sample, sizes["batch_size"])

    def gradient(probe: Probe, relaxed: Relaxed, batch: Sample) -> Probe:
        """Of the loss in the weights that meet the unedited rows, which serves both players."""

        def loss(seen: Probe) -> Array:
            parts = enumerate(each_concept(batch))
            return jnp.stack(
                [probe_loss(seen[layout.columns_of([i])], one) for i, one in parts]
            ).sum()

        return jax.grad(loss)(_through(probe, relaxed))

    def turn(index: Array, players: tuple[Relaxed, Probe]) -> tuple[Relaxed, Probe]:
        relaxed, probe = players
        first, second = map(draw, jax.random.split(jax.random.fold_in(steps_key, index)))
        pull = gradient(probe, relaxed, first)[:, :-1]
        relaxed = relaxed.moved(shrink, -rate * probe[:, :-1], pull, rank)
        return relaxed, shrink * probe - rate * _through(gradient(probe, relaxed, second), relaxed)

    def judge(basis: Float[Array, "d r"]) -> Float[Array, ""]:
        left = each_concept(sample.with_features(rows - rows @ basis @ basis.T))
        probes = [fit_probe(one, 1 / (JUDGE_PENALTY * one.weights.sum())) for one in left]
        return jnp.stack(list(map(probe_score, probes, left))).max()

    def play(state: tuple[Any, ...]) -> tuple[Any, ...]:
        players, best, history, check = state
        last = jnp.minimum((check + 1) * CHECK_EVERY, steps)
        players = jax.lax.fori_loop(check * CHECK_EVERY, last, turn, players)
        basis = players[0].vectors[:, -rank:]
        score = judge(basis)
        best = jnp.where(score > history.min(), best, basis)
        return players, best, history.at[check].set(score), check + 1

    noise = 0.1 * jax.random.normal(eraser_key, (width, width), rows.dtype)
    relaxed = nearest_relaxed(noise, rank, min(rank + sizes["spare_rank"], width))
    start = cast_like(linear(width, sample.concepts.columns.shape[1], key=probe_key), rows)
    checks = -(-steps // CHECK_EVERY)
    _, best, history, played = jax.lax.while_loop(
        lambda state: (state[3] < checks) & (state[2].min() > settings["tolerance"]),
        play,
        (
            (relaxed, jnp.column_stack([start.matrix.T, start.bias])),
            relaxed.vectors[:, -rank:],
            jnp.full(checks, jnp.inf, rows.dtype),
            jnp.array(0),
        ),
    )
    history = history[jnp.minimum(jnp.arange(checks), played - 1)]
    stage = project_out(nan_unless_finite(best, sample))
    return make_eraser("rlace", [stage], history, **sizes, **settings)


def _through(probe: Probe, relaxed: Relaxed) -> Probe:
    return probe.at[:, :-1].set(relaxed.remove(probe[:, :-1]))
