"""No command replaces an input, or anything else unless it is told to."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import typer

import tcrjax as tcr
from tcrjax import workflows
from tcrjax.cli import app
from tcrjax.workflows._claim import OUTPUTS
from tests.rows import correlated

ROWS = correlated()
# None is reached but its claim, so the inputs need not be sound.
LINES = {
    "apply": "e rows.npz",
    "audit": "rows.npz --concept concept",
    "check": "rows.npz --concept concept --edited rows.npz",
    "compare": "rows.npz --concept concept",
    "demo": "",
    "describe": "rows.npz --concepts concept",
    "discover": "rows.npz --count 2",
    "distill": "rows.npz",
    "embed": "rows.npz",
    "erase": "rows.npz --concept concept",
    "export": "e --to onnx",
    "scrub": "rows.npz --model m --concept concept",
    "steer": "rows.npz --model m --concept concept --toward 1",
    "sweep": "",
    "trace": "rows.npz --model m --concepts concept",
}


def touch(*names):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"the user's own {path}")


def files():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.fixture
def refused(run):
    def refused(line, message):
        before, result = files(), run(line)
        assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
        assert message in result.err
        assert files() == before

    return refused


def test_every_command_that_writes_is_tried_here():
    commands = typer.main.get_command(app).commands
    assert {n for n, c in commands.items() if "out" in [p.name for p in c.params]} == set(LINES)


@pytest.mark.parametrize("command", LINES)
def test_nothing_is_replaced_without_overwrite(refused, command):
    for path in workflows.outputs(Path("q.csv"), command):
        touch(path)
        foreign = path.name == "metrics.json" and command != "check"
        message = "output of `tcrjax check`" if foreign else f"{path} already exists"
        refused(f"{command} {LINES[command]} --out q.csv", message)
        path.unlink()


@pytest.mark.parametrize(
    "line",
    [
        "export e/eraser.safetensors --to onnx --out e/eraser.safetensors",
        "export e --to onnx --out e/../e/eraser.safetensors",
        "export e --to sentence-transformers --model m --out m",
        "export e --to sentence-transformers --model m --out .",
        "export e --to sentence-transformers --model s/model --out s",
        "compare cmp/results.csv --concept c --out cmp",
        "compare rows.npz --labels x.npy --labels cmp/results.csv --concept c --out cmp",
        "compare rows.npz --split cmp/results.csv --concept c --out cmp",
        "compare cmp --concept c --out cmp",
        "distill rows.npz --teacher d/results.json --out d",
        "check rows.npz --edited c/metrics.json --concept c --out c",
        "erase rows.npz --split e/split.csv --concept c --out e",
        "apply e rows.npz --out e/split.csv",
        "apply e x.npy --out soft.npy",
        "apply e soft.npy --out x.npy",
        "apply e x.npy --out hard.npy",
        "apply e x.npy --out here/x.npy",
        "apply e parts --out parts/a/0.parquet",
        "apply e parts --out x.npy",
        "embed x.npy --out x.npy",
        "embed rows.npz --model m --out m/vocabulary.csv",
        "scrub rows.npz --model s/model --concept c --out s",
        "scrub s/model/texts.csv --model m --concept c --out s",
    ],
)
def test_an_input_is_never_replaced(refused, line):
    touch("e/eraser.safetensors", "e/split.csv", "cmp/results.csv", "c/metrics.json", "x.npy")
    touch("m/vocabulary.csv", "s/model/texts.csv", "parts/a/0.parquet", "d/results.json")
    for link, target in [("soft.npy", "x.npy"), ("here", "."), ("parts/b", "../x.npy")]:
        Path(link).symlink_to(target)
    os.link("x.npy", "hard.npy")
    refused(f"{line} --overwrite", "would replace the input")


def test_an_edit_does_not_join_the_folder_of_its_raw_rows(refused):
    touch("parts/a/0.parquet")
    refused("apply e parts --out parts/new/edited.parquet", "would join the input parts")


def test_overwrite_replaces_output_even_beside_the_eraser(run):
    tcr.save("e/eraser.safetensors", tcr.erasers.leace(ROWS.features, ROWS.concept))
    touch("e/x.npy")
    assert run("apply e rows.npz --out e/x.npy --overwrite").status == 0
    assert np.load("e/x.npy").shape == (200, 4)


def test_results_are_extended_but_never_lost_to_another_job(run, refused, monkeypatch):
    def compare(data, methods, seeds, options, out, progress):
        touch(*workflows.outputs(out, "compare"))
        return {"table": [{}, {"runs": 1}]}

    monkeypatch.setattr(workflows, "compare", compare)
    line = "compare rows.npz --concept concept --out c --json --methods"
    for more in ["leace", "leace", "sal,leace", "leace,sal --seeds 2"]:
        assert run(f"{line} {more}").status == 0
    same = f"{line} leace,sal --seeds 2"
    for other in [f"{line} leace --seeds 2", f"{line} leace,sal", f"{same} --max-leakage 0.2"]:
        refused(other, "from other rows or options")
    np.savez("rows.npz", **correlated(seed=1)._asdict())
    refused(same, "from other rows or options")
    assert run(f"{same} --overwrite").status == run(same).status == 0
    pd.DataFrame({"my": ["notes"]}).to_csv("c/results.csv")
    refused(same, "already exists")


def test_the_demo_replaces_only_what_it_wrote(run, refused, monkeypatch):
    def erase(data, method, options, out, *_):
        touch(*(out / name for name in OUTPUTS["erase"]))
        return {"auto": True, "met": options.seed == 0}

    monkeypatch.setattr(workflows, "erase", erase)
    monkeypatch.setattr(workflows, "load_dataset", lambda *_: type("", (), {"with_notes": str}))
    assert [run(f"demo --json --seed {seed}").status for seed in (0, 1, 0)] == [0, 1, 0]
    Path("tcrjax-demo/eraser.safetensors").write_text("another eraser")
    refused("demo", "already exists")
