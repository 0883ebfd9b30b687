import csv
import dataclasses
import functools
from pathlib import Path

import numpy as np
import pytest

from tcrjax.erasers import CATALOGUE
from tests.rows import correlated

COMPARE = "compare rows.npz --concept concept --task task --out out"


@pytest.fixture
def replace_fit(monkeypatch):
    """Run `before()` ahead of each fit of a method."""

    def replace(name, before):
        method = CATALOGUE[name]

        @functools.wraps(method.fit)
        def fit(*args, **kwargs):
            before()
            return method.fit(*args, **kwargs)

        monkeypatch.setitem(CATALOGUE, name, dataclasses.replace(method, fit=fit))

    return replace


@pytest.mark.slow
def test_an_interrupted_run_resumes_and_a_failure_loses_nothing(run, replace_fit):
    fits, faults = [], [KeyboardInterrupt(), RuntimeError("=boom")]

    def fail():
        raise faults.pop(0)

    replace_fit("tcr-dis", lambda: fits.append(1))
    replace_fit("splince", fail)
    line = f"{COMPARE} --methods tcr-dis,splince,leace --seeds 2"
    line += " --set steps=20 --set noise=0.3 --set learning_rate=0.01"
    stopped = run(line)
    assert (stopped.status, stopped.err.count("\n"), len(fits)) == (130, 1, 1)
    assert "again to resume" in stopped.err
    results = run(f"{line} --json").json()
    assert len(fits) == 2, "only the second seed was left to fit"

    table = {row["method"]: row for row in results["table"]}
    assert [(row["runs"], row["failed"]) for row in table.values()] == [
        (1, 0),
        (2, 0),
        (0, 1),
        (1, 0),
    ]
    own = [r["accuracy"] for r in results["runs"] if r["method"] == "tcr-dis+leace"]
    assert table["tcr-dis+leace"]["accuracy"] == np.mean(own)
    assert table["leace"]["leakage"] == 0 < table["unedited"]["leakage"]
    with Path("out/results.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [row["method"] for row in rows] == list(table) and rows[2]["error"].startswith(
        "failed: "
    )
    assert "=boom" in Path("out/report.html").read_text("utf-8")

    np.savez("rows.npz", **correlated(seed=1)._asdict())
    assert "Reused" not in run(line.replace("splince,", ""), "--overwrite").out and len(fits) == 4


@pytest.mark.slow
def test_a_missed_limit_is_reported(run):
    result = run(f"{COMPARE} --methods inlp --set rounds=1 --set C=1e6 --max-leakage 0")
    assert (
        result.status == 0
        and "0/1" in result.out
        and "no setting met the 0% leakage limit" in result.out
    )


@pytest.mark.slow
def test_an_intersection_is_one_concept_and_empty_groups_are_named(run):
    rows = correlated()
    np.savez("rows.npz", **rows._asdict(), side=(rows.features[:, 2] > 0) & (rows.concept == 1))
    results = run(
        "compare rows.npz --concept concept --concept side --intersect --methods leace --json"
    ).json()
    assert results["concepts"] == ["concept & side"] and results["table"][1]["leakage"] == 0
    assert "No test rows, so left out of its figures: group 0 & 1." in results["warnings"]
