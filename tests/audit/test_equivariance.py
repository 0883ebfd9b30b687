import functools

import jax
import numpy as np
import pytest

import tcrjax as tcr
from tests.rows import correlated

FEATURES, CONCEPT, *_ = correlated()
equivariance = functools.partial(tcr.audit.equivariance, key=jax.random.key(0))


def project_out_the_mean_difference(features, concept):
    gap = features[concept == 1].mean(axis=0) - features[concept == 0].mean(axis=0)
    return lambda rows: rows - np.outer(rows @ gap, gap) / (gap @ gap)


def drop_the_first_column(features, concept):
    return lambda rows: rows[:, 1:]


@pytest.mark.parametrize(
    "features",
    [
        FEATURES,
        FEATURES + 1e5,
        FEATURES * np.float32([1e-4, 1, 1e4, 1]),
        np.column_stack([FEATURES[:, :2], FEATURES[:, :2].sum(axis=1), 7 + 0 * FEATURES[:, 0]]),
    ],
    ids=["plain", "offset", "units", "dependent"],
)
def test_leace_is_equivariant(features):
    result = equivariance(tcr.erasers.leace, features, CONCEPT)
    assert result.equivariant
    assert result.score_change < 1e-6
    np.testing.assert_allclose(result.auroc_interval, 0, atol=1e-6)


def test_inlp_passes_the_orthogonal_control_and_nothing_more():
    result = equivariance(functools.partial(tcr.erasers.inlp, rounds=2), FEATURES, CONCEPT)
    assert result.control_passes
    assert not result.equivariant
    assert result.conditions.tolist() == [1, 10, 100, 1000]
    assert result.depths.tolist() == [0, 1, 2]
    assert (result.auroc_change[:, 0] == 0).all()
    low, high = np.moveaxis(result.auroc_interval, -1, 0)
    assert (low - 1e-6 <= result.auroc_change).all() and (result.auroc_change <= high + 1e-6).all()
    assert (high - low)[0].max() < 1e-3 < (high - low)[1:, 1].min()


def test_the_paired_interval_finds_an_eraser_that_fails_when_ill_conditioned():
    def fragile(features, concept):
        failed = np.linalg.cond(np.cov(features.T)) > 1e5
        return (lambda rows: rows) if failed else tcr.erasers.leace(features, concept)

    result = equivariance(fragile, FEATURES, CONCEPT, conditions=(10, 1000), maps=1)
    np.testing.assert_allclose(result.auroc_interval[1], 0, atol=1e-6)
    np.testing.assert_allclose(result.auroc[2], result.baseline_auroc[0], atol=1e-6)
    assert result.auroc_interval[2, 1, 0] > 0.2


def test_a_users_functions_are_told_apart():
    euclidean = equivariance(project_out_the_mean_difference, FEATURES, CONCEPT)
    assert euclidean.control_passes
    assert euclidean.discrepancy > 0.1
    assert not equivariance(drop_the_first_column, FEATURES, CONCEPT, maps=1).control_passes
    assert equivariance(lambda f, c: lambda rows: rows, FEATURES, CONCEPT, maps=1).equivariant


def test_an_edit_is_mapped_back_however_large_unless_it_makes_new_coordinates():
    def overshoot(features, concept):
        eraser = tcr.erasers.leace(features, concept)
        return lambda rows: rows + 9 * (np.asarray(eraser(rows)) - rows)

    result = equivariance(overshoot, FEATURES, CONCEPT, maps=1)
    assert (result.equivariant, result.depths.tolist()) == (True, [0, 1])
    squashed = equivariance(lambda f, c: np.tanh, 10 * FEATURES, CONCEPT, maps=1)
    assert (squashed.equivariant, squashed.depths.tolist()) == (False, [0, -1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"eraser": lambda rows: rows}, "already fitted"),
        ({"conditions": [1]}, "above 1"),
        ({"conditions": [1e9]}, "at most"),
    ],
)
def test_bad_settings_are_refused(change, message):
    arguments = {"eraser": tcr.erasers.leace, "features": FEATURES, "concept": CONCEPT}
    with pytest.raises(ValueError, match=message):
        equivariance(**arguments | change)


@pytest.mark.slow
def test_examining_a_trained_eraser_stops_at_the_first_map_that_changes_it():
    features, concept, task, split = correlated()
    key, how = jax.random.key(0), {"task": task, "split": split, "procedure": "covariance"}
    guard = tcr.erasers.tcr_guard(features[:100], concept[:100], task=task[:100], key=key, steps=20)
    brief, whole = (tcr.audit.examine(guard, features, concept, maps=n, **how) for n in (2, 3))
    assert brief.equivariance.conditions.tolist() == [1, 100] and "test ended" in brief.notes[-1]
    assert whole.equivariance.discrepancies.shape == (4, 3) and not whole.notes
    assert not brief.equivariance.equivariant and not whole.equivariance.equivariant
    assert brief.scorecard.leakage == whole.scorecard.leakage
