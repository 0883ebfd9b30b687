"""`fit("auto")`: the eraser that meets a budget and keeps most."""

import numpy as np
import pytest
import scipy
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis

import tcrjax as tcr
from tcrjax.erasers._outlook import Outlook
from tcrjax.sklearn import ConceptEraser
from tests.erasers.methods import CONCEPT, FEATURES, TASK
from tests.rows import correlated, spread_apart

ROWS = spread_apart(4000)


def auto(features=ROWS.features, concept=ROWS.concept, **others):
    return tcr.fit("auto", features, concept, **{"task": ROWS.task, "split": ROWS.split} | others)


@pytest.fixture(scope="module")
def strict():
    shown = []
    return auto(max_leakage=0.15, progress=lambda *step: shown.append(step)), shown


def test_the_budget_holds_against_an_outside_attacker_with_more_rows(strict):
    found, shown = strict
    features, concept, *_ = spread_apart(40_000, seed=1)

    def leakage(rows):
        probe = QuadraticDiscriminantAnalysis(reg_param=1e-3).fit(rows[::2], concept[::2])
        return 2 * probe.score(rows[1::2], concept[1::2]) - 1

    assert (found.met, found.method) == (True, "blur")
    assert leakage(np.asarray(found.eraser(features))) < 0.15 < 0.4 < leakage(features[:, 1:])
    assert found.scorecard.retained > 0.45 and found.scorecard.accuracy > 0.9
    assert str(found).startswith("The budget of 15% leakage is MET")
    assert sum(doing.startswith("trying") for doing, *_ in shown) == len(found.candidates)
    assert "The choice" in [text.get_text() for text in found.plot().legends[0].texts]


def test_the_choice_is_the_first_that_meets_the_budget(strict):
    tried = strict[0].candidates
    place = [own["chosen"] for own in tried].index(True)
    assert tried[place]["expected_leakage"] <= 0.15 < tried[place - 1]["expected_leakage"]
    assert tried[0]["method"] == "leace-given" and tried[0]["val_leakage"] > 0.4


def test_a_loose_budget_stops_at_leace():
    found = auto(max_leakage=0.8)
    assert (found.met, found.method, len(found.candidates)) == (True, "leace-given", 1)
    seen = ROWS.split != "test"
    again = tcr.erasers.leace(
        ROWS.features[seen], ROWS.concept[seen], given=ROWS.task[seen], pooled=True
    )
    assert_allclose(found.eraser(ROWS.features), again(ROWS.features), atol=1e-4)


@pytest.mark.slow
def test_test_rows_choose_nothing_and_can_overturn_the_budget(strict):
    features = ROWS.features.copy()
    features[:, 2] += 3 * ROWS.concept * (ROWS.split == "test")
    found = auto(features, max_leakage=0.15)
    assert_array_equal(found.eraser(features), strict[0].eraser(features))
    assert (found.feasible, found.met) == (True, False)
    assert "NOT MET. Validation rows met it, but the test rows leak more" in str(found)
    assert "try the method auto" not in str(found)


@pytest.mark.slow
def test_a_budget_that_would_cost_the_task_is_not_met():
    features = ROWS.features.copy()
    features[:, 1] = 3 * ROWS.task + (features[:, 1] - 3 * ROWS.task) * (0.2 + 2 * ROWS.concept)
    found = auto(features, max_leakage=0.1)
    assert (found.feasible, found.met) == (False, False)
    assert str(found).startswith("The budget of 10% leakage is NOT MET")
    assert found.scorecard.accuracy > 0.83


@pytest.mark.slow
def test_several_concepts_and_no_task():
    amount = ROWS.features[:, 2] + np.random.default_rng(1).normal(size=4000).astype(np.float32)
    found = auto(concept={"wide": ROWS.concept, "amount": amount}, task=None, max_leakage=0.15)
    assert found.met and not found.eraser.conditional
    assert max(found.scorecard.leakage.values()) < 0.15 < 0.35 < found.scorecard.retained


@pytest.mark.slow
def test_noise_is_not_credited_with_hiding_rows_that_repeat():
    random = np.random.default_rng(0)
    table = random.integers(0, 2, (4000, 8))
    table[:, 0] = ROWS.task
    # Each pattern has a leaning of its own, which only a memory of the patterns can read.
    concept = random.random(4000) < random.choice([0.1, 0.9], 256)[table @ 2 ** np.arange(8)]
    labels = {"task": ROWS.task, "split": ROWS.split}
    noisy = tcr.fit("blur", table.astype(np.float32), concept, **labels)
    assert noisy.scorecard.findings["concept"].after.attackers["lookup"] > 0.6
    found = auto(table.astype(np.float32), concept, max_leakage=0.2)
    assert (found.met, found.method) == (True, "cells") and found.bounds["concept"] < 0.2


@pytest.mark.slow
def test_too_few_rows_never_meet_a_budget_and_the_step_warns():
    found = tcr.fit("auto", FEATURES, CONCEPT, task=TASK, split=correlated().split)
    assert not found.met
    with pytest.warns(UserWarning, match="budget of 20% leakage is NOT MET"):
        step = ConceptEraser("auto", {"max_leakage": 0.2}).fit(FEATURES, TASK, concept=CONCEPT)
    assert step.transform(FEATURES).shape == FEATURES.shape


def test_it_stands_alone_and_has_no_options():
    with pytest.raises(ValueError, match="stands alone"):
        tcr.fit("tcr-dis+auto", FEATURES, CONCEPT, task=TASK)
    with pytest.raises(ValueError, match="no chosen method has it"):
        auto(options={"strength": 2})


def test_the_growth_of_a_reading_is_that_of_a_simulated_attacker():
    random, width, gap = np.random.default_rng(0), 200, 0.6

    def leakage(rows):
        learnt = gap * np.eye(width)[0] + random.normal(size=(500, width)) * 2 / rows**0.5
        found = gap * learnt[:, 0] / np.linalg.norm(learnt, axis=1)
        return (2 * scipy.stats.norm.cdf(found / 2) - 1).mean()

    growth = Outlook(1000, 5, 1, 0).growth(leakage(1000), width)
    assert growth == pytest.approx(leakage(5000) / leakage(1000), rel=0.03) and growth > 1.4


@pytest.mark.slow
def test_a_continuous_concept_that_shows_as_a_u_is_not_removed_by_leace():
    random = np.random.default_rng(0)
    age, noise = random.uniform(-1, 1, 4000), random.normal(size=(4000, 4))
    features = (noise + np.c_[5 * age, 10 * np.abs(age), 0 * noise[:, :2]]).astype(np.float32)
    linear = tcr.fit("leace", features, age, split=ROWS.split).scorecard.findings["concept"]
    assert linear.after.value < 0.02 and linear.obstacle == "hotspot"
    found = auto(features, age, task=None)
    assert found.method == "blur" and found.met
    assert abs(np.corrcoef(np.abs(age), np.asarray(found.eraser(features))[:, 1])[0, 1]) < 0.4
