"""Discover concepts in a file, and show the rows that express each most."""

import dataclasses
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tcrjax import report, search
from tcrjax.core import Progress, Status, few, plain, quiet
from tcrjax.data import (
    IMAGE_SUFFIXES,
    FeatureRequest,
    Table,
    as_csv,
    check_order,
    open_picture,
    serialise,
)

from ._columns import Columns, _left_out_note, features_note, require_room
from ._output import write_outputs

CODES_FILE, DICTIONARY_FILE = "codes.csv", "dictionary.safetensors"
LONGEST_TEXT, SMALLEST_PICTURE = 300, 5


def discover(
    table: Table,
    columns: Columns,
    count: int,
    out: Path,
    show: str | None = None,
    folder: Path | None = None,
    top: int = 8,
    seed: int = 0,
    progress: Progress = quiet,
) -> dict[str, Any]:
    """Write the codes, the dictionary, `discovery.json` and `report.html`.

    `show` names a column of texts or pictures, whose paths start from `folder`.
    """
    show = show and table.require(show, "--show")
    taken = [name for name in (show, table.find("split"), table.key) if name]
    request = FeatureRequest(table, columns.features, taken, columns.drop)
    unusable = request.unusable()
    chosen = dataclasses.replace(request, labels=[*taken, *unusable]).choose()
    require_room(table, *table.shape(*chosen))
    check_order(table, set(chosen.names))
    rows = table.features(*chosen)
    example = _examples(table, show, len(rows), folder) if show else lambda row: ""
    example(0)  # a wrong folder should not cost a fit

    found = search.discover(rows, count, key=jax.random.key(seed), progress=progress)
    best = {name: own.tolist() for name, own in found.top_rows(top).items()}
    examples = {name: [(row, example(row)) for row in own] for name, own in best.items()}
    notes = [features_note(table, rows.shape, chosen)]
    if texts := [own.name for own in getattr(chosen.encoding, "columns", ()) if own.categories]:
        notes.append(f"Text was used as features: {few(texts)}. Leave out a label with --drop.")
    if unusable:
        notes.append(_left_out_note(unusable))
    if found.status == Status.NOT_CONVERGED:
        notes.append("The fit was stopped while it was still improving. Try a lower --count.")
    summary = {"file": table.origin, "seed": seed} | search.discovery_summary(found)
    summary = plain(summary | {"top_rows": list(best.values()), "notes": notes})
    keys = {table.key: table.column(table.key)} if table.key else {}
    saved = found.with_encoding(chosen.encoding).dictionary
    files = {
        CODES_FILE: as_csv(keys | found.labels()),
        DICTIONARY_FILE: serialise(saved, {"feature_columns": chosen.names, "seed": seed}),
    }
    page = report.discovery_page(summary, found, examples)
    return write_outputs(out, "discovery.json", summary, page, files)


def _examples(table: Table, name: str, count: int, folder: Path | None) -> Callable[[int], Any]:
    table.check_count(name, count)
    file = table.file_of[name]
    cells, start = file.cells(name), folder or Path(file.origin).parent
    return lambda row: _example(cells[row], start)


def _example(cell: Any, folder: Path) -> Any:
    """A cell as a picture if it holds one's pixels, file or path, and else as a line of text."""
    from PIL import Image

    cell = cell.as_py() if hasattr(cell, "as_py") else cell
    if isinstance(cell, dict) and cell.keys() == {"bytes", "path"}:  # as Hugging Face's datasets
        cell = cell["bytes"] or cell["path"]
    if isinstance(cell, np.bytes_):
        cell = cell.decode(errors="replace")
    if isinstance(cell, bytes):
        return open_picture(io.BytesIO(cell))
    if isinstance(cell, str) and cell.lower().endswith(IMAGE_SUFFIXES) and "://" not in cell:
        if (folder / cell).is_file():
            return open_picture(folder / cell)
        if len(cell.split()) == 1:  # else a sentence that ends in a file's name
            raise ValueError(
                f"--show has the picture {cell!r}, which is not in {folder}. Name the folder that "
                "its path starts from with --folder."
            )
    if (pixels := _pixels(cell)) is not None:
        return Image.fromarray(pixels).convert("RGB")
    words = cell if isinstance(cell, list | np.ndarray) else [] if cell is None else [cell]
    text = " ".join(map(str, words)).encode(errors="replace").decode()
    return text if len(text) <= LONGEST_TEXT else text[:LONGEST_TEXT] + "…"


def _pixels(cell: Any) -> np.ndarray | None:
    """A grey or colour array in 8 bits, with its channels last. Other types are stretched."""
    try:
        values = np.squeeze(np.asarray(cell))
    except ValueError:  # lists of unequal lengths
        return None
    if values.ndim == 3 and len(values) < SMALLEST_PICTURE <= values.shape[2]:
        values = np.moveaxis(values, 0, -1)
    flat = values.ndim >= 2 and values.shape[2:] in [(), (3,), (4,)]
    if not flat or values.dtype.kind not in "biuf":
        return None
    if values.dtype == np.uint8:
        return values
    values = np.nan_to_num(values.astype(np.float32))
    return np.interp(values, (values.min(), values.max()), (0, 255)).round().astype(np.uint8)
