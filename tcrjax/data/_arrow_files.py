"""Typed tables, read by Arrow: Parquet, Arrow files, Hugging Face data sets and JSON Lines."""

import abc
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
import pyarrow.parquet

from ._cells import Cells
from ._memory import require_memory
from ._names import in_number_order
from ._stored import Batch, Stored

ARROW_FAULTS = pa.ArrowException, OSError, UnicodeError
FETCHED_ROWS = 4096


class Tabular(Stored):
    """A table that is read from its first row on, in pieces of any length."""

    ragged = False
    mend = "It is cut short, damaged or of another format than its name says. Save it again."

    def __init__(self, origin: Path, schema: pa.Schema, rows: int | None) -> None:
        super().__init__(origin, schema.names)
        self.rows, self.class_names = rows, _class_names(schema)
        self.fetched: Batch = {}
        for index in (schema.pandas_metadata or {}).get("index_columns", []):
            if isinstance(index, dict):
                self.row_numbers = range(index["start"], index["stop"], index["step"])

    @abc.abstractmethod
    def pieces(self, names: Sequence[str], size: int) -> Iterator[pa.Table]:
        """The columns in order. `size` is a hint."""

    def batches(self, names: Sequence[str], size: int) -> Iterator[Batch]:
        held = None
        with self.reading(*ARROW_FAULTS, mend=self.mend):
            for piece in self.pieces(names, size):
                held = piece if held is None or not len(held) else pa.concat_tables([held, piece])
                while len(held) >= size:
                    yield _columns(held.slice(0, size), self.class_names)
                    held = held.slice(size)
            if held is not None and len(held):
                yield _columns(held, self.class_names)

    def fetch(self, names: Sequence[str]) -> None:
        if names := [name for name in dict.fromkeys(names) if name not in self.fetched]:
            batches = list(self.batches(names, FETCHED_ROWS))
            for name in names:
                chunks = [chunk for batch in batches for chunk in batch[name].chunks]
                self.fetched[name] = pa.chunked_array(chunks or [pa.array([], pa.string())])
            self.rows = len(self.fetched[names[0]])

    def cells(self, name: str) -> Cells:
        self.fetch([name])
        return self.fetched[name]

    def count(self, name: str) -> int:
        if self.rows is None:
            self.rows = sum(len(batch[name]) for batch in self.batches([name], FETCHED_ROWS))
        return self.rows


def _columns(rows: pa.Table, class_names: dict[str, pa.Array]) -> Batch:
    batch = dict(zip(rows.column_names, rows.columns, strict=True))
    for name in batch.keys() & class_names.keys():
        codes = batch[name]  # Hugging Face marks an unlabelled row with -1
        batch[name] = pc.take(class_names[name], pc.if_else(pc.less(codes, 0), None, codes))
    return batch


def _class_names(schema: pa.Schema) -> dict[str, pa.Array]:
    """The names behind the integers of Hugging Face's `ClassLabel` columns."""
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return {
        name: pa.array(column["names"], pa.string())
        for name, column in described.get("info", {}).get("features", {}).items()
        if isinstance(column, dict) and column.get("_type") == "ClassLabel"
        # The description outlives a conversion of the column by other tools.
        if name in schema.names and pa.types.is_integer(schema.field(name).type)
    }


class Parquet(Tabular):
    def __init__(self, path: Path) -> None:
        self.origin = path
        with self.reading(*ARROW_FAULTS, mend=self.mend), self._open() as file:
            super().__init__(path, file.schema_arrow, file.metadata.num_rows)

    def _open(self) -> Any:
        # With a buffer, pages are read as they are needed, and not a whole row group at once.
        return pa.parquet.ParquetFile(self.origin, buffer_size=2**16, pre_buffer=False)

    def pieces(self, names: Sequence[str], size: int) -> Iterator[pa.Table]:
        with self._open() as file:
            for piece in file.iter_batches(size, columns=names, use_threads=False):
                yield pa.table(piece).select(names)


class ParquetFolder(Tabular):
    """Parts in the order of their names. A folder `NAME=VALUE` gives its rows that column."""

    @staticmethod
    def files(folder: Path) -> list[Path]:
        """Those that Spark, Dask and pandas write, without their own records and checksums."""
        found = (path for path in folder.rglob("*") if path.suffix.lower() in (".parquet", ".pq"))
        hidden = re.compile(r"(^|/)[._]")
        own = [
            p for p in found if p.is_file() and not hidden.search(p.relative_to(folder).as_posix())
        ]
        return sorted(own, key=in_number_order)

    def __init__(self, path: Path, files: Sequence[Path]) -> None:
        from pyarrow import dataset  # which is slow to load

        self.origin, paths = path, [file.as_posix() for file in files]
        how = {"format": "parquet", "partitioning": "hive", "partition_base_dir": path.as_posix()}
        with self.reading(*ARROW_FAULTS, mend="Keep the parts of one table alone in the folder."):
            schemas = [dataset.dataset(paths, **how).schema, *map(pa.parquet.read_schema, paths)]
            schema = pa.unify_schemas(schemas, promote_options="permissive")
            self.dataset = dataset.dataset(paths, schema, **how)
            super().__init__(path, schema, self.dataset.count_rows())

    def pieces(self, names: Sequence[str], size: int) -> Iterator[pa.Table]:
        return map(pa.table, self.dataset.to_batches(list(names), use_threads=False))


class Whole(Tabular):
    """A table that is already in memory, or mapped into it."""

    def __init__(self, origin: Path, table: pa.Table) -> None:
        super().__init__(origin, table.schema, len(table))
        self.table = table

    def pieces(self, names: Sequence[str], size: int) -> Iterator[pa.Table]:
        yield self.table.select(names)


class Arrow(Whole):
    """An Arrow file or stream, or a folder from `save_to_disk` of Hugging Face's datasets."""

    def __init__(self, path: Path) -> None:
        self.origin = path
        with self.reading(*ARROW_FAULTS, ValueError, KeyError, mend=self.mend):
            if (path / "dataset_dict.json").is_file():
                self.parts = json.loads((path / "dataset_dict.json").read_bytes())["splits"]
                # Their columns may differ in order, in presence and in the numbers of classes.
                parts = [_part(_arrow_table(path / split), split) for split in self.parts]
                table = pa.concat_tables(parts, promote_options="permissive")
            else:
                table = _arrow_table(path)
            table.validate(full=True)
        super().__init__(path, table)


def _part(rows: pa.Table, split: str) -> pa.Table:
    rows.validate(full=True)
    columns = _columns(rows, _class_names(rows.schema))
    return pa.table(columns | {"split": columns.get("split", pa.repeat(split, len(rows)))})


def _arrow_table(path: Path) -> pa.Table:
    if path.is_dir():
        shards = json.loads((path / "state.json").read_bytes())["_data_files"]
        return pa.concat_tables(_arrow_table(path / shard["filename"]) for shard in shards)
    source = pa.memory_map(str(path))
    is_file = source.read(6) == b"ARROW1"
    source.seek(0)
    return (pa.ipc.open_file if is_file else pa.ipc.open_stream)(source).read_all()


class JsonLines(Whole):
    def __init__(self, path: Path) -> None:
        self.origin, size = path, path.stat().st_size
        require_memory(3 * size, f"Reading {path}")
        # In one block, the row that Arrow names in a complaint is the file's.
        options = pa.json.ReadOptions(block_size=min(size + 1, 2**30))
        mend = "Save it as UTF-8, with one JSON object a line, one type a column, and null for NaN."
        with self.reading(*ARROW_FAULTS, mend=mend):
            try:
                table = pa.json.read_json(path, options)
            except pa.ArrowInvalid as error:
                raise pa.ArrowInvalid(_with_line(path, str(error))) from error
            table.validate(full=True)
            super().__init__(path, table)


def _with_line(path: Path, complaint: str) -> str:
    """Arrow counts rows from 0, if at all, and passes over blank lines."""
    named = re.search(r" in row (\d+)", complaint)
    with path.open("rb") as file:
        lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
        for row, (number, line) in enumerate(lines):
            try:
                if not isinstance(json.loads(line, parse_constant=_refuse_constant), dict):
                    return f"line {number} is not a JSON object"
            except ValueError as error:
                return f"line {number} is not valid JSON: {getattr(error, 'msg', 'not UTF-8')}"
            if named and row == int(named[1]):
                return f"line {number}: {complaint.replace(named[0], '')}"
    return complaint


def _refuse_constant(word: str) -> None:
    """Python writes and reads NaN and Infinity, which JSON lacks."""
    raise json.JSONDecodeError(f"it has {word}", word, 0)
