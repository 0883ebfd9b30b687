"""The erasure criteria as scores, and the propositions of the paper's Appendices D and E.

Proposition 6 and the KRaM correspondence are also tested against the erasers' own losses.
"""

import dataclasses
import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist, pdist
from sklearn.metrics import log_loss

import tcrjax as tcr
from tcrjax.numerics import fourier_features
from tests.oracles import logistic
from tests.rows import correlated, three_classes

KEY = jax.random.key(0)
FEATURES, CONCEPT, TASK, _ = correlated()
THREE = three_classes(FEATURES)
PAIR = {"concept": CONCEPT, "task": TASK}
CRITERIA = [tcr.Covariance(), tcr.MMD(), tcr.HSIC(), tcr.RateDistortion()]
each_criterion = pytest.mark.parametrize("score", CRITERIA, ids=lambda one: type(one).__name__)


def covariance(features, labels):
    return (labels - labels.mean(0)).T @ np.asarray(features, float) / len(labels)


def mmd_squared(first, second):
    scale = pdist(np.r_[first, second], "sqeuclidean").mean()

    def mean_kernel(squares):
        return sum(np.exp(-squares / (2.0**j * scale)) for j in range(-2, 3)).mean()

    within = sum(mean_kernel(pdist(rows, "sqeuclidean")) for rows in (first, second))
    return within - 2 * mean_kernel(cdist(first, second, "sqeuclidean"))


def gaussian(rows):
    return np.exp(-cdist(rows, rows, "sqeuclidean") / (2 * rows.var(axis=0).sum()))


def hsic(first, second):
    centring = np.eye(len(first)) - 1 / len(first)
    return np.trace(first @ centring @ second @ centring) / len(first) ** 2


def score_of(features, concept, score, weights=None):
    return float(tcr.describe(features, concept, score=score, weights=weights).scores[0])


def test_mmd_of_three_classes_matches_the_definition():
    pairs = itertools.combinations([FEATURES[label == THREE] for label in range(3)], 2)
    expected = sum(itertools.starmap(mmd_squared, pairs))
    described = tcr.describe(FEATURES, THREE, score=tcr.MMD())
    assert_allclose(tcr.loss(described, tcr.erase(0), q=2), expected, rtol=1e-4)


def test_hsic_matches_the_definition_for_classes_and_vectors():
    vectors = FEATURES[:, :2] ** 2
    scores = tcr.describe(FEATURES, {"a": THREE, "b": vectors}, score=tcr.HSIC()).scores
    labels = THREE[:, None] == THREE, gaussian(vectors)
    assert_allclose(scores, [hsic(gaussian(FEATURES), kernel) for kernel in labels], rtol=1e-3)


@pytest.mark.parametrize("count", [200, 10], ids=["by class", "by pairs"])
def test_rate_distortion_matches_equations_20_and_22(count):
    features, three, vectors = FEATURES[:count], THREE[:count], FEATURES[:count, :2]
    rows = features - features.mean(1, keepdims=True, dtype=float)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    distances = cdist(vectors, vectors, "cosine")

    def rate(kernel):
        matrix = np.eye(count) + 4 / (count * 0.5) * rows @ rows.T * kernel
        return np.linalg.slogdet(matrix)[1] / 2 / np.log(2)

    kernels = three[:, None] == three, 1, np.exp(-distances / (0.25 * distances.mean()))
    concepts = {"a": three, "b": np.zeros(count, int), "c": vectors}
    scores = tcr.describe(features, concepts, score=tcr.RateDistortion()).scores
    assert_allclose(scores, [rate(np.eye(count)) - rate(k) for k in kernels], rtol=1e-3)


@pytest.mark.parametrize("score", [tcr.MMD(), tcr.HSIC()], ids=["MMD", "HSIC"])
def test_kernel_scores_see_what_leace_leaves_in_any_units(score):
    noise = np.random.default_rng(1).normal(size=(200, 4)).astype(np.float32)
    spread = noise * np.float32(np.where(CONCEPT, 3, 1))[:, None]
    guarded = np.asarray(tcr.erasers.leace(spread, CONCEPT)(spread))
    seen = score_of(guarded, CONCEPT, score)
    assert seen > 5 * score_of(noise, CONCEPT, score)
    rotation = np.linalg.qr(noise[:4])[0]
    assert_allclose(score_of(1e4 * (guarded @ rotation + 100), CONCEPT, score), seen, rtol=1e-3)
    assert score_of(0 * noise + 3, CONCEPT, score) == 0


@each_criterion
def test_weights_repeat_and_mask_rows(score):
    weights = np.tile([2, 0, 1, 1], 50)
    repeated = np.repeat(np.arange(200), weights)
    spoiled = np.where(weights[:, None] == 0, np.float32("nan"), FEATURES)
    expected = score_of(FEATURES[repeated], CONCEPT[repeated], score)
    assert_allclose(score_of(spoiled, CONCEPT, score, weights), expected, rtol=1e-4)
    assert abs(score_of(FEATURES, CONCEPT, score) / expected - 1) > 1e-3


@each_criterion
def test_gradient_matches_finite_differences_and_nan_is_flagged(score):
    def described(features):
        return tcr.describe(features, CONCEPT, score=score)

    gradient = jax.jit(jax.grad(lambda features: described(features).scores[0]))
    slopes = np.asarray(gradient(FEATURES))
    step = 0.02 * slopes / np.abs(slopes).max()
    change = described(FEATURES + step).scores[0] - described(FEATURES - step).scores[0]
    assert_allclose(change / 2, np.vdot(slopes, step), rtol=0.02)
    assert np.isfinite(gradient(0 * FEATURES)).all()
    assert np.isnan(gradient(FEATURES * np.float32([1, 1, 1, np.nan]))).any()


@pytest.mark.parametrize("score", CRITERIA[1:], ids=["MMD", "HSIC", "RateDistortion"])
@pytest.mark.slow
def test_edit_lowers_the_score(score):
    fit = tcr.edit(FEATURES, CONCEPT, tcr.erase(0), key=KEY, score=score, steps=50, q=1)
    assert fit.status == tcr.Status.OK
    # Rate-distortion has a floor, where each class fills the 3 directions that normalising leaves.
    floor = 100 * np.log2(1.04) - 3 * np.log2(1 + 4 / 3) if score == CRITERIA[3] else 0
    assert fit.after.scores[0] - floor < (fit.before.scores[0] - floor) / 2


def test_refusals():
    many = np.zeros((8193, 3), np.float32)
    for score in CRITERIA[1:]:
        with pytest.raises(ValueError, match="at most 8,192"):
            tcr.describe(many, many[:, 0], score=score)
    with pytest.raises(ValueError, match="at most 100,"):
        tcr.describe(FEATURES, CONCEPT, score=tcr.HSIC(max_rows=100))
    with pytest.raises(ValueError, match="needs classes"):
        tcr.describe(FEATURES, FEATURES[:, 0], score=tcr.MMD())
    with pytest.raises(ValueError, match="mean of 1"):
        tcr.describe(FEATURES, CONCEPT, score=tcr.MMD(), weights=np.full(200, 1 / 200))
    with pytest.raises(ValueError, match="fewer than 3"):
        tcr.describe(FEATURES[:, :2], CONCEPT, score=tcr.RateDistortion())


@pytest.mark.parametrize("q", [1, 2])
def test_proposition_2_signatures_give_a_metric(q):
    points, signatures = np.random.default_rng(0).random((2, 8, 1, 2))
    points[1] = points[0]

    def distance(a, b, own, other):
        cost = tcr.topology.transport_cost(a, b, q, pairs=[(0, 0)], signatures=(own, other))
        return cost ** (1 / q)

    first, second = np.indices((8, 8)).reshape(2, -1)
    arguments = points[first], points[second], signatures[first], signatures[second]
    table = np.asarray(jax.jit(jax.vmap(distance))(*arguments)).reshape(8, 8)
    assert_allclose(table, table.T, atol=1e-6)
    assert ((table == 0) == np.eye(8, dtype=bool)).all()
    assert (table[:, None] <= table[:, :, None] + table[None] + 1e-6).all()


def test_a_signature_costs_nothing_against_the_diagonal():
    signatures = np.float32([[100, 100]]), np.zeros((0, 2), np.float32)
    cost = tcr.topology.transport_cost([(1, 4)], np.zeros((0, 2)), 2, signatures=signatures)
    assert_allclose(cost, 2 * 1.5**2, rtol=1e-6)


@pytest.mark.parametrize("q", [1, 2])
def test_proposition_3_equal_saddles_leave_a_sum_over_concepts(q):
    own, other = (
        dataclasses.replace(tcr.describe(x, PAIR, tcr.Covariance()), saddles=np.zeros((2, 2)))
        for x in (FEATURES, FEATURES[:, ::-1] / 2)
    )
    moves = np.linalg.norm(own.signatures - other.signatures, axis=1)
    expected = (np.abs(own.scores - other.scores) ** q + (0.3 * moves) ** q).sum()
    for target in (
        tcr.match(other, signature_weight=0.3),
        tcr.preserve(0, 1, signature_weight=0.3),
    ):
        assert_allclose(tcr.loss(own, target, other, q), expected, rtol=1e-5)


def test_proposition_4_zero_cost_means_the_constraints_of_leace_and_splince():
    before = tcr.describe(FEATURES, PAIR, tcr.Covariance())
    assert_allclose(before.signatures, covariance(FEATURES, np.c_[CONCEPT, TASK]), atol=1e-5)
    guard = tcr.erase("concept", signature_weight=1)
    both = guard + tcr.preserve("task", signature_weight=1)

    def met(features, target):
        return bool(tcr.loss(tcr.describe(features, PAIR, tcr.Covariance()), target, before) < 1e-9)

    least = tcr.erasers.leace(FEATURES, CONCEPT)(FEATURES)
    keeping = tcr.erasers.splince(FEATURES, CONCEPT, task=TASK)(FEATURES)
    assert [met(x, guard) for x in (FEATURES, least, keeping)] == [False, True, True]
    assert [met(x, both) for x in (FEATURES, least, keeping)] == [False, False, True]
    # The norm alone is weaker: a reflection keeps it and changes the covariance.
    assert met(-keeping, guard + tcr.preserve("task")) and not met(-keeping, both)

    fit = tcr.edit(
        FEATURES,
        PAIR,
        both,
        key=KEY,
        score=tcr.Covariance(),
        transform=tcr.linear(4, key=KEY),
        learning_rate=0.1,
    )
    reached = covariance(fit.transform(FEATURES), np.c_[CONCEPT, TASK])
    assert_allclose(reached, [np.zeros(4), before.signatures[1]], atol=0.01)


def test_proposition_5_erasing_the_bce_score_maximises_the_adversarys_loss():
    directions = np.random.default_rng(0).normal(size=(5, 4)) + np.array([2, 0, 0, 0])
    costs, losses = [], []
    for direction in (*directions, covariance(FEATURES, CONCEPT)):
        rows = FEATURES - np.outer(FEATURES @ direction, direction) / (direction @ direction)
        described = tcr.describe(rows, CONCEPT, score=tcr.BCE(C=1e3))
        costs.append(float(tcr.loss(described, tcr.erase(0), q=2)))
        probe = logistic(C=1e6, tol=1e-8).fit(rows, CONCEPT)
        losses.append(log_loss(CONCEPT, probe.predict_proba(rows)))
    assert np.argsort(costs).tolist() == np.argsort(losses)[::-1].tolist()
    assert np.argmin(costs) == 5
    assert_allclose(
        np.sqrt(costs) + losses, log_loss(CONCEPT, np.full(200, CONCEPT.mean())), atol=1e-4
    )


def test_obliviators_covariance_of_random_features_estimates_hsic():
    frequencies = np.random.default_rng(0).normal(size=(4, 20_000)) / 2
    lifted = np.asarray(jax.jit(fourier_features)(FEATURES, frequencies))
    kernel = np.exp(-cdist(FEATURES, FEATURES, "sqeuclidean") / (2 * 2**2))
    assert_allclose(lifted @ lifted.T, kernel, atol=0.03)
    estimate = (covariance(lifted, np.eye(2)[CONCEPT]) ** 2).sum()
    assert_allclose(score_of(FEATURES, CONCEPT, tcr.HSIC(bandwidth=2.0)), estimate, rtol=0.03)


@pytest.mark.slow
def test_obliviator_lowers_the_concepts_hsic_and_raises_the_tasks_share():
    def scores(rows):
        return tcr.describe(rows, PAIR, tcr.HSIC()).scores

    def erased(key):
        settings = {"task": TASK, "key": key, "rounds": 2, "random_features": 64}
        return tcr.erasers.obliviator(FEATURES, CONCEPT, **settings)(FEATURES)

    concept, task = scores(FEATURES)
    concepts, tasks = np.transpose([scores(erased(key)) for key in jax.random.split(KEY, 5)])
    # Both gains vary fourfold with the key, so one key says little.
    assert np.median(concepts) < concept / 10
    assert np.median(tasks / concepts) > 5 * task / concept
