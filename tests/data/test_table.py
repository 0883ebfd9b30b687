import numpy as np
import pytest

from tcrjax.data import Table, read_table, striped_digits
from tcrjax.datasets import draw_split
from tcrjax.workflows import Columns, load_dataset
from tests.rows import correlated

ROWS = correlated()
WORDS = np.array(["no", "yes"])
CLEAN = ROWS._asdict() | {"concept": WORDS[ROWS.concept]}
EVERY_OTHER = np.arange(200) % 2 == 1


def load(columns, concept="concept", task="task", **options):
    return load_dataset(Table("rows", columns), Columns([concept], task=task, **options), seed=0)


@pytest.mark.parametrize(
    "change",
    [
        {
            "concept": np.where(
                EVERY_OTHER, np.array([" no", "yes "])[ROWS.concept], CLEAN["concept"]
            )
        },
        {"concept": CLEAN["concept"].astype("S")},
        {"concept": np.array(["Apple", "Pear"])[ROWS.concept]},
        {"task": ROWS.task.astype(float)},
        {"task": ROWS.task[:, None] == 1},
        {"split": np.where(ROWS.split == "val", "Validation ", ROWS.split)},
        {"split": np.repeat([0.0, 1, 2], [100, 50, 50])},
    ],
)
def test_ordinary_spellings_read_as_the_clean_file(change):
    clean, found = (
        load(CLEAN),
        load({f" {name.title()}": v for name, v in (CLEAN | change).items()}),
    )
    assert (found.split == clean.split).all() and (found.task.values == clean.task.values).all()
    assert (found.concepts[" Concept"].values == clean.concepts["concept"].values).all()


@pytest.mark.parametrize(
    "words",
    [
        ["no", "yes", "NO", "Yes"],
        ["no", "yes", "False", "True"],
        ["no", "yes", "0", "Y"],
        ["no", "yes", "ｎｏ", "ｙｅｓ"],
        ["A-b", "d'E", "A–b", "d’E"],
    ],
)
def test_spellings_that_may_be_one_class_are_never_merged(words):
    columns = CLEAN | {"concept": np.array(words)[ROWS.concept + 2 * EVERY_OTHER]}
    with pytest.raises(ValueError, match="concept:classes"):
        load(columns)
    assert set(load(columns, "concept:classes").concepts["concept"].classes) == set(words)


def test_a_pattern_takes_columns_in_numeric_order_and_never_a_label():
    columns = CLEAN | {
        f"f_{n}": ROWS.features[:, i] for i, n in reversed(list(enumerate([1, 2, 10, 11])))
    }
    assert (load(columns, features="f_*").features == ROWS.features).all()
    assert load(columns, features="*", drop=["features"]).names.columns == [
        "f_1",
        "f_2",
        "f_10",
        "f_11",
    ]
    assert "from features, f_1, f_2, f_10, f_11." in load(columns, features="f*").notes[0]
    mixed = columns | {"f_hours": ROWS.features[:, 0], "f_age": ROWS.features[:, 1]}
    assert load(mixed, features="f_*").names.columns[3:] == ["f_11", "f_hours", "f_age"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"task": ROWS.task[1:]}, "'task' has 199 rows.* 200"),
        ({"task": np.where(np.arange(200) == 7, np.nan, ROWS.task)}, "'task'.*missing.*row 7"),
        ({"task": ROWS.features[:, 0]}, "continuous"),
        ({"concept": np.full(200, b"\xff")}, "'concept' has bytes that are not UTF-8"),
        ({"concept": np.zeros(200, int)}, "only one value"),
        ({"concept": ROWS.split == "test"}, "only one value in the train rows"),
        ({"features": np.where(EVERY_OTHER[:, None], np.inf, ROWS.features)}, "'features'.*row 1"),
        ({"split": np.full(200, "train")}, "no test rows"),
        ({"split": np.full(200, "fold 1")}, "'fold 1' in row 0"),
    ],
)
def test_faults_name_the_file_and_the_cause(change, message):
    with pytest.raises(ValueError, match=f"rows.*{message}"):
        load(CLEAN | change)


def test_a_label_can_say_its_kind_and_several_can_share_one_option():
    age = 20 + np.arange(200) % 30
    columns = CLEAN | {"age": age, "half": ROWS.task / 2, "a,b:c": ROWS.concept}
    with pytest.raises(ValueError, match=r"30 whole values.*age:classes or age:continuous"):
        load(columns, "age")
    found = load(
        columns, "AGE:continuous, concept:continuous", "half:classes", given="half:continuous"
    )
    assert (found.concepts["age"].values == age).all() and found.concepts["age"].classes is None
    assert (found.concepts["concept"].values == ROWS.concept).all()
    assert (found.task.classes, found.given.classes, found.names.given) == ((0, 0.5), None, "half")
    for name in ("a,b:c", "a,b:c:classes"):
        assert list(load(columns, name).concepts) == ["a,b:c"]
    with pytest.raises(ValueError, match="age:classes or age:continuous"):
        load(columns, "age:number")


def test_skipping_masks_a_concept_and_leaves_out_rows_that_are_of_no_use():
    row = np.arange(200)
    columns = CLEAN | {
        "concept": np.where(row < 3, "", CLEAN["concept"]),
        "other": np.where((row == 2) | (row == 3), np.nan, ROWS.features[:, 3]),
        "task": np.where(row == 9, -100, ROWS.task),
        "split": np.where(row == 199, " ", ROWS.split),
    }
    found = load(columns, "concept,other", skip_missing=True)
    assert (found.features == np.delete(ROWS.features, [9, 199], axis=0)).all()
    assert [np.flatnonzero(~c.known).tolist() for c in found.concepts.values()] == [
        [0, 1, 2],
        [2, 3],
    ]
    assert found.task.known is None and found.task.classes == (0, 1)
    assert "3 of 'concept', 2 of 'other', 1 of 'task', 1 of 'split'" in " ".join(found.notes)


def test_pickles_are_never_loaded_and_stand_in_no_ones_way(tmp_path):
    np.savez(tmp_path / "rows.npz", features=ROWS.features, names=np.array([{}] * 200))
    table = read_table(tmp_path / "rows.npz")
    assert (table.features(["features"]) == ROWS.features).all()
    with pytest.raises(ValueError, match="never loaded"):
        table.labels("names", 200)


def test_a_drawn_split_is_stratified_seeded_and_keeps_sources_together():
    split = draw_split([ROWS.concept, ROWS.task], 200, seed=0)
    for group in range(4):
        own = split[2 * ROWS.concept + ROWS.task == group]
        assert np.abs(np.bincount(own) - len(own) * np.array([0.6, 0.2, 0.2])).max() < 1
    assert (split == draw_split([ROWS.concept, ROWS.task], 200, seed=0)).all()
    assert (split != draw_split([ROWS.concept, ROWS.task], 200, seed=1)).any()
    by_source = draw_split([ROWS.task], 200, seed=0, source=np.arange(200) // 4).reshape(50, 4)
    assert (by_source == by_source[:, :1]).all() and len(np.unique(by_source)) == 3


def test_the_stripes_are_a_shortcut_only_in_training():
    digits = striped_digits()
    agree = (digits["stripes"] == "vertical") == (digits["parity"] == "odd")
    train = digits["split"] == "train"
    assert abs(agree[train].mean() - 0.9) < 0.03 and abs(agree[~train].mean() - 0.5) < 0.05
