import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tcrjax as tcr
from tests.rows import correlated

CHECK = "check rows.npz --concept concept --task task --out out"
ROWS = correlated()


def test_check_leads_with_the_scorecards_verdict_and_writes_no_eraser(run):
    np.save("edited.npy", ROWS.features[:, 1:])
    result = run(f"{CHECK} --edited edited.npy --score-val")
    assert (result.status, result.err) == (1, "")
    how = {"task": ROWS.task, "split": ROWS.split, "score_val": True}
    card = tcr.scorecard(ROWS.features, ROWS.features[:, 1:], ROWS.concept, **how)
    metrics = json.loads(Path("out/metrics.json").read_bytes())
    assert (metrics["verdicts"], metrics["strongest_leakage"]) == (card.verdicts, card.leakage)
    sentences = (
        "Compared.*",
        "concept is only REDUCED: beyond 'task'.*",
        "With 95%.*",
        ".*keeps.*",
        "Next.*",
    )
    assert re.fullmatch("\n".join(sentences), result.out.strip())
    assert sorted(path.name for path in Path("out").iterdir()) == ["metrics.json", "report.html"]
    page = Path("out/report.html").read_text("utf-8")
    assert page.index("REDUCED") < page.index("<img") < page.index("Equalised odds")
    assert "output of `tcrjax check`" in run("erase rows.npz --concept concept --out out").err
    assert metrics["scorecard"]["findings"]["concept"]["rows"] == 100
    for flag, rows in [("", 50), ("--unseen", 200)]:
        found = run(f"{CHECK} --edited edited.npy {flag} --overwrite --json").json()
        assert found["scorecard"]["findings"]["concept"]["rows"] == rows


@pytest.mark.slow
def test_check_of_an_applied_table_agrees_with_erase_and_notices_other_rows(run):
    table = pd.DataFrame(ROWS.features).add_prefix("f_")
    table.assign(concept=ROWS.concept, id=range(200)).to_csv("rows.csv", index=False)
    usual = "rows.csv --features f_* --concept concept --json"
    erased = run(f"erase {usual} --method leace --out erased").json()
    assert run("apply erased rows.csv --on id --out edited.parquet").status == 0
    usual += " --split erased/split.csv --score-val"
    found = run(f"check {usual} --edited edited.parquet").json()
    assert found["strongest_leakage"] == erased["strongest_leakage"]
    assert "output of `tcrjax erase`" in run(f"check {usual} --edited rows.csv --out erased").err
    pd.read_parquet("edited.parquet")[::-1].to_csv("sorted.csv", index=False)
    assert "matched by position" in run(f"check {usual} --edited sorted.csv --overwrite").err


def test_a_column_that_the_edit_added_is_attacked(run):
    table = pd.DataFrame(ROWS.features).add_prefix("f_").assign(split=ROWS.split)
    table.assign(concept=ROWS.concept).to_csv("rows.csv", index=False)
    table.assign(f_0=0, f_1=0, residual=ROWS.concept).to_csv("edited.csv", index=False)
    found = run("check rows.csv --features f_* --concept concept --edited edited.csv --json").json()
    assert found["strongest_leakage"]["concept"] == pytest.approx(1)


def test_rows_without_the_concept_serve_the_task_and_wild_rows_keep_their_numbers(run):
    features, row = ROWS.features.copy(), np.arange(200)
    features[170] = 9999
    gaps = {"concept": np.where(row % 4, ROWS.concept, -100), "features": features}
    np.savez("rows.npz", **ROWS._asdict() | gaps | {"task": np.where(row < 3, -100, ROWS.task)})
    found = run(f"{CHECK} --edited rows.npz --missing skip --score-val --json").json()
    assert found["rows"] == {"train": 97, "val": 50, "test": 50}
    assert found["scorecard"]["findings"]["concept"]["rows"] == 75
    assert (
        found["scorecard"]["wild_rows"] == [170] and found["verdicts"]["concept"] == "not removed"
    )


@pytest.mark.slow
def test_a_drawn_split_keeps_copies_together(run):
    drawn = np.random.default_rng(0).integers(0, 200, 800)
    np.savez("rows.npz", features=ROWS.features[drawn], concept=ROWS.concept[drawn])
    found = run("erase rows.npz --concept concept --method leace --out out --json").json()
    text = " ".join(found["notes"] + found["warnings"])
    assert "are copies of another row" in text
    assert "same features as a train row" not in text and "eraser saw" not in text


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"features": ROWS.features[1:]}, "has 199 rows, but rows.npz has 200"),
        ({"features": ROWS.features[::-1]}, "in another order, and unedited"),
        ({"features": ROWS.features * np.nan}, "edited.npz.*row 0"),
        ({"a": ROWS.features, "b": ROWS.features}, "--edited-features a or --edited-features b"),
    ],
)
def test_a_wrong_edit_is_one_message(run, arrays, message):
    np.savez("edited.npz", **arrays)
    result = run(f"{CHECK} --edited edited.npz")
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert re.search(message, result.err)
