"""Columns that are carried through come out as they went in."""

import csv
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from tcrjax.data import read_table, write_rows


def carried(source, name, suffix=".parquet"):
    """The column after it has been written beside features."""
    table, out = read_table(source), source.parent / f"out{suffix}"
    batches = ((np.zeros((len(own[name]), 2), "f"), own) for own in table.batches([name], 2))
    write_rows(out, batches, table, ["features"])
    if suffix == ".parquet":
        return pa.parquet.read_table(out)[name].to_pylist()
    with out.open(newline="", encoding="utf-8") as file:
        return [row[name] for row in csv.DictReader(file)]


def write_lines(path, values):
    path.write_text("".join(json.dumps({"x": value, "n": 1}) + "\n" for value in values))
    return path


@pytest.mark.parametrize(
    "values",
    [
        [2**63 + 1, 2**63 + 2, 2**63 + 3, None],
        [2**53 + 1, -(2**53) - 1, None],
        ["2020-01-01T23:30:00+05:00", "2020-01-01T23:30:00Z", None],
        ["2020-01-01", "2020-01-02 10:00"],
        [{"at": "2020-01-01T23:30:00+05:00"}, {"at": "2021-01-01"}],
        [["2020-01-01"], [], ["2021-01-01", "2022-01-01"]],
        [1e300, 0.1, None],
        ["007", "7", ""],
    ],
)
def test_from_json_lines(tmp_path, values):
    source = write_lines(tmp_path / "x.jsonl", values)
    assert carried(source, "x") == values
    texts = [v if isinstance(v, str) else "" if v is None else json.dumps(v) for v in values]
    assert carried(source, "x", ".csv") == texts


@pytest.mark.parametrize(
    "values", [[2**70 + 1, 2**70], [2**63 + 1, -1], [2**53 + 1, 0.5], [[2**63 + 1], [2**63]]]
)
def test_numbers_that_no_type_holds_keep_their_digits(tmp_path, values):
    found = carried(write_lines(tmp_path / "x.jsonl", values), "x")
    assert list(map(json.loads, found)) == values


@pytest.mark.parametrize(
    ("folders", "values"),
    [
        (["007", "7", "8"], ["007", "7", "8"]),
        (["7", "5000000000", "__HIVE_DEFAULT_PARTITION__"], [7, 5_000_000_000, None]),
        (["0x10", "16"], ["0x10", "16"]),
        (["a%2Fb", "b"], ["a/b", "b"]),
    ],
)
def test_from_the_folders_of_a_partition(tmp_path, folders, values):
    for folder in folders:
        (part := tmp_path / "table" / f"zip={folder}").mkdir(parents=True)
        pa.parquet.write_table(pa.table({"n": [1]}), part / "0.parquet")
    assert carried(tmp_path / "table", "zip") == values


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", "-2", ""], [1, -2, None]),
        (["1", "0.25", "1e-05", "2.0"], [1, 0.25, 1e-5, 2]),
        *(
            (cells, cells)
            for cells in (
                ["007", "7"],
                ["1.10", "1.1"],
                ["12e3", "12000"],
                [str(2**63 + 1), str(2**63 + 2)],
                [str(2**53 + 1), "0.5"],
                ["0.12345678901234567891", "0.12345678901234567892"],
                ["2020-01-01T23:30:00+05:00", "NA"],
            )
        ),
    ],
)
def test_from_csv(tmp_path, cells, values):
    (source := tmp_path / "x.csv").write_text("x,n\n" + "".join(f"{c},1\n" for c in cells))
    assert carried(source, "x") == values and carried(source, "x", ".csv") == cells


def test_text_beside_decimal_commas(tmp_path):
    said = ["see page", "3,4", "none given", "1.234", "later"]
    (source := tmp_path / "x.csv").write_text("x;n\n" + "".join(f"{own};0,5\n" for own in said))
    assert carried(source, "x") == said and carried(source, "n") == [0.5] * 5


@pytest.mark.parametrize("odd", ['"Hi" she said', '"unclosed'])
def test_quote_marks_in_a_tsv_without_quoting(tmp_path, odd):
    said = [*["plain"] * 250, odd, "last"]
    (source := tmp_path / "x.tsv").write_text("n\tx\n" + "".join(f"1\t{own}\n" for own in said))
    assert carried(source, "x") == said


def test_parts_whose_types_differ_round_nothing(tmp_path):
    (folder := tmp_path / "table").mkdir()
    for part, value in enumerate([2**53 + 1, 0.5]):
        pa.parquet.write_table(pa.table({"id": [value]}), folder / f"{part}.parquet")
    with pytest.raises(ValueError, match=str(2**53 + 1)):
        carried(folder, "id")


def test_from_typed_files(tmp_path):
    ids = np.array([2**63 + 1, 2**63 + 2], np.uint64)
    times = pa.array([0, 1000], pa.timestamp("ns", "+05:00"))
    np.savez(tmp_path / "x.npz", id=ids, share=np.array([0.1, 1 / 3]))
    pa.parquet.write_table(pa.table({"id": ids, "at": times}), tmp_path / "x.parquet")
    for source in (tmp_path / "x.npz", tmp_path / "x.parquet"):
        assert carried(source, "id") == list(map(int, carried(source, "id", ".csv"))) == list(ids)
    assert list(map(float, carried(tmp_path / "x.npz", "share", ".csv"))) == [0.1, 1 / 3]
    found = [own.isoformat() for own in carried(tmp_path / "x.parquet", "at")]
    assert found == ["1970-01-01T05:00:00+05:00", "1970-01-01T05:00:00.000001+05:00"]
    assert carried(tmp_path / "x.parquet", "at", ".csv")[1].endswith("05:00:00.000001000+0500")
