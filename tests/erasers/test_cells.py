"""The quantising eraser, and the bound that `fit` reports of it."""

import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import tcrjax as tcr
from tests.erasers.methods import CONCEPT, FEATURES, TASK, THREE
from tests.rows import spread_apart


def test_the_cells_are_the_classes_of_a_balanced_discriminant_after_leace():
    erased = np.asarray(tcr.erasers.leace(FEATURES, CONCEPT, given=THREE, pooled=True)(FEATURES))
    oracle = LinearDiscriminantAnalysis(priors=np.ones(3) / 3).fit(erased, THREE).predict(erased)
    edited = np.asarray(tcr.erasers.cells(FEATURES, CONCEPT, task=THREE)(FEATURES))
    centres = np.array([erased[oracle == k].mean(0) for k in range(3)])
    assert (np.abs(edited - centres[oracle]).max(axis=1) < 0.05).mean() > 0.98
    assert np.abs(edited - centres[THREE]).max() > 0.5


@pytest.mark.slow
def test_the_bound_covers_the_true_leakage_and_counts_each_source_once():
    features, concept, task, split = spread_apart()
    features[:, 1] = 3 * task + (features[:, 1] - 3 * task) * np.where(concept, 2, 0.5)
    found = tcr.fit("cells", features, concept, task=task, split=split)
    # The cut is halfway, so one class errs with probability Φ(-0.75) and the other with Φ(-3).
    assert 0.225 < found.bounds["concept"] < 0.29
    assert found.scorecard.leakage["concept"] < found.bounds["concept"]
    assert f"no attacker of any kind reads more than {found.bounds['concept']:.1%}" in str(found)
    grouped = tcr.fit(
        "cells", features, concept, task=task, split=split, source=np.arange(len(task)) % 200
    )
    assert grouped.bounds["concept"] > 0.35
    assert tcr.fit("leace", FEATURES, CONCEPT, split=split[:200]).bounds == {}


def test_a_continuous_task_is_refused():
    with pytest.raises(ValueError, match="one label with classes"):
        tcr.erasers.cells(FEATURES, CONCEPT, task=TASK + FEATURES[:, 0])
