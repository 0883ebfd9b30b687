import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import binomtest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import recall_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import tcrjax as tcr
from tcrjax.judging._utility import judge_head
from tests.rows import correlated, three_classes

FEATURES, CONCEPT, TASK, SPLIT = correlated()


@pytest.mark.parametrize("task", [TASK, three_classes(FEATURES)], ids=["two", "three"])
@pytest.mark.slow
def test_the_plain_head_is_that_of_evaluate(task):
    edited = np.tanh(FEATURES / 3)
    card = tcr.scorecard(FEATURES, edited, CONCEPT, task=task, split=SPLIT)
    paper = tcr.evaluation.evaluate(edited, CONCEPT, task=task, split=SPLIT, original=FEATURES)
    head = card.after["plain"]
    assert_allclose(head.wga, [paper.wga, *paper.test.wga_interval], atol=1e-6)
    assert_allclose(head.accuracy, [paper.accuracy, *paper.test.accuracy_interval], atol=1e-6)
    assert_allclose(head.fairness["concept"].tpr_gap.value, paper.tpr_gap, atol=1e-6)
    assert_allclose(card.retained, paper.retained, 1e-4)


def test_balanced_heads_equal_scikit_learn_and_unlabelled_rows_count_for_accuracy():
    random = np.random.default_rng(0)
    task, split = (random.random(1800) < 0.2).astype(int), np.arange(1800) % 3
    concept = task ^ (random.random(1800) > np.where(split == 0, 0.9, 0.5))
    features = random.normal(size=(1800, 4)) + np.c_[3 * concept, 2 * task, np.zeros((1800, 2))]
    known = np.arange(1800) % 2 == 0
    partly = tcr.labels(np.where(known, concept, -100), ignore=-100)
    card = tcr.scorecard(features, features, partly, task=task, split=split)

    probe = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-8))
    weights = 600 / 2 / np.bincount(task[split == 0])[task[split == 0]]
    weighted = {"standardscaler__sample_weight": weights}
    weighted["logisticregression__sample_weight"] = 0.01 * weights
    right = probe.fit(features[split == 0], task[split == 0], **weighted).predict(features) == task
    groups = [(split == 2) & known & (task == y) & (concept == c) for y in (0, 1) for c in (0, 1)]
    assert_allclose(card.balanced_wga, min(right[own].mean() for own in groups))
    assert_allclose(card.after["balanced"].accuracy.value, right[split == 2].mean())
    assert card.alternative.wga.value > max(card.wga, card.balanced_wga) + 0.1


def head_of(predicted, task, concept, sources=None):
    sources = np.arange(len(task)) if sources is None else sources
    return judge_head(predicted, task, 2, {"c": (concept, 2)}, np.ones(len(task)), sources)


def decisions(seed, count=400):
    """By concept, class 1 is said for 60% and 90% of its rows, and 10% and 20% of the others."""
    random = np.random.default_rng(seed)
    task, concept = random.integers(0, 2, (2, count))
    chances = np.array([[0.1, 0.2], [0.6, 0.9]])[task, concept]
    return (random.random(count) < chances).astype(int), task, concept


def test_gaps_equal_their_definitions():
    predicted, task, concept = decisions(0)
    head = head_of(predicted, task, concept)
    first, second = (
        recall_score(task[concept == c], predicted[concept == c], average=None) for c in (0, 1)
    )
    gaps, found = second - first, head.fairness["c"]
    assert_allclose(found.tpr_gaps.value, np.c_[-gaps, gaps])
    assert_allclose(found.tpr_gap.value, np.sqrt(np.mean(gaps**2)))
    assert_allclose(found.equalised_odds.value, np.abs(gaps).max())
    parity = predicted[concept == 1].mean() - predicted[concept == 0].mean()
    assert_allclose(found.demographic_parity.value, abs(parity))
    wilson = binomtest(int((predicted == task).sum()), 400).proportion_ci(method="wilson")
    assert_allclose(head.accuracy[1:], wilson, 1e-5)


def test_intervals_cover_the_truth_also_when_rows_come_in_sources():
    def coverage(repeats, sources):
        hits = []
        for seed in range(150):
            rows = (part.repeat(repeats) for part in decisions(seed))
            found = head_of(*rows, sources).fairness["c"]
            signed = [part[1, 1] for part in found.tpr_gaps]
            truths = zip((signed, *found[1:]), (0.3, 0.05**0.5, 0.2, 0.3), strict=True)
            hits.append([low <= truth <= high for (_, low, high), truth in truths])
        return np.mean(hits, axis=0)

    assert coverage(1, None).min() > 0.9 and coverage(5, np.arange(2000) // 5).min() > 0.9
    assert coverage(5, None)[0] < 0.8


@pytest.mark.slow
def test_retained_survives_as_many_train_rows_as_columns_or_says_so():
    random = np.random.default_rng(0)
    features, concept = random.normal(size=(200, 99)), random.integers(0, 2, 200)
    split = np.repeat(["train", "test"], 100)
    edited = features + 0.2 * random.normal(size=features.shape)
    card = tcr.scorecard(features, edited, concept, split=split)
    assert card.retained == pytest.approx(0.96, abs=0.01)
    assert tcr.evaluation.retained(edited, features, split=split) < 0.5
    turned = tcr.scorecard(features, edited[:, ::-1], concept, split=split)
    assert any("understated" in line for line in turned.warnings)
    assert not any("understated" in line for line in card.warnings)
