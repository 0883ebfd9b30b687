from types import SimpleNamespace

import numpy as np
import pytest

from tcrjax.evaluation import intersect, leakage_utility_curve, resample, select


def candidate(train_leakage, val_leakage, val_merit, test_wga=0.0):
    train = SimpleNamespace(leakages=[train_leakage])
    val = SimpleNamespace(
        leakages=[val_leakage], accuracy=val_merit, wga=val_merit, group_counts=[9]
    )
    return SimpleNamespace(train=train, val=val, wga=test_wga, leakage=val_leakage)


CANDIDATES = [
    candidate(0.0, 0.0, 0.6, test_wga=0.99),
    candidate(0.0, 0.09, 0.7, test_wga=0.1),
    candidate(0.5, 0.0, 0.9, test_wga=0.8),
    candidate(0.0, -0.3, 0.8),
    candidate(np.nan, 0.0, 1.0),
]


def test_the_best_feasible_candidate_on_validation_rows_wins():
    assert select(CANDIDATES) == (1, True)
    assert select(CANDIDATES, limit=0.5) == (2, True)
    assert select(CANDIDATES[2:]) == (1, False)


def test_the_curve_follows_the_selection():
    curve = leakage_utility_curve(CANDIDATES[1:], [0.01, 0.1, 0.5])
    np.testing.assert_array_equal(curve[:, 2], [np.nan, 0.1, 0.8])


def test_resampling_reaches_its_shares_with_distinct_rows():
    task, concept = (
        np.repeat([0, 0, 1, 1], [900, 100, 50, 950]),
        np.repeat([0, 1, 0, 1], [900, 100, 50, 950]),
    )
    rows = resample(concept, task, imbalance=0.75, agreement=0.8)
    assert len(set(rows)) == len(rows)
    assert np.bincount(2 * task[rows] + concept[rows]).tolist() == [400, 100, 33, 133]
    rows = resample(concept, task, imbalance=0.2, size=1000, seed=1)
    assert np.bincount(2 * task[rows] + concept[rows]).tolist() == [180, 20, 40, 760]
    with pytest.raises(ValueError, match="at most 200 rows: task 1 with concept 0 has 50"):
        resample(concept, task, agreement=0.5, size=1000)


def test_intersections_name_every_combination():
    both = intersect({"b": [0, 1, 1], "a": ["x", "x", "y"]})
    assert [both.classes[code] for code in both.values] == ["x & 0", "x & 1", "y & 1"]
    with pytest.raises(ValueError, match="continuous"):
        intersect({"a": [0.5, 1.5], "b": [0, 1]})
