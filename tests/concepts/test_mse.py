import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import ortho_group

import tcrjax as tcr
from tests.oracles import directional_slope, leace_map, r_squared
from tests.rows import C, X, Y, correlated, three_classes

FEATURES, CONCEPT, TASK, _ = correlated()
KINDS = three_classes(FEATURES)
AGE = FEATURES[:, 1] - FEATURES[:, 2] + np.random.default_rng(2).normal(size=200)
MIXED = {"c": CONCEPT, "b": KINDS, "a": AGE, "d": TASK}
COLUMNS = [AGE, np.eye(3)[KINDS], CONCEPT, TASK]


def reference_interactions(features):
    """Interference by its definition: erase, refit, and average the two directions."""
    lost = [
        [
            1 - r_squared(leace_map(features, i)(features), j) / r_squared(features, j)
            for j in COLUMNS
        ]
        for i in COLUMNS
    ]
    return (np.array(lost) + np.array(lost).T) / 2


@pytest.mark.parametrize("interaction", [tcr.Overlap(), tcr.Interference()])
def test_scores_and_interactions_equal_scikit_learn(interaction):
    described = tcr.describe(FEATURES, MIXED, interaction=interaction)
    scores = np.array([r_squared(FEATURES, column) for column in COLUMNS])
    interactions = reference_interactions(FEATURES.astype(float))
    assert described.names == ("a", "b", "c", "d")
    assert_allclose(described.scores, scores, atol=1e-5)
    assert_allclose(described.interactions, interactions, atol=1e-4)
    assert_allclose(described.saddles, np.minimum.outer(scores, scores) * interactions, atol=1e-4)
    assert abs(r_squared(FEATURES, KINDS) - scores[1]) > 0.1, "class ids are not one numeric column"


def test_unnormalised_and_adjusted_scores():
    plain = r_squared(FEATURES, AGE)
    assert_allclose(tcr.describe(FEATURES, AGE, tcr.MSE(False)).scores, plain * AGE.var(), 1e-5)
    repeated = FEATURES[:, [0, 1, 2, 0]]
    expected = 1 - (1 - r_squared(repeated, AGE)) * 199 / (199 - 3)
    assert_allclose(tcr.describe(repeated, AGE, tcr.MSE(adjusted=True)).scores, expected, 1e-5)


def test_wide_features_score_one_and_their_table_says_that_it_means_nothing():
    described = tcr.describe(np.random.default_rng(0).normal(size=(6, 20)), C)
    assert_allclose(described.scores, 1, atol=1e-4)
    assert "too few rows" in str(described)


def test_a_table_leads_with_a_score_that_noise_does_not_inflate():
    random = np.random.default_rng(0)
    noise, concept = random.normal(size=(1000, 200)), random.integers(0, 2, 1000)
    for rows in (noise, noise + np.outer(concept, np.eye(200)[0] * 2)):
        plain = r_squared(rows, concept)
        for described in (tcr.describe(rows, concept), tcr.describe(tcr.moments(rows, concept))):
            first, second = map(float, str(described).splitlines()[-1].split()[1:3])
            assert_allclose([first, second], [max(1 - (1 - plain) * 999 / 799, 0), plain], 0, 2e-4)
            assert second > 0.15 and (first < 0.03) == (rows is noise)


@pytest.mark.parametrize(
    "features",
    [
        X + 100_000,
        X * [1e-6, 1e6],
        X * 1e-12,
        np.column_stack([X, X.sum(1), X[:, 0], np.full(6, 7)]),
        np.column_stack([X * [1e-5, 1e4], X[:, 1] * 3e4, np.zeros(6), np.full(6, 0.1)]),
        X.astype(np.float16),
    ],
)
def test_offsets_units_and_dependent_columns_change_nothing(features):
    assert_allclose(tcr.describe(features, C).scores, [17 / 24], atol=1e-5)


def test_constant_features_and_concepts_score_zero_with_finite_gradients():
    def total(features, concepts):
        described = tcr.describe(features, concepts)
        return described.diagram.sum() + described.interactions.sum(), described

    slope = jax.jit(jax.grad(total, has_aux=True))
    gradient, described = slope(jnp.tile(jnp.array([3.0, -2]), (6, 1)), np.stack([C, Y], 1) == 1)
    assert not described.diagram.any() and not described.interactions.any() and not gradient.any()
    gradient, described = slope(X, np.stack([C, 0 * C], 1) == 1)
    assert_allclose(described.scores, [17 / 24, 0], atol=1e-5)
    assert np.isfinite(gradient).all()


def test_gradient_at_repeated_eigenvalues_in_both_modes():
    corners = jnp.array([(1.0, 1), (1, -1), (-1, 1), (-1, -1)])

    def score(features):
        return tcr.describe(features, [1, 0, 0, 0]).scores[0]

    expected = np.array([(1, 1), (-1, -1), (-1, -1), (1, 1)]) / 6
    assert_allclose(score(corners), 2 / 3, rtol=1e-5)
    assert_allclose(jax.jit(jax.grad(score))(corners), expected, atol=1e-6)
    assert_allclose(jax.jit(jax.jacfwd(score))(corners), expected, atol=1e-6)


def test_first_and_second_derivatives_equal_finite_differences():
    direction = np.random.default_rng(0).normal(size=FEATURES.shape)

    def reference(step):
        moved = FEATURES + step * direction
        return sum(r_squared(moved, c) for c in COLUMNS) + reference_interactions(moved).sum()

    def ours(step):
        described = tcr.describe(FEATURES + step * direction, MIXED)
        return described.scores.sum() + described.interactions.sum()

    slope, curvature = jax.jit(lambda step: jax.jvp(jax.grad(ours), (step,), (1.0,)))(0.0)
    assert_allclose(slope, directional_slope(reference, 0, 1), rtol=1e-3)
    assert_allclose(curvature, (reference(1e-3) - 2 * reference(0) + reference(-1e-3)) / 1e-6, 1e-2)


def test_affine_invariance():
    original = tcr.describe(FEATURES, MIXED).diagram
    for seed in range(20):
        left, right = ortho_group.rvs(4, 2, random_state=seed)
        mapped = FEATURES @ (left * np.geomspace(0.1, 10, 4)) @ right + 50 * left[0]
        assert_allclose(tcr.describe(mapped, MIXED).diagram, original, atol=2e-4)
    assert np.abs(tcr.describe(np.tanh(FEATURES), MIXED).diagram - original).max() > 0.02


def test_stability():
    """The diagram moves no more than the mesh, and the mesh in proportion to the features."""
    original = tcr.describe(FEATURES, MIXED)
    for seed in range(10):
        direction = np.random.default_rng(seed).normal(size=FEATURES.shape)
        for size in (1e-3, 1e-2, 1e-1):
            moved = tcr.describe(FEATURES + size * direction, MIXED)
            distance = tcr.topology.bottleneck(original.diagram, moved.diagram)
            assert 0 < distance <= np.abs(moved.saddles - original.saddles).max() + 1e-7
            assert distance <= 0.02 * size * np.linalg.norm(direction)


def test_corollary_1_the_diagram_moves_in_proportion_to_a_networks_weights():
    weights, direction = np.random.default_rng(0).normal(size=(2, 4, 4))

    def ratios(activation):
        first, *moved = (
            tcr.describe(activation(FEATURES @ (weights + size * direction)), MIXED).diagram
            for size in (0, 1e-3, 1e-2)
        )
        return np.array([tcr.topology.bottleneck(first, one) for one in moved]) / [1e-3, 1e-2]

    smooth = ratios(np.tanh)
    assert_allclose(smooth[0], smooth[1], rtol=0.2)
    # A network that jumps at these weights is not Lipschitz in them, and no constant serves.
    start = FEATURES @ weights
    jumping = ratios(lambda rows: np.tanh(rows) + np.sign(rows - start))
    assert jumping[0] > 5 * jumping[1] > 5 * smooth[1]
