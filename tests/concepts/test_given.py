import equinox as eqx
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tcrjax as tcr
from tests.oracles import directional_slope, leace_map, logistic_gain, r_squared
from tests.rows import correlated, three_classes

FEATURES, CONCEPT, TASK, _ = correlated()
# The task classes' gaps are nearly parallel, which multiplies float32's rounding by 240.
NEARLY_PARALLEL = 1e-3


def blocks(concept, task):
    """The columns 1[y = a](c - E[c | y = a]), written out."""
    return np.stack(
        [(task == a) * (concept - concept[task == a].mean()) for a in np.unique(task)], axis=1
    )


def largest_gap(features, concept, task):
    """Between the means of two concept classes, within one task class."""
    means = [
        [np.asarray(features)[(task == a) & (concept == c)].mean(0) for c in np.unique(concept)]
        for a in np.unique(task)
    ]
    return np.ptp(means, axis=1).max()


def within(features, concept, task):
    """The R² of a probe for each class, against each class's own mean."""
    classes = [task == own for own in np.unique(task)]
    scores = [r_squared(features[own], concept[own]) for own in classes]
    return np.average(scores, weights=[own.sum() * concept[own].var() for own in classes])


def test_the_mse_score_and_its_gradient_are_those_within_classes():
    def score(features):
        return tcr.describe(features, CONCEPT, given=TASK).scores[0]

    def oracle(features):
        return within(features, CONCEPT, TASK)

    value, gradient = jax.value_and_grad(score)(FEATURES)
    assert_allclose(value, oracle(FEATURES), 1e-4)
    assert abs(value - r_squared(FEATURES, CONCEPT)) > 0.05
    direction = np.random.default_rng(0).normal(size=FEATURES.shape)
    assert_allclose(
        np.vdot(gradient, direction), directional_slope(oracle, FEATURES, direction), 2e-3
    )
    assert tcr.describe(FEATURES, CONCEPT, tcr.MSE(given=TASK)).scores[0] == score(FEATURES)
    assert score(FEATURES * [0, 0, 0, 0] + TASK[:, None]) == 0
    assert tcr.describe(FEATURES, TASK, given=TASK).scores[0] == 0


def test_other_scores_are_averaged_within_classes_and_a_named_label_is_scored_plainly():
    labels = {"concept": CONCEPT, "task": TASK}
    described = tcr.describe(FEATURES, labels, tcr.BCE(C=1), given="task")
    within = [logistic_gain(FEATURES[a == TASK], CONCEPT[a == TASK], C=1) for a in (0, 1)]
    expected = [np.average(within, weights=np.bincount(TASK)), logistic_gain(FEATURES, TASK, C=1)]
    assert_allclose(described.scores, expected, 1e-3)
    assert described.interactions.tolist() == [[1, 0], [0, 1]]


def test_a_loss_refuses_a_reference_that_is_not_conditional():
    described = tcr.describe(FEATURES, CONCEPT, given=TASK)
    with pytest.raises(ValueError, match="Describe both in the same way"):
        tcr.loss(described, tcr.preserve(0), tcr.describe(FEATURES, CONCEPT))


@pytest.mark.slow
def test_an_edit_on_batches_erases_what_goes_beyond_the_task():
    fit = tcr.edit(
        FEATURES,
        {"concept": CONCEPT, "task": TASK},
        tcr.erase("concept") + tcr.preserve("task"),
        given="task",
        batch_size=100,
        transform=tcr.linear(4, 1, key=jax.random.key(1)),
        learning_rate=0.1,
        key=jax.random.key(0),
    )
    edited = fit.transform(FEATURES)
    assert r_squared(edited, blocks(CONCEPT, TASK)) < r_squared(FEATURES, blocks(CONCEPT, TASK)) / 8
    assert r_squared(edited, TASK) > 0.8 * r_squared(FEATURES, TASK)


def test_leace_makes_class_means_coincide_within_each_task_class():
    erased = tcr.erasers.leace(FEATURES, CONCEPT, given=TASK)(FEATURES)
    expected = leace_map(FEATURES, blocks(CONCEPT, TASK))(FEATURES)
    assert_allclose(erased, expected, atol=NEARLY_PARALLEL)
    pooled = tcr.erasers.leace(FEATURES, CONCEPT, given=TASK, pooled=True)(FEATURES)
    assert np.abs(pooled - expected).max() > 1
    plain = tcr.erasers.leace(FEATURES, CONCEPT)(FEATURES)
    assert largest_gap(erased, CONCEPT, TASK) < 1e-4 < 0.5 < largest_gap(plain, CONCEPT, TASK)


def test_leace_given_with_many_classes_weights_and_gaps_equals_the_rows_written_out():
    features = correlated(width=8).features
    concept, weights = three_classes(features), np.arange(200) % 3
    unknown = np.arange(200) % 7 == 0
    given = tcr.labels(np.where(unknown, -100, TASK), ignore=-100)
    eraser = tcr.erasers.leace(features, concept, given=given, weights=weights, pooled=False)
    rows = np.repeat(np.arange(200), weights * ~unknown)
    columns = np.hstack([blocks(concept[rows] == c, TASK[rows]) for c in range(3)])
    assert_allclose(eraser(features), leace_map(features[rows], columns)(features), atol=2e-4)


@pytest.mark.parametrize("given", [TASK, FEATURES[:, 1]], ids=["classes", "continuous"])
def test_pooling_erases_the_one_residual(given):
    residual = CONCEPT - np.polyval(np.polyfit(given, CONCEPT, 1), given)
    eraser = tcr.erasers.leace(FEATURES, CONCEPT, given=given, pooled=True)
    assert_allclose(eraser(FEATURES), leace_map(FEATURES, residual)(FEATURES), atol=1e-4)


def test_many_small_classes_are_pooled_unless_asked():
    def shape(**options):
        fit = eqx.filter_eval_shape(lambda: tcr.erasers.leace(FEATURES, CONCEPT, **options))
        return fit.stages[0].read.shape

    assert shape(given=np.arange(200) % 25) == (4, 1)
    assert shape(given=np.arange(200) % 5, pooled=False) == (4, 5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"given": TASK[:5]}, "`given` has shape"),
        ({"given": "task"}, "Name one of several"),
        ({"given": np.c_[TASK, TASK]}, "intersect"),
        ({"given": FEATURES[:, 1], "score": tcr.BCE()}, "Bin it"),
        ({"given": TASK, "score": tcr.MSE(given=TASK)}, "Keep one"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        tcr.describe(FEATURES, CONCEPT, **options)


@pytest.mark.parametrize("count", [2, 4, 25])
def test_a_concept_that_each_class_shows_perfectly_scores_one(count):
    classes = np.arange(200) % count
    perfect = (CONCEPT + 5 * classes)[:, None] + 0 * FEATURES
    assert_allclose(tcr.describe(perfect, CONCEPT, given=classes).scores, 1, atol=1e-3)
    assert tcr.describe(perfect, CONCEPT, given=classes + 0.5).scores[0] > 0.999


def test_opposite_directions_in_two_classes_are_both_read():
    flipped = (CONCEPT ^ TASK)[:, None] + 0 * FEATURES
    assert_allclose(tcr.describe(flipped, CONCEPT, given=TASK).scores, 1, atol=1e-3)


@pytest.mark.parametrize("count", [4, 500])
def test_noise_given_a_label_has_an_adjusted_score_near_zero(count):
    random = np.random.default_rng(0)
    noise, concept = random.normal(size=(2000, 100)), random.integers(0, 2, 2000)
    found = tcr.describe(noise, concept, given=np.arange(2000) % count)
    assert found.scores[0] > 0.05 > 0.03 > found.adjusted[0]
    assert_allclose(found.chance, 400 / 1996 if count == 4 else 100 / 1500, 0.01)


def test_weights_that_add_up_to_one_erase_as_much_as_ones_and_are_refused_by_probes():
    random = np.random.default_rng(0)
    concept, task = random.integers(0, 2, 3000), random.integers(0, 3, 3000)
    features = random.normal(size=(3000, 8)) + 3 * concept[:, None] * np.eye(8)[task]
    features += 3 * np.eye(8)[4 + task]
    light = np.full(3000, 1 / 3000)
    erased = tcr.erasers.leace(features, concept, given=task, weights=light)(features)
    assert largest_gap(erased, concept, task) < 1e-3 < 2 < largest_gap(features, concept, task)
    for score in (tcr.MSE(adjusted=True), tcr.BCE()):
        with pytest.raises(ValueError, match="to a mean of 1"):
            tcr.describe(FEATURES, CONCEPT, score, weights=np.full(200, 1 / 200))
