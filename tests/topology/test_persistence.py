import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.sparse.csgraph import connected_components

import tcrjax as tcr
from tests.oracles import directional_slope, gudhi_diagram

persistence = tcr.topology.persistence


def mesh(seed, count=7, ties=False):
    random = np.random.default_rng(seed)
    scores, shares = random.uniform(0.1, 1, count), random.random((count, count))
    if ties:
        scores, shares = np.ceil(scores * 4) / 4, np.round(shares * 2) / 2
    shares = np.triu(shares, 1) + np.triu(shares, 1).T
    return scores.astype("f4"), (np.minimum.outer(scores, scores) * shares).astype("f4")


def as_set(diagram):
    return sorted(map(tuple, np.asarray(diagram).tolist()))


@pytest.mark.parametrize("ties", [False, True])
def test_diagram_equals_gudhi(ties):
    for seed in range(150):
        scores, saddles = mesh(seed, ties=ties)
        assert as_set(persistence(scores, saddles).diagram) == gudhi_diagram(scores, saddles)
    assert as_set(persistence(scores, saddles / 2).diagram) != gudhi_diagram(scores, saddles)


@pytest.mark.parametrize("ties", [False, True])
def test_pairing_and_tree_agree_with_connected_components(ties):
    for seed in range(40):
        scores, saddles = mesh(seed, ties=ties)
        result = jax.device_get(persistence(scores, saddles))
        assert result.elders[scores.argmax()] == -1
        for i in np.flatnonzero(result.elders >= 0):
            elder, death = result.elders[i], result.diagram[i, 0]
            assert (scores[elder], -elder) > (scores[i], -i)
            assert saddles[tuple(result.connectors[i])] == death
            _, component = connected_components(saddles >= death)
            assert component[i] == component[elder]
        tree = result.tree
        for i, (start, stop) in enumerate(zip(tree.starts, tree.stops, strict=True)):
            left, right = tree.order[start : i + 1], tree.order[i + 1 : stop]
            assert saddles[np.ix_(left, right)].max() == tree.heights[i]
            assert np.isin(tree.connectors[i], left).sum() == 1
            assert np.isin(tree.connectors[i], right).sum() == 1


def test_one_peak_dies_at_the_floor():
    assert persistence([0.5], [[0.0]]).diagram.tolist() == [[0, 0.5]]


def test_gradient_equals_finite_differences_and_has_a_derivative():
    scores, saddles = mesh(0)
    saddles = 0.9 * saddles  # clear of the peaks, where the diagram has a kink
    weights = np.random.default_rng(1).normal(size=(7, 2))

    def energy(scale):
        return (weights * persistence(scores * scale[0], saddles * scale[1]).diagram ** 2).sum()

    for direction in np.eye(2):
        expected = directional_slope(energy, np.ones(2), direction, 1e-2)
        assert_allclose(jax.grad(energy)(jnp.ones(2)) @ direction, expected, rtol=1e-3)
    # The energy is quadratic in each scale, so at 1 its curvature equals its slope.
    curvature = jax.jit(jax.hessian(energy))(jnp.ones(2))
    assert_allclose(np.diag(curvature), jax.grad(energy)(jnp.ones(2)), rtol=1e-5)


def test_nan_is_refused_or_flagged_without_spoiling_its_neighbour():
    scores, saddles = mesh(0)
    broken = saddles.copy()
    broken[2, 3] = np.nan
    with pytest.raises(ValueError, match=r"`saddles`.*row 2"):
        persistence(scores, broken)
    with pytest.raises(ValueError, match=r"\(k, k\)"):
        persistence(scores, saddles[1:])
    both = jax.vmap(persistence, (None, 0))(scores, jnp.stack([broken, saddles]))
    assert both.status.tolist() == [tcr.Status.NON_FINITE, tcr.Status.OK]
    assert np.isnan(both.diagram[0]).all()
    assert as_set(both.diagram[1]) == gudhi_diagram(scores, saddles)


def test_one_nan_among_many_saddles_is_refused():
    scores, saddles = mesh(0, count=64)  # enough for XLA's `max` to pass over a NaN
    saddles[30, 3] = np.nan
    with pytest.raises(ValueError, match=r"`saddles`.*row 30"):
        persistence(scores, saddles)
