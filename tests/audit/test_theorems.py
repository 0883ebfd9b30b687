"""The population results of Jin, Dong, Li and Chou, each with the control that breaks it."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import ortho_group

import tcrjax as tcr
from tcrjax.audit import population_erasure

SHEARS = (-1, 0, 0.001, 0.1, 0.25, 0.5, 1, 2, 10)
SIGN = np.array([np.sqrt(2 / np.pi), 0])  # Cov((S, N), sign(S))


def sheared(strength, half=1):
    return np.kron([[1, 0], [strength, 1]], np.eye(half))


def conditioned(width, condition, random):
    left, right = ortho_group.rvs(width, 2, random_state=random)
    return left * np.geomspace(condition**-0.5, condition**0.5, width) @ right


def best_r2(cov, cross, edit):
    cross = edit.T @ cross
    return cross @ np.linalg.pinv(edit.T @ cov @ edit, rtol=1e-9) @ cross


def test_theorem_1_a_shear_doubles_the_count_in_all_72_cells():
    for a, ridge, transported in itertools.product(SHEARS, (0, 0.1, 1, 10), (False, True)):
        cov = sheared(a).T @ sheared(a)
        counted = population_erasure(cov, SIGN, ridge, np.eye(2), cov if transported else np.eye(2))
        assert counted.count == counted.rank == (1 if a == 0 else 2), (a, ridge, transported)
        assert not counted.censored
        left = 2 / np.pi * a**2 / (a**2 + (a**2 + 1 + ridge * (not transported)) ** 2)
        edit = np.asarray(counted.edit_after(1), float)
        assert best_r2(cov, SIGN, edit) == pytest.approx(left, abs=1e-6)


def test_transporting_the_metric_as_well_restores_a_count_of_one():
    for a in SHEARS:
        cov = sheared(a).T @ sheared(a)
        assert population_erasure(cov, SIGN, 1.0, cov, cov).count == 1


def test_raw_projectors_count_the_tolerance_instead():
    def run(**settings):
        options = {"mapping": sheared(1), "transport": "penalty", "recurrence": "sequential"}
        return population_erasure(np.eye(2), SIGN, 1.0, **options, **settings)

    assert (run(tolerance=1e-6).count, run(tolerance=1e-10).count) == (40, 67)
    endless = run(tolerance=1e-35)
    assert endless.censored
    assert "count 200 (censored)" in str(endless)


@pytest.mark.parametrize("r", [1, 2, 3, 5])
def test_theorem_2_a_shear_removes_the_whole_space(r):
    for a in (-1, 0, 0.001, 0.5, 1, 10):
        cov, identity = sheared(a, r).T @ sheared(a, r), np.eye(2 * r)
        counted = population_erasure(cov, identity[:, :r], 0, identity, identity)
        assert (counted.count, counted.rank) == ((1, r) if a == 0 else (2, 2 * r))
        assert counted.across_metrics["covariance"]["rank"] == r
        assert counted.depends_on_metric == (a != 0)


def test_proposition_1_a_map_keeps_predictions_but_changes_the_euclidean_edit():
    def mapped_back(mapping):
        cov, cross = mapping.T @ mapping, mapping.T @ SIGN
        counted = population_erasure(cov, cross, 0, np.eye(2), np.eye(2))
        assert counted.r2[0] == pytest.approx(2 / np.pi)
        return mapping @ np.asarray(counted.edit_after(1)) @ np.linalg.inv(mapping)

    original = mapped_back(np.eye(2))
    assert np.abs(mapped_back(sheared(1)) - original).max() > 0.4
    np.testing.assert_allclose(mapped_back(ortho_group.rvs(2, random_state=0)), original, atol=1e-6)


def reference_edit(cov, cross, ridge, metric, penalty, steps):
    """The paper's recurrence as it is written, in the features' own coordinates."""
    removed, edit = np.zeros((len(cov), 0)), np.eye(len(cov))
    for _ in range(steps):
        block = np.linalg.solve(edit.T @ cov @ edit + ridge * penalty, edit.T @ cross)
        block -= removed @ removed.T @ metric @ block
        block = block @ np.linalg.inv(np.linalg.cholesky(block.T @ metric @ block)).T
        removed = np.hstack([removed, block])
        edit = np.eye(len(cov)) - removed @ removed.T @ metric
    return edit


def test_proposition_2_needs_both_the_metric_and_the_penalty_transported():
    random = np.random.default_rng(0)
    cov, other, penalty = (m.T @ m for m in (conditioned(12, 3, random) for _ in range(3)))
    cross = 0.1 * random.normal(size=(12, 2))
    for metric, condition in itertools.product((np.eye(12), other, cov), (10, 1000)):
        mapping, inverse = (m := conditioned(12, condition, random)), np.linalg.inv(m)
        # A form that is transported back first arrives as if it had been left behind.
        cases = {
            "both": (metric, penalty),
            "penalty": (inverse.T @ metric @ inverse, penalty),
            "metric": (metric, inverse.T @ penalty @ inverse),
        }
        for case, forms in cases.items():
            with jax.enable_x64(True):
                counted = population_erasure(cov, cross, 0.5, *forms, mapping=mapping, max_steps=5)
                edits = [mapping @ np.asarray(counted.edit_after(k)) @ inverse for k in range(6)]
            error = max(
                np.abs(edit - reference_edit(cov, cross, 0.5, metric, penalty, k)).max()
                for k, edit in enumerate(edits)
            )
            assert error < (1e-10 if condition == 10 else 1e-6) if case == "both" else error > 0.1


def leading(cov, cross, orientation="leading"):
    return population_erasure(cov, cross, orientation=orientation, tolerance=1e-9)


@pytest.mark.parametrize("condition", [1, 3, 10, 100, 1000])
def test_ambient_eight_a_rank_two_concept_is_counted_as_eight(condition):
    random = np.random.default_rng(condition)
    for _ in range(50):
        mapping = conditioned(8, condition, random)
        counted = leading(mapping.T @ mapping, mapping.T[:, :2] * [1, 0.7])
        assert counted.count == (2 if condition == 1 else 8)
        assert counted.across_metrics["covariance"]["count"] == 2


def test_ties_are_broken_equivariantly_unless_the_axes_are_asked_to():
    def spread(orientation):
        edits = []
        for rotation in ortho_group.rvs(8, 4, random_state=0):
            counted = leading(np.eye(8), rotation.T[:, :2], orientation)
            edits.append(rotation @ np.asarray(counted.edit_after(1)) @ rotation.T)
        return np.ptp(edits, axis=0).max(), counted.departures

    assert spread("leading") == (pytest.approx(0, abs=1e-6), ())
    difference, departures = spread("leading-by-axis")
    assert difference > 0.1
    assert departures == ("ties are broken by the feature axes",)


@pytest.mark.filterwarnings("error")
def test_float64_survives_nested_vmaps_of_jit_and_bad_input_is_flagged():
    @jax.jit
    def count(strength, ridge):
        mapping = tcr.audit.shear(strength, 2)
        return population_erasure(np.eye(2), SIGN, ridge, mapping=mapping, transport="neither")

    # A shear of 1e-8 changes the covariance by less than float32 can hold.
    strengths, ridges = jnp.array([0, 1e-8, 1, jnp.nan]), jnp.array([0, 1.0])
    counted = jax.vmap(jax.vmap(count, (0, None)), (None, 0))(strengths, ridges)
    assert counted.count.tolist() == [[1, 2, 2, -1]] * 2
    assert counted.status.tolist() == [[0, 0, 0, tcr.Status.NON_FINITE]] * 2
    assert counted.edit.dtype == jnp.float32
    assert not jax.config.jax_enable_x64


def test_singular_and_empty_problems():
    assert population_erasure(np.ones((2, 2)), [0.5, 0.5]).count == 1
    assert population_erasure(np.eye(2), [0, 0]).count == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cov": np.ones((2, 3))}, "square"),
        ({"cov": [[1, 2], [2, 1]]}, "semi-definite"),
        ({"cov": [[1, 0.5], [0, 1]]}, "symmetric"),
        ({"cross_cov": [1, np.nan]}, "`cross_cov` has NaN or infinity in row 1"),
        ({"cross_cov": [1, 0, 0]}, "`cross_cov` has shape"),
        ({"ridge": -1}, "`ridge`"),
        ({"metric": np.zeros((2, 2))}, "`metric` must be positive definite"),
        ({"metric": "oas"}, "estimated from rows"),
        ({"penalty": np.eye(3)}, "`penalty` has shape"),
        ({"mapping": np.ones((2, 2))}, "singular"),
    ],
)
def test_bad_moments_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        population_erasure(**{"cov": np.eye(2), "cross_cov": SIGN} | change)
