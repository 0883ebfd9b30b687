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

Table = Float[np.ndarray, "n d"]


class Views(NamedTuple):
    """Rows with entries of order 1. All but `raw` are centred in task classes, and outliers cut.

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
    """Rows less the median, and each column's median distance from it among those that differ."""
    some = rows[:: max(len(rows) // 1000, 1)]
    centre = np.median(some, axis=0)
    sizes = np.sort(np.abs(some - centre), axis=0)
    middle = ((sizes == 0).sum(axis=0) + len(some) - 1) // 2
    return rows - centre, sizes[middle, np.arange(rows.shape[1])]


def outlier_rows(rows: Table, gap: float = 1.0) -> Bool[np.ndarray, "n"]:
    """Rows that lie far from the others, whether or not the columns' units are taken out.

    They must also be `gap` times as far as the last of those, which tells a sentinel from a tail.
    """
    centred, spread = _robust_units(np.asarray(rows, np.float64))
    outliers = np.zeros(len(rows), bool)
    # Of a column that is nearly always one value, only the raw size can tell a sentinel.
    for units in (_inverse(spread), 1.0):
        distances = np.linalg.norm(centred * units, axis=1)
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


def views_of(features: Table, task: Int[np.ndarray, "n"], outliers: Bool[np.ndarray, "n"]) -> Views:
    check_width(features.shape[1])
    raw = np.asarray(features, np.float64)
    raw = raw[:, np.ptp(raw, axis=0) > 0]
    rows = _cut(raw.copy(), outliers)
    if not rows.size:
        zeros = np.zeros((len(task), 1), np.float32)
        return Views(zeros, zeros, zeros, zeros, rows)
    inliers = ~outliers if (~outliers).sum() > 1 else np.ones_like(outliers)
    rows -= rows[inliers].mean(axis=0)
    centred = rows - _class_means(rows, task, inliers)[task]
    spread = centred.std(axis=0)
    scaled = centred * _inverse(np.where(spread > 1e-9 * rows.std(axis=0), spread, 0))
    plain = centred * _inverse(np.sqrt((centred**2).mean()))

    components = _whitening(scaled[inliers], ROUNDING**2)
    real = components.variances > 0
    real[0] = True
    white, residue = scaled @ components.read[:, real], scaled @ components.axes[:, ~real]
    if residue.size and inliers.sum() > rows.shape[1]:
        # One decomposition cannot tell the directions of rounding apart, so they get their own.
        # Below float32's rounding, all that varies is this function's own.
        components = _whitening(residue[inliers], 1e-22, FAINTEST**2)
        residue = residue @ components.read[:, components.variances > 0]
    else:
        residue = residue[:, :0]
    white, residue = (np.clip(part, -FARTHEST, FARTHEST) for part in (white, residue))
    return Views(raw, *(part.astype(np.float32) for part in (plain, scaled, white, residue)))


def with_unedited(
    views: Views, edited: Table, unedited: Table, task: Int[np.ndarray, "n"]
) -> Views:
    varying = np.ptp(edited, axis=0) > 0
    if edited.shape != unedited.shape or not varying.any():
        return views
    rows = np.asarray(unedited[:, varying], np.float64)
    rows -= rows.mean(axis=0)
    rows -= _class_means(rows, task, np.ones(len(task), bool))[task]
    rows = np.clip(rows * _inverse(rows.std(axis=0)), -FARTHEST, FARTHEST)
    return views._replace(unedited=rows.astype(np.float32))


def _whitening(centred: Table, least: float, least_share: float = 0.0) -> Any:
    return hosted(pca_whitening)(centred.T @ centred / len(centred), least, least_share)


def _class_means(rows: Table, task: Int[np.ndarray, "n"], used: Bool[np.ndarray, "n"]) -> Table:
    """Of centred rows, shrunk by James and Stein's rule, since a small class's is mostly noise."""
    counts = np.maximum(np.bincount(task, used), 1)[:, None]
    means = sum_by(task, rows * used[:, None]) / counts
    within = (rows - means[task])[used].var(axis=0)
    evidence = (counts * means**2 * _inverse(within + 1e-9 * rows.var(axis=0))).mean(axis=1)
    return means * np.maximum(1 - _inverse(evidence), 0)[:, None]


def sum_by(groups: Int[np.ndarray, "n"], values: np.ndarray, count: int = 0) -> np.ndarray:
    """The sum of the rows of `values` in each of at least `count` groups."""
    rows = np.arange(len(groups) + 1)
    shape = max(groups.max(initial=-1) + 1, count), len(groups)
    return scipy.sparse.csc_array((np.ones(len(groups)), groups, rows), shape=shape) @ values


def _inverse(values: np.ndarray) -> np.ndarray:
    return np.divide(1, values, out=np.zeros_like(values, float), where=values > 0)
