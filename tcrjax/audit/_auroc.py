"""The area under the ROC curve, and its bootstrap over whole sources."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from tcrjax.numerics import compiled


def auroc(
    scores: Float[Array, "n m"], targets: Float[Array, "n m"], weights: Float[Array, "n"]
) -> Float[Array, ""]:
    """The mean AUROC of the 0/1 target columns that hold both values. Ties count a half."""

    def of_column(score: Float[Array, "n"], target: Float[Array, "n"]) -> Float[Array, ""]:
        order = jnp.argsort(score)
        positive, negative = weights * target, weights * (1 - target)
        below = jnp.cumulative_sum(negative[order], include_initial=True)
        first, last = (jnp.searchsorted(score[order], score, side) for side in ("left", "right"))
        return positive @ (below[first] + below[last]) / (2 * positive.sum() * negative.sum())

    return jnp.nanmean(jax.vmap(of_column, 1)(scores, targets)) + 0 * scores.sum()


@compiled
def bootstrap_auroc(
    scores: Float[Array, "n m"],
    targets: Float[Array, "n m"],
    weights: Float[Array, "n"],
    sources: Int[Array, "n"],
    source_count: int,
    keys: PRNGKeyArray,
) -> tuple[Float[Array, ""], Float[Array, "resamples"]]:
    """The AUROC, and its value in a resample of the sources per key. Equal keys pair two calls."""

    def resampled(key: PRNGKeyArray) -> Float[Array, ""]:
        drawn = jax.random.randint(key, (source_count,), 0, source_count)
        return auroc(scores, targets, weights * jnp.bincount(drawn, length=source_count)[sources])

    return auroc(scores, targets, weights), jax.lax.map(resampled, keys, batch_size=100)
