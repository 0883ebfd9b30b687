"""An eraser tells nothing of its rows, and only rows that are known to be held out are scored."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

import tcrjax as tcr
from tcrjax.data import read_notes
from tcrjax.workflows import _audit, _check
from tests.rows import correlated

ROWS = correlated()
NAMES = ["f_0", "f_1", "f_2", "f_3"]
PEOPLE = pd.DataFrame(ROWS.features, columns=NAMES).assign(
    concept=ROWS.concept, id=[f"@p{row}" for row in range(200)]
)
COLUMNS = "--features f_* --concept concept"
ERASE = f"erase rows.csv {COLUMNS} --method leace --out e"
CHECK, AUDIT = f"check {COLUMNS} --edited x.npy", f"audit {COLUMNS} --eraser e"


class Reached(Exception):
    """Carries the rows that were about to be judged."""


@pytest.fixture
def scored(run, monkeypatch):
    """The sorted first features of the rows that a command would score."""

    def scorecard(data, *_, score_val, **__):
        raise Reached(data.features[(data.split == 2) | (data.split == 1) & score_val])

    def examine(_, data, *, seen, **__):
        raise Reached(data.features[seen == 2])

    monkeypatch.setattr(_check, "scorecard", scorecard)
    monkeypatch.setattr(_audit, "examine", examine)
    PEOPLE.to_csv("rows.csv", index=False)
    PEOPLE[::-1].to_csv("turned.csv", index=False)
    np.save("x.npy", ROWS.features + 1)

    def scored(line):
        with pytest.raises(Reached) as reached:
            pytest.fail(run(line).err)
        return sorted(np.float32(reached.value.args[0][:, 0]))

    return scored


def rows_of(part):
    split = pd.read_csv("e/split.csv").split
    return sorted(ROWS.features[split == part, 0])


@pytest.mark.slow
def test_a_drawn_split_is_a_file_that_check_and_audit_read(run, scored):
    assert "a split was drawn" in run(ERASE).out
    train = (pd.read_csv("e/split.csv").split == "train").to_numpy()
    expected = tcr.erasers.leace(ROWS.features[train], ROWS.concept[train])
    np.testing.assert_allclose(tcr.load("e").matrix, expected.matrix, atol=1e-5)
    PEOPLE.to_parquet("rows.parquet")
    for line in [
        f"{CHECK} rows.csv --split e/split.csv",
        f"{CHECK} rows.parquet --labels e/split.csv",
        f"{AUDIT} rows.csv",
        f"{AUDIT}/eraser.safetensors rows.parquet",
    ]:
        assert scored(line) == rows_of("test") and len(rows_of("test")) == 40
    assert len(scored(f"{CHECK} turned.csv --unseen")) == 200

    for line, message in [
        (f"{CHECK} rows.csv", "has no split"),
        (f"{AUDIT} turned.csv", "has no split"),
        (f"{CHECK} turned.csv --split e/split.csv", "or for another order"),
        (f"{CHECK} turned.csv --labels e/split.csv", "or for another order"),
        (f"{AUDIT} turned.csv --split e/split.csv", "or for another order"),
        (f"{AUDIT} rows.csv --unseen", "was fitted on rows.csv"),
    ]:
        result = run(line)
        assert result.status == 2 and message in result.err and "--unseen" in result.err

    run(f"{ERASE} --split e/split.csv --seed 1 --out again")
    assert Path("again/split.csv").read_bytes() == Path("e/split.csv").read_bytes()


def test_a_split_with_keys_follows_its_rows(run, scored):
    run(f"{ERASE} --on id")
    assert pd.read_csv("e/split.csv").id[0] == "'@p0"
    for line in [f"{AUDIT} turned.csv", f"{CHECK} turned.csv --split e/split.csv"]:
        assert scored(f"{line} --on id") == rows_of("test")
    assert scored(f"{AUDIT} rows.csv") == rows_of("test")
    PEOPLE[::-1].assign(id=range(200)).to_csv("others.csv", index=False)
    assert "--unseen" in run(f"{AUDIT} others.csv --on id").err


def test_skipped_rows_keep_their_lines(run, scored):
    PEOPLE.assign(concept=PEOPLE.concept.astype("Int8").mask(PEOPLE.index % 50 == 0)).to_csv(
        "rows.csv", index=False
    )
    run(f"{ERASE} --missing skip")
    assert pd.read_csv("e/split.csv").split[::50].tolist() == ["train"] * 4
    assert scored(f"{CHECK} rows.csv --split e/split.csv --missing skip") == rows_of("test")


@pytest.mark.slow
def test_audit_takes_the_column_of_the_fit_and_no_stale_file_is_left(run, scored):
    run(ERASE)
    PEOPLE.assign(fold=ROWS.split, split=ROWS.split[::-1]).to_csv("rows.csv", index=False)
    assert run(f"{ERASE} --split fold --overwrite").status == 0
    assert not Path("e/split.csv").exists()
    assert scored(f"{AUDIT} rows.csv") == sorted(ROWS.features[ROWS.split == "test", 0])


@pytest.mark.slow
def test_an_eraser_is_the_same_whoever_was_in_its_rows(run):
    """But for its weights and scores, so it has no hash, digest or list of rows."""
    headers = []
    for seed in (0, 1):
        rows = correlated(seed=seed)
        np.savez("rows.npz", **rows._asdict() | {"split": np.roll(rows.split, seed)})
        run("erase rows.npz --concept concept --method leace --out e --overwrite")
        with safetensors.safe_open("e/eraser.safetensors", "numpy") as file:
            headers.append(header := json.loads(file.metadata()["tcrjax"]))
        del header["checksum"], header["structure"]["fields"]["judgement"]
    assert headers[0] == headers[1]


def test_an_eraser_with_hashes_still_opens_and_its_rows_are_not_guessed(run):
    saved = Path(__file__).parent.parent / "data/format-1/command.safetensors"
    assert read_notes(saved)["train_hashes"]
    width = tcr.load(saved).widths[-1]
    np.savez("new.npz", features=np.resize(ROWS.features, (200, width)), concept=ROWS.concept)
    assert run(f"apply {saved} new.npz --out x.npy").status == 0
    assert "has no split" in run(f"audit new.npz --concept concept --eraser {saved}").err


@pytest.mark.slow
def test_check_says_removed_only_of_a_file_that_holds_nothing_unjudged(run):
    rows, noise = correlated(count=4000), np.random.default_rng(1).normal(size=(4000, 4))
    safe = {"id": np.arange(4000), "task": rows.task, "split": rows.split}
    np.savez("rows.npz", features=rows.features, concept=rows.concept, proxy=rows.concept, **safe)
    line = "check rows.npz --edited x.npz --concept concept --task task --on id --max-leakage 0.3"
    for others, flags, verdict in [
        ({"class_names": ["no", "yes"]}, "", "removed"),
        ({"Concept": rows.concept}, "", "not removed"),
        ({"proxy": rows.concept}, "", "not measurable"),
        ({"added": rows.concept}, "--edited-features features", "not measurable"),
        ({"proxy": rows.concept}, "--edited-features *", "not removed"),
    ]:
        np.savez("x.npz", features=noise, **safe, **others)
        result = run(f"{line} --overwrite {flags}")
        assert result.status == (verdict != "removed"), result.err
        assert result.out.splitlines()[1].startswith(f"concept is {verdict.upper()}:")
        metrics = json.loads(Path("tcrjax-check/metrics.json").read_bytes())
        assert metrics["verdicts"]["concept"] == verdict
        assert metrics["scorecard"]["findings"]["concept"]["verdict"] == verdict
    # Dropping the concept's column is not enough if the features leak too.
    last = run(f"{line.replace('x.npz', 'rows.npz')} --overwrite").out.splitlines()[4]
    assert last.startswith("Next, write the file without concept; then ")


@pytest.mark.slow
def test_a_missed_budget_stops_the_pipeline_but_is_written_down(run):
    line = "erase rows.npz --concept concept --json --max-leakage 0.01"
    missed = run(f"{line} --method auto --out auto")
    assert (missed.status, missed.json()["met"]) == (1, False)
    assert "missed its budget" in run("apply auto rows.npz --out x.npy").err
    named = run(f"{line} --method leace --out named")
    assert (named.status, named.json()["met"]) == (0, False)
    assert "may still give the concept away" in run("apply named rows.npz --out x.npy").out
