import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tcrjax as tcr
from tcrjax.erasers import kram
from tests.erasers.methods import CONCEPT, FEATURES, KEY, PARTLY, THREE, held_out_accuracy


def shifted(seed):
    random = np.random.default_rng(seed)
    concept, task = random.integers(0, 2, (2, 1400))
    features = random.normal(size=(1400, 16)) + 4 * np.c_[concept, task, np.zeros((1400, 14))]
    return features.astype(np.float32), concept, task


def normalised(rows):
    rows = np.asarray(rows, np.float64)
    return (rows - rows.mean(1, keepdims=True)) / rows.std(1, keepdims=True)


def rate(rows, gain, kernel=1):
    return np.linalg.slogdet(np.eye(len(rows)) + gain * rows @ rows.T * kernel)[1] / 2


def test_hides_the_concept_from_a_nonlinear_probe_and_keeps_the_task():
    (train, concept, task), (test, test_concept, test_task) = shifted(0), shifted(1)
    eraser = kram(train, concept, key=KEY)
    assert held_out_accuracy(np.asarray, train, concept, test, test_concept) > 0.95
    assert held_out_accuracy(eraser, train, concept, test, test_concept) < 0.62
    assert held_out_accuracy(eraser, train, task, test, test_task) > 0.85


def test_the_authors_objective_for_several_kinds_of_concept():
    values, known = FEATURES[:, 0], PARTLY >= 0
    concepts = {"a": THREE, "b": tcr.labels(PARTLY, ignore=-100), "c": values}
    frozen = kram(FEATURES, concepts, key=KEY, steps=1, learning_rate=0, rate_weight=2)
    inputs, outputs = np.asarray(frozen.stages[0](FEATURES), float), normalised(frozen(FEATURES))
    distances = np.abs(values[:, None] - values)
    kernels = [
        THREE[:, None] == THREE,
        (PARTLY[:, None] == PARTLY) & known,
        np.exp(-distances / (0.25 * distances.mean())),
    ]
    spread = np.mean([rate(outputs, 200 / (4 * 0.5), kernel) for kernel in kernels])
    drift = abs(rate(outputs, 4 / (200 * 0.5)) - rate(inputs, 4 / (200 * 0.5)))
    assert_allclose(frozen.history[0], 2 * drift - spread, rtol=2e-3)


def test_the_published_objective_is_a_cost_on_two_rate_distortion_scores():
    frozen = kram(FEATURES, CONCEPT, key=KEY, version="published", steps=1, learning_rate=0)
    concepts = {"concept": CONCEPT, "rate": np.zeros(200, int)}
    before, after = (
        tcr.describe(transform(FEATURES), concepts, score=tcr.RateDistortion())
        for transform in (frozen.stages[0], frozen)
    )
    cost = tcr.loss(after, tcr.erase("concept") + 0.7 * tcr.preserve("rate"), before, q=1)
    bound = 200 / 2 * np.log2(1 + 4 / (200 * 0.5))
    assert_allclose(cost - bound, frozen.history[0], atol=1e-4)
    assert abs(after.scores[1] - before.scores[1]) > 0.01


def test_spread_sets_the_inputs_scale_and_anneal_lowers_the_rate():
    fit = functools.partial(kram, FEATURES, CONCEPT, key=KEY, steps=1, learning_rate=0)
    assert_allclose(
        fit(spread=0.01).stages[0](FEATURES) * 100, fit().stages[0](FEATURES), atol=1e-5
    )
    # Both take the same first step, and halfway down its cosine the second is half as long.
    start = fit().stages[1].layers[0].matrix
    one, plain, annealed = (
        fit(steps=steps, learning_rate=1e-4, anneal=anneal).stages[1].layers[0].matrix - start
        for steps, anneal in ((1, 0), (2, 0), (2, 1))
    )
    assert_allclose(annealed - one, (plain - one) / 2, atol=1e-6)
    assert np.abs(plain - one).max() > 1e-4


def test_stops_at_the_first_check_within_the_leakage_limit():
    (train, concept, _), (val, val_concept, _) = shifted(0), shifted(1)
    rows, labels, split = np.r_[train, val], np.r_[concept, val_concept], np.repeat([0, 1], 1400)
    split[-1] = 2
    validation = val[:-1], val_concept[:-1]

    def fit(limit):
        eraser = kram(train, concept, key=KEY, validation=validation, leakage_limit=limit)
        found = tcr.evaluation.evaluate(eraser(rows), labels, split=split)
        updates = (eraser.history != eraser.history[-1]).sum() + 1
        return updates, max(abs(found.train.leakage), abs(found.val.leakage))

    first, leakage = fit(1.0)
    later, less = fit(float(leakage) - 0.01)
    assert first == 50 < later < 500 and later % 50 == 0 and less <= leakage - 0.01
    assert fit(0.0)[0] == 500


def test_refusals():
    with pytest.raises(ValueError, match="fewer than 3"):
        kram(FEATURES[:, :2], CONCEPT, key=KEY)
    with pytest.raises(ValueError, match="`version`"):
        kram(FEATURES, CONCEPT, key=KEY, version="paper")
