"""A call passes on the status of what it calls."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

import tcrjax as tcr
from tcrjax import Status
from tcrjax.audit import _attacker, _problem
from tcrjax.core import worst
from tests.rows import correlated

FEATURES, CONCEPT, TASK, _ = correlated()
KEY = jax.random.key(0)
AUDITS = [tcr.audit.fresh_attacker, tcr.audit.equivariance]


def test_not_finite_is_graver_than_not_converged():
    assert [worst(codes) for codes in ([0, 0], [2, 0], [2, 1, 0])] == [0, 2, 1]


@pytest.mark.parametrize("audit", AUDITS)
@pytest.mark.parametrize("status", [Status.OK, Status.NOT_CONVERGED])
def test_an_audit_has_its_erasers_status(audit, status):
    def method(features, concept):
        return dataclasses.replace(tcr.erasers.leace(features, concept), status=jnp.array(status))

    assert audit(method, FEATURES, CONCEPT, key=KEY).status == status


@pytest.fixture
def unfinished(monkeypatch):
    """Makes a module's logistic probes say that they did not converge."""

    def spoil(module):
        fit = module.fit_logistic
        monkeypatch.setattr(
            module, "fit_logistic", lambda *given: (fit(*given)[0], jnp.array(False))
        )
        jax.clear_caches()

    yield spoil
    jax.clear_caches()


@pytest.mark.slow
def test_an_audit_has_its_attackers_status(unfinished):
    unfinished(_attacker)
    for audit in AUDITS:
        assert audit(tcr.erasers.leace, FEATURES, CONCEPT, key=KEY).status == Status.NOT_CONVERGED


@pytest.mark.slow
def test_a_count_has_its_probes_status(unfinished):
    unfinished(_problem)
    result = tcr.audit.erasure_count(FEATURES, CONCEPT, "logistic", key=KEY)
    assert result.status == Status.NOT_CONVERGED


def test_a_count_has_the_status_of_every_metric(monkeypatch):
    monkeypatch.setattr(_problem, "oas", lambda covariance, count: covariance * jnp.nan)
    rows = FEATURES[:57], CONCEPT[:57]  # a shape that no other test has compiled
    counted = tcr.audit.erasure_count(*rows, "covariance", key=KEY)
    assert (counted.count, counted.status) == (1, Status.NON_FINITE)


def test_a_traced_significance_of_nan_is_no_bound():
    def bound(significance):
        return tcr.audit.dimensions(FEATURES, CONCEPT, key=KEY, significance=significance)

    assert jax.jit(bound)(jnp.nan).status == Status.NON_FINITE


def test_bands_notice_a_resample_without_a_score():
    class Fragile(tcr.Score):
        def __call__(self, features, concept, weights):
            return jnp.where(weights[0] == 0, jnp.nan, 1.0)

    bands = tcr.bootstrap(FEATURES, CONCEPT, key=KEY, score=Fragile(), resamples=20)
    assert (bands.described.status, bands.status) == (Status.OK, Status.NON_FINITE)


def test_a_fit_keeps_a_tcr_that_is_not_finite_apart_from_one_that_did_not_converge():
    class Broken(tcr.Interaction):
        def measure(self, sample, score, scores, state):
            return tcr.Measurement(jnp.full((2, 2), jnp.nan))

    pair = {"concept": CONCEPT, "task": TASK}
    fit = tcr.edit(FEATURES, pair, tcr.erase(0), key=KEY, steps=2, interaction=Broken())
    assert fit.before.status == fit.status == Status.NON_FINITE
