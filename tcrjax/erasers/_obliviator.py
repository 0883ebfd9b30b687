"""Obliviator: gradual nonlinear erasure in a kernel space (Akbari et al., 2025).

Between rounds the rows are padded with zero columns, so that all rounds share one program.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from tcrjax.core import (
    Concepts,
    Sample,
    as_setting,
    as_settings,
    cast_like,
    centre,
    check_count,
    closely_padded,
    compiled,
    is_traced,
    require_key,
    safe_divide,
    safe_sqrt,
    shares,
    standardise,
)
from tcrjax.editing import Affine, Scale, Transform, linear
from tcrjax.judging import Judge
from tcrjax.numerics import descend, fourier_features, principal_axes, row_drawer, unit_rows

from ._catalogue import catalogued
from ._eraser import Eraser, concept_and_task, make_eraser
from ._rows import each_concept, validation_sample

MEDIAN_PAIRS = 1024
LABEL_FEATURES = 100  # the fewest random features of a label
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


class _Kernel(NamedTuple):
    """Random features per input column, and the bandwidth: a multiple of the median, or a floor."""

    per_column: int
    stretch: float
    floor: float


ENCODED = _Kernel(5, 1.25, 1.5)
ANCHOR = _Kernel(6, 1.0, 0.2)
LATER_ANCHOR = _Kernel(6, 1.0, 1.5)
PREVIOUS = _Kernel(8, 1.0, 1.5)
TASK = _Kernel(20, 0.8, 0.8)
CONTINUOUS = _Kernel(20, 1.0, 0.1)


class _Kept(NamedTuple):
    """Centred features of something to keep, with its weights in the encoder and eigen steps."""

    features: Float[Array, "n f"]
    in_encoder: Any
    in_eigen_step: Any


class _Sizes(NamedTuple):
    steps: int
    batch_size: int
    hidden: int
    least_features: int
    most_features: int

    def frequencies(self, kernel: _Kernel, width: int) -> int:
        least = LABEL_FEATURES if kernel in (TASK, CONTINUOUS) else self.least_features
        return min(max(kernel.per_column * width, least), self.most_features) // 2


@catalogued(
    "obliviator",
    guarantee="LEACE's linear guard for each stage, before its rows are scaled to length 1.",
    needs_key=True,
    traceable=False,
    stronger="give it more rounds",
    rounds=(1, 2, 4),
    recorded=lambda found: {"random_features": (found["least_features"], found["most_features"])},
)
def obliviator(
    features: Any,
    concept: Any,
    *,
    task: Any = None,
    weights: Any = None,
    key: PRNGKeyArray | None = None,
    validation: Any = None,
    rounds: int = 10,
    steps: int = 15,
    batch_size: int = 1024,
    hidden: int = 128,
    random_features: int | tuple[int, int] = 384,
    learning_rate: Any = 5e-3,
    weight_decay: Any = 0.05,
    leakage_limit: float | None = None,
) -> Eraser:
    """Erase gradually, by rounds of a trained encoder and a kernel eigen step.

    Each encoder lowers the kernel dependence on the concept and raises that on the input and the
    task. The eigen step then keeps directions that have no covariance with the concept. Output
    rows have length 1 and a width that depends on the data, so the fit cannot be traced.
    `first_rounds` gives the eraser of fewer rounds without refitting.

    Args:
        features, concept, weights: as for `leace`.
        task: the labels to keep, of any kind. Optional.
        key: the source of randomness. Required.
        validation: `(features, concept)`, used only for `leakage_limit`.
        rounds: the most rounds. More leak less and keep less.
        steps: the updates of each round's encoder.
        batch_size: the rows in each update.
        hidden: the width of the encoders.
        random_features: the size of each kernel approximation, or the `(least, most)` between
            which it follows the width of its input.
        learning_rate, weight_decay: of the encoders' NAdam, whose decay is decoupled.
        leakage_limit: stop once the scorecard's attackers, fitted and scored on `validation`,
            read no more than this: the upper end of their interval, so few rows never stop it.

    >>> eraser = tcr.erasers.obliviator(
    ...     features, concept, task=task, key=jax.random.key(0), rounds=2, random_features=64
    ... )
    >>> bool(jnp.allclose(jnp.linalg.norm(eraser(features), axis=1), 1))
    True
    """
    sample, tasks = concept_and_task(features, concept, task, weights)
    key, rounds = require_key(key, "obliviator"), check_count(rounds, "rounds")
    sizes = _Sizes(
        check_count(steps, "steps"),
        check_count(batch_size, "batch_size", 2),
        check_count(hidden, "hidden"),
        *_feature_range(random_features),
    )
    settings = as_settings(learning_rate=learning_rate, weight_decay=weight_decay)
    if is_traced(sample, tasks, settings, key, jnp.zeros(())):
        raise ValueError(
            "`obliviator` chooses its widths from the data, so it cannot be fitted under `jit` or "
            "`vmap`. Fit it in a Python loop; the eraser that it returns can be traced."
        )
    stop = None
    if leakage_limit is not None:
        if validation is None:
            raise ValueError("`leakage_limit` is judged on held-out rows. Pass `validation=`.")
        stop = validation_sample(validation, sample), as_setting(leakage_limit, "leakage_limit")
    if len(sample.weights) >= batch_size:  # or padding would change the batches
        sample, tasks = closely_padded((sample, tasks))
    return _fit(sample, tasks, stop, rounds, sizes, settings, key)


def _feature_range(random_features: Any) -> list[int]:
    bounds = random_features if isinstance(random_features, tuple | list) else [random_features] * 2
    counts = [check_count(bound, "random_features", 4) for bound in bounds]
    if len(counts) != 2 or counts[0] > counts[1]:
        raise ValueError(f"`random_features` must be a count or `(least, most)`, not {bounds}.")
    return counts


def _fit(
    sample: Sample,
    tasks: Concepts | None,
    stop: tuple[Sample, Any] | None,
    rounds: int,
    sizes: _Sizes,
    settings: dict[str, Any],
    key: PRNGKeyArray,
) -> Eraser:
    scale, stage, rows, count, weights, concept, task = _begin(sample, tasks, sizes, key)
    width = _checked_width(count, rows)
    stages = [scale, _trimmed(stage, len(scale.origin), width)]
    held_out = None if stop is None else stage(scale(stop[0].features))
    histories = []

    def lift(rows: Array, width: int, kernel: _Kernel, key: PRNGKeyArray) -> Array:
        stretch, floor = np.float32(kernel.stretch), np.float32(kernel.floor)
        return _lift(rows, weights, sizes.frequencies(kernel, width), stretch, floor, key)[0]

    for index in range(rounds):
        keys = jax.random.split(jax.random.fold_in(key, index), 4)
        if index == 0:
            # There is no previous output yet; at weight 0 the anchor holds its place.
            anchor = lift(rows, width, ANCHOR, keys[0])
            previous = _Kept(anchor, np.float32(0), np.float32(0))
        else:
            previous = _Kept(lift(rows, width, PREVIOUS, keys[1]), np.float32(0.1), np.float32(1))
        kept = [_Kept(anchor, 0.1, 0.2), previous, *task]
        if index == 1:  # later rounds are anchored to the first round's output
            anchor = lift(rows, width, LATER_ANCHOR, keys[0])
        stage, rows, count, history = _round(
            rows, count, weights, concept, kept, 1e-5 if task else 5e-5, sizes, settings, keys[2]
        )
        before, width = width, _checked_width(count, rows)
        stages.append(_trimmed(stage, before, width))
        histories.append(history)
        if stop is not None:
            held_out = stage(held_out)
            found = Judge(held_out, stop[0].concepts, key=keys[3]).leakage()
            if all(leakage.high <= stop[1] for leakage in found.values()):
                break
    settings = settings | sizes._asdict() | {"rounds": len(histories)}
    return compiled(make_eraser)(
        "obliviator", stages, jax.device_put(np.concatenate(histories)), **settings
    )


def _checked_width(count: Int[Array, ""], rows: Array) -> int:
    if not np.isfinite(np.asarray(rows)).all():
        raise ValueError("Training diverged to NaN. Lower `learning_rate`.")
    if count == 0:
        raise ValueError(
            "`obliviator` found nothing to keep: `features` do not vary apart from `concept`. "
            "Check both, or raise `random_features`."
        )
    return int(count)


def _trimmed(stage: KernelStage, before: int, after: int) -> KernelStage:
    """The stage without the padding of its input and output."""
    # NumPy slices without compiling anew for each width.
    host = jax.tree.map(np.asarray, stage)
    encoder = host.encoder and Affine(host.encoder.matrix[:before], host.encoder.bias)
    return KernelStage(encoder, host.frequencies, host.directions[:, :after])


@compiled
def _lift(
    rows: Array, weights: Array, count: int, stretch: Any, floor: Any, key: PRNGKeyArray
) -> tuple[Float[Array, "n 2*count"], Float[Array, "d count"]]:
    """Centred random features, which are 0 in masked rows, and their frequencies.

    Those are a draw from the spectrum of a Gaussian kernel about as wide as the median distance.
    """
    pairs_key, draw_key = jax.random.split(key)
    first, second = jax.lax.stop_gradient(rows)[
        jax.random.choice(pairs_key, len(rows), (2, MEDIAN_PAIRS), p=weights)
    ]
    median = safe_sqrt(jnp.median(((first - second) ** 2).sum(axis=1)))
    bandwidth = jnp.maximum(cast_like(stretch, rows) * median, cast_like(floor, rows))
    frequencies = jax.random.normal(draw_key, (rows.shape[1], count), rows.dtype) / bandwidth
    return centre(fourier_features(rows, frequencies), weights)[0], frequencies


def _label_features(sample: Sample, is_task: bool, sizes: _Sizes, key: PRNGKeyArray) -> Array:
    """Centred features of all the labels, side by side. The concept's classes stay one-hot."""
    blocks = []
    for index, one in enumerate(each_concept(sample)):
        continuous = one.layout[0].classes is None
        if continuous:
            columns = standardise(one.concepts.columns, one.weights)[0]
        else:
            columns = centre(one.concepts.one_hot(), one.weights)[0]
        if is_task or continuous:
            kernel = TASK if is_task else CONTINUOUS
            count = sizes.frequencies(kernel, columns.shape[1])
            own_key = jax.random.fold_in(key, index)
            columns, _ = _lift(columns, one.weights, count, *kernel[1:], own_key)
        blocks.append(columns)
    return jnp.concatenate(blocks, axis=1)


@compiled
def _begin(
    sample: Sample, tasks: Concepts | None, sizes: _Sizes, key: PRNGKeyArray
) -> tuple[Scale, KernelStage, Array, Array, Array, Array, list[_Kept]]:
    """The stages before any round, their output and its width, then what every round needs."""
    concept_key, task_key, draw_key = jax.random.split(jax.random.fold_in(key, 2**31), 3)
    task = []
    if tasks is not None:
        labels = _label_features(sample.with_concepts(tasks).clean(), True, sizes, task_key)
        task = [_Kept(labels, 2.0, 2.0)]
    sample = sample.clean()
    concept, weights = _label_features(sample, False, sizes, concept_key), sample.weights
    scale = Scale(*standardise(sample.features, weights)[1:])
    rows = jnp.where(weights[:, None] == 0, 0, scale.apply(sample.features))

    count = sizes.frequencies(ANCHOR, rows.shape[1])
    lifted, frequencies = _lift(encode(None, rows), weights, count, *ANCHOR[1:], draw_key)
    weighted = lifted * shares(weights)[:, None]
    if task:
        crosses = [lifted.T @ weighted, task[0].features.T @ weighted]
        directions, width = eigen_step(concept.T @ weighted, crosses, [0.2, 2.0], 3e-5)
    else:  # the rows themselves, whose product is the covariance: kernel PCA
        rooted = lifted * safe_sqrt(shares(weights))[:, None]
        directions, width = eigen_step(concept.T @ weighted, [rooted], [1.0], 1e-3)
    stage = KernelStage(None, frequencies, directions)
    return scale, stage, stage.apply(rows), width, weights, concept, task


@compiled
def _round(
    rows: Float[Array, "n p"],
    width: Int[Array, ""],
    weights: Float[Array, "n"],
    concept: Float[Array, "n s"],
    kept: list[_Kept],
    tolerance: float,
    sizes: _Sizes,
    settings: dict[str, Any],
    key: PRNGKeyArray,
) -> tuple[KernelStage, Array, Array, Array]:
    """One round's stage, its output, the width of that, and the encoder's losses."""
    start_key, steps_key, draw_key = jax.random.split(key, 3)
    kept, settings = cast_like((kept, settings), rows)
    count = sizes.frequencies(ENCODED, sizes.hidden)
    draw = row_drawer(weights, sizes.batch_size)

    def crosses(encoder: Affine, chosen: Any, weights: Array, key: PRNGKeyArray) -> list[Array]:
        """Fresh frequencies, then their features' covariance with `concept` and `kept`."""
        encoded = encode(encoder, rows[chosen])
        lifted, frequencies = _lift(encoded, weights, count, *ENCODED[1:], key)
        weighted = lifted * shares(weights)[:, None]
        others = [concept, *(one.features for one in kept)]
        return [frequencies, *(other[chosen].T @ weighted for other in others)]

    def loss(encoder: Affine, key: PRNGKeyArray) -> Float[Array, ""]:
        rows_key, draw_key = jax.random.split(key)
        chosen = draw(rows_key)
        _, unwanted, *wanted = crosses(encoder, chosen, jnp.ones(len(chosen), rows.dtype), draw_key)
        gains = (safe_sqrt((cross**2).sum(axis=1)).mean() for cross in wanted)
        gain = sum(one.in_encoder * own for one, own in zip(kept, gains, strict=True))
        return safe_sqrt((unwanted**2).sum()) - gain

    # The start is scaled for the real input width, not the padded one.
    start = cast_like(linear(rows.shape[1], sizes.hidden, key=start_key), rows)
    start = jax.tree.map(
        lambda leaf: leaf * jnp.sqrt(rows.shape[1] / cast_like(width, rows)), start
    )
    optimizer = optax.nadamw(settings["learning_rate"], 0.85, weight_decay=settings["weight_decay"])
    encoder, history = descend(loss, start, optimizer, sizes.steps, steps_key)

    frequencies, unwanted, *wanted = crosses(encoder, slice(None), weights, draw_key)
    directions, width = eigen_step(unwanted, wanted, [one.in_eigen_step for one in kept], tolerance)
    stage = KernelStage(encoder, frequencies, directions)
    return stage, stage.apply(rows), width, history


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
