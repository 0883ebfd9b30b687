"""The coordinates in which attackers see the features. None of them depends on the concept."""

from typing import Any, NamedTuple

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

from tcrjax.core import check_width, hosted
from tcrjax.numerics import pca_whitening

OUTLYING = 10.0  # times the median row's distance from the centre
FARTHEST = 8.0  # standard deviations, beyond which a whitened or outlying value is cut
ROUNDING = 1e-4  # a direction with less spread, among standardised columns, holds only rounding
FAINTEST = 1e-3  # of the widest such direction
RUN = 1024  # rows that are centred at a time, to save memory
NARROW = 32  # columns, which cost little whatever their rank

Table = Float[np.ndarray, "n d"]


class Views(NamedTuple):
    """Rows with entries of order 1. All but `raw` are centred in task classes, and outliers cut.

    If the rank is under half of the width, `plain` and `scaled` are turned into that many columns.

    Attributes:
        raw: as they came.
        plain: with the columns' relative sizes kept.
        scaled: with each column at variance 1.
        whitened: the principal components of those at variance 1, the widest first.
        residue: the directions that an edit emptied, with their rounding errors at variance 1.
        unedited: the same columns before the edit, as `scaled` has them, if the edit kept them.
    """

    raw: Table
    plain: Table
    scaled: Table
    whitened: Table
    residue: Table
    unedited: Table | None = None


def _robust_units(rows: Table) -> tuple[Table, Float[np.ndarray, "d"]]:
    """The median, and each column's median distance from it among the rows that differ."""
    some = rows[:: max(len(rows) // 1000, 1)].astype(np.float64)
    centre = np.median(some, axis=0)
    sizes = np.sort(np.abs(some - centre), axis=0)
    middle = ((sizes == 0).sum(axis=0) + len(some) - 1) // 2
    return centre, sizes[middle, np.arange(rows.shape[1])]


def outlier_rows(rows: Table, gap: float = 1.0) -> Bool[np.ndarray, "n"]:
    """Rows that lie far from the others, whether or not the columns' units are taken out.

    They must also be `gap` times as far as the last of those, which tells a sentinel from a tail.
    """
    centre, spread = _robust_units(rows)
    outliers = np.zeros(len(rows), bool)
    # Of a column that is nearly always one value, only the raw size can tell a sentinel.
    units = np.c_[_inverse(spread), np.ones_like(spread)] ** 2
    runs = np.array_split(rows, rows.size // 2**17 + 1)
    for distances in np.sqrt(np.concatenate([(run - centre) ** 2 @ units for run in runs])).T:
        if distances.any():
            ordered = np.sort(distances[distances > 0])
            far = (ordered[1:] > OUTLYING * np.median(ordered)) & (
                ordered[1:] >= gap * ordered[:-1]
            )
            outliers |= distances >= ordered[1:][far].min(initial=np.inf)
    return outliers if outliers.mean() < 0.5 else np.zeros_like(outliers)


def clipped(labels: Table) -> Table:
    """Continuous labels in float64, with outliers cut back to the range of the others."""
    labels, inliers = np.array(labels, np.float64), labels[~outlier_rows(labels)]
    varies = np.ptp(inliers, axis=0) > 0
    return np.where(varies, np.clip(labels, inliers.min(axis=0), inliers.max(axis=0)), labels)


def _cut(rows: Table, outliers: Bool[np.ndarray, "n"]) -> Table:
    if outliers.any():
        others = rows[~outliers]
        mean, reach = others.mean(axis=0), FARTHEST * others.std(axis=0)
        # A column that only outliers vary still tells them apart.
        reach = np.where(np.ptp(others, axis=0) > 0, reach, np.inf)
        rows[outliers] = np.clip(rows[outliers], mean - reach, mean + reach)
    return rows


def views_of(
    features: Table,
    task: Int[np.ndarray, "n"],
    outliers: Bool[np.ndarray, "n"],
    unedited: Table | None = None,
) -> Views:
    check_width(features.shape[1])
    varying = np.ptp(features, axis=0) > 0
    if not varying.any():
        zeros = np.zeros((len(task), 1), np.float32)
        return Views(zeros, zeros, zeros, zeros, zeros[:, :0])
    raw = features if varying.all() else features[:, varying]
    inliers: Any = ~outliers if outliers.any() and (~outliers).sum() > 1 else slice(None)
    scaled = _cut(raw.astype(np.float64), outliers)
    spread = _standardise(scaled, task, inliers)

    components = _whitening(scaled[inliers], ROUNDING**2)
    real = components.variances > 0
    real[0] = True
    white = (scaled @ components.read[:, real]).astype(np.float32)
    residue = scaled @ components.axes[:, ~real]
    scaled = scaled.astype(np.float32)
    if residue.size and len(scaled[inliers, 0]) > len(spread):
        # One decomposition cannot tell the directions of rounding apart, so they get their own.
        # Below float32's rounding, all that varies is this function's own.
        faint = _whitening(residue[inliers], 1e-22, FAINTEST**2)
        residue = residue.astype(np.float32) @ faint.read[:, faint.variances > 0].astype(np.float32)
    else:
        residue = residue[:, :0]

    before = None
    if unedited is not None and unedited.shape == features.shape:
        before = np.compress(varying, unedited, axis=1).astype(np.float64)
        _standardise(before, task, slice(None))
        before = np.clip(before, -FARTHEST, FARTHEST, out=before).astype(np.float32)
    spread *= _inverse(np.sqrt((spread**2).mean()))
    if 2 * real.sum() < len(real) and len(real) > NARROW:
        # Rows of low rank keep their distances in as many coordinates, at far less cost.
        plain = white @ np.linalg.qr((components.write[real] * spread).T).R.T
        sizes = np.sqrt(components.variances[real] * _inverse(components.variances[real].mean()))
        scaled = white * sizes
        if before is not None:
            before = before @ components.axes[:, real].astype(np.float32)
            before *= sizes * _inverse(before.std(axis=0))
    else:
        plain = scaled * spread.astype(np.float32)
    white, residue = (np.clip(part, -FARTHEST, FARTHEST, out=part) for part in (white, residue))
    parts = (part.astype(np.float32, copy=False) for part in (plain, scaled, white, residue))
    return Views(raw, *parts, before)  # type: ignore[call-arg, arg-type]


def _standardise(rows: Table, task: Int[np.ndarray, "n"], used: Any) -> Float[np.ndarray, "d"]:
    """Centre the rows in their task classes and scale them, in place. It returns their spread.

    The class means are shrunk by James and Stein's rule, since a small class's is mostly noise.
    """
    rows -= rows[used].mean(axis=0)
    whole, count = _mean_square(rows), task.max() + 1
    sizes = np.maximum(np.bincount(task[used], minlength=count), 1)[:, None]
    means = sum_by(task[used], rows[used], count) / sizes
    within = np.maximum(_mean_square(rows[used]) - (sizes * means**2).sum(axis=0) / sizes.sum(), 0)
    evidence = (sizes * means**2 * _inverse(within + 1e-9 * whole)).mean(axis=1)
    means *= np.maximum(1 - _inverse(evidence), 0)[:, None]
    for start in range(0, len(rows), RUN):
        rows[start : start + RUN] -= means[task[start : start + RUN]]
    spread = np.sqrt(_mean_square(rows))
    rows *= _inverse(np.where(spread > 1e-9 * np.sqrt(whole), spread, 0))
    return spread


def _mean_square(rows: Table) -> Float[np.ndarray, "d"]:
    return np.einsum("nd,nd->d", rows, rows) / len(rows)


def _whitening(centred: Table, least: float, least_share: float = 0.0) -> Any:
    return hosted(pca_whitening)(centred.T @ centred / len(centred), least, least_share)


def sum_by(groups: Int[np.ndarray, "n"], values: np.ndarray, count: int = 0) -> np.ndarray:
    """The sum of the rows of `values` in each of at least `count` groups."""
    rows = np.arange(len(groups) + 1)
    shape = max(groups.max(initial=-1) + 1, count), len(groups)
    return scipy.sparse.csc_array((np.ones(len(groups)), groups, rows), shape=shape) @ values


def _inverse(values: np.ndarray) -> np.ndarray:
    return np.divide(1, values, out=np.zeros_like(values, float), where=values > 0)
