"""Turn texts or images into features with a pretrained encoder."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tcrjax.data import (
    ImageEncoder,
    Table,
    TextEncoder,
    carried_columns,
    image_table,
    read_table,
    write_rows,
)

from ._output import Progress, carried_notes, prepare_folder, quiet

TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
IMAGE_MODEL = "facebook/dinov2-small"
CHUNK_ROWS = 2048


@dataclasses.dataclass(frozen=True)
class Encoding:
    """How to encode. What is `None` is left to the model."""

    model: str | None = None
    pooling: str | None = None
    normalize: bool | None = None
    max_tokens: int | None = None
    batch_size: int = 32


def embed(
    source: Path,
    text: str | None,
    images: str | None,
    encoding: Encoding,
    out: Path,
    progress: Progress = quiet,
) -> dict[str, Any]:
    """Write `features` beside the source's columns. `text` or `images` names the one to encode."""
    table, column, folder = _inputs(source, text, images)
    others = carried_columns(table, [], out)
    if others and table.find("features"):
        raise ValueError(f"{table.origin} already has a column 'features'. Rename it.")
    if folder and encoding.max_tokens:
        raise ValueError("--max-tokens is for text. Drop it.")
    count = _checked_count(table, column, folder)
    prepare_folder(out.parent)

    model = encoding.model or (IMAGE_MODEL if folder else TEXT_MODEL)
    progress(f"loading {model}", 0, count)
    encoder: ImageEncoder | TextEncoder = (
        ImageEncoder(model, encoding.pooling, folder)
        if folder
        else TextEncoder(model, encoding.pooling, encoding.max_tokens)
    )
    normalize = encoder.normalize if encoding.normalize is None else encoding.normalize

    def encoded() -> Iterator[tuple[np.ndarray, Any]]:
        for chunk, (items, cells) in enumerate(table.texts(column, CHUNK_ROWS, others)):
            order = np.argsort([len(item) for item in items])  # texts of like length pad least
            parts = []
            for start in range(0, len(order), encoding.batch_size):
                progress("encoding", chunk * CHUNK_ROWS + start, count)
                parts.append(encoder([items[i] for i in order[start:][: encoding.batch_size]]))
            rows = np.concatenate(parts)[np.argsort(order)]
            yield rows / np.linalg.norm(rows, axis=1, keepdims=True) if normalize else rows, cells

    shape = write_rows(out, encoded(), table, ["features"])
    scaled = ", scaled to length 1" * normalize
    notes = [f"Encoded {column!r} with {model}: {encoder.pooling} pooling{scaled}."]
    if isinstance(encoder, TextEncoder) and encoder.shortened:
        notes.append(f"{encoder.shortened} texts were cut to {encoder.max_tokens} tokens.")
    notes += carried_notes(others)
    return {"out": str(out), "shape": list(shape), "model": model, "notes": notes}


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
    """Find a gap now, and not after an hour of encoding."""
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
