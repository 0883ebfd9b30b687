"""Tables in the shapes in which well-known data sets are published."""

import gzip
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet
import pytest

from tcrjax.data import read_table
from tcrjax.workflows import Columns, load_dataset
from tests.rows import census, court_records

RANDOM = np.random.default_rng(0)
PEOPLE = census()
NUMBERS = pd.DataFrame(RANDOM.normal(size=(200, 6))).add_prefix("V").assign(sex=PEOPLE.sex)


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(file, concept="sex", **options):
    if isinstance(file, pd.DataFrame):
        file.to_csv("x.csv", index=False)
        file = "x.csv"
    return load_dataset(read_table(Path(file)), Columns([concept], **options), seed=0)


def test_what_can_be_no_feature_is_left_out_and_named():
    found = load(court_records(), "race", task="two_year_recid")
    kept = "sex age age_cat decile_score priors_count days_before charge assessment"
    assert found.names.columns == kept.split()
    assert found.notes[1].endswith(
        ": id (row numbers); name, first, case_number, r_case_number (identifiers or free text); "
        "dob, jail_in (dates); violent_recid (no values)."
    )


@pytest.mark.parametrize(
    ("column", "kept"),
    [
        (RANDOM.permutation(200) + 5000, False),
        ([f"{row}" if row % 4 else f"PC {row}" for row in range(200)], False),
        (pd.date_range("2020-01-01", periods=5).repeat(40).strftime("%d %b %Y"), False),
        (pd.date_range("2020-01-01", periods=5).repeat(40).strftime("%d.%m.%Y"), False),
        (RANDOM.integers(0, 9, 200), True),
        (RANDOM.choice(10**5, 200, replace=False), True),
        (RANDOM.choice(["2", "4", "more"], 200), True),
    ],
)
@pytest.mark.parametrize("name", ["price_index", "id", "V9"])
def test_a_column_is_judged_by_its_values_and_not_by_its_name(column, kept, name):
    assert (name in load(NUMBERS.assign(**{name: column})).names.columns) == kept


def test_descriptions_and_row_numbers_are_features_only_if_they_are_named():
    records = court_records(3000)
    assert "charge (text with many rare values)" in load(records, "race").notes[1]
    assert "charge" in load(records, "race", features="*,charge").names.columns
    assert load(NUMBERS.assign(day=range(200)), features="*,day").names.columns[-1] == "day"


def test_all_that_is_refused_is_in_one_message_whose_mends_work():
    table = PEOPLE.assign(
        age=PEOPLE.age.astype(str).mask(PEOPLE.index == 7, "4o"),
        **{"net pay": PEOPLE.age.map("${}".format)},
        customer=RANDOM.choice(10**7, 200, replace=False) + 10**7,
    )
    with pytest.raises(ValueError, match=r"'4o'.*line 9.*'net pay'.*'customer'") as refusal:
        load(table)
    drop, features = (
        shlex.split(str(refusal.value).split(option)[1].split(".")[0])[0]
        for option in ("--drop", "--features")
    )
    assert load(table, drop=[drop]).names.columns == ["role", "hours", "school", "rich"]
    assert len(load(table, features=features).names.columns) == 7


@pytest.mark.parametrize(
    "write", [pa.csv.write_csv, pa.parquet.write_table, pa.feather.write_feather]
)
def test_columns_of_one_name_are_one_if_equal_and_else_numbered(write):
    gaps = PEOPLE.hours.mask(PEOPLE.index == 3).to_numpy()
    late = PEOPLE.age.mask(PEOPLE.index == 199, 1)
    columns = [gaps, PEOPLE.age, PEOPLE.sex, gaps, late, PEOPLE.sex]
    write(pa.table(list(map(pa.array, columns)), ["hours", "age", "sex"] * 2), "rows")
    assert list(read_table(Path("rows")).columns) == ["hours", "age.1", "sex", "age.2"]
    assert (load("rows", features="age").features == np.c_[PEOPLE.age, late]).all()
    assert load("rows", drop=["age"]).names.columns == ["hours"]
    with pytest.raises(ValueError, match=r"named 'age', whose cells differ.*age.1, age.2"):
        load("rows", "age")


@pytest.mark.parametrize("name", ["german.data", "german.dat", "german", "german.all-data.gz"])
@pytest.mark.parametrize("separator", [" ", "   ", "\t", ", "])
def test_rows_without_a_header_open_whatever_their_extension(name, separator):
    rows = PEOPLE[["role", "age", "school", "sex"]].astype(str)
    text = "".join(separator.join(row) + "\n" for row in rows.to_numpy()).encode()
    Path(name).write_bytes(gzip.compress(text) if name.endswith(".gz") else text)
    table = read_table(Path(name))
    assert [table.column(f"column_{at}").tolist() for at in range(4)] == rows.T.to_numpy().tolist()


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("p,x,s\ne,x,y\np,b,s\n", ["p", "x", "s"]),
        ("a,1,2,b\na,5,3,c\nd,4,4,b\n", ["a", "1", "2", "b"]),
        ("63,?,1\n67,4,0\n37,3,1\n", ["63", "?", "1"]),
        ('18.0  8\t"ford torino"\n15.0  4\t"vw"\n9.5   6\t"amc"\n', ["18.0", "8", "ford torino"]),
        ("1.5\t\t2.5\t1\n3.5\t4.5\t2\n5.5\t6.5\t1\n", ["1.5", "2.5", "1"]),
        ('"sex" "town" "age"\n"F" "New York" 30\n"M" "Bath" 41\n', ["F", "New York", "30"]),
        ("text\nthe cat sat\nthe dog ran\n", ["the cat sat"]),
    ],
)
def test_the_first_row_is_neither_lost_nor_cut_wrongly(text, first):
    Path("x.data").write_text(text)
    assert [cells[0] for cells in read_table(Path("x.data")).columns.values()] == first


def test_a_table_of_numbers_alone_needs_no_option():
    table = NUMBERS.assign(sex=PEOPLE.rich, amount=PEOPLE.hours)
    expected = table.drop(columns="sex").to_numpy()
    np.testing.assert_allclose(load(table).features, expected, 1e-6)
    table.to_csv("bare", sep=" ", header=False, index=False)
    np.testing.assert_allclose(load("bare", "column_6").features, expected, 1e-6)
    embedding = pd.DataFrame(RANDOM.normal(size=(200, 128))).add_prefix("f")
    assert load(embedding.assign(sex=PEOPLE.sex, id=range(200))).features.shape == (200, 128)
    with pytest.raises(ValueError, match=r"--features 'f\*'"):
        load(embedding.assign(sex=PEOPLE.sex, job=PEOPLE.rich))


@pytest.mark.parametrize("row", [0, 1100])
def test_a_gap_is_marked_among_measurements_and_refused_in_an_embedding(row):
    people = census(1200)
    people.loc[row, "hours"], people["split"] = np.nan, np.where(people.index % 5 < 4, 0, 2)
    assert "hours=(empty)" in load(people[["age", "hours", "sex", "split"]]).encoding.outputs
    people[["age", "hours", "rich"]].to_csv("bare", header=False, index=False, na_rep="?")
    assert load("bare", "column_2").shape == (1200,)
    with pytest.raises(ValueError, match=f"'f1' has an empty cell in row {row} "):
        load(people[["sex"]].assign(f1=people.hours, f2=people.age / 7, id=people.index))


def test_binary_files_are_known_by_their_start_or_refused():
    NUMBERS.to_parquet("rows.bin")
    NUMBERS.to_json("rows.txt", orient="records", lines=True)
    NUMBERS.to_pickle("rows.pkl")
    assert load("rows.bin").features.shape == load("rows.txt").features.shape == (200, 6)
    with pytest.raises(ValueError, match="never loaded"):
        load("rows.pkl")
