"""Describe the concepts of a file."""

from pathlib import Path
from typing import Any

import jax

from tcrjax import concepts, report
from tcrjax.data import Table
from tcrjax.evaluation import Dataset
from tcrjax.numerics import Moments, moments
from tcrjax.report import plain

from ._columns import Columns, read_features, select
from ._output import prepare_folder, write_outputs

SCORES = {
    "mse": (concepts.MSE(), concepts.Overlap(), "R²"),
    "adjusted": (concepts.MSE(adjusted=True), concepts.Overlap(), "adjusted R²"),
    "bce": (concepts.BCE(), concepts.Interference(), "nats"),
}
STREAMED_ABOVE = 2**24  # values


def describe(table: Table, columns: Columns, score: str, out: Path | None) -> dict[str, Any]:
    """The TCR of all rows. With `out`, it is also written as JSON and as a report."""
    from_moments = score != "bce" and not columns.given and not columns.source
    found = select(table, columns, streams=from_moments)
    labels, notes = found.concepts, list(found.notes)
    if score == "bce":
        _require_classes(found)
    if out is not None:
        prepare_folder(out)
    scorer, interaction, unit = SCORES[score]
    whole = len(found.places) == found.shape[0] and all(
        own.known is None for own in labels.values()
    )
    size = found.shape[0] * table.shape(found.names.columns, found.encoding)[1]
    if from_moments and whole and size > STREAMED_ABOVE:
        described = concepts.describe(_streamed(table, found), None, scorer, interaction)
    else:
        among = found.names.given in labels and len(labels) > 1
        given = found.names.given if among else found.given
        how: Any = {"given": given, "source": found.source}
        described = concepts.describe(
            read_features(table, found), labels, scorer, interaction, **how
        )
    if found.names.source:
        unit = "held-out R²"
        notes = [
            *notes,
            f"Each row is scored by a probe that never saw its {found.names.source!r}.",
        ]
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
