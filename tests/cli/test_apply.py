import errno
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import tcrjax as tcr
from tcrjax.data import _table
from tcrjax.workflows import _describe
from tests.oracles import r_squared
from tests.rows import correlated

ROWS = correlated()
NAMES = ["f_0", "f_1", "f_2", "f_3"]


@pytest.fixture
def edited(run, monkeypatch):
    """What `eraser.safetensors` makes of `rows.csv`, which is read in four chunks."""
    monkeypatch.setattr(_table, "BATCH_ROWS", 50)
    eraser = tcr.erasers.leace(ROWS.features, ROWS.concept)
    tcr.save("eraser.safetensors", eraser, notes={"feature_columns": NAMES})
    frame = pd.DataFrame(ROWS.features, columns=NAMES)
    frame.insert(0, "id", [f"{row:03}" for row in range(200)])
    frame.assign(concept=ROWS.concept, **{"=said": "=1+1", "change": -1.5}).to_csv(
        "rows.csv", index=False
    )
    return eraser(ROWS.features)


def test_other_columns_are_kept_in_place_and_text_stays_text(run, edited):
    said = run("apply . rows.csv --keep * --out x.csv").out
    assert "Kept beside them: id, concept, =said, change" in said
    found = pd.read_csv("x.csv", dtype={"id": str})
    assert list(found) == ["id", *NAMES, "concept", "'=said", "change"]
    assert found.iloc[7, [0, 5, 6, 7]].tolist() == ["007", ROWS.concept[7], "'=1+1", -1.5]
    assert_allclose(found[NAMES], edited, atol=1e-6)

    run("apply . rows.csv --keep * --out x.parquet")
    found = pd.read_parquet("x.parquet")
    assert found.iloc[7, [0, 5, 6, 7]].tolist() == ["007", ROWS.concept[7], "=1+1", -1.5]
    assert_allclose(found[NAMES], edited, atol=1e-6)


def test_any_format_can_be_written_from_any_other(run, edited):
    np.savez("rows.npz", **ROWS._asdict(), class_names=["no", "yes"])
    # Erasing again changes nothing.
    for source, out in [("rows.npz", "a.parquet"), ("a.parquet", "b.tsv"), ("b.tsv", "c.npy")]:
        keep = [] if out == "c.npy" else ["--keep", "*"]
        assert run(f"apply . {source} --out {out} --json", *keep).json()["shape"] == [200, 4]
    assert list(pd.read_parquet("a.parquet")) == list(ROWS._fields)
    assert_allclose(np.load("c.npy"), edited, atol=1e-5)


def test_every_failure_is_one_message_and_leaves_the_earlier_output(run, edited, monkeypatch):
    def refused(line, message, status=2):
        before = {path: path.read_bytes() for path in Path().iterdir()}
        result = run(line, "--overwrite")
        assert (result.status, result.err.count("\n")) == (status, 1) and message in result.err
        assert {path: path.read_bytes() for path in Path().iterdir()} == before

    def failing(error):
        def fail(*_):
            raise error

        return fail

    run("apply . rows.csv --out x.npy")
    np.save("narrow.npy", ROWS.features[:, :3])
    np.save("late.npy", np.where(np.arange(200)[:, None] == 170, np.nan, ROWS.features))
    refused("apply . narrow.npy --out x.npy", "width 3, but . was fitted on 4")
    refused("apply . late.npy --out x.npy", "NaN or infinity in row 170")
    refused("apply . x.npy --out x.npy", "would replace the input")
    refused("apply . rows.csv --out x.npz", "must end in one of .npy")
    monkeypatch.setattr(os, "fsync", failing(OSError(errno.ENOSPC, "No space left on device")))
    refused("apply . rows.csv --out x.npy", "x.npy: No space left on device. Nothing was replaced")
    monkeypatch.setattr(type(tcr.load(".")), "__call__", failing(KeyboardInterrupt()))
    refused("apply . rows.csv --out x.npy", "Interrupted", 130)


def test_describe_streams_a_large_file(run, edited, monkeypatch):
    monkeypatch.setattr(_describe, "STREAMED_ABOVE", 100)
    monkeypatch.delattr(_table.Table, "features")
    np.save("x.npy", ROWS.features)
    found = run("describe x.npy --labels rows.csv --concepts concept --score mse --json").json()
    assert_allclose(found["scores"], [r_squared(ROWS.features, ROWS.concept)], 1e-5)
