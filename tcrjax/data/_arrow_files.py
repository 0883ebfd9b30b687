"""Typed tables, read by Arrow: Parquet, Arrow files, Hugging Face data sets and JSON Lines."""

import abc
import collections
import contextlib
import itertools
import json
import re
import urllib.parse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
import pyarrow.parquet

from tcrjax.core import folded

from ._cells import Cells
from ._memory import require_memory
from ._names import in_number_order
from ._stored import Batch, Stored

FETCHED_ROWS = 4096
NOT_SPACE = re.compile(r"\S")
PLAIN_INTEGER = r"0|-?[1-9]\d{0,17}"  # unlike 007, it is written again as it was read


class Tabular(Stored):
    """A table that is read from its first row on, in pieces of any length."""

    ragged = False
    faults: tuple[type[Exception], ...] = (
        pa.ArrowException,
        OSError,
        UnicodeError,
        json.JSONDecodeError,
        KeyError,
    )

    def __init__(self, origin: Path, schema: pa.Schema, rows: int | None) -> None:
        self.fields = _unique(schema.names)  # a name for each of the file's columns, in its order
        super().__init__(origin, self.fields)
        self.rows, self.class_names = rows, _class_names(schema)
        self.fetched: Batch = {}
        for index in (schema.pandas_metadata or {}).get("index_columns", []):
            if isinstance(index, dict):
                self.row_numbers = range(index["start"], index["stop"], index["step"])
        if self.fields != schema.names:
            self._merge_duplicates(schema.names)

    def _merge_duplicates(self, names: Sequence[str]) -> None:
        """Columns of one name are one column if their cells are equal, and else stay numbered."""
        groups = collections.defaultdict(list)
        for name, field in zip(names, self.fields, strict=True):
            if field != name:
                groups[name].append(field)
        differing = set()
        numbered = [field for group in groups.values() for field in group]
        for batch in self.batches(numbered, FETCHED_ROWS):
            for name, (first, *others) in groups.items():
                if not all(_equal(batch[first], batch[other]) for other in others):
                    differing.add(name)
        self.duplicates = {folded(name): groups[name] for name in differing}
        pairs = zip(names, self.fields, strict=True)
        self.names = dict.fromkeys(field if name in differing else name for name, field in pairs)
        for name in groups.keys() - differing:
            self.fields[names.index(name)] = name

    @abc.abstractmethod
    def pieces(self, names: Sequence[str], size: int) -> Iterator[pa.Table]:
        """These columns, from the first row on. `size` is a hint of the rows in a piece."""

    def batches(self, names: Sequence[str], size: int) -> Iterator[Batch]:
        held = None
        with self.reading():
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


def _unique(names: Sequence[str]) -> list[str]:
    """NAME.1, NAME.2 and so on for the columns that share a name."""
    counts, found = collections.Counter(names), dict[str, None]()
    for name in names:
        numbered = (f"{name}.{number}" for number in itertools.count(1))
        free = (own for own in numbered if own not in counts and own not in found)
        found[name if counts[name] == 1 else next(free)] = None
    return list(found)


def _equal(one: Cells, other: Cells) -> bool:
    """Arrow takes NaN to differ from itself."""
    return one.equals(other) or repr(one.to_pylist()) == repr(other.to_pylist())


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
        if schema.names.count(name) == 1 and pa.types.is_integer(schema.field(name).type)
    }


class Parquet(Tabular):
    def __init__(self, path: Path) -> None:
        self.origin = path
        with self.reading(), self._open() as file:
            super().__init__(path, file.schema_arrow, file.metadata.num_rows)

    def _open(self) -> Any:
        # With a buffer, pages are read as they are needed, and not a whole row group at once.
        return pa.parquet.ParquetFile(self.origin, buffer_size=2**16, pre_buffer=False)

    def pieces(self, names: Sequence[str], size: int) -> Iterator[pa.Table]:
        with self._open() as file:
            # Columns of one name can only be told apart by their place among all.
            by_name = self.fields == file.schema_arrow.names
            for piece in file.iter_batches(size, None, names if by_name else None, False):
                rows = pa.table(piece)
                yield (rows if by_name else rows.rename_columns(self.fields)).select(names)


class ParquetFolder(Tabular):
    """Parts in the order of their names. A folder `NAME=VALUE` gives its rows that column."""

    mend = "Keep the parts of one table alone in the folder."

    @staticmethod
    def files(folder: Path) -> list[Path]:
        """Those that Spark, Dask and pandas write, without their own records and checksums."""
        found = (path for path in folder.rglob("*") if path.suffix.lower() in (".parquet", ".pq"))
        hidden = re.compile(r"(^|/)[._]")
        own = [
            p for p in found if p.is_file() and not hidden.search(p.relative_to(folder).as_posix())
        ]
        return sorted(own, key=lambda path: (in_number_order(path), path))

    def __init__(self, path: Path, files: Sequence[Path]) -> None:
        from pyarrow import dataset  # which is slow to load

        self.origin, paths = path, [file.as_posix() for file in files]
        with self.reading():
            schemas = list(map(pa.parquet.read_schema, paths))
            schema = pa.unify_schemas(schemas, promote_options="permissive")
            keys = _partitions([file.relative_to(path) for file in files], schema)
            schema = pa.unify_schemas([schema, keys])
            self.dataset = dataset.dataset(
                paths,
                schema,
                "parquet",
                partitioning=dataset.partitioning(keys, flavor="hive"),
                partition_base_dir=path.as_posix(),
            )
            super().__init__(path, schema, self.dataset.count_rows())

    def pieces(self, names: Sequence[str], size: int) -> Iterator[pa.Table]:
        # A scan of the whole folder would read many parts ahead.
        for part in self.dataset.get_fragments():
            batches = part.to_batches(self.dataset.schema, list(names), use_threads=False)
            yield from map(pa.table, batches)


def _partitions(files: Sequence[Path], saved: pa.Schema) -> pa.Schema:
    """The columns of folders `NAME=VALUE`. Arrow would read both 007 and 7 as 7."""
    values = collections.defaultdict(set)
    for folder in (part for file in files for part in file.parent.parts if "=" in part):
        name, _, value = folder.partition("=")
        values[urllib.parse.unquote(name)].add(value)
    fields = []
    for name, own in values.items():
        whole = all(re.fullmatch(f"{PLAIN_INTEGER}|__HIVE_DEFAULT_PARTITION__", v) for v in own)
        found = pa.field(name, pa.int64() if whole else pa.string())
        fields.append(saved.field(name) if name in saved.names else found)
    return pa.schema(fields)


class Loaded(Tabular):
    """A table that is already in memory, or mapped into it."""

    def __init__(self, origin: Path, table: pa.Table) -> None:
        self.table = table
        super().__init__(origin, table.schema, len(table))

    def pieces(self, names: Sequence[str], size: int) -> Iterator[pa.Table]:
        yield self.table.rename_columns(self.fields).select(names)


class Arrow(Loaded):
    """An Arrow file or stream, or a folder from `save_to_disk` of Hugging Face's datasets."""

    def __init__(self, path: Path) -> None:
        self.origin = path
        with self.reading():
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


class JsonLines(Loaded):
    """Arrow's parser is the faster. Python's changes no value, and says which line is wrong."""

    mend = "Save it as UTF-8, with one JSON object a line and one type a column."

    def __init__(self, path: Path) -> None:
        self.origin, size = path, path.stat().st_size
        require_memory(3 * size, f"Reading {path}")
        with self.reading():
            try:  # in one block, so that a column's type is judged from all its rows
                table = pa.json.read_json(
                    path, pa.json.ReadOptions(block_size=min(size + 1, 2**30))
                )
                table.validate(full=True)
            except pa.ArrowInvalid:
                table = pa.table(_as_written(path))
            else:
                if changed := [name for name in table.column_names if _may_differ(table[name])]:
                    table = pa.table(_columns(table, {}) | _as_written(path, changed))
            super().__init__(path, table)


def _as_written(path: Path, names: Sequence[str] = ()) -> Batch:
    """These columns, or else all, by Python's parser."""
    text, decoder, rows, end = path.read_text("utf-8-sig"), json.JSONDecoder(), [], 0
    types: dict[str, type] = {}
    while start := NOT_SPACE.search(text, end):  # an object may span several lines
        try:
            row, end = decoder.raw_decode(text, start.start())
            _check_types(row, types)
        except ValueError as error:
            line = text.count("\n", 0, start.start()) + 1
            raise pa.ArrowInvalid(f"line {line}: {getattr(error, 'msg', error)}") from error
        rows.append({name: row.get(name) for name in names} if names else row)
    if not rows:
        raise pa.ArrowInvalid("it is empty")
    found = dict.fromkeys(name for row in rows for name in row)
    return {name: _exactly([row.get(name) for row in rows]) for name in found}


def _check_types(row: Any, types: dict[str, type]) -> None:
    """`types` collects each column's type from the first row that has a value."""
    if not isinstance(row, dict):
        raise ValueError("it is not a JSON object")
    for name, value in row.items():
        own = float if type(value) is int else type(value)
        if value is not None and types.setdefault(name, own) is not own:
            raise ValueError(f"{name!r} has another type than in the lines above")


def _may_differ(cells: Cells) -> bool:
    """Whether Arrow took text for times, or may have rounded integers."""
    if pa.types.is_struct(cells.type):
        return any(map(_may_differ, cells.flatten()))
    if pa.types.is_list(cells.type):
        return _may_differ(pc.list_flatten(cells))
    if pa.types.is_floating(cells.type):
        return any(abs(end.as_py() or 0) >= 2**53 for end in pc.min_max(cells).values())
    return pa.types.is_timestamp(cells.type)


def _exactly(values: list[Any]) -> pa.Array:
    """The values in a type that holds them all, or else as their JSON text."""
    whole = all(value is None or isinstance(value, int) for value in values)
    for kind in (None, pa.uint64()) if whole else (None,):
        with contextlib.suppress(pa.ArrowException, OverflowError):
            return pa.array(values, kind)
    return pa.array([None if value is None else json.dumps(value) for value in values])
