import shutil
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest

import tcrjax as tcr
from tcrjax import report, workflows
from tcrjax.core import quiet
from tcrjax.distill import Images
from tcrjax.distill._networks import ARCHITECTURES
from tests.distill.tiny import DATA, SETTINGS, TINY

OPTIONS = " ".join(f"--set {name}={value}" for name, value in SETTINGS.items())


def distill(out, methods, progress=quiet, data=DATA, **changes):
    return workflows.distill(data, "small", SETTINGS | changes, methods, [0], None, out, progress)


@pytest.fixture(scope="module", autouse=True)
def tiny_network():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(ARCHITECTURES, "tiny", TINY)
        yield


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("distilled")
    return out, distill(out, [])


@pytest.fixture
def run(run):
    np.savez("images.npz", **DATA._asdict())
    return run


@pytest.fixture
def without_figures(monkeypatch):
    monkeypatch.setattr(report, "distill_page", lambda *_: "")
    monkeypatch.setattr(report, "top_crops_png", lambda _: b"")


@pytest.mark.slow
def test_all_six_methods_learn_and_are_reported(finished):
    out, summary = finished
    rows = {row["method"]: row for row in summary["table"]}
    assert list(rows) == ["student", "kd", "fitnet", "spkd", "topkd", "tcr"]
    assert summary["teacher"]["top1"] > 0.9 and rows["tcr"]["top1"] > 0.9  # chance is a third
    # From one start and the same batches, each term leads somewhere else.
    assert len({row["recoverability"]["3"] for row in rows.values()}) == 6
    page = (out / "report.html").read_text("utf-8")
    assert "TCR, 3 concepts" in page and "not the paper&#39;s scale" in page
    assert (out / "concepts.png").read_bytes().startswith(b"\x89PNG")
    assert not list(out.glob("runs/*.checkpoints"))


@pytest.mark.slow
def test_the_call_on_arrays_gives_the_commands_figures(finished):
    found = tcr.distill.run(*DATA[1:], settings=SETTINGS)
    assert found["table"] == finished[1]["table"]


@pytest.mark.slow
def test_the_command_reuses_finished_runs_and_loads_a_teacher(finished, run, without_figures):
    out, summary = finished
    shutil.copytree(out, "again")
    printed = run(
        f"distill images.npz {OPTIONS} --methods kd,TCR --seeds 2 --out again --overwrite"
    )
    assert printed.status == 0 and "Reused 2 finished runs" in printed.out
    assert printed.out.count("±") == 5  # two figures of two methods, and the heading

    line = f"distill images.npz {OPTIONS} --methods kd --json --teacher"
    loaded = run(line, summary["teacher"]["file"]).json()
    assert loaded["runs"] == [summary["runs"][1]]
    assert not list(Path("tcrjax-distill/runs").glob("teacher*"))


@pytest.mark.slow
def test_an_interrupted_run_resumes_to_the_same_weights(finished, tmp_path, without_figures):
    def interrupt(doing, done, total):
        if doing.startswith("students of seed 0: epoch 3") and done % 6 == 2:
            raise KeyboardInterrupt

    out, summary = finished
    shutil.copytree(out, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("tcr-*"))
    with pytest.raises(KeyboardInterrupt):
        distill(tmp_path, ["tcr"], interrupt, checkpoint_seconds=0)
    shutil.copytree(tmp_path, tmp_path.with_suffix(".damaged"))

    steps = []
    (resumed,) = distill(tmp_path, ["tcr"], lambda doing, *_: steps.append(doing))["runs"]
    assert next(doing for doing in steps if "epoch" in doing).endswith("epoch 3 of 4")
    assert resumed == summary["runs"][-1]
    assert (tmp_path / resumed["file"]).read_bytes() == (out / resumed["file"]).read_bytes()

    for path in tmp_path.with_suffix(".damaged").glob("runs/*.checkpoints/**/*"):
        if path.is_file():
            path.write_bytes(b"")
    with pytest.raises(ValueError, match="Delete it to start that run again"):
        distill(tmp_path.with_suffix(".damaged"), ["tcr"])


@pytest.mark.slow
def test_beta_is_chosen_without_the_test_rows(finished, tmp_path, without_figures):
    shutil.copytree(finished[0], tmp_path, dirs_exist_ok=True)
    summary = distill(tmp_path, ["tcr"], tcr_beta=(1e30, 4))
    assert [row["chosen"] for row in summary["validation"]] == [False, False, True]
    assert summary["validation"][1]["top1"] is None and summary["table"][0]["beta"] == 4

    wrong = DATA._replace(test_labels=(DATA.test_labels + 1) % 3)
    other = distill(tmp_path, ["tcr"], data=wrong, tcr_beta=(1e30, 4))
    assert other["validation"] == summary["validation"] and other["table"][0]["top1"] < 0.1


def test_students_are_compared_across_sets_of_concepts():
    def row(method, concepts, *recovered):
        return {
            "method": method,
            "concepts": concepts,
            "recoverability": dict(zip("25", recovered, strict=True)),
        }

    table = [row("kd", None, 0.5, 0.4), row("spkd", None, 0.4, 0.45), row("tcr", 5, 0.48, 0.6)]
    gains = report.gains_table({"settings": {"concepts": [2, 5]}, "table": table})
    assert gains.rows == [["5", "-2.0", "+15.0"]]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU is warned of")
def test_days_of_work_are_warned_of_before_any_is_done(tmp_path):
    images = np.broadcast_to(np.uint8(0), (50_000, 32, 32, 3))
    data = Images("", images, np.arange(50_000) % 100, images, np.arange(50_000) % 100)
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match=r"\d+ days"):
        workflows.distill(data, "paper", {}, ["kd"], [0], None, tmp_path)
    assert not list(tmp_path.glob("runs/*"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--preset huge", "no preset 'huge'"),
        ("--methods crd", "no method 'crd'"),
        ("--set epoch=3", "no such setting"),
        ("--set epochs=0", "whole number from 1"),
        ("--set tcr_beta=1,-1", "a number from 0"),
        ("--set student=vgg", "one of resnet8x4"),
        ("--set batch=128", "only 100 train images"),
        ("--set bank=4096", "would never start"),
        ("--set grid=6", "Lower grid"),
        ("--teacher absent.safetensors", "No such file"),
    ],
)
def test_mistakes_end_in_one_message(run, options, message):
    result = run(f"distill images.npz {OPTIONS} {options}")
    assert result.status == 2 and message in result.err and result.err.count("\n") == 1
