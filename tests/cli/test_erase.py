import base64
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.neural_network import MLPClassifier

import tcrjax as tcr
from tcrjax.search import _search
from tests.oracles import r_squared
from tests.rows import C, X, correlated, court_records, spread_apart

ROWS = correlated()
ERASE = "erase rows.npz --concept concept --out out"
PAPER = f"{ERASE} --method tcr-dis+leace --task task"


@pytest.mark.slow
def test_erase_selects_reports_and_applies_in_a_new_process(run):
    result = run(f"{PAPER} --split split --set steps=20")
    assert result.status == 0 and not result.err
    assert len(result.out.splitlines()) == 5 and "its worst group goes from" in result.out
    metrics = json.loads(Path("out/metrics.json").read_bytes())
    assert metrics["method"] == "tcr-dis+leace" and metrics["feasible"]
    assert metrics["after"]["train"]["leakage"] == 0 < 0.7 < metrics["before"]["train"]["leakage"]
    merits = [tried["val_accuracy"] + tried["val_wga"] for tried in metrics["candidates"]]
    assert (
        len(merits) > 1
        and metrics["candidates"][np.argmax(merits)]["settings"] == metrics["settings"]
    )

    # Validation rows chose the settings, so they are not held out.
    assert metrics["scorecard"]["findings"]["concept"]["rows"] == 50
    assert f" {metrics['verdicts']['concept'].upper()}: " in result.out.splitlines()[1]

    page = Path("out/report.html").read_text("utf-8")
    assert "does not make a model fair" in page and "http" not in page
    assert "Under 30 test rows" in page and "The paper&#39;s WGA" in page
    assert len(re.findall("<img", page)) == 6

    command = "-m tcrjax apply out/eraser.safetensors rows.npz --out edited.npy"
    subprocess.run([sys.executable, *command.split()], check=True, capture_output=True)
    edited = np.load("edited.npy")
    assert_allclose(edited, tcr.load("out/eraser.safetensors")(ROWS.features), atol=1e-6)
    again = tcr.evaluation.evaluate(edited, ROWS.concept, task=ROWS.task, split=ROWS.split)
    assert again.wga == metrics["after"]["wga"]


def test_a_costly_network_is_kept_at_the_first_setting_that_meets_the_limit(run, monkeypatch):
    monkeypatch.setattr(_search, "COSTLY", 100)
    summary = run(f"{PAPER} --split split --set steps=20 --json").json()
    assert summary["feasible"] and not summary["candidates"]
    assert summary["settings"]["noise"] == 0.28
    assert any("first setting" in note for note in summary["notes"])


def test_given_erases_within_task_classes_and_every_report_has_the_scorecard(run):
    summary = run(f"{ERASE} --method leace --task task --given task --json").json()
    assert (summary["method"], summary["feasible"]) == ("leace-given", None)
    train = ROWS.split == "train"
    expected = tcr.erasers.leace(ROWS.features[train], ROWS.concept[train], given=ROWS.task[train])
    assert_allclose(tcr.load("out").matrix, expected.matrix, atol=1e-6)
    before, after = summary["before"], summary["after"]
    assert after["fresh_linear"] < before["fresh_linear"] and after["retained"] < before["retained"]
    page = Path("out/report.html").read_text("utf-8")
    assert "strongest attacker" in page and "beyond &#39;task&#39;" in page
    # What the task implies of the concept is meant to stay, so it is no failure.
    assert after["mlp_leakage"] > 0.1 and "Not removed: a small neural network" not in page


@pytest.mark.slow
def test_a_rare_concept_does_not_end_the_search_for_settings(run):
    random = np.random.default_rng(0)
    concept = random.random(6000) < 0.05
    # Among correlated columns, one orthogonal projection leaves most of it.
    mixing = random.normal(size=(8, 8))
    features = (random.normal(size=(6000, 8)) + np.outer(concept, np.eye(8)[0])) @ mixing
    np.savez("rows.npz", features=features, concept=concept)
    summary = run(f"{ERASE} --method inlp --set C=1 --json").json()
    first = summary["candidates"][0]
    assert summary["before"]["leakage"] < 0.05 and first["train_leakage"] > 0.1
    assert not first["chosen"] and summary["verdicts"]["concept"] != "removed"


def test_test_rows_never_reach_the_eraser(run):
    split = ["train"] * 6 + ["test"] * 2
    np.savez("rows.npz", features=[*X, (9, 9), (0, 7)], concept=[*C, 0, 1], split=split)
    np.savez("new.npz", features=[(4, 4)])
    assert run(f"{ERASE} --method leace").out.startswith("Fitted leace")
    assert run("apply out new.npz --out new.npy --json").json()["shape"] == [1, 2]
    assert_allclose(np.load("new.npy"), [(14 / 17, 32 / 17)], atol=1e-5)


@pytest.mark.slow
def test_pca_is_part_of_the_eraser_and_names_stay_text(run):
    name, classes = "<i>[/b]$\\x$", np.array(["<script>", "$\\frac$ 猫"])
    np.savez(
        "rows.npz", **ROWS._asdict() | {name: classes[ROWS.concept], "features": ROWS.features + 50}
    )
    result = run("erase rows.npz --task task --method leace --pca 4 --out out --concept", name)
    assert result.status == 0 and name in result.out and not result.err
    page = Path("out/report.html").read_text("utf-8")
    plots = b"".join(map(base64.b64decode, re.findall('base64,([^"]*)', page))).decode()
    for text in (page, plots):
        assert "&lt;script&gt;" in text and "$\\frac$ 猫" in text and "<script" not in text
    edited = tcr.load("out/eraser.safetensors")(ROWS.features[:100] + 50)
    assert (
        r_squared(edited.round(3), ROWS.concept[:100]) < 0.05
        and np.abs(edited.mean(0)).max() < 1e-3
    )


def test_describe_prints_lists_in_one_order(run):
    found = run("describe rows.npz --concepts task,Concept --score mse --json --out out").json()
    assert found["concepts"] == ["concept", "task"]
    assert_allclose(found["scores"], [r_squared(ROWS.features, c) for c in ROWS[1:3]], 1e-5)
    assert [point[1] for point in found["diagram"]] == found["scores"]
    assert json.loads(Path("out/description.json").read_bytes()) == found
    assert "output of `tcrjax describe`" in run(ERASE).err
    assert "Merge tree" in Path("out/report.html").read_text("utf-8")
    assert (
        f"{found['scores'][0]:.4f}"
        in run("describe rows.npz --concepts task,concept --score mse").out
    )


def test_describe_scores_held_out_sources(run):
    np.savez("rows.npz", **ROWS._asdict(), text=np.arange(200) // 4)
    found = run("describe rows.npz --concepts concept --source text --json").json()
    assert_allclose(found["scores"], tcr.describe(*ROWS[:2], source=np.arange(200) // 4).scores)
    assert found["unit"] == "held-out R²"


@pytest.mark.parametrize(("count", "unit"), [(1000, "adjusted R²"), (200, "held-out R²")])
def test_describe_leads_with_a_score_that_noise_does_not_inflate(run, count, unit):
    random = np.random.default_rng(0)
    noise, (absent, present) = random.normal(size=(count, 200)), random.integers(0, 2, (2, count))
    features = noise + np.outer(present, random.normal(size=200))
    np.savez("x.npz", features=features, absent=absent, present=present)
    line = "describe x.npz --concepts absent,present"
    found, plain = (run(f"{line} {flag} --json").json() for flag in ("", "--score mse"))
    assert found["unit"] == unit and found["scores"][0] < 0.04 < 0.8 < found["scores"][1]
    assert plain["scores"][0] > 0.15 and plain["r_squared"] == found["scores"]
    for flag in ("", "--score mse"):
        row = next(
            own
            for own in run(f"{line} {flag}").out.splitlines()[::-1]
            if re.match(r"\W*absent ", own)
        )
        assert re.search(r"\d\.\d{4}", row)[0] == f"{found['scores'][0]:.4f}"


def test_describe_scores_beyond_a_given_column(run):
    found = run("describe rows.npz --concepts concept --given task --score mse --json").json()
    assert_allclose(found["scores"], tcr.describe(*ROWS[:2], given=ROWS.task).scores, 1e-6)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("erase absent.npz --concept concept --out out", "absent.npz: No such file"),
        ("erase rows.npz --concept colour --out out", "no column 'colour'.*concept, task"),
        ("erase rows.npz --concept concept --out rows.npz", "is a file"),
        (f"{ERASE} --task concept", "both the task and a concept"),
        (f"{ERASE} --method magic", "no method 'magic'"),
        (f"{ERASE} --method tcr-dis+leace", "Add --task"),
        (f"{ERASE} --set rate=1", "no chosen method"),
        (f"{PAPER} --set steps=many", "`steps`"),
        (f"{ERASE} --pca 9", "from 1 to 4"),
        (f"{ERASE} --max-leakage 10", "--max-leakage.*for 10%"),
        (f"{PAPER} --set noise=high", "`noise` must be a number, but is 'high'"),
        ("apply rows.npz rows.npz --out x.npy", "the eraser comes first"),
        (f"{ERASE} --given task --method inlp", "cannot use --given"),
        (f"{ERASE} --method cells", "Add --task"),
        (f"{ERASE} --given concept", "both given and a concept"),
        ("describe rows.npz --concepts task:continuous --score bce", "Use --score mse"),
        ("embed rows.npz --out x.parquet", "no column 'text'. For --text"),
        ("embed rows.npz --text task --out x.npy", "Name a column of text"),
        ("embed rows.npz --images split --out x.npy", "'train' in row 0.*no file"),
        ("embed . --out x.npy", "holds no images"),
    ],
)
def test_a_mistake_is_one_message_and_status_2(run, line, message):
    result = run(line)
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert re.search(message, result.err)


@pytest.mark.slow
def test_the_demo_ends_in_removed_and_its_last_line_runs(run):
    result = run("demo")
    summary = json.loads(Path("tcrjax-demo/metrics.json").read_bytes())
    found = summary["scorecard"]["findings"]["stripes"]
    assert (result.status, summary["verdicts"], summary["met"]) == (0, {"stripes": "removed"}, True)
    assert found["before"]["value"] > 0.9 and found["after"]["high"] < 0.1
    assert summary["scorecard"]["retained"] > 0.5 and summary["after"]["wga"] > 0.8
    assert result.out.startswith("The budget of 10% leakage is MET")
    page = Path("tcrjax-demo/report.html").read_text("utf-8")
    assert "The candidates" in page and "planted" in page
    assert run(re.search("`tcrjax (.*)`", result.out)[1]).status == 0
    assert np.load("edited.npy").shape == (12 * 1797, 64)


def test_with_no_options_too_few_rows_are_a_miss_that_apply_refuses(run):
    result = run(f"{ERASE} --task task")
    assert result.status == 1 and result.out.startswith("The budget of 10% leakage is NOT MET")
    assert run("apply out rows.npz --out edited.npy").status == 2
    assert run(re.search("`tcrjax (.* --accept-leakage)`", result.out)[1]).status == 0


@pytest.mark.slow
def test_with_no_options_a_network_reads_nothing_of_what_apply_writes(run):
    features, concept, task, _ = spread_apart(24_000)
    np.savez("rows.npz", features=features[:12_000], concept=concept[:12_000], task=task[:12_000])
    np.savez("new.npz", features=features[12_000:], concept=concept[12_000:])
    assert run(f"{ERASE} --task task").status == run("apply out new.npz --out new.npy").status == 0

    def read(rows):
        network = MLPClassifier(32, early_stopping=True, learning_rate_init=0.01, random_state=0)
        return network.fit(rows[::2], concept[12_000::2]).score(rows[1::2], concept[12_001::2])

    assert read(np.load("new.npy")) < 0.55 < 0.7 < read(features[12_000:, 1:])


@pytest.mark.slow
def test_court_records_reach_an_edited_table_in_two_commands(run):
    court_records(2000).to_csv("records.csv", index=False)  # too few to confirm the budget
    result = run("erase records.csv --concept race --task two_year_recid --out out")
    done, _, _, cost, then = result.out.splitlines()
    assert result.status == 1 and "NOT MET" in done and " columns" in done
    assert "always answering" in cost and " 0%" not in cost
    assert run(re.search("`tcrjax (.*)`", then)[1]).status == 0
    assert "race" not in Path("edited.csv").read_text("utf-8").splitlines()[0]


@pytest.mark.slow
def test_an_oracle_eraser_is_applied_with_the_files_labels(run):
    features, concept, _, split = correlated()
    names = np.array(["no", "yes"])[concept]
    np.savez("fit.npz", features=features, seen=names, split=split)
    np.savez("new.npz", features=features[concept == 1], seen=names[concept == 1])
    np.savez("bare.npz", features=features)
    summary = run("erase fit.npz --concept seen --method qleace --out q --json").json()
    assert "is given each row's true concept" in summary["verdict"][0]
    run("apply q new.npz --out new.npy")
    expected = tcr.load("q")(features, names)[concept == 1]
    np.testing.assert_allclose(np.load("new.npy"), expected, atol=1e-5)
    assert "needs each row's 'seen'" in run("apply q bare.npz --out bare.npy").err
