"""Verdicts: what must be found, what must not be, and what cannot be said."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import cross_val_predict

import tcrjax as tcr
from tcrjax.attackers import _trial
from tcrjax.judging import Judge, _judge
from tcrjax.judging._verdict import decide
from tests.rows import correlated


def draw(count, width=8, tasks=1, prevalence=0.5, seed=0):
    random = np.random.default_rng(seed)
    concept = (random.permutation(count) < prevalence * count).astype(int)
    return random.normal(size=(count, width)), concept, random.integers(0, tasks, count)


def shifted(features, amounts, column=0):
    return features + np.outer(amounts, np.eye(features.shape[1])[column])


def finding(original, edited, concept, **options):
    return tcr.scorecard(original, edited, concept, **options).findings["concept"]


def panel(features, concept, **options):
    return Judge(features, concept, **options).leakage()["concept"]


def test_a_clean_edit_is_removed_and_the_same_rows_find_a_faint_leak():
    noise, _, task = draw(6000, tasks=2)
    concept = task ^ (np.random.default_rng(1).random(6000) > 0.9)
    edited = shifted(noise, 3 * task, 1)
    original = shifted(edited, 2 * concept)
    card = tcr.scorecard(original, edited, concept, given=task)
    found = card.findings["concept"]
    assert card.verdicts == {"concept": "removed"} and found.after.high < 0.1 and not card.warnings
    assert found.before.low < 2 * norm.cdf(1) - 1 < found.before.high
    assert finding(original, shifted(edited, 0.6 * concept), concept, given=task)[:2] == (
        "reduced",
        "leak",
    )
    # Without the task, what it implies of the concept is a leak.
    assert panel(edited, concept).low > 0.5


@pytest.mark.parametrize("kind", ["variance", "steps", "xor", "signs"])
def test_each_kind_of_leak_is_read_near_its_bayes_rate(kind):
    features, concept, task = draw(2000, tasks=12)
    side = 2 * (concept ^ (np.random.default_rng(1).random(2000) > 0.8)) - 1
    first, bayes = features[:, 0], 0.6
    if kind == "variance":
        crossing = np.sqrt(2 * np.log(4) / (1 - 1 / 16))
        first, bayes = first * (1 + 3 * concept), 2 * (norm.cdf(crossing) - norm.cdf(crossing / 4))
    if kind == "steps":
        first = 2 * np.round(first) + side / 2
    if kind == "xor":
        first = np.abs(first) * np.sign(features[:, 1]) * side
    if kind == "signs":
        first = first + norm.ppf(0.8) * (2 * concept - 1) * (-1) ** task
    found = panel(np.c_[first, features[:, 1:]], concept, given=task)
    assert bayes - 0.1 < found.value < bayes + 0.05
    if kind != "signs":
        assert found.attackers["linear"] < 0.3


@pytest.mark.parametrize("tasks", [12, 50])
def test_many_task_classes_do_not_blind_the_panel(tasks):
    noise, concept, task = draw(600, 64, tasks)
    features = shifted(noise, 1.6 * concept)
    found = finding(features, features, concept, given=task)
    assert found.verdict == "not removed" and 0.4 < found.after.value < 0.68


@pytest.mark.slow
def test_a_spread_that_survives_leace_given_many_classes_is_read():
    features, concept, task = draw(3000, 16, 50)
    features[:, :2] *= 1 + 3 * concept[:, None]
    split = np.repeat(["train", "val", "test"], [1800, 600, 600])
    eraser = tcr.erasers.leace(features[:1800], concept[:1800], given=task[:1800])
    found = finding(features, eraser(features), concept, given=task, split=split)
    assert found.verdict != "removed" and found.after.value > 0.5


@pytest.mark.parametrize("prevalence", [0.05, 0.95, 0.02])
@pytest.mark.slow
def test_a_rare_concept_is_not_taken_for_erased(prevalence):
    noise, concept, _ = draw(6000, prevalence=prevalence)
    features, split = shifted(noise, concept), np.arange(6000) % 3
    found = finding(features, features, concept, split=split, score_val=True)
    assert found.verdict == "not removed" and 0.1 < found.after.low < 2 * norm.cdf(0.5) - 1
    assert tcr.evaluation.evaluate(features, concept, split=split).leakage < 0.05


@pytest.mark.slow
def test_too_few_rows_are_not_measurable_and_the_rows_asked_for_do():
    features, concept, _ = draw(20, 4)
    features *= 1 + 20 * concept[:, None]
    split = np.repeat(["train", "test"], [16, 4])
    assert finding(features, features, concept, split=split).verdict == "not measurable"

    noise, concept, _ = draw(400)
    few = finding(shifted(noise, 4 * concept), noise, concept)
    assert few[:2] == ("reduced", "rows") and 1000 < few.more_rows < 4000
    # They do about nineteen times in twenty.
    draws = (draw(400 + few.more_rows, seed=seed) for seed in range(4))
    assert sum(finding(shifted(x, 4 * c), x, c).verdict == "removed" for x, c, _ in draws) >= 3


def test_nothing_is_removed_where_the_panel_reads_nothing_before():
    noise, concept, task = draw(2000, tasks=2)
    tenth = tcr.labels(np.where(np.arange(2000) % 10, -100, concept), ignore=-100)
    found = finding(noise, noise[:, 1:], tenth)
    assert found[:2] == ("not measurable", "rows") and found.rows == 200 < found.more_rows
    assert finding(noise, noise[:, 1:], concept)[:2] == ("not measurable", "faint")
    card = tcr.scorecard(noise, noise, task, given=task)
    assert card.findings["concept"][:2] == ("not measurable", "constant")
    assert np.isnan(card.leakage["concept"]) and "does not vary" in str(card)


def test_wide_features_in_small_classes_lack_the_power_to_say_removed():
    noise, concept, task = draw(2000, 128, 60)
    original = shifted(noise, 4 * concept)
    found = finding(original, noise, concept, given=task)
    assert found[:2] == ("reduced", "rows") and found.after.high < 0.1
    trial = Judge(noise, concept, given=task).trials["concept"]
    assert (
        decide(found.before, found.after._replace(directions=768), trial, 0.1, 0).obstacle
        == "width"
    )


@pytest.mark.slow
def test_trees_read_a_table_of_binary_columns_as_scikit_learns_do():
    random = np.random.default_rng(0)
    table = random.random((2000, 38)) < 0.5
    concept = (table[:, :3].all(axis=1) | table[:, 3:6].all(axis=1)).astype(int)
    # A slight mixing, as a linear eraser leaves, keeps each column's two clusters.
    features = table @ (np.eye(38) + 0.01 * random.normal(size=(38, 38)))
    guess = cross_val_predict(HistGradientBoostingClassifier(max_iter=30), features, concept, cv=3)
    found = panel(features, concept)
    assert found.attackers["trees"] > balanced_accuracy_score(concept, guess, adjusted=True) - 0.05
    assert found.attackers["trees"] > found.attackers["linear"] + 0.2


def test_rounding_errors_that_follow_the_concept_are_a_leak_and_our_projections_leave_none():
    noise, concept, _ = draw(4000)
    direction = np.random.default_rng(1).normal(size=8)
    features = (noise + 5 * np.outer(concept, direction)).astype("f4")
    eraser = tcr.erasers.leace(features[:2000], concept[:2000])
    in_one_pass = features @ np.float32(eraser.matrix) + np.float32(eraser.bias)
    theirs, ours = (panel(rows[2000:], concept[2000:]) for rows in (in_one_pass, eraser(features)))
    assert theirs.attacker == "rounding" and theirs.low > 0.1
    assert ours.attackers["rounding"] < 0.06


@pytest.mark.slow
def test_one_concept_never_hides_another_and_continuous_ones_get_r_squared():
    noise, gone, _ = draw(2000)
    age = np.random.default_rng(1).normal(size=2000)
    edited = shifted(noise, age, 1)
    concepts = pd.DataFrame({"gone": gone, "age": age, "square": noise[:, 2] ** 2})
    card = tcr.scorecard(shifted(edited, 3 * gone), edited, concepts)
    assert card.verdicts == {"age": "not removed", "gone": "removed", "square": "not removed"}
    age, square = (card.findings[name].after for name in ("age", "square"))
    assert age.low < 0.5 < age.high and age.bits.low < 0.5 < age.bits.high
    assert square.value > 0.9 and square.attackers["linear"] < 0.05
    assert [part.split(":")[0] for part in str(card).splitlines()[0].split("; ")] == [
        "age is NOT REMOVED",
        "gone is REMOVED",
        "square is NOT REMOVED",
    ]
    assert finding(edited, noise, concepts["age"]).verdict == "removed"


def test_v_information_is_the_mutual_information_of_a_noisy_copy():
    noise, concept, _ = draw(2000, prevalence=0.25)
    copy = concept ^ (np.random.default_rng(1).random(2000) < 0.1)
    joint = pd.crosstab(concept, copy, normalize=True).to_numpy()
    expected = (joint * np.log2(joint / np.outer(joint.sum(1), joint.sum(0)))).sum()
    assert_allclose(panel(np.c_[copy, noise[:, 1:]], concept).bits.value, expected, atol=0.015)
    assert panel(noise, concept).bits.value < 0.005 < 0.3 < expected


@pytest.mark.slow
def test_a_class_that_leaks_far_more_than_the_mean_is_named_and_bars_removed():
    noise, concept, task = draw(6000, 4, 30)
    card = tcr.scorecard(
        shifted(noise, 4 * concept), shifted(noise, 6 * concept * (task == 7)), concept, given=task
    )
    found = card.findings["concept"]
    assert found[:2] == ("reduced", "hotspot") and found.after.high < 0.1
    assert [spot[:2] for spot in found.after.hotspots] == [("task", 7)]
    assert "% in task class 7" in str(card) and not found.before.hotspots

    noise, _, kind = draw(2000, tasks=12)
    found = panel(shifted(noise, 6 * (kind == 3)), np.char.add("kind ", kind.astype(str)))
    assert [spot[:2] for spot in found.hotspots] == [("concept", "kind 3")] and found.value < 0.15


def test_tokens_and_sources_stay_on_one_side_and_widen_the_interval():
    sentences, concept, _ = draw(100, 32)
    tokens = sentences[:, None] + 0.1 * np.random.default_rng(1).normal(size=(100, 16, 32))
    flat, labels, source = tokens.reshape(-1, 32), concept.repeat(16), np.arange(1600) // 16
    assert panel(flat, labels).value > 0.9
    by_axis, by_name = panel(tokens, concept), panel(flat, labels, source=source)
    assert by_axis == by_name and by_axis.low == 0 and by_axis.high > by_axis.value + 0.12
    assert finding(tokens + 3 * concept[:, None, None], tokens, concept).verdict == "reduced"


@pytest.mark.slow
def test_copies_are_one_source_and_their_share_is_said():
    distinct, labels, _ = draw(600, 32)
    drawn = np.random.default_rng(1).integers(0, 600, 6000)
    features, concept, split = distinct[drawn], labels[drawn], np.arange(6000) % 3
    assert panel(features, concept, split=split, copies=False).value > 0.8
    original = shifted(features, 4 * concept)
    card = tcr.scorecard(original, features, concept, split=split, score_val=True, copies=True)
    found = card.findings["concept"]
    assert found.after.low == 0 and found.after.value < 0.15 and found[:2] == ("reduced", "seen")
    assert card.copied > 0.99 and "100% of the held-out rows are copies" in card.warnings[0]


@pytest.mark.slow
def test_held_out_rows_that_the_eraser_saw_are_left_out_or_noticed():
    noise, concept, _ = draw(3000)
    original, split = shifted(noise, 3 * concept), np.repeat([0, 1, 2], 1000)
    source = np.where(np.arange(3000) >= 2900, 0, np.arange(3000))
    card = tcr.scorecard(original, noise, concept, split=split, source=source, score_val=True)
    assert card.findings["concept"].rows == 1900 and "5% of the held-out" in card.warnings[0]
    assert finding(original, noise, concept, split=split).rows == 1000

    for rows, noticed in ((slice(1000), False), (slice(None), True)):
        edited = tcr.erasers.leace(original[rows], concept[rows])(original)
        warnings = tcr.scorecard(original, edited, concept, split=split).warnings
        assert any("fitted on those too" in text for text in warnings) == noticed


def test_test_rows_that_copy_a_train_row_are_counted_and_not_scored():
    features, concept, _ = draw(400)
    split = np.repeat([0, 2], 200)
    assert tcr.scorecard(features, features, concept, split=split).findings["concept"].rows == 200
    features[-8:], concept[-8:] = features[:8], concept[:8]
    card = tcr.scorecard(features, features, concept, split=split)
    assert card.findings["concept"].rows == 192
    assert "4% of the held-out rows share a source or a copy" in " ".join(card.warnings)


def test_the_first_screen_says_when_small_groups_are_left_out():
    features, concept, task = draw(400, tasks=2)
    split = np.repeat([0, 2], 200)
    card = tcr.scorecard(features, features, concept, task=task, split=split)
    assert "too small to count" not in str(card)
    concept = np.where(np.arange(400) % 10, task, 1 - task)
    card = tcr.scorecard(features, features, concept, task=task, split=split)
    assert card.after["balanced"].small_groups == 2 and "too small to count: 2" in str(card)


def test_the_cells_of_a_coarse_table_are_not_copies():
    random = np.random.default_rng(0)
    table = random.integers(0, 2, (2000, 3))
    concept = table.sum(axis=1) % 2 ^ (random.random(2000) > 0.8)
    card = tcr.scorecard(table, table, concept)
    assert card.copied == 0 and abs(card.leakage["concept"] - 0.6) < 0.05


@pytest.mark.parametrize("columns", [slice(None), slice(1), slice(3, 4)])
@pytest.mark.slow
def test_wild_rows_are_named_and_change_no_figure(columns):
    noise, concept, task = draw(2000, tasks=2)
    original = shifted(shifted(noise, 2 * concept), 3 * task, 1)
    split, wild = np.arange(2000) % 3, [5, 6, 1000]

    def card(features):
        return tcr.scorecard(features, features[:, :-1], concept, task=task, split=split)

    clean = card(original)
    original[wild, columns] = -99999
    found = card(original)
    assert found.wild_rows.tolist() == wild and "5, 6, 1000" in found.warnings[-1]
    assert not clean.wild_rows.size
    for name in ("retained", "accuracy"):
        assert abs(getattr(found, name) - getattr(clean, name)) < 0.01
    assert abs(found.leakage["concept"] - clean.leakage["concept"]) < 0.03


@pytest.mark.parametrize("kind", ["a salary or a wage", "a far cluster", "no leak"])
@pytest.mark.slow
def test_a_leak_among_wild_rows_is_found(kind):
    noise, concept, _ = draw(2000)
    random = np.random.default_rng(1)
    far = random.random(2000) < 0.4
    if kind == "a salary or a wage":
        edited = shifted(noise, far * random.normal(40_000 + 20_000 * concept, 4000))
    else:
        # Along no column, since the difference of two shows what neither does.
        inside = 50 * random.normal(size=(2000, 1)) + np.outer(concept, [5, -5, 0, 0, 0, 0, 0, 0])
        edited = noise + far[:, None] * (1000 + inside * (kind == "a far cluster"))
    found = finding(shifted(edited, 5 * concept, 7), edited, concept)
    assert abs(found.after.value - 0.39 * (kind != "no leak")) < 0.06


def test_a_sentinel_among_continuous_labels_is_named_and_hides_no_leak():
    noise, missing, _ = draw(2000, prevalence=0.12)
    age = 40 + 10 * np.random.default_rng(1).normal(size=2000)
    features = shifted(noise, age / 10)
    card = tcr.scorecard(shifted(features, 9 * missing, 1), features, np.where(missing, -999, age))
    assert card.findings["concept"].after.low > 0.1 and "such as -999" in card.warnings[0]


@pytest.mark.slow
def test_two_floats_are_two_classes_and_the_scarcest_is_named():
    noise, concept, task = draw(2000, tasks=2, prevalence=0.02)
    original = shifted(noise, 4 * concept)
    cards = [tcr.scorecard(original, noise, c, task=task) for c in (concept, 1.0 * concept)]
    assert cards[0].leakage == cards[1].leakage and cards[1].verdicts["concept"] == "reduced"
    assert "the scarcest class, 1, has 40 held out" in str(cards[0])


def test_masked_rows_may_hold_anything_and_a_key_gives_one_result():
    features, concept, task, split = correlated()
    how = {"task": task[:180], "split": split[:180], "key": jax.random.key(3)}
    expected = tcr.scorecard(features[:180], features[:180, 1:], concept[:180], **how)
    weights, features = np.arange(200) < 180, features.copy()
    features[180:] = np.nan
    how |= {"task": task, "split": split, "weights": weights}
    found = tcr.scorecard(features, features[:, 1:], concept, **how)
    assert str(found) == str(expected) and found.findings == expected.findings
    other = tcr.scorecard(features, features[:, 1:], concept, **how | {"key": jax.random.key(4)})
    assert other.findings != found.findings and len(found.plot().axes) == 1


def test_past_the_most_rows_a_rare_class_is_kept_whole(monkeypatch):
    monkeypatch.setattr(_trial, "MOST_ROWS", 1000)
    monkeypatch.setattr(_judge, "MOST_ROWS", 1000)
    noise, concept, _ = draw(20_000, prevalence=0.02)
    judge = Judge(shifted(noise, concept), concept)
    trial, found = judge.trials["concept"], judge.leakage()["concept"]
    assert np.bincount(trial.classes).tolist() == [600, 400]
    assert_allclose(np.bincount(trial.classes, trial.weights), [19_600, 400])
    assert found.low < 2 * norm.cdf(0.5) - 1 < found.high


ROWS = correlated()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"edited": ROWS.features[1:]}, "`edited` has rows of shape .199,."),
        ({"edited": ROWS.features * np.nan}, "`edited` has NaN or infinity in row 0"),
        ({"original": ROWS.features * np.nan}, "`original` has NaN"),
        ({"edited": np.tanh}, "Pass its output"),
        ({"limit": 10}, "`limit` is 10. Give a fraction"),
        ({"split": np.zeros(200, int)}, "no 'test' rows"),
        ({"given": ROWS.features[:, 0]}, "`given` must be one column of classes"),
        ({"source": [None] * 200}, "`source` is missing in row 0"),
        ({"key": 0}, "needs a `key`"),
    ],
)
def test_bad_input_is_named(change, message):
    usual = {"original": ROWS.features, "edited": ROWS.features, "concept": ROWS.concept}
    with pytest.raises(ValueError, match=message):
        tcr.scorecard(**usual | change)


def test_tracing_is_refused():
    for call in (lambda x: (x, ROWS.features), lambda x: (ROWS.features, x)):
        with pytest.raises(ValueError, match="runs on the host"):
            jax.jit(lambda x, call=call: tcr.scorecard(*call(x), ROWS.concept))(ROWS.features)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("seed", range(12))
def test_small_and_degenerate_rows_get_a_verdict_and_never_removed(seed):
    random = np.random.default_rng(seed)
    count, kinds = random.choice([3, 9, 40]), random.choice([0, 2, 5])
    original = random.normal(size=(count, 4)).round(random.choice([0, 5])).astype("f4")
    edited = [0 * original, original[:, :1], random.normal(size=(count, 30))][seed % 3]
    concept = random.integers(0, kinds, count) if kinds else random.normal(size=count)
    known = np.r_[True, random.random(count - 1) < 0.8]
    concept = tcr.labels(np.where(known, concept, -100), ignore=-100)
    task = random.integers(0, random.choice([1, 3]), count) if seed % 2 else None
    split = np.r_[2, random.integers(0, 3, count - 1)] if seed % 4 < 2 else None
    card = tcr.scorecard(original, edited, concept, task=task, split=split)
    assert card.verdicts["concept"] != "removed" and "nan" not in str(card)
