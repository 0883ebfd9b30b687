"""Weighted first and second moments that merge, for data that comes in batches."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from tcrjax.core import (
    FARTHEST,
    Concept,
    Layout,
    Origin,
    Sample,
    by_backend,
    closed_step,
    epsilon,
    float64_error,
    gram_rows,
    indicated,
    is_traced,
    masked,
    run_of,
    safe_divide,
    safe_sqrt,
    shares,
    split_mean,
    stop_gradient,
    sum_over,
    to_numpy,
    widen,
    widest_float,
    xp,
)
from tcrjax.frames import Encoding

from ._psd import (
    cross_product,
    gram,
    rank_of,
    rounding_variance,
    solve_psd,
    value_noise,
    variances,
    whitener,
)
from ._regression import SMALL_ROUNDING_ERROR, Regression, rounding_error_of

ROWS_AT_ONCE = 2048
PICKED_ROWS, FEW_PICKED_ROWS = 512, 16  # in float32, and in float64
NEARLY_DEPENDENT = 1e4  # a column's variance inflation factor

# The features' `split_mean`, their covariance, and their covariance with the concept columns.
Sums = tuple[tuple[Array, Array], Float[Array, "d d"], Float[Array, "d m"]]


class Moments(eqx.Module):
    """The statistics that `describe` with MSE, `leace`, `splince` and `pca` need, from `moments`.

    Covariances divide by `count`, the total weight. Means cover the features and then the
    concept columns, and are `origin + shift`, kept apart so that a large offset costs no digits.
    Made outside `jit` on a CPU, they are NumPy arrays of float64.

    >>> float(tcr.moments(features, concept).count)
    200.0
    """

    count: Float[Array, ""]
    origin: Float[Array, "d+m"]
    shift: Float[Array, "d+m"]
    covariance: Float[Array, "d d"]
    cross: Float[Array, "d m"]
    concept_variance: Float[Array, "m"]
    layout: Layout = eqx.field(static=True)
    encoding: Encoding | None = eqx.field(static=True, default=None, kw_only=True)
    wide: bool = eqx.field(static=True, default=False, kw_only=True)  # rows had more digits
    __getattribute__ = object.__getattribute__  # Equinox's own is slow for methods

    def about(self, origin: Origin) -> "Moments":
        """The moments of the same rows plus `origin`."""
        own: Any = to_numpy(self)
        moved = np.pad(origin, (0, len(own.origin) - len(origin)))
        rounded = moved.astype(own.origin.dtype)
        shift = own.shift + np.where(moved == 0, 0, own.origin + (moved - rounded))
        start = np.where(moved == 0, own.origin, rounded)
        return dataclasses.replace(own, origin=start, shift=shift.astype(start.dtype), wide=True)

    def centred(self) -> tuple["Moments", Origin | None]:
        """As `core.centred` does for rows."""
        if not self.wide or is_traced(self):
            return self, None
        mean, spread = np.asarray(self.mean, float), np.sqrt(np.diag(self.covariance))
        far = (4 * np.abs(mean) > FARTHEST * spread) & (spread > float64_error(mean))
        if not far.any():
            return self, None
        origin = np.where(far, mean, 0)
        own = to_numpy(self)
        start = own.origin - np.pad(origin, (0, len(own.origin) - len(origin)))
        return dataclasses.replace(own, origin=start.astype(own.shift.dtype), wide=False), origin

    def with_encoding(self, encoding: Encoding | None) -> "Moments":
        return dataclasses.replace(self, encoding=encoding)

    @property
    def mean(self) -> Float[Array, "d"]:
        return (self.origin + self.shift)[..., : self.covariance.shape[-1]]

    def merge(self, other: "Moments") -> "Moments":
        """The moments of both sets of rows. Each may lack classes that the other has."""
        if self.encoding and other.encoding and self.encoding.outputs != other.encoding.outputs:
            raise ValueError(
                "Cannot merge moments of data frames whose columns, their order or their "
                "categories differ. Pass later frames through `first.encoding(frame)`."
            )
        if self.covariance.shape != other.covariance.shape:
            raise ValueError(
                f"Cannot merge moments of width {len(self.covariance)} and "
                f"{len(other.covariance)}. Both must come from the same features."
            )
        merged = _merge(self, other, _common_layout(self.layout, other.layout))
        encoding = self.encoding or other.encoding
        return dataclasses.replace(merged, encoding=encoding, wide=self.wide or other.wide)

    def select(self, names: Any, argument: str = "names") -> "Moments":
        """The moments of some of the concepts, by name. `None` means all."""
        held = self.layout.names
        wanted = held if names is None else np.asarray(names, object).ravel().tolist()
        if not wanted or not set(wanted) <= set(held):
            raise ValueError(
                f"With `Moments`, `{argument}` must name concepts that they hold: {list(held)}. "
                "They have the labels already, so pass none here. To name them, give `tcr.moments` "
                "a mapping from names to labels."
            )
        chosen = [index for index, name in enumerate(held) if name in wanted]
        return self if len(chosen) == len(held) else self._at(chosen).with_encoding(self.encoding)

    def split(self, count: int) -> tuple["Moments", "Moments"]:
        """The moments of the first `count` concepts, and of the rest."""
        return self._at(range(count)), self._at(range(count, len(self.layout)))

    def _at(self, chosen: Any) -> "Moments":
        columns, layout = self.layout.columns_of(chosen), Layout(self.layout[i] for i in chosen)
        return _take(self, columns, np.ones(len(columns), self.cross.dtype), layout)

    def noise(self) -> ArrayLike:
        """The `least` eigenvalue that `whitener` should keep of the covariance."""
        return value_noise(self.covariance, self.mean)

    def regression(self) -> Regression:
        least = self.noise()
        root = whitener(self.covariance, least)
        uncertain = rounding_variance(self.covariance, root, self.cross, least)
        # Float32's sums can leave a constant mix of columns just enough variance to pass for real.
        inflation = ((root**2).sum(axis=1) * xp.diag(self.covariance)).max(initial=0)
        suspect = (inflation > NEARLY_DEPENDENT).astype(root.dtype) * 2 * SMALL_ROUNDING_ERROR
        return Regression(
            self.cross,
            solve_psd(self.covariance, self.cross, root=root),
            xp.diag(self.covariance),
            self.concept_variance,
            xp.maximum(rounding_error_of(uncertain, self.concept_variance), suspect),
            rank_of(root, xp.diag(self.covariance)),
        )

    def has_dependent_columns(self, rank: Any) -> Bool[Array, ""]:
        """Whether some mix of varying columns is constant, and not just for want of rows."""
        return (rank < (variances(self.covariance) > 0).sum()) & (rank != self.count - 1)


def check_alone(**arguments: Any) -> None:
    """Refuse arguments that describe rows, when `Moments` stand in for the rows."""
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(
                f"`{name}` needs the rows, and cannot be used with `Moments`. Drop it, or "
                "pass the rows, which may be memory-mapped."
            )


@closed_step
def sample_moments(sample: Sample, exact: bool = False) -> Moments:
    """The moments of a sample, which need not be clean. If `exact`, the host sums in float64."""
    features = sample.features
    dtype = widen(features[:0]).dtype
    if exact and epsilon(float) == epsilon(dtype):  # else the rows' type is chosen
        dtype = widest_float()
    nothing = features[:, :0].astype(widest_float())
    labels = sample.with_features(nothing).clean().pooled()
    count = labels.weights.sum()
    # A batch that is all padding has finite moments, to which `merge` gives no weight.
    weights, used = xp.where(count == 0, 1, labels.weights), labels.weights != 0
    columns = gram_rows(labels.concepts.columns, weights)
    # With several devices, slices would gather the shards.
    in_jax = _in_runs if len(used) >= 4 * ROWS_AT_ONCE and jax.device_count() == 1 else _at_once
    mean, covariance, cross = by_backend(
        features, used, weights, columns.astype(dtype), numpy=_in_runs, default=in_jax
    )
    means = zip(mean, split_mean(labels.concepts.columns, weights), strict=True)
    origin, shift = map(xp.concatenate, means)
    sums = count, origin, shift, covariance, cross, (columns**2).sum(axis=0)
    return Moments(*(xp.asarray(part, dtype) for part in sums), labels.layout)  # type: ignore[call-arg, arg-type]


def _at_once(
    features: Array, used: Bool[Array, "n"], weights: Float[Array, "n"], columns: Array
) -> Sums:
    features, weights = masked(widen(features), used), weights.astype(columns.dtype)
    rows = gram_rows(features, weights)
    return split_mean(features, weights), gram(rows), cross_product(rows, columns)


def _in_runs(
    features: Array, used: Bool[Array, "n"], weights: Float[Array, "n"], columns: Array
) -> Sums:
    """The sums of `_at_once`, in one pass and without copying all rows.

    Sums have the type of `columns`, and are taken about the mean of rows picked evenly by weight.
    That is so close to the true mean that correcting for the difference costs no digits.
    """
    count, dtype, share = len(features), columns.dtype, shares(weights)
    runs = max(count // ROWS_AT_ONCE, 1)
    size = -(-count // runs)
    picks = min(count, PICKED_ROWS if dtype == np.float32 else FEW_PICKED_ROWS)
    picked = xp.searchsorted(share.cumsum(), (xp.arange(picks) + 0.5) / picks)
    sampled = masked(features[picked].astype(dtype), used[picked])
    origin = stop_gradient(xp.add(*split_mean(sampled, xp.sign(share[picked]).astype(dtype))))
    roots = safe_sqrt(share).astype(dtype)

    def sum_run(index: Any) -> list[Array]:
        start = xp.minimum(index * size, count - size)
        rows, kept, root, targets = (
            run_of(part, start, size) for part in (features, used, roots, columns)
        )
        root = xp.where(start + xp.arange(size) < index * size, 0, root)  # the last run overlaps
        rows = masked(rows - origin[None], kept)
        rows *= root[:, None]
        return [root @ rows, root @ targets, gram(rows), cross_product(rows, targets)]

    # `leftover` is what rounding left of the labels' mean. Times `shift`, it would cost two digits.
    shift, leftover, second, cross = sum_over(sum_run, runs)
    second -= xp.outer(shift, shift)
    return (origin, shift), second, cross - xp.outer(shift, leftover)


def _common_layout(first: Layout, second: Layout) -> Layout:
    def outline(layout: Layout) -> list[tuple[str, Any]]:
        return [
            (name, width if classes is None else ("text" if isinstance(classes[0], str) else "ids"))
            for name, width, classes in layout
        ]

    def union(a: Concept, b: Concept) -> Concept:
        if a.classes is None or b.classes is None or a.classes == b.classes:
            return a
        classes = tuple(sorted({*a.classes, *b.classes}))
        return Concept(a.name, len(indicated(classes)), classes)

    if outline(first) != outline(second):
        raise ValueError(
            f"Cannot merge moments of the concepts {outline(first)} and {outline(second)}. "
            "Give every batch the same concepts, with labels of the same type."
        )
    return Layout(map(union, first, second))


def _relabel(old: Moments, layout: Layout) -> Moments:
    """The same moments over the columns of `layout`: each is an old one, its complement or 0."""
    sources: list[tuple[int, int]] = []
    start = 0
    for before, after in zip(old.layout, layout, strict=True):
        if before.classes is None or after.classes is None:
            sources += [(start + i, 1) for i in range(before.width)]
        else:
            own = dict.fromkeys(before.classes, (start, -1))
            own |= {label: (start + i, 1) for i, label in enumerate(indicated(before.classes))}
            sources += [own.get(label, (start, 0)) for label in indicated(after.classes)]
        start += before.width
    index, sign = np.array(sources, int).reshape(-1, 2).T
    return _take(old, index, sign.astype(old.cross.dtype), layout)


@closed_step
def _take(old: Moments, index: np.ndarray, sign: np.ndarray, layout: Layout) -> Moments:
    width = len(old.covariance)

    def relabel_mean(part: Array, complement: int) -> Array:
        columns = part[width + index] * sign + (complement * (sign < 0)).astype(sign.dtype)
        return xp.concatenate([part[:width], columns])

    return dataclasses.replace(
        old,
        origin=relabel_mean(old.origin, 1),
        shift=relabel_mean(old.shift, 0),
        cross=old.cross[:, index] * sign[None],
        concept_variance=old.concept_variance[index] * sign**2,
        layout=layout,
    )


@closed_step
def _merge(a: Moments, b: Moments, layout: Layout) -> Moments:
    if a.cross.dtype != b.cross.dtype:  # float64 would claim digits that one lacks
        a, b = jax.tree.map(lambda leaf: leaf.astype(np.float32), (a, b))
    a, b = _relabel(a, layout), _relabel(b, layout)
    count = a.count + b.count
    share, rest = safe_divide(b.count, count), safe_divide(a.count, count)
    origin = xp.where(a.count == 0, b.origin, a.origin)
    mean_a, mean_b = a.origin - origin + a.shift, b.origin - origin + b.shift
    gap_x, gap_c = xp.split(mean_b - mean_a, [len(a.covariance)])

    def mix(first: Array, second: Array, between: Any = 0) -> Array:
        between += rest * first  # in place, since each further matrix would be mapped afresh
        between += share * second
        return between

    sign = xp.sign(share * rest)  # a negative count takes rows out, as a transfer bank does
    gap_x, gap_c = (gap * safe_sqrt(sign * share * rest) for gap in (gap_x, gap_c))
    return Moments(
        count,
        origin,
        mix(mean_a, mean_b),
        mix(a.covariance, b.covariance, xp.outer(sign * gap_x, gap_x)),
        mix(a.cross, b.cross, xp.outer(sign * gap_x, gap_c)),
        mix(a.concept_variance, b.concept_variance, sign * gap_c**2),
        layout,
    )
