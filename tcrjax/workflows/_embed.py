"""Turn texts or images into features with a pretrained encoder."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tcrjax.core import Progress, quiet
from tcrjax.data import (
    Table,
    carried_columns,
    image_table,
    open_picture,
    read_table,
    recipe_file,
    write_rows,
)
from tcrjax.erasers import Recipe
from tcrjax.pretrained import Encoder, load_encoder

from ._output import carried_notes

TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
IMAGE_MODEL = "facebook/dinov2-small"
CHUNK_ROWS = 8192
OUTSIDE_VOCABULARY = (
    "mostly outside the model's vocabulary, so their rows say little. Use a --model for their "
    "language."
)


def embed(
    source: Path,
    text: str | None,
    images: str | None,
    asked: Recipe,
    batch_size: int,
    out: Path,
    progress: Progress = quiet,
) -> dict[str, Any]:
    """Write `features` beside the source's columns. `text` or `images` names the one to encode."""
    table, column, folder = _inputs(source, text, images)
    others = carried_columns(table, [], out)
    if others and table.find("features"):
        raise ValueError(f"{table.origin} already has a column 'features'. Rename it.")
    if folder and (asked.max_tokens or asked.prefix):
        raise ValueError("--max-tokens and --prefix are for text. Drop them.")
    count = _checked_count(table, column, folder)

    model, modality = (IMAGE_MODEL, "image") if folder else (TEXT_MODEL, "text")
    model = asked.model or model
    progress(f"loading {model}", 0, count)
    encoder = load_encoder(dataclasses.replace(asked, model=model, modality=modality))

    def read(item: str) -> Any:
        return open_picture(folder / item) if folder else item

    def encoded() -> Iterator[tuple[np.ndarray, Any]]:
        for items, cells in table.texts(column, CHUNK_ROWS, others):
            batches, parts = encoder.batches(items, batch_size), []
            if encoder.unknown > count / 2:
                raise ValueError(f"Most texts are {OUTSIDE_VOCABULARY}")
            for batch in batches:
                progress("encoding", encoder.done, count)
                parts.append(encoder.checked_rows([items[index] for index in batch], read))
            yield np.concatenate(parts)[np.argsort(np.concatenate(batches))], cells

    shape = write_rows(out, encoded(), table, ["features"], recipe=encoder.recipe())
    notes = [*_notes(encoder, column), *carried_notes(others)]
    if out.suffix.lower() != ".parquet":
        notes.append(f"Keep {recipe_file(out)} beside it. It tells `export` how rows were made.")
    return {
        "out": str(out),
        "shape": list(shape),
        "model": model,
        "cut": encoder.cut,
        "notes": notes,
    }


def _notes(encoder: Encoder, column: str) -> Iterator[str]:
    scaled = ", scaled to length 1" if encoder.asked.normalize or encoder.normalizes else ""
    yield f"Encoded {column!r} with {encoder.asked.model}: {encoder.pooling} pooling{scaled}."
    if encoder.prefix:
        yield f"Each was given the prefix {encoder.prefix!r}."
    if encoder.cut:
        yield f"{encoder.cut} texts were cut to {encoder.max_tokens} tokens."
    if encoder.unknown:
        yield f"{encoder.unknown} texts are {OUTSIDE_VOCABULARY}"


def _inputs(source: Path, text: str | None, images: str | None) -> tuple[Table, str, Path | None]:
    """The table, the column to encode, and for images the folder that their paths start from."""
    if text and images:
        raise ValueError("Give --text or --images, not both.")
    if source.is_dir() and not (text or images):
        return image_table(source), "file", source
    table = read_table(source)
    if images:
        return table, table.require(images, "--images"), source.parent
    return table, table.require(text or "text", "--text"), None


def _checked_count(table: Table, column: str, folder: Path | None) -> int:
    """Find a missing text or picture now, and not after an hour of encoding."""
    count = 0
    for items, _ in table.texts(column, CHUNK_ROWS):
        for row, item in enumerate(items if folder else [], count):
            if not Path(folder or "", item).is_file():
                raise ValueError(
                    f"{table.origin}: column {column!r} has {item!r} in {table.stored.place(row)}, "
                    f"which is no file. Give paths from {folder}, or absolute ones."
                )
        count += len(items)
    if not count:
        raise ValueError(f"{table.origin} has no rows.")
    return count
