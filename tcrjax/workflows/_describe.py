"""Describe the concepts of a file."""

from pathlib import Path
from typing import Any

from tcrjax import concepts, report
from tcrjax.data import Table, write_files

from ._dataset import Columns, features_note, read_rows
from ._output import as_json, plain, prepare_folder

SCORES = {
    "mse": (concepts.MSE(), concepts.Overlap(), "R²"),
    "adjusted": (concepts.MSE(adjusted=True), concepts.Overlap(), "adjusted R²"),
    "bce": (concepts.BCE(), concepts.Interference(), "nats"),
}


def describe(table: Table, columns: Columns, score: str, out: Path | None) -> dict[str, Any]:
    """The TCR of all rows. With `out`, it is also written as JSON and as a report."""
    names = {table.require(name, "--concepts") for name in columns.concepts}
    features, feature_names, labels = read_rows(table, columns.features, sorted(names))
    if out is not None:
        prepare_folder(out)
    scorer, interaction, unit = SCORES[score]
    described = concepts.describe(features, labels, scorer, interaction)
    summary = plain(
        {
            "file": table.origin,
            "concepts": described.names,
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
            "notes": [features_note(features, feature_names)],
        }
    )
    if out is not None:
        page = report.description_page(summary, described)
        write_files(
            {out / "metrics.json": as_json(summary).encode(), out / "report.html": page.encode()}
        )
    return summary
