"""Raw tables at the command line, and files whose rows and columns are in another order."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import tcrjax as tcr
from tests.oracles import leace_map, r_squared
from tests.rows import census, correlated, court_records

ROWS = correlated()
PEOPLE = census().assign(id=[f"p{row}" for row in range(200)], split=ROWS.split)
PEOPLE.loc[[3, 160], "hours"], PEOPLE.loc[[5, 170], "role"] = np.nan, None
TABLE, MALE = PEOPLE[["age", "role", "hours", "school"]], (PEOPLE.sex == "Male").to_numpy(int)
NUMBERS = pd.DataFrame(ROWS.features, columns=list("badc")).assign(concept=ROWS.concept)
OUTPUTS = [
    *("age", "role=(empty)", "role=Husband", "role=Single", "role=Wife"),
    *("hours", "hours=(empty)", "school=Basic", "school=College"),
]


def by_hand(table):
    hours = table.hours.fillna(TABLE.hours[:100].median())
    rows = table.assign(role=table.role.fillna("(empty)"), hours=hours)
    rows = pd.get_dummies(rows, columns=["role", "school"], prefix_sep="=")
    return rows.assign(**{"hours=(empty)": table.hours.isna()})[OUTPUTS].to_numpy(float)


@pytest.mark.slow
def test_a_raw_table_is_erased_applied_checked_and_audited(run):
    PEOPLE.to_csv("people.csv", index=False)
    usual = "people.csv --concept sex --task rich --drop id --json"
    erased = run(f"erase {usual} --method leace --out erased").json()
    assert list(erased["scorecard"]["carriers"]["sex"]) == ["role", "hours"]
    assert "Which columns carried it" in Path("erased/report.html").read_text("utf-8")
    assert re.search("role .4.*own in role.*in hours took", " ".join(erased["notes"]))

    PEOPLE[PEOPLE.columns[::-1]].to_parquet("turned.parquet")
    assert run("apply erased people.csv --on id --keep rich --out edited.csv").err == ""
    assert run("apply erased turned.parquet --out edited.npy").err == ""
    edited, rows = pd.read_csv("edited.csv"), by_hand(TABLE)
    assert list(edited) == [*OUTPUTS, "rich", "id", "split"]
    for found in (edited[OUTPUTS], np.load("edited.npy"), tcr.load("erased")(PEOPLE)):
        assert_allclose(found, leace_map(rows[:100], MALE[:100])(rows), atol=2e-3)

    edited.sample(frac=1, random_state=0).to_csv("shuffled.csv", index=False)
    checked = run(f"check {usual} --edited shuffled.csv --on id --score-val").json()
    assert checked["strongest_leakage"] == erased["strongest_leakage"]
    PEOPLE.drop(columns="role").to_csv("dropped.csv", index=False)
    assert (
        "from age, hours, school."
        in run(f"check {usual} --edited dropped.csv --overwrite").json()["notes"][-1]
    )

    PEOPLE.assign(role=PEOPLE.role.replace("Wife", "Spouse")).to_csv("new.csv", index=False)
    result, count = run("apply erased new.csv --out new.npy"), sum(PEOPLE.role == "Wife")
    assert f"never saw in {count} of 200 rows, such as 'Spouse'" in result.err
    assert result.status == 2 and not Path("new.npy").exists()


@pytest.mark.slow
def test_an_audit_reads_the_table_as_its_eraser_does(run):
    PEOPLE.to_csv("people.csv", index=False)
    run("erase people.csv --concept sex --drop id,rich --method leace --out erased")
    PEOPLE[PEOPLE.columns[::-1]].to_csv("turned.csv", index=False)
    found = run("audit turned.csv --concept sex --eraser erased --procedure covariance --json")
    assert found.json()["rows"] == {"eraser": 100, "attacker": 50, "evaluation": 50}


@pytest.mark.parametrize(
    "flags",
    [
        "--drop id,rich",
        "--drop i? --drop RICH",
        "--features age,role,hours,school",
        "--features [ahs]*,role",
    ],
)
def test_features_are_any_list_or_pattern(run, flags):
    PEOPLE.to_csv("people.csv", index=False)
    found = run(f"describe people.csv --concepts sex {flags} --score mse --json").json()
    assert_allclose(found["scores"], [r_squared(by_hand(TABLE), MALE)], 1e-3)


def test_a_table_as_the_adult_census_is_published(run):
    """No header, a space after each comma, ? for a gap, and a stop after each label."""
    people = TABLE.assign(sex=PEOPLE.sex + ".")
    text = people.to_csv(index=False, header=False, na_rep="?").replace(",", ", ")
    Path("adult.data").write_text(f"|1x3 Cross validator\n{text}")
    refused = run("describe adult.data --concepts sex").err
    assert re.search("no header, so no column 'sex'.*one of: column_0, .*column_4", refused)
    found = run("describe adult.data --concepts column_4 --score mse --json").json()
    assert found["classes"] == [["Female.", "Male."]]
    assert_allclose(found["scores"], [r_squared(by_hand(TABLE), MALE)], 1e-3)


@pytest.mark.slow
def test_court_records_go_from_the_download_to_an_edited_table_in_two_commands(run):
    records = court_records()
    records.to_csv("compas.csv", index=False)
    usual = "compas.csv --concept race --task two_year_recid"
    erased = run(f"erase {usual} --method leace --out erased --json").json()
    assert "Left out, since they cannot be features: id " in " ".join(erased["notes"])
    result = run("apply erased compas.csv --out edited.csv")
    assert (result.status, result.err) == (0, "")
    edited, eraser = pd.read_csv("edited.csv"), tcr.load("erased")
    outputs, white = eraser.encoding.outputs, (records.race == "Caucasian").to_numpy(int)
    assert_allclose(edited[outputs], eraser(pd.read_csv("compas.csv")), atol=1e-3)
    before = r_squared(records["priors_count"].to_numpy()[:, :1], white)
    assert r_squared(edited[["priors_count"]].to_numpy(), white) < 0.02 < 0.1 < before
    edited.assign(name=records.name, dob=records.dob).to_csv("named.csv", index=False)
    checked = run(f"check {usual} --edited named.csv --split erased/split.csv --json").json()
    assert checked["unjudged"] == ["name", "dob"] and checked["verdicts"]["race"] != "removed"


def test_numbers_can_be_declared_categories(run):
    code = np.array([1, 3, 2])[np.where(MALE, 2, np.arange(200) % 2)]
    pd.DataFrame({"code": code, "age": PEOPLE.age, "sex": MALE}).to_csv("x.csv", index=False)
    plain, declared = (
        run(f"describe x.csv --concepts sex --score mse --json --features {flag}").json()["scores"][
            0
        ]
        for flag in ("*", "*,code:classes")
    )
    assert plain < 0.1 and declared == pytest.approx(1, abs=1e-4)


def test_apply_matches_columns_by_name_or_refuses(run):
    eraser = tcr.erasers.leace(NUMBERS[list("badc")], ROWS.concept)
    tcr.save("new.safetensors", eraser)
    notes = {"feature_columns": list("badc")}
    tcr.save("old.safetensors", eraser.with_encoding(None), notes=notes)
    NUMBERS[list("dcba")].to_csv("turned.csv", index=False)
    NUMBERS.rename(columns={"a": "z"}).to_csv("renamed.csv", index=False)
    for saved in ("new.safetensors", "old.safetensors"):
        for own in ("", "--features *", "--features a,b,c,d"):
            assert run(f"apply {saved} turned.csv --out x.npy --overwrite {own}").status == 0
            assert_allclose(np.load("x.npy"), eraser(ROWS.features), atol=1e-5)
        for own in ("", "--features ?", "--features z,b,d,c"):
            assert "lacks the columns a," in run(f"apply {saved} renamed.csv --out z.npy {own}").err
        assert (
            run(f"apply {saved} renamed.csv --out y.npy --overwrite --features b,z,d,c").status == 0
        )
        assert_allclose(np.load("y.npy"), eraser(ROWS.features), atol=1e-5)


def test_rows_are_matched_by_a_key_or_refused(run):
    keyed = NUMBERS.assign(key=1000 + 7 * np.arange(200))
    keyed.drop(columns="concept").to_parquet("x.parquet")
    labels = keyed[["key", "concept"]].sample(frac=1, random_state=0)
    labels.to_csv("labels.csv", index=False)
    labels[:-5].to_csv("fewer.csv", index=False)
    pd.concat([labels, labels[:1]]).to_csv("twice.csv", index=False)
    np.save("x.npy", ROWS.features)
    np.savetxt("key.txt", keyed.key, "%d")

    def score(line):
        return run(f"describe {line} --concepts concept --score mse --json").json()["scores"][0]

    def error(line):
        return run(f"describe {line} --concepts concept").err

    for files in ("x.parquet --features ?", "x.npy --labels key.txt"):
        found = score(f"{files} --labels labels.csv --on key")
        assert found == pytest.approx(r_squared(ROWS.features, ROWS.concept), 1e-4)
        assert "add --on key" in error(f"{files} --labels labels.csv")
    kept = labels.index[:-5]
    found = score("x.parquet --labels fewer.csv --on key --missing skip")
    assert found == pytest.approx(r_squared(ROWS.features[kept], ROWS.concept[kept]), 1e-4)
    assert "lacks 5 of the 200 keys" in error("x.parquet --labels fewer.csv --on key")
    assert "again in row 200" in error("x.parquet --labels twice.csv --on key")
    assert "x.npy is one array, with no column 'key'" in error("x.npy --labels labels.csv --on key")


@pytest.mark.parametrize("shuffle", [True, False])
def test_keys_of_different_names_are_not_passed_over_in_silence(run, shuffle):
    labels = PEOPLE.sample(frac=1, random_state=0) if shuffle else PEOPLE
    PEOPLE[["id", "age", "role"]].to_parquet("x.parquet")  # whose index is saved as a range
    labels[["id", "sex"]].rename(columns={"id": "who"}).to_csv("named.csv", index=False)
    labels[["sex"]].to_parquet("indexed.parquet")
    for file, said in [
        ("named.csv", "'id' in x.parquet and column 'who' in named.csv hold the same values"),
        ("indexed.parquet", "pandas' index in x.parquet and pandas' index in"),
    ]:
        result = run(f"describe x.parquet --drop id --labels {file} --concepts sex")
        assert result.status == 2 * shuffle and (said in result.err if shuffle else not result.err)


def test_rows_that_share_no_column_are_matched_by_position_with_a_note(run):
    PEOPLE[["age", "role"]].to_parquet("x.parquet")
    PEOPLE[["sex"]].to_csv("sex.csv", index=False)
    assert "matched by position" in run("describe x.parquet --labels sex.csv --concepts sex").out


@pytest.mark.parametrize("others", [["age"], ["age", "role"]])
@pytest.mark.slow
def test_a_column_that_float32_cannot_hold_is_read_and_erased(run, others):
    seconds = 30 * MALE + PEOPLE.age % 30
    table = PEOPLE[[*others, "sex"]].assign(time=1_700_000_000 + seconds)
    table.to_csv("x.csv", index=False)
    result = run("describe x.csv --concepts sex --score mse --json")
    least = r_squared(seconds.to_frame(), MALE) - 1e-4
    assert not result.err and result.json()["scores"][0] > least
    assert run("erase x.csv --concept sex --method leace --out e").status < 2
    assert run("apply e x.csv --accept-leakage --out y.csv").status == 0
    times = pd.read_csv("y.csv")["time"] - 1_700_000_000
    assert 1 < times.std() < 15 < times.mean() < 45 and r_squared(times.to_frame(), MALE) < 0.05


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("describe people.csv --concepts sex --features id,age", "'id' has identifiers.*--drop id"),
        ("describe people.csv --concepts sex --drop idd", "no column 'idd'. Did you mean 'id'"),
        ("describe people.csv --concepts sex --drop *", "no features left"),
        ("describe typo.csv --concepts sex --drop id", r"'4o'.*line 9.*--drop age.*age:classes"),
        ("describe blank.csv --concepts sex --features age", "'age' has no values.*--drop age.$"),
        ("describe named.csv --concepts sex --features name:classes", "1,200 categ.*--drop name.$"),
        ("apply table.safetensors typo.csv --out y.npy", "'4o'.*line 9.*Write plain numbers.$"),
        ("describe rows.npz --concepts concpet", "mean 'concept'.*one of: concept, task, split.$"),
        ("describe named.npz --concepts concept", "as in --features vectors.$"),
        (
            "describe x.npy --concepts sex",
            "x.npy is one array, with no column 'sex'. Add.*--labels",
        ),
        ("describe x.npy --labels people.csv --concepts sex", "^Error: x.npy has a gap.*row 0"),
        ("apply people.csv erased --out y.npy", "`tcrjax apply erased people.csv`"),
        ("apply x.npy erased/eraser.safetensors --out y.npy", "is the eraser, which comes first"),
    ],
)
def test_advice_can_be_followed(run, line, message):
    PEOPLE.to_csv("people.csv", index=False)
    PEOPLE.assign(age=PEOPLE.age.astype(str).mask(PEOPLE.index == 7, "4o")).to_csv("typo.csv")
    PEOPLE.assign(age=None).to_csv("blank.csv")
    census(1200).assign(name=[f"p{row}" for row in range(1200)]).to_csv("named.csv")
    tcr.save("table.safetensors", tcr.erasers.leace(census().iloc[:, :4], MALE))
    np.savez("named.npz", vectors=ROWS.features, concept=ROWS.concept, task=ROWS.task)
    np.save("x.npy", ROWS.features * np.nan)
    Path("erased").mkdir()
    tcr.save("erased/eraser.safetensors", tcr.erasers.leace(ROWS.features, ROWS.concept))
    result = run(line)
    assert result.status == 2 and re.search(message, result.err), result.err


def test_equal_rows_can_be_different_people_and_negative_leakage_is_explained(run):
    drawn = np.random.default_rng(0).integers(0, 100, 200)
    np.savez("rows.npz", features=ROWS.features[drawn], concept=ROWS.concept[drawn])
    np.save("noise.npy", np.random.default_rng(0).normal(size=(200, 4)))
    line = "check rows.npz --edited noise.npy --concept concept --unseen --json --overwrite"
    usual, apart = run(line).json(), run(f"{line} --no-copies").json()
    assert usual["scorecard"]["copied"] > 0.5 and apart["scorecard"]["copied"] == 0
    assert min(apart["scorecard"]["findings"]["concept"]["after"]["attackers"].values()) < 0
    assert "Leakage below 0 means" in " ".join(apart["verdict"])


def test_negative_leakage_is_explained_in_evaluations_and_comparisons_too():
    flipped, how = ROWS.concept ^ (ROWS.split == "test"), {"split": ROWS.split}
    usual, below = (
        str(tcr.evaluation.evaluate(ROWS.features, own, **how)) for own in (ROWS.concept, flipped)
    )
    assert "Leakage below 0 means" in below and "below 0" not in usual
    assert "Leakage below 0 means" in str(tcr.compare(["leace"], ROWS.features, flipped, **how))
