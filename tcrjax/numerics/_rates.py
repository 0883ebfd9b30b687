"""The coding rates of KRaM, in nats."""

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, ArrayLike, Float

from tcrjax.core import Concept, Concepts, centre, in_turn, precise, safe_divide, safe_sqrt, shares

from ._kernels import squared_distances, unit_rows


def check_normalisable(width: int, caller: str) -> None:
    if width < 3:
        raise ValueError(
            f"`features` has {width} columns, and `{caller}` gives each row mean 0 and a fixed "
            "length, which leaves nothing of fewer than 3. Use another method."
        )


def layer_norm(rows: Float[Array, "n d"]) -> Float[Array, "n d"]:
    """Each row with mean 0 and length √d. Unlike LayerNorm's, no epsilon ties it to a scale."""
    return unit_rows(rows - rows.mean(axis=1, keepdims=True)) * rows.shape[1] ** 0.5


@jax.custom_jvp
def _half_log_det(gram: Float[Array, "m m"]) -> Float[Array, ""]:
    """`½ log det(I + gram)`."""
    return _log_root_and_inverse(gram)[0]


@_half_log_det.defjvp
@precise
def _half_log_det_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (gram,), (change,) = primals, tangents
    value, inverse = _log_root_and_inverse(gram)
    return value, jnp.vdot(inverse, change) / 2


@in_turn
def _log_root_and_inverse(gram: Float[Array, "m m"]) -> tuple[Array, Float[Array, "m m"]]:
    identity = jnp.eye(len(gram), dtype=gram.dtype)
    factor = jnp.linalg.cholesky(gram + identity)
    return jnp.log(jnp.diag(factor)).sum(), cho_solve((factor, True), identity)


def coding_rate(rows: Float[Array, "n d"], gain: ArrayLike) -> Float[Array, ""]:
    """`½ log det(I + gain ZᵀZ)`, on whichever side of Z is smaller."""
    return _half_log_det(gain * (rows @ rows.T if len(rows) < rows.shape[1] else rows.T @ rows))


def rate_needs_pairs(concept: Concept, count: int, width: int) -> bool:
    """Whether `kernel_rate` forms an n × n matrix: it must, or that is the smaller way."""
    return concept.classes is None or count <= max(concept.width, 2) * width


def kernel_rate(
    rows: Float[Array, "n d"],
    concept: Concepts,
    weights: Float[Array, "n"],
    gain: ArrayLike,
    bandwidth: ArrayLike,
) -> Float[Array, ""]:
    """`½ log det(I + gain ZZᵀ ⊙ K)`, where K is the similarity of one concept's labels."""
    rows = rows * safe_sqrt(weights)[:, None]
    if concept.layout[0].classes is None:
        kernel = _similarity(concept.columns, weights, bandwidth)
        return _half_log_det(gain * (rows @ rows.T) * kernel)
    members = concept.one_hot()
    if rate_needs_pairs(concept.layout[0], *rows.shape):
        return _half_log_det(gain * (rows @ rows.T) * (members @ members.T))
    # K has a block per class, so the rate is a sum over classes and needs no n × n matrix.
    return jax.lax.map(lambda member: coding_rate(rows * member[:, None], gain), members.T).sum()


def _similarity(
    labels: Float[Array, "n m"], weights: Float[Array, "n"], bandwidth: ArrayLike
) -> Float[Array, "n n"]:
    """`exp(-distance / σ)`, with σ that share of the mean distance. Vectors use cosine distance."""
    if labels.shape[1] == 1:
        distances = jnp.abs(labels - labels.T)
    else:
        distances = jnp.maximum(squared_distances(centre(unit_rows(labels), weights)[0]), 0)
    mean = shares(weights) @ distances @ shares(weights)
    return jnp.exp(-safe_divide(distances, jnp.asarray(bandwidth, labels.dtype) * mean))
