"""An erasure problem, given as population moments or as rows, in any coordinates."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from tcrjax.numerics import (
    Sample,
    centre,
    fit_logistic,
    in_turn,
    is_traced,
    safe_divide,
    shares,
    whitener,
)

from ._adam import Trainer, adam_trainer
from ._auroc import auroc
from ._float64 import NEGLIGIBLE
from ._maps import transport
from ._metrics import ledoit_wolf, oas
from ._procedure import Procedure
from ._recurrence import Frame, Scores, Trajectory, erase_repeatedly, make_frame, solve_ridge

FEWEST_HELD_OUT = 2


class Part(NamedTuple):
    """Rows less the means of the fitting rows."""

    features: Float[Array, "n d"]
    targets: Float[Array, "n q"]
    weights: Float[Array, "n"]


class Problem(NamedTuple):
    """`judge` scores coefficients and an intercept. A population has no `rows`."""

    covariance: Float[Array, "d d"]
    cross: Float[Array, "d q"]
    judge: Callable[[Float[Array, "d q"], Float[Array, "q"]], Scores]
    rows: Part | None = None
    adam: Trainer | None = None

    def form(self, part: str, name: str, procedure: Procedure, mapping: Array) -> Array:
        """The metric or penalty called `name`, for the features after `mapping`."""
        identity = jnp.eye(len(mapping))
        follows = procedure.transports(part)
        before = identity if follows else mapping
        if name in ("euclidean", "user"):
            matrix = identity if name == "euclidean" else getattr(procedure, f"{part}_matrix")
            matrix = matrix + 0 * in_turn(jnp.linalg.cholesky)(matrix).sum()  # NaN unless definite
        else:
            matrix = transport(self.covariance, before)
        if self.rows is not None and name == "oas":
            matrix = oas(matrix, self.rows.weights.sum())
        if self.rows is not None and name == "ledoit-wolf":
            matrix = ledoit_wolf(matrix, self.rows.features @ before, self.rows.weights)
        return transport(matrix, mapping) if follows else matrix

    def run(self, metric: Array, procedure: Procedure, mapping: Array) -> Trajectory:
        """Erase the features after `mapping`, in whose coordinates `metric` is given."""
        penalty = self.form("penalty", procedure.penalty, procedure, mapping)
        frame = make_frame(
            transport(self.covariance, mapping), mapping.T @ self.cross, metric, penalty
        )

        def probe(edit: Array, step: Array) -> tuple[Array, Scores, Any]:
            intercept, converged = jnp.zeros(self.cross.shape[1]), jnp.array(True)
            if self.adam is not None:
                trained = self.adam(mapping @ frame.outside(edit), penalty, step)
                slopes, intercept = frame.unroot @ trained[:-1], trained[-1]
            elif self.rows is not None and procedure.probe == "logistic":
                inputs = mapping @ frame.root @ edit
                slopes, intercept, converged = _logistic(self.rows, inputs, frame, procedure.ridge)
            else:
                slopes = solve_ridge(frame, edit, procedure.ridge)
            return (
                slopes,
                self.judge(mapping @ (frame.root @ (edit @ slopes)), intercept),
                converged,
            )

        return erase_repeatedly(frame, probe, procedure)


def _logistic(rows: Part, inputs: Array, frame: Frame, ridge: Array) -> tuple[Array, Array, Array]:
    # In these coordinates the penalty is a multiple of the identity, and the features of order 1.
    root = whitener(frame.penalty, NEGLIGIBLE)
    variance = jnp.diag(transport(frame.covariance, root)).mean()
    variance = jnp.where(variance == 0, 1, variance)
    root = root / jnp.sqrt(variance)
    labels = (rows.targets > 0).astype(root.dtype)
    C = variance / (ridge * rows.weights.sum())
    fitted, converged = fit_logistic(rows.features @ (inputs @ root), labels, rows.weights, C)
    return root @ fitted[:, :-1].T, fitted[:, -1], converged


def population_problem(
    covariance: Float[Array, "d d"], cross: Float[Array, "d q"], variance: Float[Array, "..."]
) -> Problem:
    def judge(slopes: Array, _: Array) -> Scores:
        return Scores(((slopes * (2 * cross - covariance @ slopes)).sum(axis=0) / variance).mean())

    return Problem(covariance, cross, judge)


def held_out_count(rows: int, procedure: Procedure) -> int:
    return round(rows * procedure.holdout)


def check_rows(sample: Sample, sources: Any, procedure: Procedure) -> str:
    """Refuse rows that the procedure cannot use, and describe those that it can."""
    count, outputs = sample.concepts.columns.shape
    classes = all(concept.classes is not None for concept in sample.layout)
    if procedure.probe == "logistic" and not (classes and len(sample.layout) == 1):
        raise ValueError("A logistic probe needs one `concept` of classes. Use `probe='ridge'`.")
    if procedure.stop == "auroc" and not classes:
        raise ValueError("AUROC needs a `concept` of classes. Use `stop='r2'`.")
    if procedure.max_angle is not None and (classes or outputs != 2):
        raise ValueError(
            "`max_angle` needs a `concept` of two columns, (sin θ, cos θ). For other concepts "
            "leave it out, as the preset 'adam-qr' does."
        )
    if procedure.holdout and not is_traced(sources) and np.max(sources) < 4:
        raise ValueError("Holding rows out needs at least 5 rows or sources. Pass more of them.")
    return describe_rows(count, procedure)


def describe_rows(count: int, procedure: Procedure) -> str:
    held = held_out_count(count, procedure)
    if procedure.holdout and min(held, count - held) < FEWEST_HELD_OUT:
        raise ValueError(
            f"{count} rows are too few to hold out {procedure.holdout:.0%} of them. Use more rows."
        )
    return f"{count} rows, of which {count - held} fit the probes"


def sample_problem(
    rows: Part, sources: Int[Array, "n"], procedure: Procedure, key: PRNGKeyArray
) -> Problem:
    """Hold out whole sources at random, and take the moments of the other rows."""
    split_key, adam_key = jax.random.split(key)
    fitting = held = rows
    if procedure.holdout:
        order = jnp.argsort(jax.random.bits(split_key, sources.shape)[sources])
        first, rest = jnp.split(order, [held_out_count(len(order), procedure)])
        held, fitting = (Part(*(leaf[own] for leaf in rows)) for own in (first, rest))
        # The source that straddles the cut stays on the held-out side alone.
        straddles = sources[rest] == sources[first[-1]]
        fitting = fitting._replace(weights=jnp.where(straddles, 0, fitting.weights))

    (features, mean), (targets, prior) = (centre(leaf, fitting.weights) for leaf in fitting[:2])
    weighted = features.T * shares(fitting.weights)[None]
    held = held._replace(features=held.features - mean[None])
    adam = None
    if procedure.probe == "adam":
        adam = adam_trainer(features, targets, fitting.weights, procedure, adam_key)
    return Problem(
        weighted @ features,
        weighted @ targets,
        functools.partial(_judge, held, prior, procedure),
        Part(features, targets, fitting.weights),
        adam,
    )


def as_part(sample: Sample) -> Part:
    sample = sample.clean().pooled()
    return Part(sample.features, sample.concepts.columns, sample.weights)


def _judge(
    held: Part, prior: Float[Array, "q"], procedure: Procedure, slopes: Array, intercept: Array
) -> Scores:
    guesses = held.features @ slopes + intercept[None]
    if procedure.probe != "logistic":
        guesses = guesses + prior[None]
    else:
        guesses = jax.nn.sigmoid(guesses) if len(prior) == 1 else jax.nn.softmax(guesses)
    share = shares(held.weights)
    variance = share @ centre(held.targets, held.weights)[0] ** 2
    explained = safe_divide(variance - share @ (guesses - held.targets) ** 2, variance)
    scores = Scores(explained.sum() / jnp.maximum((variance != 0).sum(), 1))
    if procedure.stop == "auroc":
        scores = scores._replace(auroc=auroc(guesses, held.targets, held.weights))
    if procedure.max_angle is not None:
        gap = jnp.arctan2(*guesses.T) - jnp.arctan2(*held.targets.T)
        wrapped = jnp.abs((gap + jnp.pi) % (2 * jnp.pi) - jnp.pi)
        scores = scores._replace(angle_error=jnp.degrees(share @ wrapped))
    return scores
