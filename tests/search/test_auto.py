"""`fit("auto")`: the eraser that meets a budget and keeps most."""

import jax
import numpy as np
import pytest
import scipy
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.neighbors import KNeighborsClassifier

import tcrjax as tcr
from tcrjax.attackers._reading import UNREAD
from tcrjax.erasers import CATALOGUE, crowded_share, whitened
from tcrjax.search._forecast import Reading, Sums, forecast_gaps, forecasts, linear_residual
from tcrjax.sklearn import ConceptEraser
from tests.erasers.methods import CONCEPT, FEATURES, TASK
from tests.rows import correlated, planted, spread_apart

ROWS = spread_apart(4000)
SECRET = [3_141_592_653, 5, 8, 9]


def auto(features=ROWS.features, concept=ROWS.concept, **others):
    usual = {"task": ROWS.task, "split": ROWS.split, "secret": SECRET}
    return tcr.fit(None, features, concept, **usual | others)


def outside(attacker, rows, concept):
    return 2 * attacker.fit(rows[::2], concept[::2]).score(rows[1::2], concept[1::2]) - 1


@pytest.fixture(scope="module")
def strict():
    shown = []
    return auto(max_leakage=0.15, progress=lambda *step: shown.append(step)), shown


def test_the_budget_holds_against_an_outside_attacker_with_more_rows(strict):
    found, shown = strict
    features, concept, *_ = spread_apart(40_000, seed=1)
    probe = QuadraticDiscriminantAnalysis(reg_param=1e-3)
    before, after = (
        outside(probe, np.asarray(x), concept) for x in (features[:, 1:], found.eraser(features))
    )
    assert (found.met, found.method, found.scorecard.verdicts) == (
        True,
        "trim",
        {"concept": "removed"},
    )
    assert after < 0.15 < 0.4 < before
    assert found.scorecard.retained > 0.45 and found.scorecard.accuracy > 0.9
    assert sum(doing.startswith("trying") for doing, *_ in shown) == len(found.candidates)
    assert "Chosen" in [text.get_text() for text in found.plot().legends[0].texts]


def test_the_first_screen_is_five_sentences(strict):
    done, gone, sure, cost, then, blank, _ = str(strict[0]).splitlines()
    assert done.startswith("The budget of 15% leakage is MET") and "noise" not in done
    assert gone.startswith("concept is REMOVED") and "the task itself reveals" in gone
    assert "had 4,000 labelled rows" in sure and "most common class" in cost
    assert then.startswith("Next, ") and not blank
    assert not any(". " in line for line in (done, gone, sure, cost, then))


def test_the_choice_is_the_first_that_meets_the_goal(strict):
    tried = strict[0].candidates
    assert [own["chosen"] for own in tried].index(True) == [
        own["meets_goal"] for own in tried
    ].index(True)
    assert tried[0]["method"] == "leace-given" and tried[0]["expected_leakage"] > 2 * 0.15


def test_what_is_returned_is_the_candidate_and_what_was_judged(strict, tmp_path):
    found, train = strict[0], ROWS.split != "test"
    rows = ROWS.features[train], ROWS.concept[train]
    again = CATALOGUE[found.method].fit(*rows, task=ROWS.task[train], **found.settings)
    tcr.save(tmp_path / "eraser", found.eraser)
    loaded = tcr.load(tmp_path / "eraser")
    assert_allclose(edited := loaded(ROWS.features), again(ROWS.features), atol=1e-4)
    labels = {"task": ROWS.task, "split": ROWS.split, "limit": 0.15}
    card = tcr.scorecard(ROWS.features, edited, ROWS.concept, **labels)
    assert card.findings == found.scorecard.findings
    assert loaded.judgement == found.eraser.judgement and loaded.miss is None


def two_humps():
    """Column 3 has one mean and spread in both classes, so only the panel sees its two humps."""
    features, random = ROWS.features.copy(), np.random.default_rng(2)
    normal, sides = random.normal(size=4000), random.choice([-1, 1], 4000)
    features[:, 3] = np.where(ROWS.concept, 0.98 * sides + 0.2 * normal, normal)
    return features


@pytest.mark.slow
def test_what_the_moments_do_not_show_gets_noise_whose_secret_is_not_shown():
    found = auto(two_humps(), max_leakage=0.15)
    assert (found.met, found.method) == (True, "blur") and "noise" in str(found)
    assert found.candidates[0]["val_leakage"] > 0.3
    assert str(SECRET[0]) not in repr(vars(found))
    fitted = ROWS.split != "test"
    how = {"task": ROWS.task[fitted], "secret": SECRET} | found.settings
    again = tcr.erasers.blur(two_humps()[fitted], ROWS.concept[fitted], **how)
    assert_allclose(found.eraser(ROWS.features), again(ROWS.features), atol=1e-4)


@pytest.mark.slow
def test_a_concept_in_a_few_rotated_directions_costs_only_those():
    features, concept, rotation = planted(10_000)
    found = tcr.fit("auto", features, concept, max_leakage=0.15)
    best = features @ rotation[3:].T
    most = tcr.evaluation.retained(best, features, split=found.split)
    assert (found.met, found.method) == (True, "trim")
    assert found.scorecard.retained > 0.95 * most


@pytest.mark.slow
def test_one_sentinel_among_the_fitting_rows_changes_nothing(strict):
    features = ROWS.features.copy()
    features[0, 2:] = -999
    found = auto(features, max_leakage=0.15)
    assert (found.met, found.method) == (True, "trim")
    assert found.scorecard.retained == pytest.approx(strict[0].scorecard.retained, abs=0.02)


@pytest.mark.slow
def test_labels_on_one_fitting_source_give_a_result():
    source = np.arange(1200) // 100
    concept = tcr.labels(np.where(source % 11 == 0, ROWS.concept[:1200], -100), ignore=-100)
    split = np.where(source < 7, "train", np.where(source < 9, "val", "test"))
    assert not auto(ROWS.features[:1200], concept, task=None, split=split, source=source).met


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_near_copies_are_crowded_in_float32_too(compiled):
    random = np.random.default_rng(0)
    bits, noise = random.integers(0, 2, (1200, 4)), random.normal(size=(1200, 4))

    def share(rows):
        return crowded_share(whitened(rows, ROWS.concept[:1200], None, None, None, None), rows)

    share = jax.jit(share) if compiled else share
    assert share(np.float32(bits + 1e-4 * noise)) > 0.9 > 0.01 > share(np.float32(noise))


def test_a_strength_that_keeps_nothing_says_nothing_of_the_others():
    sums = [Sums(np.array([0.01, 0.3]), 4, 3), Sums(np.zeros(2), 0, 0)]
    alone, both = (
        forecast_gaps(own, np.ones(len(own)), 4, 2, 3000, 3000) for own in (sums[:1], sums)
    )
    assert both == pytest.approx(alone) and alone.covariances > 0.15


def test_a_loose_budget_stops_at_leace():
    found = auto(ROWS.features[:, :3], max_leakage=0.3)
    assert (found.met, found.method, len(found.candidates)) == (True, "leace-given", 1)


@pytest.mark.slow
def test_test_rows_choose_nothing_and_can_overturn_the_budget(strict):
    features = ROWS.features.copy()
    features[:, 2] += 3 * ROWS.concept * (ROWS.split == "test")
    found = auto(features, max_leakage=0.15)
    assert_array_equal(found.eraser(features), strict[0].eraser(features))
    assert (found.feasible, found.met) == (True, False)
    assert "is NOT MET" in str(found) and "missed its budget of 15%" in found.eraser.miss
    assert "try the method auto" not in str(found)


@pytest.mark.slow
def test_a_budget_may_cost_a_task_that_carries_the_concept_but_never_all_of_it():
    features = ROWS.features.copy()
    features[:, 1] = 3 * ROWS.task + (features[:, 1] - 3 * ROWS.task) * (0.2 + 2 * ROWS.concept)
    found = auto(features, max_leakage=0.1)
    card = found.scorecard
    assert card.lost is None and 0.6 < card.accuracy < card.before["plain"].accuracy.low
    assert f"to {card.accuracy:.0%}, where always" in str(found)


@pytest.mark.slow
def test_several_concepts_and_no_task():
    amount = ROWS.features[:, 2] + np.random.default_rng(1).normal(size=4000).astype(np.float32)
    found = auto(concept={"wide": ROWS.concept, "amount": amount}, task=None, max_leakage=0.15)
    assert found.met and not found.eraser.conditional
    assert max(found.scorecard.leakage.values()) < 0.15 < 0.35 < found.scorecard.retained


@pytest.mark.slow
@pytest.mark.parametrize("jitter", [0, 1e-4])
def test_noise_is_not_credited_with_hiding_rows_that_repeat(jitter):
    random = np.random.default_rng(0)
    table = random.integers(0, 2, (44_000, 8))
    # Each pattern has a leaning of its own, which only a memory of the patterns can read.
    concept = random.random(44_000) < random.choice([0.1, 0.9], 256)[table @ 2 ** np.arange(8)]
    table = (table + jitter * random.normal(size=table.shape)).astype(np.float32)
    found = auto(table[:4000], concept[:4000], task=None, max_leakage=0.2)
    assert (found.met, found.method, found.eraser.has_secret) == (True, "clusters", False)
    noisy = tcr.erasers.blur(table[:4000], concept[:4000], strength=4)
    ours, theirs = (
        outside(KNeighborsClassifier(25), np.asarray(own(table[4000:])), concept[4000:])
        for own in (found.eraser, noisy)
    )
    assert ours < found.bounds["concept"] < 0.25 and ours < 0.2 < 0.6 < theirs


@pytest.mark.slow
def test_a_parity_is_not_called_removed_while_more_rows_would_read_it():
    random = np.random.default_rng(0)
    rows = random.normal(size=(64_000, 8))
    concept = rows[:, :3].prod(axis=1) > 0
    rotation = np.linalg.qr(random.normal(size=(8, 8)))[0]
    features = (rows @ rotation).astype(np.float32)
    found = auto(features[:4000], concept[:4000], task=None, max_leakage=0.15)
    # This attacker is told the rotation, and has seven times the rows.
    after, before = (
        outside(HistGradientBoostingClassifier(), np.c_[x, x[:, :3].prod(axis=1)], concept[4000:])
        for x in (np.asarray(own[4000:]) @ rotation.T for own in (found.eraser(features), features))
    )
    assert found.met and after < 0.15 < 0.9 < before


@pytest.mark.slow
def test_too_few_rows_never_meet_a_budget_and_the_step_raises():
    found = tcr.fit("auto", FEATURES, CONCEPT, task=TASK, split=correlated().split)
    assert not found.met and found.eraser.miss
    with pytest.raises(ValueError, match=r"budget of 20% leakage is NOT MET.* more rows"):
        ConceptEraser(options={"max_leakage": 0.2}).fit(FEATURES, TASK, concept=CONCEPT)


@pytest.mark.slow
def test_the_step_erases_by_default_and_gives_float64_the_saved_erasers_noise(tmp_path):
    rows, how = two_humps().astype(float), {"max_leakage": 0.2}
    step = ConceptEraser(options=how).fit(rows, ROWS.task, concept=ROWS.concept, secret=SECRET)
    tcr.save(tmp_path / "eraser", step.eraser_)
    assert step.eraser_.has_secret and step.eraser_.judgement.met
    assert_allclose(step.transform(rows), tcr.load(tmp_path / "eraser")(two_humps()), atol=1e-3)


def test_it_stands_alone_and_has_no_options():
    with pytest.raises(ValueError, match="stands alone"):
        tcr.fit("tcr-dis+auto", FEATURES, CONCEPT, task=TASK)
    with pytest.raises(ValueError, match="no chosen method has it"):
        auto(options={"strength": 2})


def test_the_linear_residual_is_what_leace_leaves_on_new_rows():
    random, left = np.random.default_rng(0), []
    for _ in range(10):
        concept = random.integers(0, 2, 2000)
        shift = 3 * np.eye(32)[0]
        eraser = tcr.erasers.leace(
            random.normal(size=(2000, 32)) + np.outer(concept, shift), concept
        )
        matrix = np.asarray(eraser.matrix)
        gap = np.linalg.norm(shift @ matrix @ np.linalg.pinv(matrix, 1e-4))
        left.append(2 * scipy.stats.norm.cdf(gap / 2) - 1)
    assert np.mean(left) == pytest.approx(linear_residual(31, 2000, False), rel=0.15)


def test_a_lucky_reading_is_corrected_by_a_milder_one_unless_the_rows_are_many():
    readings = [
        Reading(UNREAD._replace(value=value, attacker="linear"), directions, 0)
        for value, directions in [(0.3, 20), (0.0, 10)]
    ]
    assert (
        forecasts(readings, 0.05, 0.005, 1)[1] < 0.01 < 0.05 < forecasts(readings, 0.05, 0.1, 1)[1]
    )


@pytest.mark.slow
def test_a_continuous_concept_that_shows_as_a_u_is_not_removed_by_leace():
    random = np.random.default_rng(0)
    age, noise = random.uniform(-1, 1, 4000), random.normal(size=(4000, 4))
    features = (noise + np.c_[5 * age, 10 * np.abs(age), 0 * noise[:, :2]]).astype(np.float32)
    linear = tcr.fit("leace", features, age, split=ROWS.split).scorecard.findings["concept"]
    assert linear.after.value < 0.02 and linear.obstacle == "hotspot"
    found = auto(features, age, task=None)
    assert found.method == "trim" and found.met
    assert abs(np.corrcoef(np.abs(age), np.asarray(found.eraser(features))[:, 1])[0, 1]) < 0.4
