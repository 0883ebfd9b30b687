"""Dictionary learning with non-negative sparse codes.

Codes are held as (k, n), so that a coordinate step updates one contiguous row for all samples.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from tcrjax.core import (
    as_features,
    as_numbers,
    as_rows,
    as_setting,
    as_weights,
    check_count,
    check_finite,
    closely_padded,
    compiled,
    precise,
    require_key,
    safe_divide,
    safe_sqrt,
    shares,
    status_of,
    widen,
)
from tcrjax.editing import Transform
from tcrjax.frames import from_frame, takes_frames
from tcrjax.numerics import unit_rows

RELATIVE_ALPHA = 0.1
SWEEPS_PER_ROUND = 3
MOST_ROUNDS = 1000
MOST_SWEEPS = 2000
# Most rounds are spent on a sample, where they are cheap, with this many rows for each atom.
SAMPLED_PER_ATOM = 200


class Dictionary(Transform):
    """Concepts as directions in a teacher's features: the result of `discover`.

    Attributes:
        atoms: one direction per concept, of length at most 1, the most used first.
        alpha: the weight of the codes' sum.
        objective: the mean over the fitted rows of `|x - code @ atoms|² / 2 + alpha * sum(code)`.
        status: a `Status` code.
        origin: what is first subtracted from the rows, if `tcr.discover` centred them.

    >>> tcr.transfer.discover(features, 3, key=jax.random.key(0)).atoms.shape
    (3, 4)
    """

    atoms: Float[Array, "k d"]
    alpha: Float[Array, ""]
    objective: Float[Array, ""]
    status: Int[Array, ""]
    origin: Float[Array, "d"] | None = None

    @property
    def widths(self) -> tuple[int, ...]:
        return (*self.status.shape, self.atoms.shape[-1])

    def apply(self, rows: Float[Array, "n d"], key: PRNGKeyArray | None = None) -> Array:
        atoms = self.atoms.astype(rows.dtype)
        rows = rows if self.origin is None else rows - self.origin.astype(rows.dtype)[None]
        return _best_codes(atoms @ atoms.T, atoms @ rows.T - self.alpha.astype(rows.dtype)).T

    def encode(self, features: Any) -> Float[Array, "... k"]:
        """Each row's non-negative codes, in float32 or wider. They are differentiable."""
        return self(widen(as_numbers(from_frame(features, self.encoding)[0], "features")))


@functools.partial(takes_frames, centres=False)  # codes depend on the origin
def discover(
    teacher_features: Any,
    k: int,
    *,
    key: PRNGKeyArray,
    alpha: Any = None,
    weights: Any = None,
    tolerance: Any = 1e-4,
    start: Any = None,
) -> Dictionary:
    """Find `k` concepts whose sparse, non-negative sums best rebuild the features.

    This is scikit-learn's `DictionaryLearning(positive_code=True)`. The fit has no derivative.

    Args:
        teacher_features: an array of shape (..., d). It is not centred.
        k: the number of concepts.
        key: chooses the starting atoms.
        alpha: the weight of the codes' sum, in the features' units. The default is a tenth of the
            root mean square length of a row.
        weights: one per row.
        tolerance: stop when a round lowers the objective by less than this share.
        start: the atoms to start from, of shape (k, d). By default they are random rows.

    >>> codes = tcr.transfer.discover(features, 3, key=jax.random.key(0)).encode(features)
    >>> codes.shape, float(codes.min())
    ((200, 3), 0.0)
    """
    features = as_features(teacher_features, "teacher_features")
    weights = as_weights(weights, features.shape[:-1])
    check_finite(features, "teacher_features", weights != 0)
    start = None if start is None else as_numbers(start, "start")
    if start is not None and start.shape != (k, features.shape[-1]):
        raise ValueError(f"`start` has shape {start.shape}. Give {k} atoms as wide as the rows.")
    return _discover(
        *closely_padded((as_rows(features), weights.ravel())),
        check_count(k, "k"),
        SAMPLED_PER_ATOM * k < weights.size,
        require_key(key, "discover"),
        None if alpha is None else as_setting(alpha, "alpha"),
        as_setting(tolerance, "tolerance", strict=True),
        start,
    )


@compiled
def _discover(
    features: Float[Array, "n d"],
    weights: Float[Array, "n"],
    count: int,
    sampled_first: bool,
    key: PRNGKeyArray,
    alpha: Float[Array, ""] | None,
    tolerance: Float[Array, ""],
    start: Float[Array, "k d"] | None,
) -> Dictionary:
    features, weights, alpha, start = jax.lax.stop_gradient((features, weights, alpha, start))
    rows = jnp.where(weights[:, None] == 0, 0, widen(features))
    share = shares(jnp.where(weights < 0, jnp.nan, weights).astype(rows.dtype))
    if alpha is None:
        alpha = RELATIVE_ALPHA * jnp.sqrt(share @ (rows**2).sum(axis=1))
    alpha, tolerance = alpha.astype(rows.dtype), tolerance.astype(rows.dtype)

    sample = rows[jax.random.choice(key, len(rows), (SAMPLED_PER_ATOM * count,), p=share)]
    atoms = unit_rows(sample[:count] if start is None else start.astype(rows.dtype))
    if sampled_first:
        even = jnp.full(len(sample), 1 / len(sample), rows.dtype)
        atoms = _alternate(sample, even, atoms, alpha, tolerance)[0]
    atoms, codes, objective, converged = _alternate(rows, share, atoms, alpha, tolerance)
    atoms = atoms[jnp.argsort(codes @ share, descending=True)]
    return Dictionary(atoms, alpha, objective, status_of((atoms, objective), converged))


def _alternate(
    rows: Float[Array, "n d"],
    share: Float[Array, "n"],
    atoms: Float[Array, "k d"],
    alpha: Float[Array, ""],
    tolerance: Float[Array, ""],
) -> tuple[Float[Array, "k d"], Float[Array, "k n"], Float[Array, ""], Bool[Array, ""]]:
    """Improve codes and atoms in turn. Returns both, the objective and whether it settled."""
    squares = (rows**2).sum(axis=1)

    def improve(state: tuple) -> tuple:
        atoms, codes, before, _, rounds = state
        gram, drive = atoms @ atoms.T, (rows @ atoms.T).T - alpha
        codes = jax.lax.fori_loop(0, SWEEPS_PER_ROUND, lambda _, c: _sweep(gram, drive, c), codes)
        costs = squares / 2 + (codes * (gram @ codes / 2 - drive)).sum(axis=0)
        weighted = codes * share[None]
        atoms = _fit_atoms(atoms, weighted @ codes.T, weighted @ rows)
        # An atom that no row uses starts again at the row that is served worst.
        unused = ~weighted.any(axis=1)
        revived = unused & (jnp.cumsum(unused) == 1)
        worst = unit_rows(rows[jnp.where(share == 0, -jnp.inf, costs).argmax()][None])
        objective = share @ costs
        falling = before - objective > tolerance * jnp.abs(objective)
        return jnp.where(revived[:, None], worst, atoms), codes, objective, falling, rounds + 1

    codes = jnp.zeros((len(atoms), len(rows)), rows.dtype)
    start = atoms, codes, jnp.array(jnp.inf, rows.dtype), jnp.array(True), 0
    atoms, codes, objective, falling, _ = jax.lax.while_loop(
        lambda state: state[3] & (state[4] < MOST_ROUNDS), improve, start
    )
    return atoms, codes, objective, ~falling


def _fit_atoms(
    atoms: Float[Array, "k d"], usage: Float[Array, "k k"], pull: Float[Array, "k d"]
) -> Float[Array, "k d"]:
    """Each atom in turn, at its least-squares best within the unit ball."""

    def refit(index: Array, atoms: Array) -> Array:
        atom = atoms[index] + safe_divide(pull[index] - usage[index] @ atoms, usage[index, index])
        return atoms.at[index].set(atom / jnp.maximum(safe_sqrt(atom @ atom), 1))

    return jax.lax.fori_loop(0, len(atoms), refit, atoms)


def _sweep(
    gram: Float[Array, "k k"], drive: Float[Array, "k n"], codes: Float[Array, "k n"]
) -> Float[Array, "k n"]:
    """One pass of coordinate descent on `code @ gram @ code / 2 - drive @ code`, for all rows."""

    def step(index: Array, codes: Array) -> Array:
        move = safe_divide(drive[index] - gram[index] @ codes, gram[index, index])
        return codes.at[index].set(jnp.maximum(codes[index] + move, 0))

    return jax.lax.fori_loop(0, len(gram), step, codes)


@jax.custom_jvp
def _best_codes(gram: Float[Array, "k k"], drive: Float[Array, "k n"]) -> Float[Array, "k n"]:
    def sweep(state: tuple) -> tuple:
        codes, _, sweeps = state
        moved = _sweep(gram, drive, codes)
        rounding = 20 * jnp.finfo(codes.dtype).eps * moved.max(axis=0)
        return moved, (jnp.abs(moved - codes).max(axis=0) > rounding).any(), sweeps + 1

    start = jnp.zeros_like(drive), jnp.array(True), 0
    return jax.lax.while_loop(lambda state: state[1] & (state[2] < MOST_SWEEPS), sweep, start)[0]


@_best_codes.defjvp
@precise
def _best_codes_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    (gram, drive), (d_gram, d_drive) = primals, tangents
    codes = _best_codes(gram, drive)

    def slope(active: Array, push: Array) -> Array:
        system = jnp.where(
            active[:, None] & active[None], gram, jnp.eye(len(gram), dtype=gram.dtype)
        )
        return jnp.linalg.solve(system, jnp.where(active, push, 0))

    return codes, jax.vmap(slope, 1, 1)(codes > 0, d_drive - d_gram @ codes)
