"""Seeded properties of the readers: any spelling gives the same rows, and damage a message."""

import csv
import json

import jax.numpy as jnp
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
import safetensors.numpy
import scipy.sparse

from tcrjax.data import FeatureRequest, _table, read_table
from tcrjax.workflows import Columns
from tcrjax.workflows._columns import read_features, select

CLASSES = np.array(["a b", 'say "x"', "Über; u,\nv", "猫"])
SPLITS = np.array(["train", "val", "test"])


def draw(random):
    count, width = random.integers(8, 40), random.integers(2, 13)
    features = random.normal(size=(count, width)) * 10.0 ** random.integers(-6, 6, width)
    return features.astype("f"), random.permutation(count) % 4, random.integers(0, 3, count)


def as_table(features, label, split):
    return pa.table({"label": CLASSES[label], "features": list(features), "split": SPLITS[split]})


def write_stream(path, table):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=5)


def write_lines(path, table):
    path.write_text("\n\n".join(map(json.dumps, table.to_pylist())), "utf-8")


def write_csv(path, table):
    table.to_pandas().assign(features=table["features"].to_pylist()).to_csv(path)


WRITERS = {
    "rows.npz": lambda path, *rows: np.savez_compressed(
        path, features=rows[0], label=CLASSES[rows[1]], split=rows[2]
    ),
    "rows.safetensors": lambda path, *rows: safetensors.numpy.save_file(
        dict(zip(["features", "label", "split"], rows, strict=True)), path
    ),
    "rows.parquet": lambda path, *rows: pa.parquet.write_table(as_table(*rows), path, 7),
    "rows.feather": lambda path, *rows: pa.feather.write_feather(as_table(*rows), path),
    "rows.arrow": lambda path, *rows: write_stream(path, as_table(*rows)),
    "rows.jsonl": lambda path, *rows: write_lines(path, as_table(*rows)),
    "rows.csv": lambda path, *rows: write_csv(path, as_table(*rows)),
}


@pytest.fixture(autouse=True)
def several_batches(monkeypatch):
    monkeypatch.setattr(_table, "BATCH_ROWS", 6)


def read(path, *labels, features="features", concept="label", kind=""):
    table = read_table(path, labels)
    found = select(table, Columns([concept + kind], features), splits=True)
    return read_features(table, found), found.concepts[table.find(concept)].values, found.split


def assert_same(found, rows):
    for own, expected in zip(found, rows, strict=True):
        np.testing.assert_array_equal(own, expected)


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_rows_that_were_saved(tmp_path, name):
    for seed in range(5):
        rows = draw(np.random.default_rng(seed))
        WRITERS[name](tmp_path / name, *rows)
        assert_same(read(tmp_path / name), rows)


@pytest.mark.parametrize("name", WRITERS)
def test_a_damaged_file_is_read_or_named_in_a_message(tmp_path, name):
    random, path, refused = np.random.default_rng(0), tmp_path / name, 0
    WRITERS[name](path, *draw(random))
    whole = path.read_bytes()
    for trial in range(40):
        at = random.integers(len(whole))
        path.write_bytes(whole[:at] + (random.bytes(3) + whole[at + 3 :] if trial % 2 else b""))
        try:
            read(path)
        except ValueError as error:
            refused += 1
            assert name in str(error) and "\n" not in str(error)
    assert refused >= 15


@pytest.mark.parametrize("seed", range(40))
def test_csv_as_people_save_it(tmp_path, seed):
    random = np.random.default_rng(seed)
    features, label, split = rows = draw(random)
    separator, width = random.choice(list(",;\t|")), features.shape[1]
    mark = random.choice(list(".,"))

    def spelled(word):
        return random.choice([word, word.upper(), f" {word} "])

    def padded(word):
        return random.choice([word, word, f" {word} "])

    header = [*(f"f_{index}" for index in range(width)), spelled("label"), spelled("split")]
    splits = ["train", random.choice(["val", "dev", "validation"]), "test"]
    lines = [
        [*(f"{x:.9g}".replace(".", mark) for x in row), padded(CLASSES[c]), spelled(splits[s])]
        for row, c, s in zip(features, label, split, strict=True)
    ]
    order = random.permutation(width + 2)
    lines = [[line[index] for index in order] for line in [header, *lines]]
    for blank in ([], [""] * (width + 2), ["  "]):
        lines.insert(random.integers(len(lines) + 1), blank)
    title = [[], [["My export"]], [["My export", *[""] * (width + 1)], []]][seed % 3]
    path = tmp_path / random.choice(["rows.csv", "ROWS.TSV"])
    with path.open("w", encoding=random.choice(["utf-8", "utf-8-sig"]), newline="") as file:
        ending, quoting = (
            random.choice(["\n", "\r\n"]),
            [csv.QUOTE_MINIMAL, csv.QUOTE_ALL][seed % 2],
        )
        writer = csv.writer(file, delimiter=separator, lineterminator=ending, quoting=quoting)
        writer.writerows(title + lines)
    assert_same(read(path, features="f_*"), rows)


def test_labels_may_sit_in_other_files_whose_rows_must_agree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    features, label, split = rows = draw(np.random.default_rng(0))
    np.save("x.npy", np.asfortranarray(features.astype(">f8")))
    np.savetxt("x.csv", features, delimiter=",", header="exported")
    np.savetxt("label.txt", label, "%d")
    np.save("split.npy", SPLITS[split])
    beside = tmp_path / "label.txt", tmp_path / "split.npy"
    assert_same(read(tmp_path / "x.npy", *beside), rows)
    assert_same(read(tmp_path / "x.csv", *beside), rows)
    with pytest.raises(ValueError, match="--labels FILE"):
        read(tmp_path / "x.npy")
    np.savetxt("label.txt", label[1:], "%d")
    with pytest.raises(ValueError, match=f"label.txt.*{len(label) - 1} rows.*x.npy"):
        read(tmp_path / "x.npy", *beside)
    np.savez("x.npz", features=features, id=np.arange(len(label)))
    np.savez("y.npz", label=label, id=np.arange(len(label))[::-1])
    with pytest.raises(ValueError, match=r"'id'.*matched by position"):
        read(tmp_path / "x.npz", tmp_path / "y.npz")


def test_a_hugging_face_folder_gives_its_splits_and_class_names(tmp_path):
    described = {"info": {"features": {"label": {"_type": "ClassLabel", "names": ["neg", "pos"]}}}}
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["train", "test"]}')
    for part, labels in {"train": [1, 0, 1], "test": [0, -1]}.items():
        (tmp_path / part).mkdir()
        (tmp_path / part / "state.json").write_text('{"_data_files": [{"filename": "0.arrow"}]}')
        table = pa.table({"features": [[x, 2.0] for x in labels], "label": labels})
        table = table.replace_schema_metadata({"huggingface": json.dumps(described)})
        write_stream(tmp_path / part / "0.arrow", table)
    table = read_table(tmp_path)
    found = select(table, Columns(["label"], skip_missing=True), splits=True)
    assert found.concepts["label"].classes == ("neg", "pos")
    assert read_features(table, found)[:, 0].tolist() == found.concepts["label"].values.tolist()
    assert found.split.tolist() == [0, 0, 0, 2]


def test_parts_may_order_their_columns_and_classes_differently_or_be_no_split(tmp_path):
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["train", "test", "unsupervised"]}')
    parts = {"train": [1, 0, 1], "test": [1, 0], "unsupervised": [-1]}
    for part, labels in parts.items():
        step = -1 if part == "test" else 1
        names = {"label": {"_type": "ClassLabel", "names": ["neg", "pos"][::step]}}
        (tmp_path / part).mkdir()
        (tmp_path / part / "state.json").write_text('{"_data_files": [{"filename": "0.arrow"}]}')
        table = pa.table({"features": [[1.0, 2.0]] * len(labels), "label": labels})
        described = {"huggingface": json.dumps({"info": {"features": names}})}
        table = table.select(["features", "label"][::step]).replace_schema_metadata(described)
        write_stream(tmp_path / part / "0.arrow", table)
    found = select(read_table(tmp_path), Columns(["label"]), splits=True)
    assert found.concepts["label"].values.tolist() == [1, 0, 1, 0, 1]
    assert found.split.tolist() == [0, 0, 0, 2, 2] and "1 rows of unsupervised" in found.notes[-1]


def test_a_folder_of_parquet_parts_is_one_table(tmp_path):
    rows = draw(np.random.default_rng(0))
    (tmp_path / "parts").mkdir()
    for start in range(len(rows[0])):
        pa.parquet.write_table(
            as_table(*rows)[start : start + 1], tmp_path / f"parts/{start}.parquet"
        )
    (tmp_path / "parts/_SUCCESS").touch()
    assert_same(read(tmp_path / "parts"), rows)
    pa.parquet.write_to_dataset(as_table(*rows), tmp_path / "by split", ["split"])
    order = np.argsort(SPLITS[rows[2]], kind="stable")
    assert_same(read(tmp_path / "by split"), [own[order] for own in rows])


@pytest.mark.parametrize("how", [{}, {"delimiter": ","}, {"delimiter": "\t"}, {"fmt": "%20.9g"}])
@pytest.mark.parametrize("mark", ["# ", "#", "% ", ""])
def test_a_header_from_savetxt_loses_no_feature(tmp_path, how, mark):
    features, label, split = rows = draw(np.random.default_rng(0))
    names = [*(f"f_{index}" for index in range(features.shape[1])), "label", "split"]
    header = how.get("delimiter", " ").join(names)
    np.savetxt(
        tmp_path / "x.txt", np.c_[features, label, split], header=header, comments=mark, **how
    )
    assert_same(read(tmp_path / "x.txt", features="f_*", kind=":classes"), rows)


@pytest.mark.parametrize("top", ["", "4 2\n"])
def test_word_vectors_keep_their_first_word_and_every_odd_one(tmp_path, top):
    (tmp_path / "x.txt").write_text(top + 'the 0.1 0.2 \n" 1 2 \n# 3 4 \n, 5 6 \n')
    table = read_table(tmp_path / "x.txt")
    assert table.column("word").tolist() == ["the", '"', "#", ","]
    found = table.features(*FeatureRequest(table).choose())
    np.testing.assert_array_equal(found, np.float32([[0.1, 0.2], [1, 2], [3, 4], [5, 6]]))


@pytest.mark.parametrize(
    ("text", "names", "count"),
    [
        ("39, State, 13\n50, Private, 9\n", "column_0 column_1 column_2", 2),
        ("name,2019,2020\nx,1,2\n", "name 2019 2020", 1),
        ("0,1,label\n0.5,0.2,a\n", "0 1 label", 1),
        ("3,1,label\n0.5,0.2,1\n", "3 1 label", 1),
        ("25,Male,40\n31,Female,38\n52,Male,45\n", "column_0 column_1 column_2", 3),
        ("sex,2019,2020\nMale,7,4\nMale,3,5\n", "sex 2019 2020", 2),
        ("word,0,1\nword,0.7,0.4\nthe,0.3,0.5\n", "word 0 1", 2),
        ("group\nClass 1\nClass 2\n", "group", 2),
    ],
)
def test_a_first_row_is_a_header_only_if_it_is_unlike_the_rest(tmp_path, text, names, count):
    (tmp_path / "x.csv").write_text(text)
    table = read_table(tmp_path / "x.csv")
    assert (list(table.columns), table.count(names.split()[0])) == (names.split(), count)


@pytest.mark.parametrize("bad", ['{"label": 1', '{"label": "one"}', "[1]", "oops"])
def test_a_bad_json_line_is_named(tmp_path, bad):
    (tmp_path / "x.jsonl").write_text(f'{{"label": 0}}\n\n{bad}\n{{"label": 1}}\n')
    with pytest.raises(ValueError, match=r"x.jsonl cannot be read \(line 3"):
        read_table(tmp_path / "x.jsonl")


def test_nan_as_python_writes_it_in_json_is_a_missing_label(tmp_path):
    (tmp_path / "x.jsonl").write_text('{"label": 0.5}\n{"label": NaN}\n')
    with pytest.raises(ValueError, match=r"missing label.*row 1.*drop that row.$"):
        read_table(tmp_path / "x.jsonl").labels("label", 2)


def test_sparse_and_bfloat16_arrays_are_features(tmp_path):
    features = np.array([[1.5, 0], [0, -4]], jnp.bfloat16)
    np.save(tmp_path / "x.npy", features)
    np.savez(tmp_path / "y.npz", features=features)
    scipy.sparse.save_npz(tmp_path / "z.npz", scipy.sparse.csc_matrix(features.astype("f")))
    for name in ("x.npy", "y.npz", "z.npz"):
        assert read_table(tmp_path / name).features(["features"]).tolist() == [[1.5, 0], [0, -4]]


def test_bfloat16_is_widened(tmp_path):
    features = np.array([[1.5, -2], [3, 4]], jnp.bfloat16)
    safetensors.numpy.save_file({"features": features}, tmp_path / "x.safetensors")
    found = read_table(tmp_path / "x.safetensors").features(["features"])
    assert found.dtype == np.float32 and found.tolist() == [[1.5, -2], [3, 4]]


@pytest.mark.parametrize(
    ("text", "features", "message"),
    [
        (
            "f1,f2,label\n1,2,a\n\n3,4,\n",
            "f*",
            r"'label'.*missing.*row 1 \(line 4\).*--missing skip",
        ),
        ("f1,f2,label\n1,2,a\n3,4,NA\n", "f*", "missing label .NA.*label:classes"),
        (
            "f1,f2,label\n1,2,0\n3,4,1.5\n5,6,high\n",
            "f*",
            "'label' has 'high' among numbers in row 2",
        ),
        ("f1,f2,label\n1,2,a\n3,oops,b\n", "f*", "'f2' has the text 'oops'.*row 1"),
        ("f1,f2,label\n1,2.5,a\n,4,b\n", "f*", "'f1' has an empty cell in row 1"),
        ('f1,f2,label\n"1,234",2.5,a\n3,4,b\n', "f*", "'f1' has the text '1,234'"),
        ("f1;f2;label\n1,5;2,5;a\n1.234;4,1;b\n", "f*", "'1.234' in row 1.*thousands"),
        ("f1;f2;label\n1,5;2,5;a\n1.234,5;4,1;b\n2.345,6;1;a\n", "f*", "'1.234,5' in place of"),
        ("f1,f2,label\n1,2,a\n3,b\n5,6,a\n", "f*", "Expected 3 columns, got 2"),
        ("f1,f2,label\n1,2,0\n3,4,1\n", "f1,label", "'label' is both a label and a feature"),
        ("f1,label,label\n1,a,b\n", "f*", "named 'label', whose cells differ.*label.1, label.2"),
        ('features,label\n"[1, 2]",a\n"[3]",b\n"[4, 5]",b\n', "features", "1 values.*row 1"),
        ("features,label\n[1 ... 2],a\n[3 ... 4],b\n", "features", "NumPy shortened"),
        ('f1\tlabel\tsaid\n1\ta\t"Hi\n2\tb\tyou"\n3\tb\tx\n', "f1", "joins several lines"),
        (
            "f1,f2,label\n" + "".join(f"{n**2},0.5,a\n" for n in range(20)),
            "f*",
            r"'f1' has whole numbers that never repeat.*--drop f1.*--features 'f\*,f1'",
        ),
        ("f1,f2,label\n1,2,0,\n3,4,1,\n", "f*", "line 1 has 3 names, but the rows below have 4"),
        ("f1,f2,label\n", "f*", "no rows"),
        ("\n", "f*", "is empty"),
    ],
)
def test_what_is_ambiguous_is_named(tmp_path, text, features, message):
    (tmp_path / "rows.csv").write_text(text)
    with pytest.raises(ValueError, match=f"rows.csv.*{message}"):
        read(tmp_path / "rows.csv", features=features)


def test_only_what_cannot_fit_in_memory_is_refused(tmp_path, monkeypatch):
    small = psutil.virtual_memory()._replace(total=7.5e9, available=1e9)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: small)

    def sparse(count):
        np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "f2", (count, 768))
        np.save(tmp_path / "label.npy", np.arange(count) % 2 == 0)
        return read_table(tmp_path / "x.npy", [tmp_path / "label.npy"]), Columns(["label"])

    assert select(*sparse(200_000)).shape == (200_000,)
    assert select(*sparse(500_000), streams=True).shape == (500_000,)
    with pytest.raises(ValueError, match=r"500,000 rows of width 768 .* 9.2 GB .*7.5 GB.*chunks"):
        select(*sparse(500_000))
