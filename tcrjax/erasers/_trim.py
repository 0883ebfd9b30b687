"""TRIM: after LEACE, drop the directions in which the concept's classes differ in spread."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Array, Float, Int

from tcrjax.core import (
    as_scalar,
    closed_form,
    closed_step,
    map_rows,
    needed,
    safe_divide,
    safe_sqrt,
    shares,
    xp,
)
from tcrjax.numerics import gram

from ._catalogue import catalogued
from ._eraser import Eraser
from ._white import Matrix, Whitened, class_means, leading, members_of, or_first, whitened

PRIOR_ROWS = 200  # the weight with which a class covariance is shrunk toward the pooled one
ABOVE_NOISE = 1.5  # times the largest squared difference between two random halves of the rows


@catalogued(
    "trim",
    guarantee="LEACE's linear guard, given the task if there is one. The directions in which the "
    "classes' covariances differ most are dropped too.",
    linear=True,
    conditional=True,
    stronger="raise `drop`, the number of directions that go",
)
def trim(
    features: Any,
    concept: Any,
    *,
    task: Any = None,
    weights: Any = None,
    key: Any = None,
    validation: Any = None,
    given: Any = None,
    units: Any = None,
    drop: int | None = None,
    first: Eraser | None = None,
) -> Eraser:
    """Remove a concept that lives in the means and spreads of a few directions, with no noise.

    LEACE takes the means. The directions of the spreads are those of sliced average variance
    estimation (Cook and Weisberg, 1991). All others are kept whole, in the input's coordinates.

    Args:
        features, concept, task, weights, given, units, first: as for `blur`.
        key, validation: not used.
        drop: how many directions go after LEACE's. By default, those in which the classes differ
            by more than sampling noise.

    >>> rows, wide = np.random.default_rng(0).normal(size=(2000, 4)), np.arange(2000) % 2
    >>> rows[:, 3] *= 1 + wide
    >>> int(tcr.erasers.trim(rows, wide).settings["drop"])
    1
    """
    count = None if drop is None else as_scalar(drop, "drop", 0)
    white = whitened(features, concept, task, given, weights, units, first=first)
    axes, clear = spread_axes(white)
    return trimmed(white, axes, clear if count is None else count)


@closed_form
def trimmed(white: Whitened, axes: Matrix, drop: Any) -> Eraser:
    """`axes` are the `spread_axes`."""
    kept = xp.arange(axes.shape[1]) >= drop
    left = (axes * kept[None])[:, needed(or_first(kept[::-1])[::-1])]
    # In two products, no rounding error of what is dropped reaches the directions that are emptied.
    stages = [*white.white_stages(left), white.restoring(left.T)]
    return white.eraser("trim", stages, drop=xp.asarray(drop).astype(int), **white.settings)


@closed_step
def spread_axes(white: Whitened) -> tuple[Matrix, Int[Array, ""]]:
    """All directions, from that of the largest difference, and how many stand out from noise."""
    rows = white.sample.features.astype(np.float32)
    signs = np.random.default_rng(0).choice([-1.0, 1.0], len(rows))
    # The same differences between random halves of each class are what noise alone gives.
    halves = [contrasts(white, rows, own) for own in (signs > 0, signs < 0)]
    found, noise = shifts(white, rows), shifts(white, rows * signs[:, None])
    for first, second in zip(*halves, strict=True):
        found = found + gram((first + second).reshape(-1, rows.shape[1]))
        noise = noise + gram((first - second).reshape(-1, rows.shape[1]))
    sizes, axes = leading(found)
    return axes, (sizes > ABOVE_NOISE * xp.linalg.eigvalsh(noise)[-1] + 1e-6).sum()


def contrasts(
    white: Whitened, rows: Matrix, among: Any = True
) -> Iterator[Float[Array, "classes k k"]]:
    """For each concept and task class, how each class's covariance departs from the others'.

    They are sums over the rows, of which only those `among` them are added up.
    """
    weights, tasks = white.sample.weights, white.task_classes()
    weights = weights * (weights != 0).sum() / weights.sum()

    def scatter(own: Float[Array, "n"]) -> Matrix:
        used = needed(own * among != 0)
        return gram(rows[used] * safe_sqrt(own * among)[used, None].astype(rows.dtype))

    for index in range(len(white.sample.layout)):
        classes = white.concept_classes(index)
        cells = [members_of(*classes, own) for own in members_of(*tasks, weights)]
        sizes = xp.stack([own.sum(axis=1) for own in cells])
        sums = [map_rows(scatter, own) for own in cells]
        pooled = safe_divide(sum(sums), sizes.sum(axis=0)[:, None, None])
        # A task class counts by its classes' harmonic mean size, its effective sample size.
        counts = (sizes > 0).sum(axis=1).astype(sizes.dtype)
        effective = safe_divide(counts * (counts > 1), safe_divide(1, sizes).sum(axis=1))
        parts = safe_divide(effective, effective.sum() * counts)
        for own, size, count, part in zip(sums, sizes[..., None, None], counts, parts, strict=True):
            covariances = (size > 0) * (own + PRIOR_ROWS * pooled) / (size + PRIOR_ROWS)
            apart = (size > 0) * (covariances - safe_divide(covariances.sum(axis=0), count)[None])
            yield (2 * safe_sqrt(part) * apart).astype(rows.dtype)


def shifts(white: Whitened, rows: Matrix) -> Matrix:
    """The scatter of the means of each continuous concept's quarters, which LEACE does not join."""
    sample, scatter = white.sample, xp.zeros((rows.shape[1],) * 2, rows.dtype)
    for index in (index for index, own in enumerate(sample.layout) if own.classes is None):
        members = members_of(*white.concept_classes(index), sample.weights)
        means, even = class_means(rows, members), shares(members.any(axis=1).astype(rows.dtype))
        # In a divergence, a squared gap of means counts twice as much as one of covariances.
        scatter = scatter + 8 * gram((means - (even @ means)[None]) * safe_sqrt(even)[:, None])
    return scatter
