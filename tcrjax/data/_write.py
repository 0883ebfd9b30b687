"""Write features, with other columns beside them, a batch at a time."""

import io
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from tcrjax.core import NUMBER, staging
from tcrjax.erasers import Recipe
from tcrjax.frames import Encoding

from ._anndata import AnnData
from ._cells import is_text, plain_arrow
from ._recipes import METADATA_KEY, checksum, recipe_file, recipe_text
from ._stored import Batch
from ._table import Table

WRITTEN = ".npy", ".parquet", ".csv", ".tsv"
FORMULA = r"^\s*[=+\-@]|^[\t\r]"


def carried_columns(table: Table, replaced: Sequence[str], out: Path) -> list[str]:
    """The columns that go into `out` beside new features. It refuses an `out` that cannot be."""
    written = (*WRITTEN, ".h5ad") if replaced and isinstance(table.stored, AnnData) else WRITTEN
    if out.suffix.lower() not in written:
        raise ValueError(f"--out must end in one of {', '.join(written)}, but is {out}.")
    if out.is_dir():
        raise ValueError(f"{out} is a folder. Name a file to write.")
    if out.suffix.lower() == ".npy":
        return []
    taken = set(replaced)
    if table.stored.ragged and replaced:  # such a file may also hold arrays that are not columns
        taken |= {name for name in table.columns if table.count(name) != table.count(replaced[0])}
    return [name for name in table.file_of if name not in taken]


def write_rows(
    out: Path,
    batches: Iterable[tuple[np.ndarray, Batch]],
    table: Table,
    names: Sequence[str],
    encoding: Encoding | None = None,
    recipe: Recipe | None = None,
) -> tuple[int, int]:
    """Write batches of features and of `table`'s other cells, and return the features' shape.

    The features take the place of the columns `names`: one each if there are as many, or as their
    `encoding` names them. Else they are one list column, which in CSV is spread over NAME_0, NAME_1
    and so on. A `recipe` is kept with them.
    """
    shape, crc = [0, 0], 0

    def counted() -> Iterator[tuple[np.ndarray, Batch]]:
        nonlocal crc
        for features, others in batches:
            crc = checksum(features, crc) if recipe else crc
            shape[:] = shape[0] + len(features), features.shape[1]
            yield features, others
        if not shape[0]:
            raise ValueError(f"{table.origin} has no rows.")

    def metadata() -> dict[str, str]:
        return {METADATA_KEY: recipe_text(recipe, crc)} if recipe else {}

    suffix = out.suffix.lower()
    with staging(out.parent, str(out)) as staged, (staged / out.name).open("wb") as file:
        if suffix == ".npy":
            _write_npy(file, (features for features, _ in counted()))
        else:
            sources = {name: name for name in names}
            if encoding and encoding.has_text:
                pairs = zip(encoding.columns, names, strict=True)
                sources = {title: name for column, name in pairs for title in column.outputs}
            _write_table(file, suffix, counted(), table, sources, metadata)
        if recipe and suffix != ".parquet":
            recipe_file(staged / out.name).write_text(recipe_text(recipe, crc), "utf-8")
    return shape[0], shape[1]


def write_anndata(
    out: Path,
    batches: Iterable[tuple[np.ndarray, Batch]],
    table: Table,
    names: Sequence[str],
    kept: Sequence[str] | None,
) -> tuple[tuple[int, int], str]:
    """Write the edit of one matrix of an AnnData file, and return its shape and its name.

    It stands beside all that the file holds, or else in that matrix's place beside what is `kept`.
    """
    file = table.stored
    if not isinstance(file, AnnData) or names[1:] or names[0] not in file.matrices:
        raise ValueError(
            "An .h5ad is written only for features that are one matrix in the `obsm` of another. "
            "Write a .parquet, .csv or .npy."
        )
    name = f"{names[0]}_aligned" if kept is None else names[0]
    if kept is None and name in file:
        raise ValueError(f"{table.origin} already has {name!r}. Rename it.")
    if outside := [own for own in kept or () if own not in file]:
        raise ValueError(f"{outside[0]!r} is not in {table.origin}. To keep it, write a .parquet.")
    features = np.concatenate([rows for rows, _ in batches])
    with staging(out.parent, str(out)) as staged:
        if kept is None:
            file.write_copy(staged / out.name, name, features)
        else:
            file.write_only(staged / out.name, name, features, kept)
    return (len(features), features.shape[1]), name


def _write_npy(file: BinaryIO, blocks: Iterable[np.ndarray]) -> None:
    def write_header(count: int, like: np.ndarray) -> None:
        header = {"descr": like.dtype.str, "fortran_order": False, "shape": (count, like.shape[1])}
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, header)  # padded, so that the count can grow

    count = 0
    for block in blocks:
        if not count:
            write_header(0, block)
        file.write(np.ascontiguousarray(block).data)
        count += len(block)
    write_header(count, block)


def _write_table(
    file: BinaryIO,
    suffix: str,
    batches: Iterator[tuple[np.ndarray, Batch]],
    table: Table,
    sources: Mapping[str, str],
    metadata: Callable[[], dict[str, str]],
) -> None:
    """`sources` has the title of each feature, and the column whose place it takes."""
    names = list(sources)
    as_text = suffix != ".parquet"
    features, others = first = next(batches)
    width, stem = features.shape[1], names[0] if len(names) == 1 else "features"
    if len(names) != width:
        titles = [f"{stem}_{index}" for index in range(width)] if as_text else [stem]
    else:
        titles = list(names)
    if clash := others.keys() & {stem, *titles}:
        raise ValueError(f"{table.origin} already has a column {min(clash)!r}. Rename it.")
    position = {name: index for index, name in enumerate(table.file_of)}
    last = position.get(sources[names[0]], len(position))
    place = position | {title: position.get(sources.get(title, ""), last) for title in titles}
    order = sorted([*others, *titles], key=lambda name: place.get(name, last))
    types = {} if as_text else table.types(list(others))

    def arranged(features: np.ndarray, others: Batch) -> pa.Table:
        blocks = np.ascontiguousarray(features.T) if len(titles) == width else [features]
        columns = dict(zip(titles, map(plain_arrow, blocks), strict=True))
        for name, cells in others.items():
            cells = plain_arrow(cells) if as_text or isinstance(cells, np.ndarray) else cells
            if name in types:
                cells = pc.if_else(pc.equal(cells, ""), None, cells).cast(types[name])
            columns[name] = _for_spreadsheets(cells) if as_text else cells
        return pa.table([columns[name] for name in order], header)

    header = _for_spreadsheets(pa.array(order)).to_pylist() if as_text else order
    pieces = itertools.starmap(arranged, itertools.chain([first], batches))
    piece = next(pieces)
    if as_text:
        options = pa.csv.WriteOptions(delimiter="\t" if suffix == ".tsv" else ",")
        writer = pa.csv.CSVWriter(file, piece.schema, write_options=options)
    else:
        writer = pa.parquet.ParquetWriter(file, piece.schema, use_dictionary=list(others))
    with writer:
        for rows in itertools.chain([piece], pieces):
            writer.write_table(rows)
        if not as_text:
            writer.add_key_value_metadata(metadata())


def _for_spreadsheets(cells: pa.Array) -> pa.Array:
    """Cells that CSV can hold, with an apostrophe before text that would run as a formula."""
    if pa.types.is_nested(cells.type) or cells.type in (pa.binary(), pa.large_binary()):
        texts = [None if c is None else json.dumps(c, default=str) for c in cells.to_pylist()]
        return pa.array(texts, pa.string())
    if not is_text(cells):
        return cells
    cells = cells.cast(pa.string())
    number = pc.match_substring_regex(cells, rf"^ *{NUMBER} *$")
    formula = pc.and_not(pc.match_substring_regex(cells, FORMULA), number)
    return pc.if_else(formula, pc.binary_join_element_wise("'", cells, ""), cells)


def as_csv(columns: Mapping[str, np.ndarray]) -> bytes:
    cells = [_for_spreadsheets(plain_arrow(own)) for own in columns.values()]
    header = _for_spreadsheets(pa.array(list(columns))).to_pylist()
    pa.csv.write_csv(pa.table(cells, header), buffer := io.BytesIO())
    return buffer.getvalue()
