"""L2 logistic regression by Newton's method, differentiated implicitly.

Each Newton system is solved by conjugate gradients, so the Hessian of a many-class probe is
never formed. The preconditioner is one (d+1)² matrix, scaled for each class, and is the exact
Hessian for two classes.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from tcrjax.core import column_means, precise, replace_if, shares

from ._psd import gram, inverse_root

NEWTON_STEPS = 100
CONJUGATE_STEPS = 250
# Conjugate steps after which rebuilding the preconditioner is the cheaper way. A softmax needs
# many near its optimum even with a new one.
STALE_AFTER, STALE_AFTER_SOFTMAX = 6, 24
TRACKING_ERROR = 0.1
SAFE_MOVE = 0.5  # of any logit

# Coefficients have a row per output, and the intercept in the last column.
Coefficients = Float[Array, "m d+1"]
Operator = Callable[[Coefficients], Coefficients]


def logits(coefficients: Coefficients, features: Float[Array, "n d"]) -> Float[Array, "m n"]:
    return jnp.einsum("md,nd->mn", coefficients[:, :-1], features) + coefficients[:, -1:]


def in_basis(coefficients: Coefficients, basis: Float[Array, "d d"] | None) -> Coefficients:
    """Coefficients for the features, given those for `features @ basis`."""
    if basis is None:
        return coefficients
    return jnp.concatenate([coefficients[:, :-1] @ basis.T, coefficients[:, -1:]], axis=1)


def log_losses(scores: Float[Array, "m n"], targets: Float[Array, "m n"]) -> Float[Array, "n"]:
    """Cross-entropy per row: of a sigmoid for one output, of a softmax for several."""
    normaliser = jax.nn.softplus(scores[0]) if len(scores) == 1 else jax.nn.logsumexp(scores, 0)
    return normaliser - (scores * targets).sum(axis=0)


def predicted_class(scores: Float[Array, "m n"]) -> Int[Array, "n"]:
    return (scores[0] > 0).astype(int) if len(scores) == 1 else scores.argmax(axis=0)


def _probabilities(scores: Float[Array, "m n"]) -> Float[Array, "m n"]:
    return jax.nn.sigmoid(scores) if len(scores) == 1 else jax.nn.softmax(scores, axis=0)


class _Problem(eqx.Module):
    features: Float[Array, "n d"]
    targets: Float[Array, "m n"]
    shares: Float[Array, "n"]
    ridge: Float[Array, ""]
    basis: Float[Array, "d d"] | None
    whiten: bool = eqx.field(static=True)
    tracking: bool = eqx.field(static=True)

    def scores(self, coefficients: Coefficients) -> Float[Array, "m n"]:
        return logits(in_basis(coefficients, self.basis), self.features)

    def pull_back(self, per_row: Float[Array, "m n"]) -> Coefficients:
        weighted = per_row * self.shares[None]
        plain = jnp.concatenate([weighted @ self.features, weighted.sum(1, keepdims=True)], axis=1)
        return in_basis(plain, None if self.basis is None else self.basis.T)

    def penalise(self, coefficients: Coefficients) -> Coefficients:
        """The gradient of the penalty, which is linear."""
        slopes = coefficients[:, :-1]
        if self.whiten:
            slopes = self.pull_back(self.scores(coefficients.at[:, -1].set(0)))[:, :-1]
        return jnp.pad(self.ridge * slopes, ((0, 0), (0, 1)))

    def objective(self, coefficients: Coefficients, scores: Float[Array, "m n"]) -> Array:
        penalty = jnp.vdot(coefficients, self.penalise(coefficients)) / 2
        return self.shares @ log_losses(scores, self.targets) + penalty

    def gradient(self, coefficients: Coefficients, scores: Float[Array, "m n"]) -> Coefficients:
        return self.pull_back(_probabilities(scores) - self.targets) + self.penalise(coefficients)

    def hessian(self, scores: Float[Array, "m n"]) -> Operator:
        chance = _probabilities(scores)

        @precise
        def multiply(direction: Coefficients) -> Coefficients:
            moved = chance * self.scores(direction)
            curved = moved - chance * moved.sum(axis=0, keepdims=True)
            return self.pull_back(curved) + self.penalise(direction)

        return multiply

    def preconditioner(self, scores: Float[Array, "m n"]) -> Float[Array, "d+1 d+1"]:
        """The inverse root of the Hessian that one output would have at the mean curvature."""
        chance = _probabilities(scores)
        curvature = (chance * (1 - chance)).mean(axis=0) * self.shares
        edge = (curvature @ self.features)[None]
        slopes = gram(self.features * jnp.sqrt(curvature)[:, None])
        if self.basis is not None:
            slopes, edge = self.basis.T @ slopes @ self.basis, edge @ self.basis
        slopes = slopes + self.ridge * jnp.eye(edge.size, dtype=edge.dtype)
        matrix = jnp.block([[slopes, edge.T], [edge, curvature.sum().reshape(1, 1)]])
        jitter = jnp.finfo(matrix.dtype).eps * (4 * jnp.trace(matrix) + 1e-3)
        return inverse_root(matrix + jitter * jnp.eye(len(matrix), dtype=matrix.dtype))

    def rough_inverse(self, scores: Float[Array, "m n"], root: Float[Array, "d+1 d+1"]) -> Operator:
        """Apply the preconditioner, without the shift of all classes that a softmax ignores."""
        if len(scores) == 1:
            return lambda right: right @ root @ root.T
        chance = _probabilities(scores)
        curvature = (chance * (1 - chance)) @ self.shares + self.ridge
        scale = (curvature.mean() / curvature)[:, None]

        def solve(right: Coefficients) -> Coefficients:
            step = scale * ((right - right.mean(axis=0, keepdims=True)) @ root @ root.T)
            return step - step.mean(axis=0, keepdims=True)

        return solve


@precise
def _conjugate_gradients(
    multiply: Operator, right: Coefficients, rough_inverse: Operator, tolerance: ArrayLike
) -> tuple[Coefficients, Int[Array, ""]]:
    """Solve to a relative tolerance. Unlike JAX's own, this also tells the steps it took."""
    # Cotangents can be small enough for their squares to vanish.
    size = jnp.abs(right).max() + jnp.finfo(right.dtype).tiny
    right = right / size
    first = rough_inverse(right)
    goal = tolerance**2 * jnp.vdot(right, first)

    def step(state: tuple) -> tuple:
        solution, residual, direction, error, count = state
        image = multiply(direction)
        curvature = jnp.vdot(direction, image)
        length = jnp.where(curvature <= 0, 0, error / curvature)
        residual = residual - length * image
        guess = rough_inverse(residual)
        left = jnp.where(curvature <= 0, 0, jnp.vdot(residual, guess))
        following = guess + left / error * direction
        return solution + length * direction, residual, following, left, count + 1

    solution, *_, count = jax.lax.while_loop(
        lambda state: (state[3] > goal) & (state[4] < CONJUGATE_STEPS),
        step,
        (0 * right, right, first, jnp.vdot(right, first), jnp.array(0)),
    )
    return solution * size, count


class _Iterate(NamedTuple):
    coefficients: Coefficients
    scores: Float[Array, "m n"]
    gradient: Coefficients
    root: Float[Array, "d+1 d+1"]
    stale: Bool[Array, ""]
    steps: Int[Array, ""]


@precise
def _step_length(
    problem: _Problem, now: _Iterate, direction: Coefficients, moved: Float[Array, "m n"]
) -> Float[Array, ""]:
    """The longest of 1, 1/2, 1/4, ... that lowers the objective enough."""
    value = problem.objective(now.coefficients, now.scores)
    slope = jnp.vdot(now.gradient, direction)
    rounding = 20 * jnp.finfo(value.dtype).eps * (1 + value)

    def overshoots(length: Array) -> Array:
        point = now.coefficients + length * direction
        reached = problem.objective(point, now.scores + length * moved)
        return (reached > value + 1e-4 * length * slope + rounding) & (length > 1e-9)

    return jax.lax.while_loop(overshoots, lambda length: length / 2, jnp.ones_like(value))


def _newton(problem: _Problem, start: Coefficients, root: Array) -> tuple[_Iterate, Array]:
    """The last iterate, and whether it is unfinished."""
    patience = STALE_AFTER if len(start) == 1 or problem.tracking else STALE_AFTER_SOFTMAX

    def step(now: _Iterate) -> _Iterate:
        root = replace_if(now.stale, lambda: problem.preconditioner(now.scores), now.root)
        tolerance = jnp.clip(jnp.sqrt(jnp.abs(now.gradient).max()), 0.01, 0.2)
        hessian, rough = problem.hessian(now.scores), problem.rough_inverse(now.scores, root)
        direction, effort = _conjugate_gradients(hessian, -now.gradient, rough, tolerance)
        moved = problem.scores(direction)
        # Curvature changes too little over a short step for it to overshoot.
        search = functools.partial(_step_length, problem, now, direction, moved)
        length = replace_if(jnp.abs(moved).max() > SAFE_MOVE, search, jnp.ones((), moved.dtype))
        coefficients, scores = now.coefficients + length * direction, now.scores + length * moved
        gradient = problem.gradient(coefficients, scores)
        return _Iterate(coefficients, scores, gradient, root, effort > patience, now.steps + 1)

    scores = problem.scores(start)
    absent = ~(root[0, 0] > 0)
    root = jnp.where(absent, jnp.eye(len(root), dtype=root.dtype), root)
    first = _Iterate(start, scores, problem.gradient(start, scores), root, absent, jnp.array(0))
    # In float32 this is 1e-5, above what LEACE leaves: a probe of erased features must stay
    # constant, where a tighter solver would predict from rounding error.
    goal: ArrayLike = float(jnp.finfo(start.dtype).eps) ** 0.72
    if problem.tracking:
        moved = jnp.where(absent, 0, jnp.abs(first.gradient).max())
        goal = jnp.maximum(goal, TRACKING_ERROR * moved)

    def unfinished(now: _Iterate) -> Array:
        return jnp.abs(now.gradient).max() > goal

    last = jax.lax.while_loop(lambda now: unfinished(now) & (now.steps < NEWTON_STEPS), step, first)
    return last, unfinished(last)


@jax.custom_jvp
def _minimise(
    problem: _Problem, start: Coefficients, root: Array
) -> tuple[Coefficients, Array, Array]:
    last, unfinished = _newton(problem, start, root)
    coefficients = jnp.where(jnp.isfinite(last.gradient).all(), last.coefficients, jnp.nan)
    return coefficients, last.root, unfinished.astype(start.dtype)


@_minimise.defjvp
@precise
def _minimise_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    problem, *_ = primals
    solution, root, unfinished = _minimise(*primals)

    def gradient(problem: _Problem) -> Coefficients:
        return problem.gradient(solution, problem.scores(solution))

    # The gradient stays 0 as the problem moves, so the solution moves by -H⁻¹ times its change.
    _, change = jax.jvp(gradient, (problem,), (tangents[0],))
    scores = problem.scores(solution)
    rough = problem.rough_inverse(scores, root)
    tolerance = TRACKING_ERROR if problem.tracking else float(jnp.finfo(root.dtype).eps) ** 0.6
    moved = jax.lax.custom_linear_solve(
        problem.hessian(scores),
        -change,
        lambda multiply, right: _conjugate_gradients(multiply, right, rough, tolerance)[0],
        symmetric=True,
    )
    return (solution, root, unfinished), (moved, jnp.zeros_like(root), jnp.zeros_like(unfinished))


def constant_probe(targets: Float[Array, "n m"], weights: Float[Array, "n"], width: int) -> Array:
    """The coefficients of the best probe that ignores the features."""
    least = jnp.finfo(targets.dtype).eps / 2
    prior = jnp.clip(column_means(targets, weights), least, 1 - least)
    odds = jnp.log(prior) - (jnp.log1p(-prior) if len(prior) == 1 else jnp.log(prior).mean())
    return jnp.pad(odds[:, None], ((0, 0), (width, 0)))


class Probe(NamedTuple):
    """A fitted probe, from which a fit of similar rows can start. All zeros is a cold start."""

    coefficients: Coefficients
    preconditioner: Float[Array, "d+1 d+1"]


def refit_logistic(
    features: Float[Array, "n d"],
    targets: Float[Array, "n m"],
    weights: Float[Array, "n"],
    C: ArrayLike,
    start: Probe,
    *,
    basis: Float[Array, "d d"] | None = None,
    whiten: bool = False,
    tracking: bool = False,
) -> tuple[Probe, Bool[Array, ""]]:
    """`fit_logistic` for a series of similar problems, which share a preconditioner.

    With `basis` the probe is that of `features @ basis`, which is never formed. With `whiten` the
    penalty is on `wᵀΣw`, and those features must be white. With `tracking` a warm start follows
    its optimum only to within a tenth of how far that moved, and the gradient is as rough: that is
    enough for a step of training, since the next step mends the error.
    """
    warm = (start.coefficients != 0).any() & jnp.isfinite(start.coefficients).all()
    first = jnp.where(warm, start.coefficients, constant_probe(targets, weights, features.shape[1]))
    ridge = 1 / (jnp.asarray(C, features.dtype) * weights.sum())
    problem = _Problem(features, targets.T, shares(weights), ridge, basis, whiten, tracking)
    *probe, unfinished = _minimise(problem, *jax.lax.stop_gradient((first, start.preconditioner)))
    return Probe(*probe), unfinished == 0


def cold_start(features: Float[Array, "n d"], targets: Float[Array, "n m"]) -> Probe:
    size = features.shape[1] + 1
    return Probe(*(jnp.zeros((rows, size), features.dtype) for rows in (targets.shape[1], size)))


def fit_logistic(
    features: Float[Array, "n d"],
    targets: Float[Array, "n m"],
    weights: Float[Array, "n"],
    C: ArrayLike,
) -> tuple[Coefficients, Bool[Array, ""]]:
    """Minimise the summed log-loss plus `‖w‖² / 2C`, as scikit-learn does, and say if it converged.

    `features` should be centred and of order 1. `targets` is one column of probabilities, or one
    per class.
    """
    probe, converged = refit_logistic(features, targets, weights, C, cold_start(features, targets))
    return probe.coefficients, converged
