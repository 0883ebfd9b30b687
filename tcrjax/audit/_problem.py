"""An erasure problem, given as population moments or as rows, in any coordinates."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from tcrjax.core import (
    Sample,
    as_features,
    as_sample,
    centre,
    check_width,
    in_turn,
    is_traced,
    safe_divide,
    shares,
    source_codes,
)
from tcrjax.numerics import fit_logistic, shrinkage_share, shrunk, source_places, whitener

from ._adam import Trainer, adam_trainer
from ._attacker import auroc
from ._float64 import NEGLIGIBLE
from ._maps import transport
from ._procedure import Procedure
from ._recurrence import Frame, Run, Scores, erase_repeatedly, solve_ridge

FEWEST_HELD_OUT = 2


class Problem(NamedTuple):
    """`judge` scores coefficients and an intercept. A population has no `rows`."""

    covariance: Float[Array, "d d"]
    cross: Float[Array, "d q"]
    judge: Callable[[Float[Array, "d q"], Float[Array, "q"]], Scores]
    rows: Sample | None = None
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

    def run(self, procedure: Procedure, mapping: Array, metric: Array | None = None) -> Run:
        """Erase the features after `mapping`. `metric` is a `form` in place of the procedure's."""
        if metric is None:
            metric = self.form("metric", procedure.metric, procedure, mapping)
        penalty = self.form("penalty", procedure.penalty, procedure, mapping)
        root = whitener(metric, NEGLIGIBLE)
        covariance, cross = transport(self.covariance, mapping), root.T @ (mapping.T @ self.cross)
        frame = Frame(
            root, root.T @ metric, transport(covariance, root), cross, transport(penalty, root)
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
            scores = self.judge(mapping @ (frame.root @ (edit @ slopes)), intercept)
            return slopes, scores, converged

        return erase_repeatedly(frame, probe, procedure)


def ledoit_wolf(
    covariance: Float[Array, "d d"], centred: Float[Array, "n d"], weights: Float[Array, "n"]
) -> Float[Array, "d d"]:
    """Ledoit and Wolf's shrinkage towards a multiple of the identity, as in scikit-learn."""
    fourth = shares(weights) @ (centred**2).sum(axis=1) ** 2
    error = (fourth - (covariance**2).sum()) / weights.sum()
    return shrunk(covariance, shrinkage_share(covariance, error))


def oas(covariance: Float[Array, "d d"], count: Float[Array, ""]) -> Float[Array, "d d"]:
    """Oracle approximating shrinkage, as in scikit-learn."""
    error = ((covariance**2).sum() + covariance.trace() ** 2) / (count + 1)
    return shrunk(covariance, shrinkage_share(covariance, error))


def _logistic(
    rows: Sample, inputs: Array, frame: Frame, ridge: Array
) -> tuple[Array, Array, Array]:
    # In these coordinates the penalty is a multiple of the identity, and the features of order 1.
    root = whitener(frame.penalty, NEGLIGIBLE)
    variance = jnp.diag(transport(frame.covariance, root)).mean()
    variance = jnp.where(variance == 0, 1, variance)
    root = root / jnp.sqrt(variance)
    labels = rows.concepts.columns
    C = variance / (ridge * rows.weights.sum())
    fitted, converged = fit_logistic(rows.features @ (inputs @ root), labels, rows.weights, C)
    return root @ fitted[:, :-1].T, fitted[:, -1], converged


def sourced_sample(features: Any, concept: Any, weights: Any, groups: Any) -> tuple[Sample, Any]:
    """The checked rows, and the source of each."""
    features = as_features(features)
    check_width(features.shape[-1])
    sample = as_sample(features, concept, weights, "concept")
    return sample, source_codes(groups, features.shape[:-1])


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
    held = round(count * procedure.holdout)
    if procedure.holdout and min(held, count - held) < FEWEST_HELD_OUT:
        raise ValueError(
            f"{count} rows are too few to hold out {procedure.holdout:.0%} of them. Use more rows."
        )
    return f"{count} rows, of which {count - held} fit the probes"


def sample_problem(
    sample: Sample, sources: Int[Array, "n"], procedure: Procedure, key: PRNGKeyArray
) -> Problem:
    """The problem on the rows that are left once whole sources are held out at random."""
    split_key, adam_key = jax.random.split(key)
    fitting = held = sample.clean().pooled()
    if procedure.holdout:
        # Masked rows are shuffled like the others, so that both sides get their share of them.
        order = jnp.argsort(source_places(sources, jnp.ones(len(sources)), split_key)[0])
        first, rest = jnp.split(order, [round(len(order) * procedure.holdout)])
        held = jax.tree.map(lambda leaf: leaf[first], held)
        fitting = jax.tree.map(lambda leaf: leaf[rest], fitting)
        # The source that straddles the cut stays on the held-out side alone.
        straddles = sources[rest] == sources[first[-1]]
        fitting = dataclasses.replace(fitting, weights=jnp.where(straddles, 0, fitting.weights))
    weights = fitting.weights
    features, mean = centre(fitting.features, weights)
    targets, prior = centre(fitting.concepts.columns, weights)
    weighted = features.T * shares(weights)[None]
    adam = None
    if procedure.probe == "adam":
        adam = adam_trainer(features, targets, weights, procedure, adam_key)
    held, fitting = held.with_features(held.features - mean[None]), fitting.with_features(features)
    judge = functools.partial(_judge, held, prior, procedure)
    return Problem(weighted @ features, weighted @ targets, judge, fitting, adam)


def _judge(
    held: Sample, prior: Float[Array, "q"], procedure: Procedure, slopes: Array, intercept: Array
) -> Scores:
    guesses = held.features @ slopes + intercept[None]
    if procedure.probe != "logistic":
        guesses = guesses + prior[None]
    else:
        guesses = jax.nn.sigmoid(guesses) if len(prior) == 1 else jax.nn.softmax(guesses)
    targets, share = held.concepts.columns, shares(held.weights)
    variance = share @ centre(targets, held.weights)[0] ** 2
    explained = safe_divide(variance - share @ (guesses - targets) ** 2, variance)
    scores = Scores(explained.sum() / jnp.maximum((variance != 0).sum(), 1))
    if procedure.stop == "auroc":
        scores = scores._replace(auroc=auroc(guesses, targets, held.weights))
    if procedure.max_angle is not None:
        gap = jnp.arctan2(*guesses.T) - jnp.arctan2(*targets.T)
        wrapped = jnp.abs((gap + jnp.pi) % (2 * jnp.pi) - jnp.pi)
        scores = scores._replace(angle_error=jnp.degrees(share @ wrapped))
    return scores
