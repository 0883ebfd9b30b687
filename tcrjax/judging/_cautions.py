"""What about the rows would make a scorecard mislead, unless it is said."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from tcrjax.attackers import MOST_ROWS, Trial, clipped, independent_rows, sum_by
from tcrjax.core import few
from tcrjax.datasets import Dataset, known_rows

from ._held_out import HeldOut
from ._utility import NEXT_TO_NOTHING

FEW_OUTLIERS = 0.1  # of the rows. More are a part of the data, and count for every figure
MOST_NAMED = 5
ROWS_PER_COLUMN = 4
HEAVY = 1000  # times the median column's variance
COLUMNS_TESTED, FEWEST_TESTED = 16, 3
EXACT = 0.01  # standard errors. Chance brings a covariance this near 0 once in 125 times


def trace_on_new_rows(
    rows: HeldOut, edited: Float[np.ndarray, "n d"], name: str, trial: Trial, rank: int
) -> float:
    """0, unless the eraser was fitted on the held-out rows. Then, what it may leave on new ones.

    Such an eraser gives itself away by a covariance with the concept that is exactly 0.
    """
    concept, task = rows.data.concepts[name], rows.task
    values = np.reshape(concept.values, (len(task), -1))[:, 0]
    values = values if concept.classes is None else values == 0
    varied = np.flatnonzero(np.ptp(edited[trial.rows[:1000]].astype(float), axis=0))
    columns = edited[:, varied[:COLUMNS_TESTED]].astype(float)
    for used in (known_rows(concept) & (task >= 0) & part for part in (rows.rows, True)):
        weights, centred = rows.weights[used], columns[used] - columns[used].mean(axis=0)
        for groups in (0 * task[used], task[used]):
            totals = np.maximum(np.bincount(groups, weights), 1e-300)
            left = values[used] - (np.bincount(groups, weights * values[used]) / totals)[groups]
            terms = sum_by(rows.sources[used], centred * (weights * left)[:, None])
            exact = np.abs(terms.sum(axis=0)) < EXACT * np.sqrt((terms**2).sum(axis=0))
            if exact.all() and min(rank, len(exact)) >= FEWEST_TESTED:
                error = rank / (independent_rows(trial) * used.sum() / len(trial.rows))
                return min(error if trial.continuous else np.sqrt(2 / np.pi * error), 1)
    return 0


def understated(retained: float, rows: int, edited: Float[np.ndarray, "n d"]) -> tuple[str, ...]:
    """Least squares on n rows and d columns overstates what is lost by n / (n - d)."""
    width = np.count_nonzero(np.ptp(edited[:1000], axis=0))
    if rows >= ROWS_PER_COLUMN * width or not retained < 0.9:
        return ()
    return (
        f"The variance retained may be understated, since only {rows:,} train rows fit its map "
        f"from {width:,} columns. Add train rows, or narrow the features.",
    )


def dominant_columns(data: Dataset, rows: Int[np.ndarray, "n"]) -> tuple[str, ...]:
    """The share retained is blind to columns that others outweigh by their units alone."""
    if data.has_text or not len(rows):
        return ()
    variances = data.features[rows[:: max(len(rows) // 1000, 1)]].var(axis=0, dtype=float)
    if not variances.any():
        return ()
    heavy = variances > HEAVY * np.quantile(variances[variances > 0], 0.5, method="lower")
    share = variances[heavy].sum() / variances.sum()
    if share < 1 - NEXT_TO_NOTHING or heavy.sum() > MOST_NAMED:
        return ()
    named = data.encoding.outputs if data.encoding else []
    named = named if len(named) == len(heavy) else [f"column {i}" for i in range(len(heavy))]
    line = (
        f"Nearly all of the variance is in {few([named[i] for i in np.flatnonzero(heavy)])}, so "
        "the share retained says little of the other columns. To weigh them too, standardise all."
    )
    return (line,)


def unpaired(data: Dataset, recall: float) -> tuple[str, ...]:
    if data.pairs is None or not np.isnan(recall):
        return ()
    return (
        "No two held-out rows share an id of the pairs, so there is no recall. Keep the rows that "
        "mean the same on one side of the split.",
    )


def overlap(rows: HeldOut) -> tuple[str, ...]:
    """What the attackers did about held-out rows that are not new."""
    found, held_out = [], rows.rows
    if (copied := rows.copied[held_out].mean()) > 0:
        found.append(
            f"{_share(copied)} of the held-out rows are copies of another row. Copies count as one "
            "source, and stay on one side of the attackers' splits."
        )
    if rows.seen.any():
        found.append(
            f"{_share(rows.seen[held_out].mean())} of the held-out rows share a source or a copy "
            "with a row that the eraser saw. "
            + (
                "Too few others are left, so they were used, and nothing can be called removed."
                if rows.mostly_seen
                else "The attackers left them out."
            )
        )
    return tuple(found)


def cautions(
    rows: HeldOut, outliers: Int[np.ndarray, "..."], retained: float, fitted_here: Sequence[str]
) -> tuple[str, ...]:
    found, held_out = [], rows.rows
    if fitted_here:
        found.append(
            "On rows that include the held-out ones, the edited features have no covariance at all "
            f"with {', '.join(map(repr, fitted_here))}, so the eraser was fitted on those too. "
            "Expect more leakage on new rows. Fit it on the train rows alone."
        )
    if len(outliers):
        places = np.transpose(np.unravel_index(outliers, rows.data.shape)).tolist()
        names = few([str(tuple(own) if own[1:] else own[0]) for own in places], MOST_NAMED)
        found.append(
            f"Outliers, far from all others as a sentinel value would be: {names}, counting "
            "from 0. They are scored, but train no classifier and do not count as variance."
        )
    for name, concept in rows.data.concepts.items():
        values = np.asarray(concept.values)[held_out & known_rows(concept)][:MOST_ROWS]
        values = values.reshape(len(values), -1) if values.size else np.zeros((1, 1))
        if concept.classes is None and (far := (clipped(values) != values).any(axis=1)).any():
            found.append(
                f"{_share(far.mean())} of the values of {name!r} lie far from the others, such as "
                f"{values[far][0, 0]:g}, and were cut back to their range. If they stand for a "
                "missing label, mark them as missing: they distort the eraser and this figure."
            )
    if retained < NEXT_TO_NOTHING:
        found.append(
            "Almost nothing of the features is retained, so low leakage is no achievement. If that "
            "is a surprise, check that the edited rows are in the original order."
        )
    return tuple(found)


def _share(fraction: float) -> str:
    return f"{fraction:.0%}" if fraction >= 0.01 else "Under 1%"
