"""Conditional erasure removes the directions that the rows support, and so keeps the task."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import tcrjax as tcr
from tests.oracles import directional_slope


def shifted(tasks, classes, directions=1, rows=6000, width=64):
    """The concept's shift is one of a few `directions`, by the task class."""
    random = np.random.default_rng(0)
    task, concept = random.integers(tasks, size=rows), random.integers(classes, size=rows)
    features = random.normal(size=(rows, width))
    features += random.normal(size=(tasks, width))[task] * 3 / width**0.5
    shifts = random.normal(size=(directions, classes, width)) * 2 / width**0.5
    return (features + shifts[task % directions, concept]).astype(np.float32), concept, task


def accuracy(features, task):
    half = len(task) // 2
    rows = np.asarray(features) + 1e-3 * np.random.default_rng(0).normal(size=features.shape)
    head = LinearDiscriminantAnalysis().fit(rows[:half], task[:half])
    return head.score(rows[half:], task[half:])


def gaps(features, concept, task):
    features = np.asarray(features)
    means = [[features[(task == a) & (concept == c)].mean(0) for c in (0, 1)] for a in set(task)]
    return np.diff(means, axis=1)[:, 0]


def removed(eraser):
    return round(len(eraser.matrix) - float(np.trace(eraser.matrix)))


@pytest.mark.parametrize(
    ("tasks", "classes"),
    [(60, 2), *(pytest.param(*own, marks=pytest.mark.slow) for own in [(28, 2), (10, 5)])],
)
def test_one_shared_direction_costs_the_task_nothing(tasks, classes):
    features, concept, task = shifted(tasks, classes)
    eraser = tcr.erasers.leace(features, concept, given=task)
    assert (removed(eraser), eraser.settings["pooled"]) == (classes - 1, 1)
    assert accuracy(eraser(features), task) > accuracy(features, task) - 0.03
    each = tcr.erasers.leace(features, concept, given=task, pooled=False)
    assert accuracy(each(features), task) < accuracy(features, task) - 0.15


def test_directions_that_classes_share_are_found_and_no_others():
    features, concept, task = shifted(60, 2, directions=3)
    eraser = tcr.erasers.leace(features, concept, given=task)
    assert removed(eraser) == 3
    for rows, low, high in [(eraser(features), 0, 0.2), (features, 2, 4)]:
        shared = gaps(rows, concept, task).reshape(20, 3, -1).mean(axis=0)
        assert low < np.linalg.norm(shared, axis=1).max() < high


def test_a_direction_for_each_class_is_removed_exactly():
    features, concept, task = shifted(60, 2)
    features += 6 * np.eye(64, dtype=np.float32)[task] * (2 * concept[:, None] - 1)
    eraser = tcr.erasers.leace(features, concept, given=task)
    assert eraser.settings["pooled"] == 0
    assert np.abs(gaps(eraser(features), concept, task)).max() < 1e-3


@pytest.mark.slow
def test_noise_that_costs_little_is_removed_too():
    features, concept, task = shifted(2, 2)
    eraser = tcr.erasers.leace(features, concept, given=task)
    assert np.abs(gaps(eraser(features), concept, task)).max() < 1e-4


@pytest.mark.slow
def test_the_gradient_follows_the_chosen_directions():
    features, concept, task = shifted(6, 2, directions=2, rows=1200, width=12)
    features = features.astype(float)
    direction = np.random.default_rng(1).normal(size=features.shape)

    def moved(rows):
        return (tcr.erasers.leace(rows, concept, given=task).matrix[:3] ** 2).sum()

    with jax.enable_x64():
        assert removed(tcr.erasers.leace(features, concept, given=task)) == 2
        slope = np.vdot(jax.grad(moved)(features), direction)
        assert_allclose(slope, directional_slope(moved, features, direction), 1e-4)


@pytest.mark.slow
def test_the_guard_keeps_many_task_classes():
    features, concept, task = shifted(60, 2)
    key = jax.random.key(0)
    eraser = tcr.erasers.tcr_guard(features, concept, task=task, key=key, strength=0.0, steps=5)
    assert accuracy(eraser(features), task) > accuracy(features, task) - 0.03


def test_a_task_beside_the_given_label_keeps_its_directions():
    def lowest(use_task):
        kept = []
        for seed in range(10):
            random = np.random.default_rng(seed)
            given, (concept, task) = random.integers(0, 3, 2000), random.integers(0, 2, (2, 2000))
            shifts = np.c_[2 * concept, 2 * given, 3 * task, np.zeros((2000, 3))]
            rows = (random.normal(size=(2000, 6)) + shifts).astype(np.float32)
            eraser = tcr.erasers.leace(rows, concept, given=given, task=task if use_task else None)
            kept.append(np.corrcoef(np.asarray(eraser(rows))[:, 2], task)[0, 1])
        return min(kept)

    assert lowest(False) < 0.7 < 0.8 < lowest(True)
