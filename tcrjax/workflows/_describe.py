"""Describe the concepts of a file."""

import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tcrjax import concepts, report
from tcrjax.core import plain
from tcrjax.data import Table
from tcrjax.datasets import Dataset
from tcrjax.numerics import Moments, moments

from ._columns import Columns, read_features, select
from ._output import write_outputs

SCORES = {
    "mse": (concepts.MSE(), concepts.Overlap(), "R²"),
    "adjusted": (concepts.MSE(adjusted=True), concepts.Overlap(), "adjusted R²"),
    "bce": (concepts.BCE(), concepts.Interference(), "nats"),
}
STREAMED_ABOVE = 2**24  # values
FEWEST_HELD_OUT = 10  # rows


def describe(table: Table, columns: Columns, score: str | None, out: Path | None) -> dict[str, Any]:
    """The TCR of all rows. With `out`, it is also written as JSON and as a report.

    Whatever the `score`, the summary's `r_squared` is one that noise does not inflate.
    """
    from_moments = score != "bce" and not columns.given and not columns.source
    found = select(table, columns, streams=from_moments)
    labels, notes = found.concepts, list(found.notes)
    if score == "bce":
        _require_classes(found)
    count, width = len(found.places), table.shape(found.names.columns, found.encoding)[1]
    # With few rows for each column the adjusted R² is erratic, and then undefined.
    wide = FEWEST_HELD_OUT <= count < 2 * width and not columns.given
    held_out = wide or bool(columns.source)
    whole = count == found.shape[0] and all(own.known is None for own in labels.values())
    if from_moments and whole and not wide and count * width > STREAMED_ABOVE:
        measure = functools.partial(concepts.describe, _streamed(table, found), None)
    else:
        among = found.names.given in labels and len(labels) > 1
        how: Any = {"given": found.names.given if among else found.given, "source": found.source}
        measure = functools.partial(concepts.describe, read_features(table, found), labels, **how)
    fair = measure(held_out=True) if held_out else measure(*SCORES["adjusted"][:2])
    fair_unit = "held-out R²" if held_out else "adjusted R²"
    r_squared = fair.scores if fair.adjusted is None else fair.adjusted
    if score is None and np.isnan(r_squared).any():
        raise ValueError(
            f"{table.origin} has too few rows to tell a concept from noise in {width} columns. "
            f"Add rows, or use fewer features{', or drop --given' if columns.given else ''}."
        )
    described, unit = fair, fair_unit
    if score is not None and not (score == "mse" and columns.source):
        described, unit = measure(*SCORES[score][:2]), SCORES[score][2]
    if held_out:
        unseen = f"its {found.names.source!r}" if found.names.source else "it"
        notes = [*notes, f"The held-out R² scores each row by a probe that never saw {unseen}."]
    if found.names.given:
        notes = [*notes, f"Scores are of what the features say beyond {found.names.given!r}."]
    summary = plain(
        {
            "file": table.origin,
            "concepts": described.names,
            "given": found.names.given,
            "unit": unit,
            "classes": [labels[name].classes for name in described.names],
            "scores": described.scores,
            "r_squared": r_squared,
            "r_squared_unit": fair_unit,
            "diagram": described.diagram,
            "merges_into": [
                described.names[elder] if elder >= 0 else None
                for elder in described.persistence.elders.tolist()
            ],
            "interactions": described.interactions,
            "saddles": described.saddles,
            "notes": notes,
        }
    )
    if out is not None:
        write_outputs(out, "description.json", summary, report.description_page(summary, described))
    return summary


def _require_classes(found: Dataset) -> None:
    for name, labels in (found.concepts | {str(found.names.given): found.given}).items():
        if labels is not None and labels.classes is None:
            raise ValueError(
                f"--score bce needs classes, but {name!r} is continuous. Use --score mse, or if "
                f"its values are classes, write {name}:classes."
            )


def _streamed(table: Table, found: Dataset) -> Moments:
    total: Any = None
    start = 0
    for rows, _ in table.feature_batches(found.names.columns, (), found.encoding):
        span = slice(start, start + len(rows))
        part = moments(rows, {name: labels[span] for name, labels in found.concepts.items()})
        # Waiting keeps the chunks that have been read from piling up.
        total = jax.block_until_ready(part if total is None else total.merge(part))
        start = span.stop
    return total
