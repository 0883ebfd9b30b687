"""What the linear, quadratic and kernel attackers fit: pure functions of rows and a fold."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int

from tcrjax.core import (
    by_backend,
    closed_step,
    in_turn,
    iterate,
    map_rows,
    needed,
    safe_divide,
    shares,
    xp,
)
from tcrjax.numerics import gram, inverse_root

PROBE_STEPS = 16
SHRINKAGES = 0.1, 0.6
KERNEL_STOPS = 6, 15

Rows = Float[Any, "n d"]  # NumPy's or JAX's
Variants = Float[Any, "variants s m"]


class Fold(NamedTuple):
    """The rows to score, and `weights` that are 0 outside of the rows to learn from.

    `outputs` has one column for two classes, and `targets` is that less its task class's mean.
    """

    scored: Int[Any, "s"]
    weights: Float[Any, "n"]
    outputs: Float[Any, "n m"]
    targets: Float[Any, "n m"]


@closed_step
def probe(features: Rows, fold: Fold, continuous: bool, penalty: float) -> Float[Any, "s m"]:
    """Logistic or ridge regression, by a few steps of preconditioned conjugate gradients.

    That is within chance of the optimum, and unlike `fit_logistic` has nothing to compile.
    """
    weights, share = fold.weights[:, None], shares(fold.weights)
    rows = xp.hstack([features - (share @ features)[None], xp.ones_like(weights)])
    targets = fold.targets if continuous else fold.outputs
    scales = xp.einsum("n,nd,nd->d", fold.weights, rows, rows)[:, None] / 4 + penalty

    def step(state: tuple[Array, ...], _: Any) -> tuple[tuple[Array, ...], int]:
        slopes, logits, direction, earlier = state
        guesses, curvature = (logits, 1.0) if continuous else _probabilities(logits)
        gradient = rows.T @ (weights * (guesses - targets)) + penalty * slopes
        scaled = gradient / scales
        turn = xp.vdot(scaled, gradient - earlier) / (xp.vdot(earlier / scales, earlier) + 1e-12)
        direction = xp.maximum(turn, 0) * direction - scaled
        change = rows @ direction
        bend = (weights * curvature * change**2).sum() + penalty * (direction**2).sum()
        length = -xp.vdot(gradient, direction) / (bend + 1e-12)
        return (slopes + length * direction, logits + length * change, direction, gradient), 0

    zeros = xp.zeros((rows.shape[1], targets.shape[1]), rows.dtype)
    return iterate(step, (zeros, 0 * targets, zeros, zeros), PROBE_STEPS)[0][1][fold.scored]


def _probabilities(logits: Float[Array, "n m"]) -> tuple[Array, Array]:
    """Each class's, and the loss's curvature, with a floor that keeps a step from overshooting."""
    if logits.shape[1] == 1:
        found = (1 + xp.tanh(logits / 2)) / 2
        return found, found * (1 - found) + 1e-3
    found = xp.exp(logits - logits.max(axis=1, keepdims=True))
    found = found / found.sum(axis=1, keepdims=True)
    return found, found * xp.minimum(2 * (1 - found), 1) + 1e-3 / logits.shape[1]


@closed_step
def products(left: Rows, right: Float[Any, "n e"] | None, fold: Fold) -> Variants:
    """Scores `leftᵀ A right`, where A is the products' covariance with the target.

    Where A is mostly noise, its few large entries or directions still show a leak. So there are
    two variants, which keep only those that noise would not reach. `None` is `left` again.
    """
    same, right = right is None, left if right is None else right
    learnt = needed(fold.weights > 0)
    known, others = left[learnt], right[learnt]
    squares = others**2

    def scores(pull: Float[Array, "n"]) -> Float[Array, "2 s"]:
        pulled = known * pull[learnt, None]
        matrix = pulled.T @ others
        strengths = xp.abs(matrix) / xp.sqrt((pulled**2).T @ squares + 1e-30)
        bar = xp.minimum(float(np.sqrt(2 * np.log(matrix.size))), strengths.max())
        rows, values, columns = in_turn(_eigen if same else _singular)(matrix)
        edge = xp.sqrt((pulled**2).sum(axis=0).mean() * squares.mean())
        large = xp.abs(values) > edge * float(np.sqrt(matrix.shape).sum())
        large |= xp.argsort(xp.argsort(-xp.abs(values))) < 1 + same
        forms = xp.where(strengths >= bar, matrix, 0), (rows * (values * large)[None]) @ columns
        return xp.stack([xp.vecdot(left[fold.scored] @ own, right[fold.scored]) for own in forms])

    pulls = (shares(fold.weights)[:, None] * fold.targets).T
    return xp.moveaxis(map_rows(scores, pulls), 0, 2)


def _singular(matrix: Array) -> tuple[Array, ...]:
    return tuple(xp.linalg.svd(matrix, full_matrices=False))


def _eigen(matrix: Array) -> tuple[Array, ...]:
    values, vectors = xp.linalg.eigh(matrix)
    return vectors, values, vectors.T


@closed_step
def discriminants(white: Rows, fold: Fold, continuous: bool) -> Variants:
    """Each class's Gaussian log-density, with its covariance shrunk toward the identity.

    For a continuous concept, the one variant is the regression on all products of two columns.
    """
    scored, identity = white[fold.scored], xp.eye(white.shape[1], dtype=white.dtype)
    if continuous:
        pulls = (shares(fold.weights)[:, None] * fold.targets).T
        found = map_rows(
            lambda own: xp.vecdot(scored @ (white.T * own[None] @ white), scored), pulls
        )
        return found.T[None]

    def densities(weights: Float[Array, "n"]) -> Float[Array, "variants s"]:
        used = needed(weights > 0)
        rows, share = white[used], safe_divide(weights, weights.sum())[used]
        mean = (share @ rows)[None]
        own = xp.where(weights.any(), gram((rows - mean) * xp.sqrt(share)[:, None]), identity)
        roots = [inverse_root(own + shrinkage * (identity - own)) for shrinkage in SHRINKAGES]
        distances = [(((scored - mean) @ root) ** 2).sum(axis=1) for root in roots]
        volumes = [xp.log(xp.diag(root)).sum() for root in roots]
        return xp.stack(volumes)[:, None] - xp.stack(distances) / 2

    two = fold.outputs.shape[1] == 1
    members = xp.hstack([1 - fold.outputs, fold.outputs]) if two else fold.outputs
    found = xp.moveaxis(map_rows(densities, members.T * fold.weights[None]), 0, 2)
    return (found - found.mean(axis=2, keepdims=True))[..., int(two) :]


def squared(first: Rows, second: Rows) -> Array:
    """The kernel `(a · b + 0.1)²`."""
    wider = (xp.hstack([own, xp.full_like(own[:, :1], 0.1**0.5)]) for own in (first, second))
    return _in_place("square", next(wider) @ next(wider).T)


def gaussian(first: Rows, second: Rows) -> Array:
    """The kernel `exp(-‖a - b‖²)`, with the squares as two more columns of one product."""
    a, b = ((rows**2).sum(axis=1, keepdims=True) for rows in (first, second))
    left, right = [2 * first, -a, -xp.ones_like(a)], [second, xp.ones_like(b), b]
    return _in_place("exp", xp.hstack(left) @ xp.hstack(right).T)


def _in_place(name: str, matrix: Array) -> Array:
    function = getattr(xp, name)
    return by_backend(matrix, numpy=lambda own: function(own, out=own), default=function)


@closed_step
def kernel_ridge(
    similar: Callable[[Rows, Rows], Array],
    basis: Float[Any, "b d"],
    rest: Float[Any, "r d"],
    roots: Float[Any, "k b"],
    targets: Float[Any, "k b"],
) -> Float[Array, "stops*k b+r"]:
    """What k weighted ridge regressions on the `basis` say of it and of the `rest`.

    They are taken after each of `KERNEL_STOPS` conjugate gradient steps, since stopping early acts
    as a stronger penalty. The kernel is centred, in place of an intercept.
    """
    matrix, unit = similar(basis, basis), roots / xp.linalg.norm(roots, axis=1, keepdims=True)
    start = (targets**2).sum(axis=1, keepdims=True)

    def step(state: tuple[Array, ...], _: Any) -> tuple[tuple[Array, ...], Array]:
        solution, residual, direction, error = state
        image = by_backend(roots * direction, matrix, numpy=_times_symmetric, default=xp.matmul)
        image = roots * image
        image = image + direction - unit * (unit * image).sum(axis=1, keepdims=True)
        # A kernel of low rank is solved in a few steps, after which only rounding is left.
        curvature = (direction * image).sum(axis=1, keepdims=True)
        going = (error > 1e-8 * start) & (curvature > 0)
        length = safe_divide(error, xp.where(going, curvature, 0))
        solution, residual = solution + length * direction, residual - length * image
        left = (residual**2).sum(axis=1, keepdims=True)
        return (solution, residual, residual + left / (error + 1e-20) * direction, left), solution

    path = iterate(step, (0 * targets, targets, targets, start), KERNEL_STOPS[-1])[1]
    duals = xp.concatenate([roots * path[stop - 1] for stop in KERNEL_STOPS])
    runs = (rest[first : first + 512] for first in range(0, len(rest), 512))
    return xp.hstack([duals @ matrix, *(duals @ similar(basis, run) for run in runs)])


def _times_symmetric(vectors: Any, matrix: Any) -> Any:
    """For a few vectors, BLAS spends most of its time copying the matrix, unless that is small."""
    if len(vectors) > 6:
        return vectors @ matrix
    blocks = (matrix[start : start + 32] @ vectors.T for start in range(0, len(matrix), 32))
    return np.concatenate(list(blocks)).T
