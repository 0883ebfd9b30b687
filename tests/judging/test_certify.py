import numpy as np
import pytest
from numpy.testing import assert_allclose

import tcrjax as tcr
from tcrjax.evaluation import certify


def test_two_classes_give_total_variation_and_hoeffdings_margin():
    random = np.random.default_rng(0)
    concept = (random.random(3000) < 0.3).astype(int)
    cells = random.integers(0, 6, 3000) + concept * random.integers(0, 2, 3000)
    shares = [np.bincount(cells[concept == c], minlength=7) / (concept == c).sum() for c in (0, 1)]
    margin = np.sqrt((1 / np.bincount(concept)).sum() * np.log(1 / 0.01) / 2)
    expected = np.abs(shares[0] - shares[1]).sum() / 2 + margin
    medians = random.normal(size=(7, 3))
    for form in (cells, cells.astype(str), medians[cells], tcr.labels(cells)):
        assert_allclose(certify(form, concept, delta=0.01), expected)


def test_the_bound_holds_for_three_classes_given_a_task_where_the_sample_score_does_not():
    random = np.random.default_rng(0)
    laws = random.dirichlet(np.ones(3), (2, 3))
    truth = np.mean((laws.max(axis=1).sum(axis=1) - 1) / 2)
    task, concept = np.arange(600) % 2, np.arange(600) % 3
    draws = (random.random((200, 600, 1)) > laws.cumsum(axis=2)[task, concept]).sum(axis=2)
    bounds, bare = (np.array([certify(c, concept, task, d) for c in draws]) for d in (0.05, 1))
    assert (bounds >= truth).mean() >= 0.95 and (bare >= truth).mean() < 0.8
    assert bounds.mean() < truth + 0.1


def test_what_the_task_implies_is_not_counted_and_an_unseen_class_is_not_vouched_for():
    random = np.random.default_rng(0)
    task = random.integers(0, 2, 8000)
    concept = task ^ (random.random(8000) > 0.8)
    assert certify(task, concept, task) < 0.05 < 0.6 < certify(task, concept)
    assert certify(task, concept * task, task) > 0.5
    assert certify(random.normal(size=(8000, 2)), concept) == 1
    assert certify(task, {"a": concept, "b": 1 - concept}) == certify(task, concept, delta=0.025)
    half = tcr.labels(np.where(np.arange(8000) < 4000, concept, -100), ignore=-100)
    assert certify(task, half) == certify(task[:4000], concept[:4000])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 1], [0.5, 1.5]), "must be classes, but is floats"),
        (([0, 1, 1], [0, 1]), "shape .2,., but `cells` has 3 rows"),
        (([0, 1], [1, 1]), "two classes or more"),
        (([0, 1], [0, 1], None, 0), "`delta` must be finite and above 0"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        certify(*arguments)
