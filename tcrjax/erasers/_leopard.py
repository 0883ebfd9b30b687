"""LEOPARD: erasure by matching the classes' distributions (Saillenfest and Lemberger, 2025)."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from tcrjax.core import (
    Sample,
    as_sample,
    as_settings,
    cast_like,
    check_count,
    check_width,
    gram_rows,
    padded,
    promptly_compiled,
    require_key,
)
from tcrjax.numerics import batch_drawer, descend, pair_bandwidths, summed_mmd

from ._catalogue import Options, catalogued
from ._eraser import Eraser, make_eraser
from ._projections import project_out
from ._rows import each_concept, independent_columns, isotropic, nan_unless_finite, require_classes


@catalogued(
    "leopard",
    guarantee="With its cascade, LEACE's linear guard.",
    linear=True,
    needs_key=True,
    needs_classes=True,
    grid=lambda width, rank: [{"keep": max((width - rank) * n // 4, 1)} for n in (4, 3)],
)
def leopard(
    features: Any,
    concept: Any,
    *,
    task: Any = None,
    weights: Any = None,
    key: PRNGKeyArray | None = None,
    validation: Any = None,
    keep: int | None = None,
    cascade: bool = True,
    steps: int = 400,
    batch_size: int = 512,
    learning_rate: Any = 5e-3,
    weight_decay: Any = 5e-4,
    orthogonality: Any = 100.0,
) -> Eraser:
    """Keep the directions in which the classes are distributed most alike.

    An orthogonal projection is trained to lower the MMD between classes, so it also removes
    differences of spread that LEACE leaves. It starts from the first `keep` columns.

    Args:
        features, weights: as for `leace`.
        concept: classes, or several concepts of classes, whose losses are added.
        task, validation: not used.
        key: the source of randomness. Required.
        keep: the number of directions kept; half the width by default. Fewer leak less.
        cascade: first project out the differences of class means. No linear probe then beats a
            constant on the fitting rows.
        steps: the number of updates.
        batch_size: the rows in each update. Time and memory grow with its square.
        learning_rate: Adam's, divided by 10 for the second half of the steps.
        weight_decay: added to the gradient.
        orthogonality: the weight γ of the penalty `‖UᵀU - I‖² / keep²`.

    >>> eraser = tcr.erasers.leopard(features, concept, key=jax.random.key(0), steps=20)
    >>> round(float(jnp.trace(eraser(jnp.eye(4)))))
    2
    """
    sample = as_sample(features, concept, weights, "concept")
    check_width(sample.features.shape[1])
    require_classes(sample.layout, "leopard")
    width = sample.features.shape[1]
    available = width - (len(independent_columns(sample.layout)) if cascade else 0)
    keep = check_count(max(min(width // 2, available), 1) if keep is None else keep, "keep")
    if keep > available:
        raise ValueError(
            f"`keep` is {keep}, but only {max(available, 0)} of {width} directions can be kept. "
            f"Lower it{', or pass `cascade=False`' if cascade else ''}."
        )
    sizes = {
        "keep": keep,
        "cascade": bool(cascade),
        "steps": check_count(steps, "steps"),
        "batch_size": check_count(batch_size, "batch_size", 4),
    }
    settings = as_settings(
        learning_rate=learning_rate, weight_decay=weight_decay, orthogonality=orthogonality
    )
    sample = padded(sample, batch_size=batch_size)
    return _fit(sample, sizes, settings, require_key(key, "leopard"))


@promptly_compiled
def _fit(sample: Sample, sizes: Options, settings: Options, key: PRNGKeyArray) -> Eraser:
    sample = isotropic(sample.clean())
    rows = sample.features
    settings = cast_like(settings, rows)
    independent = independent_columns(sample.layout) if sizes["cascade"] else []
    cross = gram_rows(rows, sample.weights).T @ gram_rows(
        sample.pooled().concepts.columns, sample.weights
    )
    means, rest = _span_and_complement(cross[:, jnp.array(independent, int)])
    draw = batch_drawer(sample.with_features(rows @ rest), sizes["batch_size"])
    identity = jnp.eye(sizes["keep"], dtype=rows.dtype)

    def loss(kept: Float[Array, "e r"], key: PRNGKeyArray) -> Float[Array, ""]:
        batch = draw(key)
        projected = batch.features @ kept @ kept.T
        total = settings["orthogonality"] * ((kept.T @ kept - identity) ** 2).mean()
        for one in each_concept(batch):
            members = one.concepts.one_hot() * one.weights[:, None]
            bandwidths = pair_bandwidths(jax.lax.stop_gradient(projected), members)
            total = total + summed_mmd(projected, members, bandwidths)
        return total

    rate = settings["learning_rate"]
    optimizer = optax.chain(
        optax.add_decayed_weights(settings["weight_decay"]),
        optax.adam(lambda step: jnp.where(2 * step < sizes["steps"], rate, rate / 10)),
    )
    start = jnp.eye(rest.shape[1], sizes["keep"], dtype=rows.dtype)
    kept, history = descend(loss, start, optimizer, sizes["steps"], key)
    removed = jnp.concatenate([means, rest @ _span_and_complement(kept)[1]], axis=1)
    stage = project_out(nan_unless_finite(removed, sample))
    return make_eraser("leopard", [stage], history, **sizes, **settings)


def _span_and_complement(columns: Float[Array, "d r"]) -> list[Array]:
    """Orthonormal bases of r directions that hold the columns, and of the other d - r."""
    return jnp.split(jnp.linalg.qr(columns, mode="complete")[0], [columns.shape[1]], axis=1)
