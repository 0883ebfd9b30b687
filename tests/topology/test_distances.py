import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gudhi import hera
from gudhi.wasserstein import wasserstein_distance
from numpy.testing import assert_allclose

from tcrjax.topology import bottleneck, matching, transport_cost, wasserstein
from tests.oracles import directional_slope


def diagrams(seed, ties=False):
    random = np.random.default_rng(seed)
    points = [np.sort(random.random((count, 2)), axis=1) for count in (3, 5)]
    return [(np.round(p * 4) / 4 if ties else p).astype("f4") for p in points]


def gudhi_wasserstein(a, b, q):
    return wasserstein_distance(np.asarray(a, float), np.asarray(b, float), order=q, internal_p=q)


@pytest.mark.parametrize("q", [1, 2, 3.5])
def test_wasserstein_equals_gudhi(q):
    for seed in range(60):
        a, b = diagrams(seed, ties=seed % 2)
        assert_allclose(wasserstein(a, b, q), gudhi_wasserstein(a, b, q), atol=1e-6)
    assert abs(wasserstein(a, b / 2, q) - gudhi_wasserstein(a, b, q)) > 1e-3


def test_bottleneck_equals_gudhi():
    # Through Hera: GUDHI 3.13's default solver is above the brute-force optimum on three of these.
    for seed in range(60):
        a, b = diagrams(seed, ties=seed % 2)
        assert_allclose(bottleneck(a, b), hera.bottleneck_distance(a, b, delta=0), atol=1e-6)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_scale_neither_overflows_nor_vanishes(scale):
    a, b = diagrams(0)
    assert_allclose(wasserstein(a * scale, b * scale), scale * wasserstein(a, b), rtol=1e-5)


def test_repeated_point_under_the_lq_ground_metric():
    a, b = [(1, 4)], [(1, 4), (1, 4)]
    assert_allclose(
        [wasserstein(a, b, 1), wasserstein(a, b), bottleneck(a, b)], [3, 2.12132, 1.5], 1e-5
    )
    assert_allclose(wasserstein(b, a), 2.12132, 1e-5)


def test_one_huge_point_does_not_swamp_the_matching():
    a, b = [(0, 1), (1, 3), (0, 1e9)], [(5, 7), (8, 12), (2, 1e9)]
    assert_allclose([wasserstein(a, b), bottleneck(a, b)], [16.5**0.5, 2], rtol=1e-6)


def test_empty_and_single_diagrams():
    empty, b = np.zeros((0, 2)), [(0.75, 1)]
    for pair in ((empty, b), (b, empty)):
        found = bottleneck(*pair), wasserstein(*pair, q=1), wasserstein(*pair)
        assert_allclose(found, [0.125, 0.25, 0.176777], rtol=1e-5)
    assert wasserstein(empty, empty) == bottleneck([], []) == wasserstein([(1, 4)], [(1, 4)]) == 0


@pytest.mark.parametrize("distance", [wasserstein, bottleneck])
def test_infinite_and_nan_points(distance):
    b = np.array([(0, 2), (1, 5)], "f4")
    batch = np.array([[(1, 2), (0, np.inf)], np.full((2, 2), np.nan), [(0, 2), (1, 4)]], "f4")
    with pytest.raises(ValueError, match=r"`a`.*row 1"):
        distance(batch[0], b)
    assert_allclose(jax.jit(jax.vmap(distance, (0, None)))(batch, b), [np.nan, np.nan, 1])


def test_gradient_is_finite_where_points_coincide():
    a, b = jnp.array([(0.0, 2), (1, 4)]), jnp.array([(0.0, 2), (1, 5)])
    slope = jax.jit(jax.grad(wasserstein))
    assert_allclose(slope(a, b), [(0, 0), (0, -1)])
    assert not slope(a, a).any()
    assert not jax.grad(lambda x: transport_cost(x, a, 1, pairs=[(0, 0), (1, 1)]))(a).any()


def test_gradient_equals_finite_differences_of_gudhi():
    a, b = diagrams(2)
    direction = np.random.default_rng(0).normal(size=a.shape)
    expected = directional_slope(lambda x: gudhi_wasserstein(x, b, 2), a, direction)
    assert_allclose(np.vdot(jax.jit(jax.grad(wasserstein))(a, b), direction), expected, rtol=1e-3)


def test_known_pairs_are_fixed_and_the_rest_assigned():
    a, b = diagrams(4)
    expected = ((a[0] - b[3]) ** 2).sum() + gudhi_wasserstein(a[1:], np.delete(b, 3, 0), 2) ** 2
    assert_allclose(transport_cost(a, b, pairs=[(0, 3)]), expected, rtol=1e-5)
    assert expected > gudhi_wasserstein(a, b, 2) ** 2 + 1e-3
    _, pairs = wasserstein_distance(a[1:], b[:4], matching=True, order=2, internal_p=2)
    partners = [4] + [j for i, j in sorted(pairs.tolist()) if i >= 0]
    assert matching(a, b, pairs=[(0, 4)]).tolist() == partners
    with pytest.raises(ValueError, match="at most once"):
        wasserstein(a, b, pairs=[(0, 1), (2, 1)])


def test_sinkhorn_tends_to_the_exact_cost_and_has_its_own_gradient():
    a, b = diagrams(0)
    smooth = jax.jit(jax.value_and_grad(lambda a, epsilon: transport_cost(a, b, epsilon=epsilon)))
    exact = gudhi_wasserstein(a, b, 2) ** 2
    errors = [abs(smooth(a, epsilon)[0] - exact) for epsilon in (0.1, 0.002)]
    assert errors[1] < 0.02 * exact < errors[0]
    direction = np.random.default_rng(0).normal(size=a.shape)
    expected = directional_slope(lambda x: smooth(x.astype("f4"), 0.1)[0], a, direction, 3e-3)
    assert_allclose(np.vdot(smooth(a, 0.1)[1], direction), expected, rtol=0.02)


@pytest.mark.parametrize("arguments", [{"q": 0.5}, {"epsilon": 0}, {"q": np.inf, "epsilon": 1}])
def test_bad_settings_are_named(arguments):
    with pytest.raises(ValueError, match=f"`{list(arguments)[-1]}`"):
        wasserstein([(0, 1)], [(0, 2)], **arguments)


def test_a_traced_matching_flags_a_point_that_is_not_finite():
    a, b = np.float32([(0, 5), (3, 3.1)]), np.float32([(0, 0.1), (0, 4)])
    traced = jax.jit(matching)
    assert traced(a, b).tolist() == [1, -1]
    assert traced(a * np.float32([[1], [np.nan]]), b).tolist() == [-2, -2]
