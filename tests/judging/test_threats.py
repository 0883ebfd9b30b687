"""The attacker whom users will meet, and whether a result is of use."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm
from sklearn.dummy import DummyClassifier

import tcrjax as tcr
from tcrjax.judging import _held_out
from tests.judging.test_scorecard import draw, finding, panel, shifted

SPLIT = np.repeat(["train", "val", "test"], [1000, 200, 800])


def test_attackers_learn_from_the_fitting_rows_and_are_scored_on_test_rows_alone():
    features, _, _ = draw(8000)
    concept = features[:, :3].prod(axis=1) > 0
    features = features @ np.linalg.qr(np.random.default_rng(1).normal(size=(8, 8)))[0]
    found = finding(features, features, concept, split=np.repeat([0, 1, 2], [7500, 200, 300]))
    assert (found.rows, found.attacker_rows) == (300, 8000)
    assert panel(features[-300:], concept[-300:]).value < 0.3 < 0.6 < found.after.value

    noise, concept, _ = draw(2000)
    only_in_train = shifted(noise, 5 * concept * (SPLIT != "test"))
    assert panel(only_in_train, concept, split=SPLIT).low == 0


@pytest.mark.parametrize("split", [None, SPLIT])
@pytest.mark.slow
def test_an_attacker_who_meets_a_row_again_reads_it(split):
    distinct, labels, _ = draw(1000, 32)
    drawn = np.random.default_rng(1).permutation(np.r_[np.arange(1000), np.arange(1000)])
    rows, concept = distinct[drawn], labels[drawn]
    card = tcr.scorecard(shifted(rows, 4 * concept), rows, concept, split=split)
    found = card.findings["concept"]
    assert found.verdict != "removed" and found.after.attacker == "lookup" and found.after.low > 0.5
    assert "--copies" in str(card)
    assert panel(rows, concept, split=split, copies=True).low == 0
    assert panel(rows, concept, split=split, source=drawn).low == 0


def test_an_attacker_pools_the_rows_of_one_source():
    noise, _, _ = draw(6000)
    source = np.arange(6000) // 16
    concept = (np.random.default_rng(1).random(375) < 0.5)[source]
    found = panel(shifted(noise, 0.3 * concept), concept, source=source)
    alone, together = (2 * norm.cdf(0.15 * rows**0.5) - 1 for rows in (1, 16))
    assert found.attacker == "pooled" and found.low < together < found.high
    assert abs(found.attackers["linear"] - alone) < 0.05


@pytest.mark.slow
def test_the_verdict_and_the_bound_say_what_the_task_reveals():
    noise, _, task = draw(2000, tasks=2)
    concept = task ^ (np.random.default_rng(1).random(2000) > 0.85)
    features = shifted(shifted(noise, 6 * task), 3 * concept, 1).astype("f4")
    found = tcr.fit("cells", features, concept, task=task, split=SPLIT)
    reveals = found.scorecard.findings["concept"].task_reveals
    assert abs(reveals - 0.7) < 0.05 and f"the task itself reveals {reveals:.0%}" in str(found)
    assert f"{found.bounds['concept']:.1%} of concept beyond the task" in str(found)
    age = task + noise[:, 2] / 2
    assert abs(finding(features, features, age, task=task).task_reveals - 0.5) < 0.05
    assert finding(features, features, concept).task_reveals is None


def test_too_few_rows_say_how_many_would_do_and_the_limit_that_they_confirm():
    noise, concept, _ = draw(400)
    rows = shifted(noise, 4 * concept), noise, concept
    card = tcr.scorecard(*rows)
    found = card.findings["concept"]
    assert f"confirm a limit of {found.confirmed:.0%}" in str(card)
    assert f"about {found.more_rows:,} more held-out rows" in str(card)
    verdicts = [finding(*rows, limit=found.confirmed - less).verdict for less in (0, 0.01)]
    assert verdicts == ["removed", "reduced"]


@pytest.mark.parametrize("share", [0.5, 0.05])
@pytest.mark.slow
def test_an_edit_that_takes_the_task_to_its_baseline_is_no_success(share):
    noise, concept, _ = draw(2000)
    task = np.random.default_rng(1).random(2000) < share
    kept = shifted(noise, (2 if share == 0.5 else 1.2) * task, 1)
    original, how = shifted(kept, 4 * concept), {"task": task, "split": SPLIT, "limit": 0.2}
    good, bad = (tcr.scorecard(original, own, concept, **how) for own in (kept, noise))
    assert good.verdicts == bad.verdicts == {"concept": "removed"}
    assert (good.met, good.lost, bad.met, bad.lost) == (True, None, False, "task")
    assert "NO USE" in str(bad) and "NO USE" not in str(good) and "Majority baseline" in str(good)
    dummy = DummyClassifier().fit(noise[:1000], task[:1000])
    assert bad.majority == pytest.approx(dummy.score(noise[1200:], task[1200:]))


def test_with_no_task_an_edit_must_retain_something():
    noise, concept, _ = draw(2000)
    card = tcr.scorecard(shifted(noise, 4 * concept), draw(2000, seed=1)[0], concept)
    assert (card.verdicts["concept"], card.lost, card.met) == ("removed", "variance", False)


@pytest.mark.slow
def test_groups_of_a_few_rows_decide_no_worst_group_and_no_gap():
    noise, concept, task = draw(2000, tasks=2)
    features = shifted(noise, 4 * task, 1)
    concept[-4:], features[-4:, 1] = 2, 4 - 4 * task[-4:]
    card = tcr.scorecard(features, features, concept, task=task, split=SPLIT)
    assert card.balanced_wga > 0.9 and card.after["plain"].fairness["concept"].tpr_gap.value < 0.1
    assert tcr.evaluation.evaluate(features, concept, task=task, split=SPLIT).wga == 0


def test_the_long_tail_of_a_count_holds_no_outlier_but_a_sentinel_is_one():
    noise, concept, task = draw(2000, tasks=2)
    priors = np.random.default_rng(1).geometric(0.25 + 0.6 * (noise[:, 0] > -1)) - 1
    table = pd.DataFrame({"priors": priors, "age": noise[:, 1], "sex": np.where(task, "f", "m")})
    assert priors.max() > 15 and not tcr.scorecard(table, table, concept).wild_rows.size
    table.loc[7, "priors"] = 9999
    assert tcr.scorecard(table, table, concept).wild_rows.tolist() == [7]


@pytest.mark.slow
def test_a_concept_with_more_classes_than_are_attacked_is_never_removed(monkeypatch):
    noise, _, concept = draw(2000, tasks=4)
    rows = shifted(noise, 4 * concept), noise, concept
    assert finding(*rows).verdict == "removed"
    monkeypatch.setattr(_held_out, "MOST_ATTACKED_CLASSES", 3)
    assert finding(*rows)[:2] == ("reduced", "classes")
