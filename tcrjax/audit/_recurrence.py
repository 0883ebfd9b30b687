"""Iterative erasure: fit a probe, remove its directions, and repeat while probes succeed.

The work is done in coordinates where the metric is the identity. There every step is an
orthogonal projection, and the two recurrences differ only in whether a probe is residualised.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tcrjax.core import status_of

from ._float64 import NEGLIGIBLE
from ._maps import transport
from ._procedure import Procedure

RANK_TOLERANCE = 1e-6  # the paper's, on the singular values of T and I - T
TIED = 1e-6  # singular values that differ by less than this share


class Frame(NamedTuple):
    """The problem in coordinates where the metric is the identity.

    `root` takes coefficients from there to the features' coordinates, and `unroot` back.
    """

    root: Float[Array, "d d"]
    unroot: Float[Array, "d d"]
    covariance: Float[Array, "d d"]
    cross: Float[Array, "d q"]
    penalty: Float[Array, "d d"]

    def outside(self, edit: Float[Array, "d d"]) -> Float[Array, "d d"]:
        """An edit in the features' coordinates."""
        identity = jnp.eye(len(edit))
        return identity - self.root @ (identity - edit) @ self.unroot


class Scores(NamedTuple):
    """How well a probe did. NaN for what the procedure does not measure."""

    r2: Float[Array, "..."]
    auroc: Float[Array, "..."] | float = jnp.nan
    angle_error: Float[Array, "..."] | float = jnp.nan


# From the edit so far and the step's number, to coefficients, their scores and convergence.
Probe = Callable[[Array, Array], tuple[Float[Array, "d q"], Scores, Bool[Array, ""] | bool]]


class Run(eqx.Module):
    """One run. Step k multiplies the edit by `I - reads[k] @ writes[k]`."""

    count: Int[Array, ""]
    rank: Int[Array, ""]
    retained_rank: Int[Array, ""]
    censored: Bool[Array, ""]
    r2: Float[Array, "steps+1"]
    auroc: Float[Array, "steps+1"]
    angle_error: Float[Array, "steps+1"]
    edit: Float[Array, "d d"]
    reads: Float[Array, "steps d r"]
    writes: Float[Array, "steps r d"]
    status: Int[Array, ""]


class _State(NamedTuple):
    step: Int[Array, ""]
    successes: Int[Array, ""]
    trial: Float[Array, "d d"]
    edit: Float[Array, "d d"]
    blocks: Float[Array, "steps d r"]
    scores: Float[Array, "steps+1 3"]
    converged: Bool[Array, ""]


def erase_repeatedly(frame: Frame, probe: Probe, procedure: Procedure) -> Run:
    """Run the procedure. Input that is not finite gives counts of -1."""
    width, outputs = frame.cross.shape
    most, identity = procedure.max_steps, jnp.eye(width)

    def advance(now: _State) -> _State:
        coefficients, scores, converged = probe(now.trial, now.step)
        block = _directions(coefficients, now.trial, frame, procedure)
        left = jnp.linalg.norm(now.trial.T @ frame.cross)
        succeeded = (now.successes == now.step) & block.any() & _passes(scores, procedure)
        succeeded &= left > procedure.tolerance * jnp.linalg.norm(frame.cross)
        trial = now.trial - now.trial @ block @ block.T
        return _State(
            now.step + 1,
            now.successes + succeeded,
            trial,
            jnp.where(succeeded & (now.step < most), trial, now.edit),
            now.blocks.at[now.step].set(jnp.where(succeeded, block, 0), mode="drop"),
            now.scores.at[now.step].set(jnp.array(scores)),
            now.converged & converged,
        )

    def unfinished(now: _State) -> Bool[Array, ""]:
        # The score after one edit is reported even if the first probe fails.
        return ((now.successes == now.step) | (now.step == 1)) & (now.step <= most)

    zero = jnp.array(0)
    blocks = jnp.zeros((most, width, min(width, outputs) if procedure.orientation == "all" else 1))
    unmeasured = jnp.full((most + 1, len(Scores._fields)), jnp.nan)
    start = _State(zero, zero, identity, identity, blocks, unmeasured, jnp.array(True))
    last = jax.lax.while_loop(unfinished, advance, start)

    if procedure.recurrence == "cumulative":
        removed = last.blocks.any(axis=1).sum()
        ranks = jnp.stack([removed, width - removed])
    else:
        ranks = jnp.linalg.matrix_rank(jnp.stack([identity - last.edit, last.edit]), RANK_TOLERANCE)
    measured = jnp.where(jnp.arange(most + 1) < last.step, last.scores[:, 0], 0)
    finite = status_of((frame, measured)) == 0
    poison = jnp.where(finite, 0, jnp.nan)
    count, rank, retained = jnp.where(finite, jnp.array([last.successes.clip(0, most), *ranks]), -1)
    return Run(  # type: ignore[call-arg]
        count,
        rank,
        retained,
        last.successes > most,
        *last.scores.T + poison,
        frame.outside(last.edit) + poison,
        frame.root[None] @ last.blocks + poison,
        last.blocks.mT @ frame.unroot[None],
        status_of(poison, last.converged),
    )


def _passes(scores: Scores, procedure: Procedure) -> Bool[Array, ""]:
    passes = jnp.array(True)
    if procedure.stop != "cross-covariance":
        passes &= getattr(scores, procedure.stop) >= procedure.threshold
    if procedure.max_angle is not None:
        passes &= scores.angle_error <= procedure.max_angle
    return passes


def _directions(
    coefficients: Float[Array, "d q"], edit: Float[Array, "d d"], frame: Frame, procedure: Procedure
) -> Float[Array, "d r"]:
    """Orthonormal columns to remove, with zeros in place of those that are negligible."""
    cumulative = procedure.recurrence == "cumulative"
    block = edit @ coefficients if cumulative else coefficients
    block = jnp.where(jnp.isfinite(block).all(), block, 0)
    left, values, right = jnp.linalg.svd(block, full_matrices=False)
    if procedure.orientation == "all":
        basis = jnp.where((values > procedure.tolerance * values[0])[None], left, 0)
    else:
        # The concept's columns are the same in all coordinates, so they settle a tie equivariantly.
        judges = right.T if procedure.orientation == "leading" else frame.root @ left
        votes = jnp.where((values >= (1 - TIED) * values[0])[None], judges, 0)
        strength = jnp.linalg.norm(votes, axis=1)
        earliest = jnp.argmax(strength > 0.3 * strength.max())
        basis = jnp.where(values[0] > 0, left @ votes[earliest] / strength[earliest], 0)[:, None]
    # Residualising a second time removes what rounding left of the earlier directions.
    return edit @ basis if cumulative else basis


def solve_ridge(
    frame: Frame, edit: Float[Array, "d d"], ridge: Float[Array, ""]
) -> Float[Array, "d q"]:
    """The minimum-norm ridge coefficients for the edited features."""
    values, vectors = jnp.linalg.eigh(transport(frame.covariance, edit) + ridge * frame.penalty)
    # Rounding in an erased direction scales with the intact features, not with what is left.
    kept = values > NEGLIGIBLE * jnp.diag(frame.covariance).max()
    return vectors @ jnp.where(kept[:, None], vectors.T @ edit.T @ frame.cross / values[:, None], 0)
