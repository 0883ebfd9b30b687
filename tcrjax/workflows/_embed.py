"""Turn texts or images into features with a pretrained encoder."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tcrjax.data import (
    Table,
    carried_columns,
    image_table,
    open_picture,
    read_table,
    recipe_file,
    write_rows,
)
from tcrjax.pretrained import Encoder, Encoding, load_encoder, unit_rows
from tcrjax.search import Progress, quiet

from ._output import carried_notes

TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
IMAGE_MODEL = "facebook/dinov2-small"
CHUNK_ROWS = 8192
ROUNDING = 1e-2  # of a row's length, with room for an accelerator's shortened products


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
    if folder and (encoding.max_tokens or encoding.prefix):
        raise ValueError("--max-tokens and --prefix are for text. Drop them.")
    count = _checked_count(table, column, folder)

    model = encoding.model or (IMAGE_MODEL if folder else TEXT_MODEL)
    progress(f"loading {model}", 0, count)
    encoder = load_encoder(model, encoding, images=folder is not None)

    def encode(items: Sequence[str]) -> np.ndarray:
        return encoder([open_picture(folder / item) for item in items] if folder else items)

    def encoded() -> Iterator[tuple[np.ndarray, Any]]:
        done = 0
        for items, cells in table.texts(column, CHUNK_ROWS, others):
            batches, parts = _batches(encoder.lengths(items), encoding.batch_size), []
            _require_known_words(encoder.unknown, count, model)
            for batch in batches:
                progress("encoding", done, count)
                parts.append(encode([items[index] for index in batch]))
                _require_finite(parts[-1], model, [items[index] for index in batch])
                if not done:
                    _require_repeatable(parts[0][0], encode([items[batch[0]]])[0], model)
                done += len(batch)
            rows = np.concatenate(parts)[np.argsort(np.concatenate(batches))]
            yield unit_rows(rows) if encoding.normalize else rows, cells

    shape = write_rows(out, encoded(), table, ["features"], recipe=encoder.recipe(model, encoding))
    notes = [*_notes(encoder, column, model, encoding), *carried_notes(others)]
    if out.suffix.lower() != ".parquet":
        notes.append(f"Keep {recipe_file(out)} beside it. It tells `export` how rows were made.")
    return {
        "out": str(out),
        "shape": list(shape),
        "model": model,
        "cut": encoder.cut,
        "notes": notes,
    }


def _batches(lengths: np.ndarray, size: int) -> list[np.ndarray]:
    """Positions of items of one length. The longest come first, to run out of memory early."""
    groups = [np.flatnonzero(lengths == length) for length in np.unique(lengths)[::-1]]
    return [group[start : start + size] for group in groups for start in range(0, len(group), size)]


def _require_known_words(unknown: int, count: int, model: str) -> None:
    if unknown > count / 2:
        raise ValueError(
            f"Most texts are mostly outside the vocabulary of {model}, so their rows would say "
            "little. Use a --model for their language."
        )


def _require_finite(rows: np.ndarray, model: str, items: Sequence[str]) -> None:
    if not (finite := np.isfinite(rows).all(axis=1)).all():
        item = items[finite.argmin()][:80]
        raise ValueError(f"{model} gives NaN or infinity for {item!r}. Use another --model.")


def _require_repeatable(row: np.ndarray, again: np.ndarray, model: str) -> None:
    if np.linalg.norm(row - again) > ROUNDING * np.linalg.norm(row):
        raise ValueError(
            f"{model} gives one input another row each time, or in each batch. Use another --model."
        )


def _notes(encoder: Encoder, column: str, model: str, encoding: Encoding) -> Iterator[str]:
    scaled = ", scaled to length 1" if encoding.normalize or encoder.normalizes else ""
    yield f"Encoded {column!r} with {model}: {encoder.pooling} pooling{scaled}."
    if encoder.prefix:
        yield f"Each was given the prefix {encoder.prefix!r}."
    if encoder.cut:
        yield f"{encoder.cut} texts were cut to {encoder.max_tokens} tokens."
    if encoder.unknown:
        yield (
            f"{encoder.unknown} texts are mostly outside the model's vocabulary, so their rows say "
            "little. Use a --model for their language."
        )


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
