"""What leaves the user's hands: the edit alone, and no leak or secret that was not asked for."""

import dataclasses
import os
import stat
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tcrjax as tcr
from tcrjax.editing import Chain
from tests.rows import correlated

ROWS = correlated()
NAMES = ["f_0", "f_1", "f_2", "f_3"]
TABLE = pd.DataFrame(ROWS.features, columns=NAMES).assign(
    id=range(200), Sex=ROWS.concept, proxy=ROWS.concept, text="raw", job=ROWS.task, split=ROWS.split
)
PUBLIC_NOISE = Path(__file__).parent.parent / "data/format-2/blur.safetensors"


def judged(verdict, budgeted, eraser=None):
    eraser = eraser or tcr.erasers.leace(TABLE[NAMES], ROWS.concept)
    record = ("sex",), (verdict,), (0.2,), None, 0.1, 50, 150, verdict == "removed", budgeted
    return dataclasses.replace(eraser, judgement=tcr.erasers.Judgement(*record, 0.5))


def noisy():
    return tcr.erasers.blur(ROWS.features, ROWS.concept)


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


@pytest.fixture
def run(run):
    TABLE.to_csv("rows.csv", index=False)
    tcr.save("e/eraser.safetensors", judged("removed", True))
    usual = os.umask(0o022)
    yield run
    os.umask(usual)


@pytest.mark.parametrize(("out", "read"), [("x.csv", pd.read_csv), ("x.parquet", pd.read_parquet)])
@pytest.mark.parametrize(
    ("flags", "others"),
    [
        ("", ["split"]),
        ("--on id --keep job", ["id", "job", "split"]),
        ("--keep *", ["id", "proxy", "text", "job", "split"]),
        ("--keep sex,t* --keep id", ["id", "Sex", "text", "split"]),
    ],
)
def test_apply_writes_the_edit_and_what_was_named(run, out, read, flags, others):
    said = run(f"apply e rows.csv --out {out} {flags}").out
    assert list(read(out)) == [*NAMES, *others]
    assert ("gives the concept away: it holds Sex" in said) == ("Sex" in others)


def test_apply_leaves_out_the_columns_of_a_label_file(run):
    TABLE[["id", *NAMES]].to_parquet("x.parquet")
    TABLE[["id", "Sex", "job"]][::-1].to_csv("labels.csv", index=False)
    run("apply e x.parquet --labels labels.csv --on id --keep job --out y.csv")
    pd.testing.assert_frame_equal(pd.read_csv("y.csv").drop(columns=NAMES), TABLE[["id", "job"]])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--keep f_0 --out x.csv", "'f_0' is a feature"),
        ("--keep jobs --out x.csv", "Did you mean 'job'"),
        ("--keep job --out x.npy", "holds the edit alone"),
    ],
)
def test_what_cannot_be_kept_is_refused(run, flags, message):
    result = run(f"apply e rows.csv {flags}")
    assert result.status == 2 and message in result.err and not list(Path().glob("x.*"))


def test_a_miss_is_refused_until_it_is_accepted(run):
    np.save("old.npy", np.float32(tcr.data.read_notes(PUBLIC_NOISE)["rows"]))
    tcr.save("missed.safetensors", judged("reduced", True))
    tcr.save("chain.safetensors", Chain((judged("reduced", True),)))
    for saved, file, cause in [
        ("missed.safetensors", "rows.npz", "missed its budget"),
        ("chain.safetensors", "rows.npz", "missed its budget"),
        (PUBLIC_NOISE, "old.npy", "public seed"),
    ]:
        for line in (f"apply {saved} {file}", f"export {saved} --to onnx --with-secret"):
            result = run(f"{line} --out x.npy")
            assert result.status == 2 and not Path("x.npy").exists()
            assert cause in result.err and "--accept-leakage" in result.err
        with pytest.raises(ValueError, match="accept_leakage=True"):
            tcr.models.export(tcr.load(saved), "x.onnx", "onnx", with_secret=True)
        result = run(f"apply {saved} {file} --out x.npy --accept-leakage")
        assert result.status == 0 and result.out.count(cause) == 1
        Path("x.npy").unlink()


def test_a_named_methods_verdict_is_repeated_unless_it_is_removed(run):
    tcr.save("named.safetensors", judged("not removed", False))
    result = run("apply named.safetensors rows.csv --out x.npy")
    assert result.status == 0 and 'the verdict on sex was "not removed"' in result.out
    assert "verdict" not in run("apply e rows.csv --out y.npy").out


def test_only_its_owner_can_read_a_secret_from_the_moment_that_it_is_written(run, monkeypatch):
    seen, eraser = [], noisy()
    monkeypatch.setattr(os, "fsync", lambda file: seen.append(stat.S_IMODE(os.fstat(file).st_mode)))
    for value in (judged("removed", True), eraser, {"a": eraser}, Chain(eraser.stages)):
        tcr.save("saved.safetensors", value)
        assert mode("saved.safetensors") == seen[-1]
    assert seen == [0o644, 0o600, 0o600, 0o600]


def test_a_secret_is_not_exported_unasked(run):
    tcr.save("noisy.safetensors", noisy())
    for to in ("onnx", "torch", "sentence-transformers --model absent"):
        result = run(f"export noisy.safetensors --to {to} --out x --accept-leakage")
        assert result.status == 2 and "--with-secret" in result.err and not Path("x").exists()
    with pytest.raises(ValueError, match="with_secret=True"):
        tcr.models.export(noisy(), "x", "torch")


@pytest.mark.pytorch
def test_an_exported_secret_is_its_owners_alone(run):
    tcr.save("noisy.safetensors", judged("reduced", True, noisy()))
    result = run("export noisy.safetensors --to torch --out x.pt2 --with-secret --accept-leakage")
    assert result.status == 0 and "missed its budget" in result.out
    assert run("export e --to torch --out y.pt2").status == 0
    assert (mode("x.pt2"), mode("y.pt2")) == (0o600, 0o644)
