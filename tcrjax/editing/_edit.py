"""Train a transform so that the TCR of its output meets a target."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from tcrjax.concepts import (
    MSE,
    TCR,
    Interaction,
    JointScore,
    Overlap,
    check_method,
    check_score,
    describe_rows,
    describe_sample,
    padded_for,
    scored_sample,
)
from tcrjax.core import (
    Grid,
    Origin,
    Sample,
    Shown,
    as_setting,
    cast_like,
    check_count,
    compiled,
    in_groups,
    lightly_compiled,
    require_key,
    status_of,
    worst,
)
from tcrjax.frames import Encoding, takes_frames
from tcrjax.numerics import batch_drawer, descend, warn_if_imprecise

from ._scaling import input_scale
from ._targets import Target, loss
from ._transforms import Chain, Rowwise, Scale, Transform, between_shifts, mlp

ROWS_IN_CACHE = 4096  # of all the edits that `vmap` trains at once on a CPU
OPTIMIZERS: dict[str, Any] = {"adam": optax.adam, "sgd": functools.partial(optax.sgd, momentum=0.9)}

Optimizer: TypeAlias = optax.GradientTransformation | Literal["adam", "sgd"] | None
OFFSETS = 2**16


class Fit(Shown):
    """The result of `edit`.

    Attributes:
        transform: the trained map, to call on any features.
        before: the TCR of the features.
        after: the TCR of the transformed features, on the same rows.
        history: the loss at each step.
        status: a `Status` code.

    >>> fit = tcr.edit(features, concept, tcr.erase(0), key=jax.random.key(0), steps=50)
    >>> fit.history.shape, fit.transform(features).shape
    ((50,), (200, 4))
    """

    transform: Transform
    before: TCR
    after: TCR
    history: Float[Array, "steps"]
    status: Int[Array, ""]

    def with_encoding(self, encoding: Encoding) -> "Fit":
        return dataclasses.replace(self, transform=self.transform.with_encoding(encoding))

    def about(self, origin: Origin) -> "Fit":
        row = jax.ShapeDtypeStruct((1, len(origin)), jnp.float32)
        restores = jax.eval_shape(self.transform.apply, row).shape == row.shape
        stages = between_shifts([self.transform], origin, restores)
        return dataclasses.replace(self, transform=Chain(stages))

    def _text(self) -> list[str | Grid]:
        before, after, history = self.before, self.after, self.history
        columns = {"Score before": before.scores, "Score after": after.scores}
        columns |= {"Saddle before": before.diagram[:, 0], "Saddle after": after.diagram[:, 0]}
        losses = f"a loss from {history[0]:.3g} to {history[-1]:.3g}"
        return [f"Fit of {len(history)} steps, with {losses}", before._table(columns)]


@takes_frames
def edit(
    features: Any,
    concepts: Any,
    target: Target,
    *,
    key: PRNGKeyArray,
    steps: int = 200,
    learning_rate: Any = 1e-2,
    optimizer: Optimizer = None,
    transform: Callable[..., Array] | None = None,
    score: JointScore = MSE(),
    interaction: Interaction = Overlap(),
    weights: Any = None,
    given: Any = None,
    batch_size: int | None = None,
    q: float = 2,
    noise: Any = None,
    clean_share: Any = 0.0,
    clean_target: Target | None = None,
) -> Fit:
    """Train a transform, in one compiled loop, to minimise `loss(..., target)`.

    Args:
        features, concepts, score, interaction, weights, given: as for `describe`.
        target: what the TCR should become. `preserve` keeps the scores of `features`.
        key: the source of randomness.
        steps: the number of updates.
        batch_size: the rows of each update, drawn in proportion to `weights`; by default all.
            `preserve` then keeps the scores of the same batch, and `before` and `after` describe
            one batch.
        learning_rate: the peak of Adam's cosine decay. It may be traced.
        optimizer: "sgd" for SGD with momentum 0.9 on that schedule, or any optax optimiser, which
            brings its own rate.
        transform: the starting point: `tcr.linear`, `tcr.mlp`, or any Equinox module of one row.
            It sees the features as they are. The default is a residual MLP that starts as the
            identity, scales its own inputs, and returns the features' units.
        q: the order of the loss.
        noise: the spread of Gaussian noise added to the features at each step, in their units:
            one number, or one per column. It keeps a network from memorising the rows.
        clean_share: the share of the steps, at the end, that have no noise, for a target that
            must hold on the rows themselves.
        clean_target: the target during those steps, if it is another.

    >>> pair = {"concept": concept, "task": task}
    >>> target = tcr.disentangle("concept", "task") + tcr.preserve("concept", "task")
    >>> fit = tcr.edit(features, pair, target, key=jax.random.key(0))
    >>> bool(fit.after.saddles[0, 1] < fit.before.saddles[0, 1] / 2)
    True
    """
    check_method(score, interaction)
    sample, score = scored_sample(features, concepts, weights, score, given)
    count, width = sample.features.shape
    if batch_size is not None and check_count(batch_size, "batch_size", 2) >= count:
        batch_size = None
    check_score(sample, score, batch_size)
    check_optimizer(optimizer)
    if transform is not None and not isinstance(transform, Transform):
        if not callable(transform):
            raise ValueError(
                f"`transform` must be a module such as `tcr.mlp(...)`, not {transform!r}."
            )
        transform = Rowwise(transform, width)
        transform.check()
    if transform is not None and transform.widths != (width,):
        raise ValueError(
            f"`transform` takes {transform.widths} columns, but `features` has {width}."
        )
    if noise is not None and (noise := as_setting(noise, "noise")).shape not in ((), (width,)):
        raise ValueError(f"`noise` must be one number or {width}, but has shape {noise.shape}.")
    plan = _Plan(
        target,
        score,
        interaction,
        q,
        check_count(steps, "steps"),
        batch_size,
        as_setting(learning_rate, "learning_rate"),
        optimizer,
        noise,
        as_setting(clean_share, "clean_share", 0, 1),
        clean_target,
    )
    key = require_key(key, "edit")
    if transform is None or transform.portable:  # another may not bear a row of zeros
        sample = padded_for(score, sample)
    shown = sample if batch_size is None else _one_batch(sample, batch_size, key)
    before = describe_rows(shown, score, interaction)
    trained, history = _train(sample, transform, before, plan, key)
    edited = _edited(trained, shown)
    after = describe_rows(edited, score, interaction)
    return _finish(trained, warn_if_imprecise(before), after, history)


def check_optimizer(optimizer: Any) -> None:
    named = optimizer is None or (isinstance(optimizer, str) and optimizer in OPTIMIZERS)
    if not named and not hasattr(optimizer, "init"):
        raise ValueError(
            f"`optimizer` must be 'adam', 'sgd' or one such as `optax.sgd(0.1)`, not {optimizer!r}."
        )


class _Plan(eqx.Module):
    target: Target
    score: JointScore
    interaction: Interaction
    q: float = eqx.field(static=True)
    steps: int = eqx.field(static=True)
    batch_size: int | None = eqx.field(static=True)
    learning_rate: Float[Array, ""]
    optimizer: Optimizer = eqx.field(static=True)
    noise: Float[Array, "..."] | None
    clean_share: Float[Array, ""]
    clean_target: Target | None


@lightly_compiled
def _one_batch(sample: Sample, size: int, key: PRNGKeyArray) -> Sample:
    return batch_drawer(sample.clean(), size)(key)


@lightly_compiled
def _edited(transform: Transform, sample: Sample) -> Sample:
    return sample.with_features(transform.apply(sample.clean().features))


@lightly_compiled
def _finish(transform: Transform, before: TCR, after: TCR, history: Array) -> Fit:
    status = worst([status_of((transform, history)), before.status, after.status])
    return Fit(transform, before, after, history, status)


@compiled
def _train(
    sample: Sample, transform: Transform | None, reference: TCR, plan: _Plan, key: PRNGKeyArray
) -> tuple[Transform, Array]:
    sample = sample.clean()
    start_key, noise_key, steps_key = jax.random.split(key, 3)
    if transform is None:
        scale = input_scale(sample)
        network = cast_like(mlp(*scale.widths, residual=True, key=start_key), sample.features)
        transform = Chain((scale, network, scale.inverse()))
    parameters, frozen = eqx.partition(
        transform, eqx.is_inexact_array, is_leaf=lambda node: isinstance(node, Scale)
    )
    schedule = optax.cosine_decay_schedule(plan.learning_rate, plan.steps)
    chosen = plan.optimizer or "adam"
    optimizer = OPTIMIZERS[chosen](schedule) if isinstance(chosen, str) else chosen
    shape = plan.batch_size or len(sample.features), sample.features.shape[1]
    add_noise = noise_source(shape, sample.features.dtype, plan.noise, noise_key)
    draw_batch = None if plan.batch_size is None else batch_drawer(sample, plan.batch_size)

    def objective(parameters: Any, key: PRNGKeyArray, state: Any) -> tuple[Array, Any]:
        """The state is the step's number, and the probes of the edited and the unedited rows."""
        inputs_key, layers_key = jax.random.split(key)
        (index, own, unedited), batch, kept = state, sample, reference
        if draw_batch is not None:
            batch = draw_batch(jax.random.fold_in(inputs_key, 1))
            # Only the scores' state is carried, so that unused interactions are compiled away.
            kept, (unedited, _) = describe_sample(
                batch, plan.score, plan.interaction, (unedited, None)
            )
        noisy = index + 0.5 < (1 - plan.clean_share) * plan.steps
        inputs = add_noise(batch.features, inputs_key, noisy)
        rows = _combine(parameters, frozen).apply(inputs, layers_key)
        edited = batch.with_features(rows.astype(batch.features.dtype))
        described, own = describe_sample(edited, plan.score, plan.interaction, own)
        value = loss(described, plan.target, kept, plan.q)
        if plan.clean_target is not None:
            value = jnp.where(noisy, value, loss(described, plan.clean_target, kept, plan.q))
        return value, (index + 1, own, unedited)

    def train() -> tuple[Any, Array]:
        _, shapes = jax.eval_shape(objective, parameters, key, (jnp.array(0), (None, None), None))
        state = jax.tree.map(jnp.zeros_like, shapes)
        return descend(objective, parameters, optimizer, plan.steps, steps_key, state=state)

    trained, history = in_groups(train, ROWS_IN_CACHE // shape[0])
    return _combine(trained, frozen), history


def _combine(parameters: Any, frozen: Any) -> Transform:
    return eqx.combine(parameters, frozen, is_leaf=lambda node: isinstance(node, Scale))


def noise_source(
    shape: tuple[int, int], dtype: Any, spread: Array | None, key: PRNGKeyArray
) -> Callable[[Float[Array, "n d"], PRNGKeyArray, ArrayLike], Float[Array, "n d"]]:
    """`add(rows, key, wanted)`, whose noise is a window into one long draw.

    On a CPU, drawing it anew costs about as much as a pass through the network.
    """
    if spread is None:
        return _rows_for_each_key
    size = shape[0] * shape[1]
    pool = jax.random.normal(key, (size + OFFSETS,), dtype)

    def add(rows: Float[Array, "n d"], key: PRNGKeyArray, wanted: ArrayLike) -> Float[Array, "n d"]:
        offset = jax.random.randint(key, (), 0, OFFSETS)
        window = jax.lax.dynamic_slice(pool, (offset,), (size,)).reshape(shape)
        return rows + jnp.where(wanted, spread, 0).astype(dtype).reshape(1, -1) * window

    return add


def _rows_for_each_key(rows: Float[Array, "n d"], key: PRNGKeyArray, _: ArrayLike) -> Array:
    """The rows unchanged. Under `vmap`, shared rows would make XLA transpose every activation."""
    return jnp.where(jax.random.key_data(key)[0] > 0, rows, rows)
