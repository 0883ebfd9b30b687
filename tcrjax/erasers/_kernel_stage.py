"""The stage that Obliviator stacks: an encoder, random features and an eigen step."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from tcrjax.core import safe_divide
from tcrjax.editing import Affine, Transform
from tcrjax.numerics import fourier_features, principal_axes, unit_rows

NEGLIGIBLE = 1e-6  # a singular value or an eigenvalue, whatever the largest is
POWER_STEPS = 20


class KernelStage(Transform):
    """`unit(φ(encode(x)) @ directions)`, where φ gives random Fourier features."""

    encoder: Affine | None
    frequencies: Float[Array, "h f"]
    directions: Float[Array, "2*f e"]

    @property
    def widths(self) -> tuple[int, ...]:
        return self.frequencies.shape[:-1] if self.encoder is None else self.encoder.widths

    def apply(self, rows: Float[Array, "n d"], key: PRNGKeyArray | None = None) -> Array:
        lifted = fourier_features(encode(self.encoder, rows), self.frequencies)
        return unit_rows(lifted @ self.directions)


def encode(encoder: Affine | None, rows: Float[Array, "n d"]) -> Float[Array, "n h"]:
    if encoder is None:
        return unit_rows(rows)
    return unit_rows(jax.nn.gelu(encoder.apply(rows), approximate=False))


def eigen_step(
    concept_cross: Float[Array, "s f"],
    target_crosses: Sequence[Float[Array, "_ f"]],
    emphases: Sequence[ArrayLike],
    tolerance: float,
) -> tuple[Float[Array, "f f"], Int[Array, ""]]:
    """The directions that have no covariance with the concept and most with the targets.

    The arguments are covariances with the random features. The directions are orthonormal, best
    first, and are followed by columns of zeros; their number comes second.
    """
    _, strengths, taken = jnp.linalg.svd(concept_cross, full_matrices=False)
    taken = jnp.where(_significant(strengths, tolerance)[:, None], taken, 0)
    merit = jnp.zeros((taken.shape[1],) * 2, taken.dtype)
    for cross, emphasis in zip(target_crosses, emphases, strict=True):
        free = cross - cross @ taken.T @ taken
        merit = merit + safe_divide(emphasis, _squared_norm(free)) * (free.T @ free)
    values, vectors = principal_axes(merit / sum(emphases))
    kept = _significant(values, tolerance)
    vectors = jnp.where(kept[None], vectors, 0)
    # Rounding mixes the concept back into the eigenvectors of small eigenvalues.
    return vectors - taken.T @ (taken @ vectors), kept.sum()


def _significant(values: Float[Array, "r"], tolerance: float) -> Array:
    return ~(values <= jnp.maximum(tolerance * values.max(), NEGLIGIBLE))


def _squared_norm(matrix: Float[Array, "a f"]) -> Float[Array, ""]:
    """The square of the largest singular value, by power iteration from the longest row."""

    def step(_: int, vector: Float[Array, "1 f"]) -> Float[Array, "1 f"]:
        return unit_rows(vector) @ matrix.T @ matrix

    start = matrix[(matrix**2).sum(axis=1).argmax()][None]
    return ((unit_rows(jax.lax.fori_loop(0, POWER_STEPS, step, start)) @ matrix.T) ** 2).sum()
