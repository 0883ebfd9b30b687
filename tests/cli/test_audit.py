from pathlib import Path

import numpy as np
import pytest

import tcrjax as tcr
from tests.rows import correlated

AUDIT = "audit --concept concept --procedure covariance --out found"
ROWS = correlated()


@pytest.mark.slow
def test_audit_gives_a_verdict_and_a_report_in_which_names_stay_text(run):
    name = "<script>$x$"
    np.savez("odd.npz", features=ROWS.features, split=ROWS.split, **{name: ROWS.concept})
    result = run("audit odd.npz --procedure covariance --out found --concept", name)
    assert (result.status, result.err) == (0, "")
    assert "Erased as far as the rows allow" in result.out
    assert "Independent of coordinates" in result.out
    page = Path("found/report.html").read_text()
    assert "<script>" not in page
    assert page.count("<img") == 3 and result.out.startswith(f"{name} is only REDUCED:")


@pytest.mark.slow
def test_a_saved_eraser_is_audited_on_its_split_or_on_unseen_rows(run):
    assert run("erase rows.npz --concept concept --method leace --out saved").status == 0
    found = run(f"{AUDIT} rows.npz --eraser saved --json").json()
    assert found["rows"] == {"eraser": 100, "attacker": 50, "evaluation": 50}
    assert (found["warnings"], found["equivariance"]["equivariant"]) == ([], True)

    found = run("audit rows.npz --concept task --procedure covariance --eraser saved --json").json()
    assert found["warnings"][0] == "The eraser was fitted to erase concept, and not task."

    np.savez("other.npz", **ROWS._asdict(), video=np.arange(200) % 10)
    found = run(f"{AUDIT} other.npz --overwrite --eraser saved --source video --json").json()
    assert (found["attack"]["shared_rows"], found["attack"]["shared_sources"]) == (0, 10)
    assert "sources" in found["warnings"][0]

    np.savez("new.npz", features=correlated(seed=1).features, concept=correlated(seed=1).concept)
    found = run(f"{AUDIT} new.npz --overwrite --eraser saved --unseen --json").json()
    assert (found["rows"]["eraser"], found["scorecard"]["findings"]["concept"]["rows"]) == (
        100,
        200,
    )


@pytest.mark.slow
def test_an_edit_that_erases_nothing_is_found_out(run):
    idle = tcr.editing.Scale(np.zeros(4, np.float32), np.ones(4, np.float32))
    tcr.save("idle.safetensors", idle)
    found = run(f"{AUDIT} rows.npz --eraser idle.safetensors --json").json()
    assert found["verdict"][0].startswith("Still there")
    assert found["equivariance"] is None and found["verdicts"] == {"concept": "not removed"}


@pytest.mark.slow
def test_sweep_runs_the_papers_construction_or_a_file(run):
    found = run("sweep --shears 0,1 --seeds 2 --out swept --json").json()
    assert found["counts"][0] == [1, 1]
    assert min(found["counts"][1]) >= 2
    assert found["verdict"][0].startswith("The count depends on the coordinates")
    assert "<img" in Path("swept/report.html").read_text()
    own = "sweep rows.npz --concept concept --procedure euclidean --random-maps"
    assert "No condition number changed the count" in run(f"{own} --shears 1,1000 --seeds 2").out


def test_sweep_resumes_from_its_finished_chunks(run):
    line = "sweep --shears 0,1 --seeds 4 --chunk 2 --out swept --json"
    whole = run(line).json()
    first, second = sorted(Path("swept/chunks").iterdir())
    kept = first.stat().st_mtime_ns
    second.write_bytes(second.read_bytes()[:20])
    resumed = run(line).json()
    assert resumed.pop("notes") == [*whole.pop("notes"), "Reused 1 finished chunks."]
    assert resumed == whole and first.stat().st_mtime_ns == kept
    assert "Reused" not in " ".join(run(line.replace("0,1", "0,2"), "--overwrite").json()["notes"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sweep rows.npz", "with --concept"),
        ("sweep --concept concept", "columns of a FILE"),
        ("sweep --shears 0,much", "must be numbers"),
        ("sweep --set speed=3", "a procedure has only"),
        (f"{AUDIT} rows.npz --eraser absent", "absent"),
        (f"{AUDIT} rows.npz --eraser saved --method inlp", "already fitted"),
        (f"{AUDIT} rows.npz --unseen", "Name one with --eraser"),
    ],
)
def test_mistakes_end_in_one_message(run, line, message):
    result = run(line)
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert message in result.err
