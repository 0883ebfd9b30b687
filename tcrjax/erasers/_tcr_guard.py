"""TCR-GUARD: keep the directions in which concept classes look alike within each task class."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from tcrjax.core import (
    Concept,
    Concepts,
    Layout,
    Sample,
    Status,
    as_settings,
    check_count,
    gram_rows,
    padded,
    promptly_compiled,
    require_key,
    safe_divide,
    safe_sqrt,
)
from tcrjax.editing import Affine, input_scale
from tcrjax.numerics import (
    descend,
    inverse_root,
    pair_bandwidths,
    pca_whitening,
    row_drawer,
    summed_mmd,
    warn_if_imprecise,
)

from ._catalogue import Options, catalogued
from ._eraser import Eraser, concept_and_task, make_eraser
from ._leace import fit_rows
from ._rows import (
    each_concept,
    independent_columns,
    nan_unless_finite,
    require_classes,
    require_one_label,
)

# At strength 1: the share of variance that sets the rank, and the weight of MMD² in the loss.
RANK_SHARE, MMD_WEIGHT = 0.7, 100.0
TASK_WEIGHT = 1.0
BATCH_SIZE, MAX_KEEP = 192, 256
CLASSES_PER_STEP = 2
NEGLIGIBLE = 1e-5  # of the largest variance; what LEACE removed is below this


@catalogued(
    "tcr-guard",
    guarantee="LEACE's linear guard, given the task if there is one. Its lower nonlinear leakage "
    "is measured, not proved.",
    linear=True,
    needs_key=True,
    needs_classes=True,
    conditional=True,
    stronger="double its strength, which is 1 by default",
    compared=7,
)
def tcr_guard(
    features: Any,
    concept: Any,
    *,
    task: Any = None,
    weights: Any = None,
    key: PRNGKeyArray | None = None,
    validation: Any = None,
    strength: Any = 1.0,
    steps: int = 1000,
    batch_size: int = BATCH_SIZE,
    learning_rate: Any = 3e-3,
    max_keep: int = MAX_KEEP,
) -> Eraser:
    """Hide the concept from nonlinear probes too, within each class of the task.

    It erases as `leace(..., given=task)` does, and then projects onto a learned subspace that
    holds the task and much variance, and in which the concept's classes have little kernel
    distance (MMD) within each task class. LEACE's guarantee still holds exactly; the nonlinear
    part is measured, not proved. The output is in the input's coordinates.

    Args:
        features, weights: as for `leace`.
        concept: one or several concepts that have classes.
        task: the class labels to keep. Without them, all rows are one class.
        key: the source of randomness. Required.
        validation: not used.
        strength: 0 is that LEACE alone, and more gives up more of the representation for
            less leakage. It may be traced.
        steps: the number of updates.
        batch_size: the rows compared at a time, from one task class.
        learning_rate: the peak of Adam's cosine decay.
        max_keep: the most directions kept at any strength.

    >>> eraser = tcr.erasers.tcr_guard(features, concept, task=task, key=jax.random.key(0))
    >>> float(tcr.describe(eraser(features), concept, given=task).scores[0])
    0.0
    """
    sample, tasks = concept_and_task(features, concept, task, weights)
    require_classes(sample.layout, "tcr_guard")
    if tasks is not None:
        require_one_label(tasks, "task", "tcr_guard")
    key = require_key(key, "tcr_guard")
    settings = as_settings(strength=strength, learning_rate=learning_rate)
    sizes = {
        "steps": check_count(steps, "steps"),
        "batch_size": check_count(batch_size, "batch_size", 4),
        "max_keep": check_count(max_keep, "max_keep"),
    }
    linear = fit_rows(sample.features, sample, tasks)
    sample, tasks = padded((sample, tasks), batch_size=batch_size)
    return warn_if_imprecise(_fit(linear, sample, tasks, sizes, settings, key))


@promptly_compiled
def _fit(
    linear: Eraser,
    sample: Sample,
    tasks: Concepts | None,
    sizes: Options,
    settings: Options,
    key: PRNGKeyArray,
) -> Eraser:
    steps, batch_size, max_keep = sizes["steps"], sizes["batch_size"], sizes["max_keep"]
    everyone = Concepts(jnp.ones((len(sample.weights), 1)), None, Layout([Concept("", 1, (0,))]))
    sample = jax.lax.stop_gradient(sample.with_concepts(sample.concepts, tasks or everyone).clean())
    scale = input_scale(sample)
    erased = sample.with_features(scale.apply(linear.apply(sample.features)))
    centred = gram_rows(erased.features, erased.weights)
    variances, _, whiten, unwhiten = pca_whitening(centred.T @ centred, least_share=NEGLIGIBLE)
    *concepts, task = each_concept(erased.with_features(erased.features @ whiten))

    strength = settings["strength"].astype(variances.dtype)
    share = safe_divide(variances, variances.sum())
    position = jnp.arange(len(share))
    needed = jnp.cumsum(share) - share < RANK_SHARE**strength + NEGLIGIBLE
    kept = ((needed | (position < len(independent_columns(task.layout)))) & (share > 0))[:max_keep]
    white, labels = task.gram_pair()
    task_cross = white.T @ labels
    distances = [_class_distance(one, task, batch_size) for one in concepts]

    def basis(parameters: Float[Array, "d k"]) -> Float[Array, "d k"]:
        # Halfway to white coordinates, equal steps suit both the variance and the kernel terms.
        return _orthonormal(parameters * safe_sqrt(safe_sqrt(share))[:, None], kept)

    def loss(parameters: Float[Array, "d k"], key: PRNGKeyArray) -> Float[Array, ""]:
        directions = basis(parameters)
        lost = 1 - share @ (directions**2).sum(axis=1)
        task_kept = safe_divide(((directions.T @ task_cross) ** 2).sum(), (task_cross**2).sum())
        keys = jax.random.split(key, len(distances))
        apart = sum(measure(directions, own) for measure, own in zip(distances, keys, strict=True))
        return lost + TASK_WEIGHT * (1 - task_kept) + MMD_WEIGHT * strength * apart

    start = jnp.eye(len(share), len(kept), dtype=share.dtype)
    schedule = optax.cosine_decay_schedule(settings["learning_rate"].astype(share.dtype), steps)
    parameters, history = descend(loss, start, optax.adam(schedule), steps, key)
    directions = nan_unless_finite(basis(parameters), sample)
    read, write = whiten @ directions, directions.T @ unwhiten
    stages = (
        *linear.stages,
        scale,
        Affine(read, jnp.zeros_like(read[0])),
        Affine(write / scale.factor[None], scale.origin),
    )
    settings = settings | {"strength": strength, "rank": kept.sum()}
    # `like=` relies on the usual fit's arrays, so these are noted only if they were changed.
    settings |= {"batch_size": batch_size} if batch_size != BATCH_SIZE else {}
    settings |= {"max_keep": max_keep} if max_keep != MAX_KEEP else {}
    settings |= {"unconditional": True} if tasks is None else {}
    rounding_error = linear.status == Status.IMPRECISE.value
    return make_eraser(
        "tcr-guard", stages, history, rounding_error=rounding_error, steps=steps, **settings
    )


def _orthonormal(columns: Float[Array, "d k"], kept: Array) -> Float[Array, "d k"]:
    """An orthonormal basis of the kept columns, with zeros for the others."""
    columns = jnp.where(kept[None], columns, 0)
    fixed = jax.lax.stop_gradient(columns)
    basis = columns @ inverse_root(fixed.T @ fixed + jnp.diag(~kept).astype(fixed.dtype))
    # A Newton-Schulz step changes no value, and gives the gradient that the factorisation would.
    return 1.5 * basis - 0.5 * basis @ (basis.T @ basis)


def _class_distance(
    concept: Sample, task: Sample, batch_size: int
) -> Callable[[Float[Array, "d k"], PRNGKeyArray], Float[Array, ""]]:
    """A random estimate of MMD² between concept classes, averaged over task classes by size."""
    classes, tasks = concept.concepts.one_hot(), task.concepts.one_hot()
    weights = jnp.minimum(concept.weights, task.weights)
    sizes = (tasks * weights[:, None]).T @ classes
    balanced = weights * ((tasks @ safe_divide(1, sizes)) * classes).sum(axis=1)
    draw_tasks, task_of = row_drawer(sizes.sum(axis=1), CLASSES_PER_STEP), tasks.argmax(axis=1)
    pairs = max(classes.shape[1] * (classes.shape[1] - 1) // 2, 1)

    def within(directions: Array, task_class: Array, key: PRNGKeyArray) -> Float[Array, ""]:
        drawn = row_drawer(jnp.where(task_of == task_class, balanced, 0), batch_size)(key)
        rows, members = concept.features[drawn] @ directions, classes[drawn]
        rows = rows - rows.mean(axis=0, keepdims=True)
        return summed_mmd(rows, members, jax.lax.stop_gradient(pair_bandwidths(rows, members)))

    def distance(directions: Float[Array, "d k"], key: PRNGKeyArray) -> Float[Array, ""]:
        tasks_key, rows_key = jax.random.split(key)
        chosen = draw_tasks(tasks_key)
        keys = jax.random.split(rows_key, len(chosen))
        return jax.vmap(within, (None, 0, 0))(directions, chosen, keys).mean() / pairs

    return distance
