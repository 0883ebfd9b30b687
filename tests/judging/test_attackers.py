"""The attackers as pure functions, and the screen of means and covariances."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression, Ridge

from tcrjax.attackers import contrasts_of, squared_gaps
from tcrjax.attackers._attackers import ATTACKERS
from tcrjax.attackers._models import Fold, probe
from tcrjax.attackers._panel import _run
from tcrjax.attackers._views import views_of
from tcrjax.judging import Judge
from tcrjax.search._forecast import Gaps
from tests.judging.test_scorecard import draw, panel, shifted


@pytest.mark.parametrize("classes", [0, 2, 3])
def test_the_probe_is_scikit_learns(classes):
    random = np.random.default_rng(0)
    rows, weights = random.normal(size=(600, 12)).astype("f4"), random.uniform(0.5, 1.5, 600)
    values = rows[:, 0] + random.normal(size=600)
    labels = np.digitize(values, [0, 1][: classes - 1])
    if classes:
        outputs = np.eye(classes)[labels][:, int(classes == 2) :]
        expected = LogisticRegression(tol=1e-8).fit(rows, labels, weights).decision_function(rows)
    else:
        outputs = (values - np.average(values, weights=weights))[:, None]
        expected = Ridge().fit(rows, outputs, weights).predict(rows)
    fold = Fold(np.arange(600), *(own.astype("f4") for own in (weights, outputs, outputs)))
    assert_allclose(probe(rows, fold, not classes, 1.0), expected.reshape(600, -1), atol=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["linear", "quadratic", "kernel", "network"])
def test_an_attacker_maps_over_edits_in_one_compiled_call(name):
    noise, concept, task = draw(150, 4, tasks=2)
    trial = Judge(noise, concept, given=task).trials["concept"]
    edits = [own[trial.rows] for own in (noise, shifted(noise, 2 * concept))]
    each = [views_of(own, trial.task, np.zeros(150, bool)) for own in edits]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *each)
    attack = jax.jit(jax.vmap(lambda views: ATTACKERS[name](views, trial, 0)))
    expected = np.array([_run(ATTACKERS[name], views, trial, 0) for views in each])
    assert np.abs(attack(stacked) - expected).mean() < 0.01 * expected.std()
    assert np.abs(expected[0] - expected[1]).mean() > 0.1 * expected.std()
    for platform in ("cuda", "tpu"):
        assert (
            "callback" not in jax.export.export(attack, platforms=[platform])(stacked).mlir_module()
        )


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_screen_finds_the_gaps_that_were_planted_and_none_elsewhere(compiled):
    rows, concept, _ = draw(20_000, 4, prevalence=0.3)
    rows[:, 0] += 0.4 * concept
    rows[:, 1] *= np.where(concept, 1.25, 0.75) ** 0.5
    trial = Judge(rows, concept).trials["concept"]
    rows, contrasts = (rows - [0.2, 0, 0, 0])[trial.rows].astype("f4"), contrasts_of(trial)
    channels = np.array(
        [np.diag(own) for own in ([1, 1, 1, 1], [0.5, 0.5, 0, 0], [0, 0, 1, 1])], "f4"
    )
    found = (jax.jit(squared_gaps) if compiled else squared_gaps)(rows, channels, contrasts)
    means, covariances = 0.4**2 / 4, 0.5**2 / 8
    expected = [[means, covariances], [means / 4, covariances / 16], [0, 0]]
    assert_allclose(found / contrasts.pairs, expected, rtol=0.2, atol=3e-4)


@pytest.mark.parametrize("classes", [2, 4])
def test_a_gap_is_turned_into_the_leakage_of_the_best_rule(classes):
    random = np.random.default_rng(0)
    labels = random.integers(0, classes, 400_000)
    rows = random.normal(size=(400_000, classes)) + 0.3 * np.eye(classes)[labels]
    best = ((rows.argmax(axis=1) == labels).mean() * classes - 1) / (classes - 1)
    gaps = Gaps(0.3**2 * (1 - 1 / classes), 0, classes, classes)
    assert gaps.leakage(np.inf) == pytest.approx(best, rel=0.12)
    assert gaps.leakage(20) < 0.7 * best


@pytest.mark.slow
def test_trees_find_steps_in_one_of_many_columns():
    rows, concept, _ = draw(3000, 200)
    rows[:, 150] = 2 * np.round(rows[:, 150]) + concept - 0.5
    assert panel(rows, concept).attackers["trees"] > 0.9


@pytest.mark.slow
def test_rows_of_low_rank_are_read_as_their_own_coordinates_are():
    rows, concept, _ = draw(2000, 6)
    rows[:, 0] *= 1 + concept
    wide = rows @ np.linalg.qr(np.random.default_rng(1).normal(size=(64, 6)))[0].T
    narrow, found = (panel(own.astype("f4"), concept) for own in (rows, wide))
    assert found.directions == 6 and abs(found.value - narrow.value) < 0.04 < 0.25 < narrow.value
