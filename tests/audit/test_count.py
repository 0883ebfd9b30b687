import jax
import numpy as np
import pytest
from sklearn import covariance
from sklearn.metrics import roc_auc_score

import tcrjax as tcr
from tcrjax.audit import Procedure, erasure_count
from tcrjax.audit._problem import ledoit_wolf, oas, sample_problem
from tcrjax.core import as_sample
from tests.oracles import logistic
from tests.rows import correlated

KEY = jax.random.key(0)
FEATURES, CONCEPT, *_ = correlated()


def test_a_count_needs_a_procedure_and_states_all_of_it():
    with pytest.raises(ValueError, match="must name one"):
        erasure_count(FEATURES, CONCEPT, key=KEY)
    counted = erasure_count(FEATURES, CONCEPT, "covariance", key=KEY)
    assert list(counted.specification) == [
        "metric",
        "probe loss",
        "regulariser",
        "covariance estimator",
        "sample",
        "orientation",
        "stopping rule",
        "test use",
    ]
    assert all(text in str(counted) for text in counted.specification.values())
    assert set(counted.across_metrics) == {"euclidean", "covariance", "ledoit-wolf", "oas"}
    with pytest.raises(TypeError):
        int(counted)


def test_transport_is_the_default_and_keeps_every_count_and_score():
    original = erasure_count(FEATURES, CONCEPT, "covariance", key=KEY)
    mapping = np.asarray(tcr.audit.random_map(4, 100, key=KEY), float)
    mapped = erasure_count(FEATURES, CONCEPT, "covariance", key=KEY, mapping=mapping)
    assert mapped.departures == ()
    assert jax.tree.all(
        jax.tree.map(np.array_equal, mapped.across_metrics, original.across_metrics)
    )
    np.testing.assert_allclose(mapped.r2, original.r2, atol=1e-6)
    unaware = erasure_count(FEATURES @ mapping, CONCEPT, "covariance", key=KEY).across_metrics
    assert unaware["covariance"]["count"] == 1
    assert unaware["euclidean"]["count"] > original.across_metrics["euclidean"]["count"]


def test_offsets_units_dependent_columns_and_masked_rows_leave_one_direction():
    first, second = FEATURES.T[:2]
    awkward = np.column_stack([1e4 * first, 1e-3 * second + 10, 1e4 * first + second, 0 * first])
    weights = np.ones(200, np.float32)
    awkward[7], weights[7] = np.nan, 0
    counted = erasure_count(awkward, CONCEPT, "covariance", key=KEY, weights=weights)
    assert (counted.count, counted.status) == (1, 0)
    assert counted.r2[0] > 0.5


def test_the_logistic_probe_and_its_auroc_are_scikit_learns():
    procedure = Procedure.preset("logistic", stop="auroc", holdout=0, max_steps=1)
    counted = erasure_count(FEATURES, CONCEPT, procedure, key=KEY)
    probe = logistic(C=1 / (1e-3 * 200), tol=1e-10).fit(FEATURES.astype(float), CONCEPT)
    unit = probe.coef_ / np.linalg.norm(probe.coef_)
    np.testing.assert_allclose(counted.edit, np.eye(4) - unit.T @ unit, atol=1e-4)
    assert counted.auroc[0] == pytest.approx(roc_auc_score(CONCEPT, FEATURES @ unit[0]), abs=1e-4)
    assert counted.censored == (counted.auroc[1] >= 0.6)


def test_shrunk_metrics_are_scikit_learns():
    centred = FEATURES[:30] - FEATURES[:30].mean(axis=0)
    plain = centred.T @ centred / 30
    shrunk = jax.jit(ledoit_wolf)(plain, centred, np.ones(30)), jax.jit(oas)(plain, 30.0)
    for ours, estimate in zip(shrunk, (covariance.ledoit_wolf, covariance.oas), strict=True):
        np.testing.assert_allclose(ours, estimate(centred)[0], atol=1e-5)
        assert np.abs(ours - plain).max() > 0.1


def test_held_out_rows_are_whole_sources():
    sources = np.arange(70) // 7  # holding out 25% cuts through a source
    rows = as_sample(np.eye(10, dtype=np.float32)[sources], np.arange(70) % 2)
    procedure = Procedure.preset("euclidean", holdout=0.25)
    weights = jax.jit(lambda *given: sample_problem(*given, procedure, KEY).rows.weights)
    assert weights(rows, sources).sum() == 7 * 7


def test_departures_are_recorded():
    assert Procedure.preset("logistic").departures == ()
    assert Procedure.preset("covariance", transport="neither").departures == ()
    assert Procedure.preset("logistic", transport="metric").departures == (
        "the penalty is not transported",
    )
    assert len(Procedure.preset("paper").departures) == 4


@pytest.mark.parametrize(
    ("procedure", "concept", "message"),
    [
        ("inlp", CONCEPT, "`procedure` must be one of"),
        ("paper", CONCEPT, "two columns"),
        ("logistic", FEATURES[:, 0], "classes"),
        (Procedure.preset("euclidean", holdout=0.001), CONCEPT, "too few"),
    ],
)
def test_a_procedure_that_does_not_suit_the_rows_is_refused(procedure, concept, message):
    with pytest.raises(ValueError, match=message):
        erasure_count(FEATURES, concept, procedure, key=KEY)


def test_maps_have_the_stated_form():
    np.testing.assert_array_equal(np.arange(5) @ tcr.audit.shear(2, 5), [4, 7, 2, 3, 4])
    values = np.linalg.svdvals(tcr.audit.random_map(4, 1000, key=KEY))
    np.testing.assert_allclose(values, np.geomspace(1000**0.5, 1000**-0.5, 4), rtol=1e-4)
    corners = [tcr.audit.random_map(4, key=key)[0, 0] for key in jax.random.split(KEY, 200)]
    # A Haar entry has mean 0 and variance 1 / width. QR without its sign correction fails this.
    assert abs(np.mean(corners)) < 0.1
    assert np.var(corners) == pytest.approx(0.25, abs=0.05)
