"""`erase` and `check` on files that are not held, with limits so small that 2,000 rows are many."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import tcrjax as tcr
from tcrjax.data import Table, _table, read_notes
from tcrjax.data._array_files import Npz
from tcrjax.datasets import _scan
from tcrjax.judging import _sample
from tests.rows import correlated

FEATURES, CONCEPT, TASK, _ = correlated(count=2000)
LABELS = "--labels labels.csv --concept concept"
SAVERS = {
    "x.npy": lambda path, rows: np.save(path, rows),
    "x.npz": lambda path, rows: np.savez_compressed(path, features=rows),
    "x.parquet": lambda path, rows: pd.DataFrame({"features": list(rows)}).to_parquet(path),
    "x.csv": lambda path, rows: pd.DataFrame(rows).add_prefix("e").to_csv(path, index=False),
}


@pytest.fixture(autouse=True)
def small_limits(run, monkeypatch):
    monkeypatch.setattr(_scan, "MOST_HELD", 100)
    monkeypatch.setattr(_table, "BATCH_ROWS", 300)
    monkeypatch.setattr(_sample, "sample_sizes", lambda width: (100, 50, 50))
    monkeypatch.setattr(Table, "features", lambda *_: pytest.fail("all rows were read at once"))
    monkeypatch.setattr(Npz, "cells", lambda *_: pytest.fail("a whole array was read"))
    pd.DataFrame({"concept": CONCEPT, "task": TASK}).to_csv("labels.csv", index=False)


@pytest.mark.parametrize("file", SAVERS)
def test_erase_fits_all_train_rows_and_describes_every_row(run, file):
    SAVERS[file](file, FEATURES)
    summary = run(f"erase {file} {LABELS} --task task --method leace --out out --json").json()
    train = pd.read_csv("out/split.csv")["split"].to_numpy() == "train"
    assert len(train) == sum(summary["rows"].values()) == 2000
    assert read_notes(Path("out"))["fitted_on"] == summary["rows"]["train"] == train.sum() > 1190
    expected = tcr.erasers.leace(FEATURES[train], CONCEPT[train])(FEATURES)
    assert_allclose(tcr.load("out/eraser.safetensors")(FEATURES), expected, atol=1e-4)
    assert "a sample of the rows (100 train, 50 val, 50 test)" in " ".join(summary["notes"])

    broken = FEATURES.copy()
    broken[1990, 1] = np.inf
    SAVERS[file](file, broken)
    assert "1990" in (error := run(f"erase {file} {LABELS} --out other").err) or "1992" in error


@pytest.mark.slow
def test_check_judges_the_same_sample_of_both_files(run):
    np.save("x.npy", FEATURES)
    made = run(f"erase x.npy {LABELS} --task task --method leace --out out --json").json()
    assert run("apply out x.npy --out y.npy").status == 0
    line = f"check x.npy {LABELS} --task task --edited y.npy --json --overwrite"
    checked = run(f"{line} --split out/split.csv --score-val").json()
    assert checked["rows"] == made["rows"] and "a sample of the rows" in " ".join(checked["notes"])
    assert checked["scorecard"]["retained"] == pytest.approx(made["scorecard"]["retained"], 1e-3)
    assert "(200 test)" in " ".join(run(f"{line} --unseen").json()["notes"])
    np.save("y.npy", FEATURES[::-1])
    assert "in another order" in run(f"{line} --unseen").err
