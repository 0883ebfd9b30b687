"""Maps from features to features. Each is a pytree whose leaves are all arrays."""

import abc
import copy
import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from tcrjax.core import (
    Origin,
    as_numbers,
    as_rows,
    check_count,
    check_finite,
    is_traced,
    is_wide,
    less,
    on_host,
    require_key,
    xp,
)
from tcrjax.frames import Encoding, from_frame
from tcrjax.numerics import random_layer, random_layers, relu_network

from ._apply import apply_compiled, apply_on_host, runs_on_host, serve

LAST_PASS = 2.0**-10  # the share of a projection that its second pass removes
FIRST_ROWS = 512  # of an accelerator's, which are inspected on the host


class Transform(eqx.Module):
    """A callable map of features of shape (..., d), which returns its input's float type.

    One that was fitted on a data frame has an `encoding`, and finds a frame's columns by name.

    >>> transform = tcr.linear(4, 2, key=jax.random.key(0))
    >>> transform(jnp.ones((5, 7, 4), jnp.bfloat16)).dtype
    dtype(bfloat16)
    """

    encoding: Encoding | None = eqx.field(static=True, default=None, kw_only=True, repr=False)
    # Equinox's own makes a pytree of each bound method, which takes as long as editing a row.
    __getattribute__ = object.__getattribute__

    def with_encoding(self, encoding: Encoding | None) -> Self:
        """The same map, for the columns of this encoding."""
        if encoding is self.encoding:
            return self
        named = copy.copy(self)  # a subclass's constructor need not take its fields
        object.__setattr__(named, "encoding", encoding)
        return named

    @property
    @abc.abstractmethod
    def widths(self) -> tuple[int, ...]:
        """The input width, after the batch shape if `vmap` has stacked several transforms."""

    @abc.abstractmethod
    def apply(
        self, rows: Float[Array, "n d"], key: PRNGKeyArray | None = None
    ) -> Float[Array, "n e"]:
        """The map itself, unchecked. A `key` means that it is being trained."""

    def continued(self, rows: Array, original: Array, key: PRNGKeyArray | None = None) -> Array:
        """`apply`, as a stage of a whole whose input was `original`."""
        return self.apply(rows, key)

    @property
    def portable(self) -> bool:
        """Whether `apply` is written with `xp`, so that NumPy can run it."""
        return isinstance(self, Shift | Scale | Affine | Projection | MLP)

    def as_affine(self) -> "Affine | None":
        """The same map as one matrix and bias, or `None` if it is not linear."""
        return None

    def _checked(self, features: Any, keep_wide: bool = False) -> Any:
        """The features as numbers of the right width."""
        if self.encoding is not None:
            features = from_frame(features, self.encoding)[0]
        features = as_numbers(features, "features", keep_wide)
        *batch, width = self.widths
        if batch:
            raise ValueError(
                f"This is a batch of {' × '.join(map(str, batch))} transforms. Call each with "
                "`jax.vmap(lambda one: one(features))(batch)`."
            )
        if features.shape[-1:] != (width,):
            raise ValueError(
                f"`features` has shape {features.shape}, but this was fitted on {width} columns. "
                "Pass features from the same encoder, with the width last."
            )
        return features

    def __call__(self, features: Any) -> Float[Array, "... e"]:
        if (served := serve(self, features)) is not None:
            return served
        if is_shifted(self) and not is_traced(self, features):
            return call_shifted(self, features)
        features = self._checked(features)
        if not runs_on_host(self, features) or not features.size:
            check_finite(features, "features")
            edited = apply_compiled(self.with_encoding(None), features)  # whatever the names
            if not is_traced(edited) and len(edited.devices()) == 1 and features.size:
                self._inspect(np.asarray(as_rows(features)[:FIRST_ROWS]))
            return edited
        features = np.asarray(features)
        if not np.isfinite(features).all():
            check_finite(features, "features")
        rows = features.reshape(-1, features.shape[-1])
        edited = apply_on_host(self, rows)
        self._inspect(rows)
        return jax.device_put(edited.reshape(*features.shape[:-1], edited.shape[-1]))

    def _inspect(self, rows: np.ndarray) -> None:
        """Warn of anything amiss in the concrete rows of a call."""


class Shift(Transform):
    """`x + by`, for columns that float32 cannot hold. It stands only at the ends of a chain."""

    by: tuple[float, ...] = eqx.field(static=True)

    @property
    def widths(self) -> tuple[int, ...]:
        return (len(self.by),)

    def check(self, rows: Any) -> None:
        if rows.dtype != np.float64 and not is_wide(rows):
            column = int(np.abs(self.by).argmax())
            raise ValueError(
                f"This was fitted on rows whose column {column} lies near "
                f"{abs(self.by[column]):.1e} in size, where float32 cannot tell its values apart. "
                "Call it on float64 rows, outside `jit`. To use it in float32, subtract one such "
                "value from that column and fit again."
            )

    def apply(self, rows: Float[Array, "n d"], key: PRNGKeyArray | None = None) -> Array:
        self.check(rows)
        return rows + np.array(self.by)[None]

    def as_affine(self) -> "Affine":
        return Affine(xp.eye(len(self.by)), xp.array(self.by))


def between_shifts(
    stages: Sequence[Transform], origin: Origin, restores: bool
) -> tuple[Transform, ...]:
    """Stages that were fitted on rows less `origin`, for the rows themselves."""
    last = [Shift(tuple(origin.tolist()))] if restores else []
    return (Shift(tuple((0 - origin).tolist())), *stages, *last)


def is_shifted(transform: Any) -> bool:
    stages = getattr(transform, "stages", None)
    return bool(stages) and isinstance(stages[0], Shift)  # type: ignore[index]


def joined(first: Sequence[Transform], second: Sequence[Transform]) -> tuple[Transform, ...]:
    """One list of stages and then another. Shifts that meet nearly cancel, so are added first."""
    meeting = [own.by for own in (first[-1], second[0]) if isinstance(own, Shift)]
    if not meeting:
        return (*first, *second)
    gap = jnp.asarray(np.sum(meeting, axis=0))
    before = first[:-1] if isinstance(first[-1], Shift) else first
    after = second[1:] if isinstance(second[0], Shift) else second
    return (*before, Scale(-gap, jnp.ones_like(gap)), *after)


def call_shifted(transform: Any, features: Any, *labels: Any) -> Any:
    """The edit of concrete rows, with the first and any last `Shift` made in float64."""
    first, *stages = transform.stages
    first.check(features := transform._checked(features, keep_wide=True))
    last = stages.pop() if isinstance(stages[-1], Shift) else None
    inner = dataclasses.replace(transform, stages=tuple(stages), encoding=None)
    edited = inner(less(features, -np.array(first.by)), *labels)
    return edited if last is None else np.asarray(edited) + np.array(last.by)


class Scale(Transform):
    """`(x - origin) * factor`. `edit` never trains it."""

    origin: Float[Array, "d"]
    factor: Float[Array, "d"]

    @property
    def widths(self) -> tuple[int, ...]:
        return self.origin.shape

    def apply(self, rows: Float[Array, "n d"], key: PRNGKeyArray | None = None) -> Array:
        return (rows - self.origin[None]) * self.factor[None]

    def as_affine(self) -> "Affine":
        return Affine(xp.diag(self.factor), -self.origin * self.factor)

    def inverse(self) -> "Scale":
        return Scale(-self.origin * self.factor, 1 / self.factor)


class Affine(Transform):
    """`x @ matrix + bias`."""

    matrix: Float[Array, "d e"]
    bias: Float[Array, "e"]

    @property
    def widths(self) -> tuple[int, ...]:
        return self.matrix.shape[:-1]

    def apply(self, rows: Float[Array, "n d"], key: PRNGKeyArray | None = None) -> Array:
        return rows @ self.matrix + self.bias[None]

    def as_affine(self) -> "Affine":
        return self


class Projection(Transform):
    """`x - (x - mean) @ read @ write`, with the columns that do not survive set to their mean.

    `rest` is what float32 could not hold of `write`, if that matters.
    """

    mean: Float[Array, "d"]
    read: Float[Array, "d r"]
    write: Float[Array, "r d"]
    survives: Float[Array, "d"]
    rest: Float[Array, "r d"] | None = None

    def with_rest(self, needed: Any = True) -> "Projection":
        """With `rest`, if that is `needed` and the fit was made in the host's float64.

        Where columns have a constant sum, as one-hot columns do, so has their edit. A rounded
        `write` would add a trace of what is read, which is the concept, to that sum.
        """
        if not (is_wide(self.write) and needed):
            return self
        lost = self.write - self.write.astype(np.float32)
        return dataclasses.replace(self, rest=lost - lost @ self.read @ self.write)

    @property
    def widths(self) -> tuple[int, ...]:
        return self.mean.shape

    def apply(self, rows: Float[Array, "n d"], key: PRNGKeyArray | None = None) -> Array:
        # One pass leaves a rounding error in proportion to what it removed, from which a whitening
        # probe reads the concept. A second corrects that, if it has enough left to remove.
        # It is small enough to carry `rest`, which would vanish beside the first.
        mean, dot = self.mean[None], xp.dot
        last = self.write if self.rest is None else self.write + self.rest / LAST_PASS
        moved = dot((1 - LAST_PASS) * dot(rows - mean, self.read), self.write)
        moved = moved + dot(dot(rows - moved - mean, self.read), last)
        edited = rows - moved  # once, since an offset leaves too few digits for the second pass
        if on_host() and np.count_nonzero(self.survives) == len(self.survives):
            return edited
        return xp.where(self.survives[None] == 0, mean + 0 * edited, edited)

    def as_affine(self) -> Affine:
        write = self.write if self.rest is None else self.write + self.rest
        for _ in range(2):  # as further passes would, take what the rounded factors leave
            write = 2 * write - write @ self.read @ write
        kept = xp.eye(len(self.mean), dtype=self.mean.dtype) - self.read @ write
        bias = xp.where(self.survives == 0, self.mean, self.mean @ self.read @ write)
        return Affine(kept * self.survives[None], bias)


class MLP(Transform):
    """Affine layers with ReLU between them, added to the input if `residual`."""

    layers: tuple[Affine, ...]
    residual: bool = eqx.field(static=True)

    @property
    def widths(self) -> tuple[int, ...]:
        return self.layers[0].widths

    def apply(self, rows: Float[Array, "n d"], key: PRNGKeyArray | None = None) -> Array:
        hidden = relu_network([(layer.matrix, layer.bias) for layer in self.layers], rows)
        return rows + hidden if self.residual else hidden


class Chain(Transform):
    """Transforms applied one after another."""

    stages: tuple[Transform, ...]

    @property
    def widths(self) -> tuple[int, ...]:
        return self.stages[0].widths

    @property
    def portable(self) -> bool:
        return all(stage.portable for stage in self.stages)

    def apply(self, rows: Float[Array, "n d"], key: PRNGKeyArray | None = None) -> Array:
        return self.continued(rows, rows, key)

    def continued(self, rows: Array, original: Array, key: PRNGKeyArray | None = None) -> Array:
        for index, stage in enumerate(self.stages):
            own = None if key is None else jax.random.fold_in(key, index)
            rows = stage.continued(rows, original, own)
        return rows

    def as_affine(self) -> Affine | None:
        whole = self.stages[0].as_affine()
        for stage in self.stages[1:]:
            if whole is None or (next_map := stage.as_affine()) is None:
                return None
            whole = Affine(whole.matrix @ next_map.matrix, next_map.apply(whole.bias[None])[0])
        return whole


class Rowwise(Transform):
    """A user's function or Equinox module of one row, with its non-array parts held static."""

    arrays: Any
    rest: tuple[Any, ...] = eqx.field(static=True)
    structure: Any = eqx.field(static=True)
    width: int = eqx.field(static=True)

    def __init__(self, module: Callable[..., Array], width: int) -> None:
        self.arrays, rest = eqx.partition(module, eqx.is_array)
        leaves, self.structure = jax.tree.flatten(rest)
        self.rest, self.width = tuple(leaves), width

    @property
    def module(self) -> Any:
        """The module, with its trained parameters."""
        return eqx.combine(self.arrays, jax.tree.unflatten(self.structure, self.rest))

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.width,)

    def check(self) -> None:
        """Refuse a module that cannot take a row of this width."""
        try:
            jax.eval_shape(self.apply, jax.ShapeDtypeStruct((1, self.width), "float32"))
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"`transform` must be a JAX function or Equinox module of one row of {self.width} "
                f"columns, but fails on one: {str(error).splitlines()[0]}"
            ) from error

    def apply(self, rows: Float[Array, "n d"], key: PRNGKeyArray | None = None) -> Array:
        module = self.module if key is not None else eqx.nn.inference_mode(self.module)
        if key is not None and "key" in inspect.signature(module).parameters:
            keys = jax.random.split(key, len(rows))
            outputs = jax.vmap(lambda row, own: module(row, key=own))(rows, keys)
        else:
            outputs = jax.vmap(module)(rows)
        return outputs.reshape(rows.shape[0], -1)


def linear(width: int, out: int | None = None, *, key: PRNGKeyArray) -> Affine:
    """A random affine transform from `width` to `out` columns, for `edit` to train.

    MSE scores are the same after any invertible map, so to change them `out` must be narrower.

    >>> tcr.linear(4, 2, key=jax.random.key(0))(features).shape
    (200, 2)
    """
    out = check_count(width if out is None else out, "out")
    return Affine(*random_layer(check_count(width, "width"), out, require_key(key, "linear")))


def mlp(
    width: int,
    out: int | None = None,
    *,
    hidden: int | Sequence[int] = 256,
    residual: bool = False,
    key: PRNGKeyArray,
) -> MLP:
    """A random ReLU network from `width` to `out` columns, for `edit` to train.

    `hidden` is the width of one hidden layer, or of each of several. With `residual` the
    network is added to its input, and starts as the identity.

    >>> tcr.mlp(4, 8, hidden=(16, 16), key=jax.random.key(0))(features).shape
    (200, 8)
    """
    out = width if out is None else out
    if residual and out != width:
        raise ValueError(f"A residual network keeps its width, but `out` is {out}, not {width}.")
    inner = [
        check_count(h, "hidden") for h in (hidden if isinstance(hidden, Sequence) else [hidden])
    ]
    widths = check_count(width, "width"), *inner, check_count(out, "out")
    layers = [Affine(*layer) for layer in random_layers(widths, require_key(key, "mlp"))]
    if residual:
        layers[-1] = jax.tree.map(jnp.zeros_like, layers[-1])
    return MLP(tuple(layers), residual)
