"""Erasure counts, each with the procedure that produced it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from tcrjax.core import Grid, Sample, as_setting, check_count, compiled, require_key, worst
from tcrjax.frames import takes_frames

from ._float64 import in_float64
from ._maps import as_exact, as_form, as_maps
from ._problem import Problem, check_rows, sample_problem, sourced_sample
from ._procedure import EXACT_METRICS, METRICS, Procedure, Stated, as_procedure
from ._recurrence import Run, Scores

SEQUENTIAL_STEPS = 200  # raw projectors may approach their limit without ever reaching it

Table = dict[str, dict[str, Array]]


class Count(Run, Stated):
    """How many erasures a procedure made. This is not a dimension of the concept.

    Attributes:
        count: the number of accepted steps; -1 if the input was not finite.
        rank: the rank of `I - edit`, which is how many directions were changed.
        retained_rank: the rank of `edit`.
        censored: whether another step would have been accepted after `max_steps`.
        r2, auroc, angle_error: the probe's scores after 0, 1, ... edits; NaN if not measured.
        edit: the final `T`. Centred rows, in the mapped coordinates, are edited as `rows @ T`.
        reads, writes: step k multiplies the edit by `I - reads[k] @ writes[k]`.
        across_metrics: the "count", "rank" and "censored" that each metric gives.
        procedure: the `Procedure`.
        status: a `Status` code, over all the metrics.

    >>> counted = tcr.audit.population_erasure([[2, 1], [1, 1]], [0.8, 0])
    >>> {name: int(row["count"]) for name, row in counted.across_metrics.items()}
    {'covariance': 1, 'euclidean': 2}
    """

    across_metrics: Table

    @property
    def depends_on_metric(self) -> Bool[Array, ""]:
        counts = jnp.stack([row["count"] for row in self.across_metrics.values()])
        return counts.min(axis=0) != counts.max(axis=0)

    def edit_after(self, steps: int) -> Float[Array, "d d"]:
        """The edit after that many steps, or the final one if there were fewer."""
        return _compose(self.reads, self.writes, jnp.asarray(check_count(steps, "steps", 0)))

    def _text(self) -> list[str | Grid]:
        def counted(count: Array, rank: Array, censored: Array) -> str:
            return f"count {count}{' (censored)' if censored.any() else ''}, rank {rank}"

        others = (
            f"  in the {name} metric: {counted(**row)}" for name, row in self.across_metrics.items()
        )
        return [counted(self.count, self.rank, self.censored), self.statement, *others]


@compiled
def _compose(reads: Array, writes: Array, steps: Any) -> Array:
    def step(index: Array, edit: Array) -> Array:
        return edit - edit @ reads[index] @ writes[index]

    identity = jnp.eye(reads.shape[1], dtype=reads.dtype)
    return jax.lax.fori_loop(0, jnp.minimum(steps, len(reads)), step, identity)


def population_erasure(
    cov: Any,
    cross_cov: Any,
    ridge: Any = 0.0,
    metric: Any = None,
    penalty: Any = None,
    *,
    mapping: Any = None,
    transport: str = "both",
    recurrence: str = "cumulative",
    orientation: str = "all",
    tolerance: Any = None,
    max_steps: int | None = None,
    concept_variance: Any = 1.0,
) -> Count:
    """Erase with ridge probes until no cross-covariance is left, from exact moments.

    Args:
        cov: the features' covariance, of shape (d, d).
        cross_cov: their covariance with the concept, of shape (d,) or (d, q).
        metric, penalty: "euclidean" (the default), "covariance" or a positive-definite matrix.
        mapping: an invertible `A`, to erase `X @ A`. The other arguments still describe `X`.
        tolerance: 1e-10 by default, or 1e-5 if a matrix arrives in float32.
        max_steps: by default, enough that a cumulative count is never censored.
        concept_variance: of each concept column. It only scales `r2`.
        ridge, transport, recurrence, orientation: as for `Procedure`.

    >>> sheared = tcr.audit.shear(1.0, 2)
    >>> for transport in ("both", "neither"):
    ...     counted = tcr.audit.population_erasure(
    ...         np.eye(2), [0.8, 0], mapping=sheared, transport=transport
    ...     )
    ...     print(counted.count, counted.departures)
    1 ()
    2 ('the metric is not transported',)
    """
    cov, cross = as_form(cov, "cov", definite=False), as_exact(cross_cov, "cross_cov")
    width = len(cov)
    if cross.ndim not in (1, 2) or len(cross) != width or not cross.size:
        raise ValueError(
            f"`cross_cov` has shape {cross.shape}, but `cov` has {width} features. "
            f"Give it shape ({width},) or ({width}, q)."
        )
    cross = cross.reshape(width, -1)
    variance = as_setting(concept_variance, "concept_variance", strict=True)
    if variance.shape not in ((), cross.shape[1:]):
        raise ValueError(
            f"`concept_variance` must be one number or {cross.shape[1]}, one a column."
        )
    metric, penalty = ("euclidean" if form is None else form for form in (metric, penalty))
    if tolerance is None:
        named = {"metric": metric, "penalty": penalty}
        forms = [as_exact(m, name) for name, m in named.items() if not isinstance(m, str)]
        tolerance = 1e-10 if all(m.dtype == np.float64 for m in (cov, cross, *forms)) else 1e-5
    if max_steps is None:
        max_steps = width if recurrence == "cumulative" else max(width, SEQUENTIAL_STEPS)
    procedure = Procedure(
        metric=metric,
        probe="ridge",
        ridge=ridge,
        penalty=penalty,
        recurrence=recurrence,
        orientation=orientation,
        stop="cross-covariance",
        max_steps=max_steps,
        tolerance=tolerance,
        holdout=0,
        transport=transport,
    )
    if procedure.metric not in (*EXACT_METRICS, "user"):
        raise ValueError(f"The {metric!r} `metric` is estimated from rows. Use `erasure_count`.")
    mapping = _as_mapping(mapping, width)
    run, table = _on_moments(cov, cross, variance, as_procedure(procedure, width), mapping)
    return Count(procedure, "population moments", **vars(run), across_metrics=table)


@takes_frames
def erasure_count(
    features: Any,
    concept: Any,
    procedure: Procedure | str | None = None,
    *,
    key: PRNGKeyArray | None = None,
    mapping: Any = None,
    groups: Any = None,
    weights: Any = None,
) -> Count:
    """Count the erasures that a named procedure makes, and those it would make in other metrics.

    Args:
        features, concept, weights: as for `describe`.
        procedure: a `Procedure`, or the name of a preset. Required: there is no neutral choice.
        key: draws the held-out rows and Adam's randomness. Required.
        mapping: an invertible `A`, to erase `features @ A`.
        groups: the source of each row. No source is on both sides of the held-out split.

    >>> counted = tcr.audit.erasure_count(features, concept, "covariance", key=jax.random.key(0))
    >>> int(counted.count), counted.specification["stopping rule"]
    (1, 'R² below 0.1; at most 8 steps')
    """
    sample, sources = sourced_sample(features, concept, weights, groups)
    procedure = as_procedure(procedure, sample.features.shape[1])
    described = check_rows(sample, sources, procedure)
    mapping, key = _as_mapping(mapping, sample.features.shape[1]), require_key(key, "erasure_count")
    run, table = on_rows(sample, sources, METRICS, procedure, mapping, key)
    return Count(procedure, described, **vars(run), across_metrics=table)


def _as_mapping(mapping: Any, width: int) -> Any:
    return np.eye(width) if mapping is None else as_maps(mapping, width, "mapping")


@in_float64
def _on_moments(
    cov: Array, cross: Array, variance: Array, procedure: Procedure, mapping: Array
) -> tuple[Run, Table]:
    cov = (cov + cov.T) / 2

    def judge(slopes: Array, _: Array) -> Scores:
        return Scores(((slopes * (2 * cross - cov @ slopes)).sum(axis=0) / variance).mean())

    return _across_metrics(Problem(cov, cross, judge), EXACT_METRICS, procedure, mapping)


@in_float64
def on_rows(
    sample: Sample, sources: Array, names: Any, procedure: Procedure, mapping: Array, key: Array
) -> tuple[Run, Table]:
    """The procedure's run, and the counts in its own metric and in those of `names`."""
    problem = sample_problem(sample, sources, procedure, key)
    return _across_metrics(problem, names, procedure, mapping)


def _across_metrics(
    problem: Problem, names: tuple[str, ...], procedure: Procedure, mapping: Array
) -> tuple[Run, Table]:
    names = tuple(dict.fromkeys((procedure.metric, *names)))
    metrics = jnp.stack([problem.form("metric", name, procedure, mapping) for name in names])
    runs = jax.lax.map(lambda metric: problem.run(procedure, mapping, metric), metrics)
    table = {
        name: {field: getattr(runs, field)[index] for field in ("count", "rank", "censored")}
        for index, name in enumerate(names)
    }
    own = jax.tree.map(lambda leaf: leaf[0], runs)
    return dataclasses.replace(own, status=worst(runs.status)), table
