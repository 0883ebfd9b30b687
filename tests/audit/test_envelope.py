import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from tcrjax.audit import expected_residual_auroc
from tests.oracles import logistic


def test_the_closed_form_gives_the_papers_calibration():
    def expected(attacker_rows):
        counts = 100, 1000, 2000, 4000, 8000, np.inf
        return [float(expected_residual_auroc(1024, n, attacker_rows)) for n in counts]

    assert expected(2000) == pytest.approx([0.881, 0.754, 0.683, 0.622, 0.572, 0.499], abs=0.01)
    assert expected(np.inf) == pytest.approx([0.981, 0.875, 0.813, 0.747, 0.687, 0.5], abs=1e-3)


def mean_difference(features, labels):
    return features[labels].mean(axis=0) - features[~labels].mean(axis=0)


def test_the_closed_form_is_the_mean_of_simulated_runs():
    random, aurocs = np.random.default_rng(0), []
    for _ in range(100):
        features = random.normal(size=(3, 400, 64))
        labels = features[..., 0] > 0
        removed = mean_difference(features[0, :100], labels[0, :100])
        edited = features - (features @ removed)[..., None] * removed / (removed @ removed)
        probe = logistic(C=0.01).fit(edited[1], labels[1]).coef_[0]
        aurocs.append(roc_auc_score(labels[2], edited[2] @ probe))
    assert np.mean(aurocs) == pytest.approx(float(expected_residual_auroc(64, 100, 400)), abs=0.01)


def test_one_feature_leaves_nothing_and_bad_counts_are_refused():
    assert expected_residual_auroc(1, 100, 100) == 0.5
    for arguments, name in (((0, 9, 9), "dim"), ((9, -1, 9), "eraser_rows")):
        with pytest.raises(ValueError, match=name):
            expected_residual_auroc(*arguments)
