"""Text tables as people save them: any usual separator, a title, blank rows, decimal commas."""

import csv
import io
import itertools
import re
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tcrjax.core import is_gap, is_number, shown

from ._arrow_files import FETCHED_ROWS, PLAIN_INTEGER, Tabular

SEPARATORS = "\t;|,"  # a tie goes to the earlier, since commas also occur inside numbers
SPACES = " "  # any run of spaces and tabs, as in `numpy.savetxt`, GloVe and word2vec
SPACED_CELL = re.compile(r'"([^"]+)"(?![^ \t])|([^ \t]+)')
SAMPLED_LINES = 200
BLOCK_BYTES, SPACED_CELLS = 2**22, 2**18
COMMA_DECIMAL = r"^\s*([+-]?\d*),(\d+(?:[eE][+-]?\d+)?)\s*$"
POINT_DECIMAL = r"^\s*[+-]?\d*\.\d+([eE][+-]?\d+)?\s*$"
DIGITS = re.compile(r"[\d\s.,eE+-]+")
THOUSANDS = r"^\s*[+-]?[1-9]\d{{0,2}}[{}]\d{{3}}\s*$"

Record = tuple[int, list[str]]  # the line that a row ends on, and its cells


class Delimited(Tabular):
    """Every cell is read as text. It is parsed once its column is used as a feature or a label."""

    faults = (*Tabular.faults, csv.Error)
    mend = "Save it as UTF-8 CSV, with a header and the same number of cells in every row."

    def __init__(self, path: Path, name: str) -> None:
        self.origin = path
        csv.field_size_limit(max(csv.field_size_limit(), BLOCK_BYTES))
        with self.reading(), self._open() as file:
            lines = list(itertools.islice(file, SAMPLED_LINES))
            samples = {mark: list(_records(lines, mark)) for mark in SEPARATORS}
        if not all(samples.values()):
            raise ValueError(f"{path} is empty. Give it a header and rows.")
        usual = "\t" if path.suffix.lower() == ".tsv" else ","
        best = max(SEPARATORS, key=lambda mark: _agreement(samples[mark]))
        self.separator = best if _agreement(samples[best]) else usual
        if _is_spaced(list(_records(lines, SPACES)), samples[self.separator], self.separator):
            self.separator = SPACES
        self.quoted = self.separator != "\t" or self._quotes_are_sound()
        records = list(_records(lines, self.separator, self.quoted))
        self.header_end, names = _header(records, name, self.separator == SPACES)
        self.nameless = self.header_end == 0 and names == [name]
        numbered = names[-1] in (f"column_{len(names) - 1}", f"{name}_{len(names) - 1}")
        above = dict(records).get(self.header_end, [])
        self.headerless = numbered and len(above) != len(names)
        self._check_header(records, len(names))
        body = [cells for line, cells in records if line > self.header_end]
        self.decimal_commas = _has_decimal_commas([cell for row in body for cell in row])
        body = [cells for cells in body if len(cells) == len(names)]
        # As in the Adult census, where the separator is a comma and a space.
        self.padded = len(names) > 1 and all(
            cell.startswith(" ") for cells in body for cell in cells[1:]
        )
        self.holds_text = [_is_mostly_text(cells) for cells in zip(*body, strict=True)]
        self.estimate = max(
            path.stat().st_size * len(body) // len("".join(lines).encode()), len(body)
        )
        super().__init__(path, pa.schema((own, pa.string()) for own in names), None)

    def _check_header(self, records: list[Record], width: int) -> None:
        """A header that is one cell short or long would pass for a title, and a row for it."""
        first = next(index for index, (_, cells) in enumerate(records) if len(cells) == width)
        line, above = records[max(first - 1, 0)]
        nearly = len(above) > 1 and abs(len(above) - width) == 1
        counts = self.separator == SPACES and all(map(str.isdigit, above))  # as word2vec starts
        if nearly and not counts and any(map(is_number, records[first][1])):
            raise ValueError(
                f"{self.origin}: line {line} has {len(above)} names, but the rows below have "
                f"{width} cells. Name every column, and drop any separator at the end of lines."
            )

    def _quotes_are_sound(self) -> bool:
        """Much TSV is written without quoting, as a cell such as `"Hi" she said` shows."""
        with self.reading(), self._open() as file:
            try:
                for line in file:
                    if '"' in line:  # the row may go on in the next lines
                        next(csv.reader(itertools.chain([line], file), delimiter="\t", strict=True))
            except csv.Error:
                return False
        return True

    def _open(self) -> Any:
        """Arrow unpacks a file whose name ends as a compressed one's does."""
        return io.TextIOWrapper(pa.input_stream(self.origin), "utf-8-sig", newline="")

    def pieces(self, names: Sequence[str], size: int) -> Iterator[pa.Table]:
        start = 0
        for piece in self._spaced_pieces() if self.separator == SPACES else self._csv_pieces():
            rows = pa.table(_without_blank_rows(piece)).select(names)
            if self.padded:
                rows = pa.table([pc.utf8_ltrim(cells, " ") for cells in rows.columns], list(names))
            if self.separator == "\t":
                self._check_quotes(pa.table(piece), start)
            yield self._with_decimal_points(rows, start) if self.decimal_commas else rows
            start += len(rows)

    def _spaced_pieces(self) -> Iterator[pa.RecordBatch]:
        with self._open() as file:
            rows = (own for own in _records(file, SPACES) if own[0] > self.header_end)
            width = len(self.fields)
            while records := list(itertools.islice(rows, SPACED_CELLS // width + 1)):
                for line, cells in records:
                    if len(cells) != width:
                        raise pa.ArrowInvalid(f"line {line} has {len(cells)} cells, not {width}")
                columns = zip(*(cells for _, cells in records), strict=True)
                yield pa.record_batch([pa.array(own, pa.string()) for own in columns], self.fields)

    def _csv_pieces(self) -> Iterator[pa.RecordBatch]:
        def skip_if_blank(row: Any) -> str:
            return "error" if row.text.strip(f' \t"{self.separator}') else "skip"

        reading = pa.csv.ReadOptions(
            use_threads=False,
            block_size=BLOCK_BYTES,
            skip_rows=self.header_end,
            column_names=self.fields,
        )
        parsing = pa.csv.ParseOptions(
            delimiter=self.separator,
            quote_char=self.quoted and '"',
            newlines_in_values=True,
            invalid_row_handler=skip_if_blank,
        )
        as_text = pa.csv.ConvertOptions(column_types=dict.fromkeys(self.fields, pa.string()))
        with pa.csv.open_csv(self.origin, reading, parsing, as_text) as reader:
            yield from reader

    def _check_quotes(self, rows: pa.Table, start: int) -> None:
        """Two texts' own quote marks can pass for quoting, and swallow the rows between."""
        for name, cells in zip(rows.column_names, rows.columns, strict=True):
            swallowed = pc.match_substring_regex(cells, r"\t[^\n]*\n|\n[^\n]*\t")
            if (row := pc.index(swallowed, True).as_py()) >= 0:
                raise ValueError(
                    f"{self.origin}: in column {name!r}, a quote mark before {shown(cells[row])} "
                    f"in row {start + row} joins several lines. If they are rows of their own, "
                    "save the file again with quoting. If not, save it as CSV or Parquet."
                )

    def _with_decimal_points(self, rows: pa.Table, start: int) -> pa.Table:
        columns = dict(zip(rows.column_names, rows.columns, strict=True))
        text_columns = set(itertools.compress(self.fields, self.holds_text))
        for name, cells in columns.items():
            if name in text_columns:
                continue
            row = pc.index(pc.match_substring_regex(cells, THOUSANDS.format(".")), True).as_py()
            if row >= 0:
                raise ValueError(
                    f"{self.origin}: column {name!r} has {shown(cells[row])} in "
                    f"{self.place(start + row)}, among decimal commas. Is it thousands? Save the "
                    "file with one decimal mark and no thousands separators."
                )
            columns[name] = pc.replace_substring_regex(cells, COMMA_DECIMAL, r"\1.\2")
        return pa.table(columns)

    def rough_count(self, name: str) -> int:
        return self.estimate if self.rows is None else self.rows

    def types(self, names: Sequence[str]) -> dict[str, Any]:
        possible = {name: [pa.int64(), pa.float64()] for name in names}
        for batch in self.batches(names, FETCHED_ROWS) if names else []:
            for name, cells in batch.items():
                possible[name] = [kind for kind in possible[name] if _round_trips(cells, kind)]
        return {name: kinds[0] for name, kinds in possible.items() if kinds}

    def place(self, row: int) -> str:
        with self._open() as file:
            records = _records(file, self.separator, self.quoted)
            lines = (line for line, _ in records if line > self.header_end)
            return f"row {row} (line {next(itertools.islice(lines, row, None), 'unknown')})"


def _round_trips(cells: Any, kind: Any) -> bool:
    """Whether numbers of that type are written as these cells are, unlike 007, 1.10 or 12e3."""
    if kind == pa.int64():
        return pc.all(pc.match_substring_regex(cells, f"^({PLAIN_INTEGER})?$")).as_py()
    return all(
        is_number(cell) and repr(float(cell)) in (cell, f"{cell}.0")
        for cell in filter(None, pc.unique(cells).to_pylist())
    )


def _is_mostly_text(cells: Sequence[str]) -> bool:
    filled = [cell for cell in cells if not is_gap(cell)]
    return 2 * sum(DIGITS.fullmatch(cell) is not None for cell in filled) < len(filled)


def _records(lines: Any, separator: str, quoted: bool = True) -> Iterator[Record]:
    if separator == SPACES:
        return _spaced_records(lines)
    reader = csv.reader(
        lines, delimiter=separator, quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    )
    return ((reader.line_num, cells) for cells in reader if any(map(str.strip, cells)))


def _spaced_records(lines: Any) -> Iterator[Record]:
    """A lone quote mark is one of GloVe's words. So is #, below the top."""
    top = True
    for number, line in enumerate(lines, 1):
        top = top and line.startswith(("# ", "% "))
        text = line[2 * top :].rstrip("\r\n")
        if '"' in text:
            cells = [quoted or bare for quoted, bare in SPACED_CELL.findall(text)]
        else:
            cells = list(filter(None, text.replace("\t", " ").split(" ")))
        if cells:
            yield number, cells


def _is_spaced(records: list[Record], others: list[Record], separator: str) -> bool:
    """Whether spaces part the cells. `others` are the rows as another separator cuts them."""
    if not _agreement(records) or records[-1][1][0].startswith("["):
        return False
    cells = [cell for _, own in records for cell in own]
    mostly_numbers = 2 * sum(map(is_number, cells)) > len(cells)
    regular = _agreement(records) == len(records) > 1
    if not _agreement(others):  # sentences differ in length, or from the one name above them
        return mostly_numbers or (regular and _width(records) > 2)
    # Some files mix tabs with spaces, or align their columns with several tabs.
    uneven = _agreement(others) < len(others) or _width(others) < _width(records)
    return separator == "\t" and regular and mostly_numbers and uneven


def _width(records: list[Record]) -> int:
    return max(statistics.multimode(len(cells) for _, cells in records))


def _agreement(records: list[Record]) -> int:
    """How many rows a separator cuts into the usual number of cells, if that is more than one."""
    width = _width(records)
    return sum(len(cells) == width > 1 for _, cells in records)


def _header(records: list[Record], name: str, spaced: bool) -> tuple[int, list[str]]:
    """The line that the header ends on, and the names. A title above it fills too few cells."""
    width = _width(records)
    full = [(line, [c.strip() for c in cells]) for line, cells in records if len(cells) == width]
    used = max(sum(map(bool, cells)) for _, cells in full)
    line, cells = next(
        (line, cells)
        for line, cells in full
        # pandas leaves the name of its index empty.
        if 2 * (sum(map(bool, cells)) + (not cells[0])) > used
    )
    below = [own for at, own in full if at > line]
    if _is_row(cells, below, spaced):
        numbers = [_is_decimal(cell) or (len(cells) > 1 and is_gap(cell)) for cell in cells]
        if all(numbers):  # as from `numpy.savetxt`
            return line - 1, [name] if width == 1 else [f"{name}_{at}" for at in range(width)]
        if spaced and all(numbers[1:]):
            return line - 1, ["word", *(f"{name}_{at}" for at in range(width - 1))]
        return line - 1, [f"column_{at}" for at in range(width)]
    cells[0] = re.sub(r"^# (?=\S+$)", "", cells[0])  # as `numpy.savetxt` starts a header
    return line, [cell or f"Unnamed: {index}" for index, cell in enumerate(cells)]


def _is_row(cells: list[str], below: list[list[str]], spaced: bool) -> bool:
    """Whether these cells are like those below, and so no header. Names may count, as years do."""
    numbers = [float(cell.replace(",", ".")) for cell in cells if _is_decimal(cell)]
    if len(numbers) == len(cells):
        return len(cells) == 1 or cells != [str(index) for index in range(len(cells))]
    columns = zip(cells, *(own for own in below if own != cells), strict=True)
    words = [
        (top, rest) for top, *rest in columns if not (_is_decimal(top) or (top and is_gap(top)))
    ]
    if any(all(map(_is_decimal, rest)) for _, rest in words):
        return False
    steps = {b - a for a, b in itertools.pairwise(numbers)}
    recurring = sum(bool(top) and top in rest for top, rest in words)
    if len(cells) > 1 and 2 * recurring > len(words) and (steps != {1} or recurring > 1):
        return True  # its words are categories
    if not words:
        return bool(numbers)
    counting = all(step > 0 for step in steps)
    return not counting or (spaced and any(number % 1 for number in numbers))


def _is_decimal(cell: str) -> bool:
    return is_number(cell.replace(",", "."))


def _has_decimal_commas(cells: list[str]) -> bool:
    """Whether more cells can only be a decimal with a comma than only one with a point."""

    def certain(pattern: str, mark: str) -> int:
        decimal, thousands = re.compile(pattern), re.compile(THOUSANDS.format(mark))
        return sum(bool(decimal.match(cell) and not thousands.match(cell)) for cell in cells)

    return certain(COMMA_DECIMAL, ",") > certain(POINT_DECIMAL, ".")


def _without_blank_rows(piece: pa.RecordBatch) -> pa.RecordBatch:
    blank = pa.repeat(True, len(piece))
    for cells in piece.columns:
        blank = pc.and_(blank, pc.equal(pc.utf8_trim_whitespace(cells), ""))
        if not blank.true_count:
            return piece
    return piece.filter(pc.invert(blank))
