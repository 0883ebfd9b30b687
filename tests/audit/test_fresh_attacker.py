import jax
import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import tcrjax as tcr
from tcrjax.audit import expected_residual_auroc, fresh_attacker
from tests.oracles import logistic
from tests.rows import correlated

KEY = jax.random.key(0)
FEATURES, CONCEPT, *_ = correlated()
ROLES = np.repeat(["eraser", "attacker", "evaluation"], [80, 60, 60])
SOURCES = np.arange(200) // 10


def idle(features, concept):
    return lambda rows: rows


def test_each_role_keeps_to_its_rows_and_the_attacker_is_scikit_learns():
    seen = []

    def coarsen(features, concept):
        seen.append(features)
        return lambda rows: np.sign(rows - 1)  # so that many scores tie

    attack = fresh_attacker(coarsen, FEATURES, CONCEPT, key=KEY, roles=ROLES, draws=0)
    np.testing.assert_array_equal(seen, [FEATURES[:80]])
    for ours, rows in ((attack.auroc, np.sign(FEATURES - 1)), (attack.intact_auroc, FEATURES)):
        probe = make_pipeline(StandardScaler(), logistic(C=0.01, tol=1e-8))
        scores = probe.fit(rows[80:140], CONCEPT[80:140]).decision_function(rows[140:])
        assert ours == pytest.approx(roc_auc_score(CONCEPT[140:], scores), abs=1e-5)


@pytest.mark.filterwarnings("error")
def test_drawn_roles_keep_sources_whole():
    names = np.char.add("video ", SOURCES.astype(str))
    attack = fresh_attacker(idle, FEATURES, CONCEPT, key=KEY, groups=names, draws=0)
    sources = [set(SOURCES[rows]) for rows in attack.roles]
    assert sum(map(len, sources)) == len(set.union(*sources)) == 20


def test_the_interval_resamples_sources_and_so_is_not_narrowed_by_copies():
    features = FEATURES[SOURCES * 10] + np.random.default_rng(0).normal(0, 1e-3, (200, 4))
    features[:, 0] *= 0
    concept = SOURCES % 2

    def width(groups):
        attack = fresh_attacker(
            idle, features, concept, key=KEY, roles=ROLES, groups=groups, draws=0
        )
        return np.ptp(attack.interval)

    assert width(SOURCES) > 2 * width(None)


def test_shared_rows_and_sources_are_warned_of():
    def audit(features=FEATURES, roles=ROLES, **options):
        return fresh_attacker(idle, features, CONCEPT, key=KEY, roles=roles, draws=0, **options)

    copied = np.vstack([FEATURES[:197], FEATURES[:3]])
    with pytest.warns(UserWarning, match="eraser and the evaluation share 3 of their rows"):
        assert audit(copied).shared_rows == 3
    with pytest.warns(UserWarning, match="share 1 of their sources"):
        assert audit(groups=(np.arange(200) + 5) // 10).shared_sources == 2
    reused = np.vstack([FEATURES[:80], FEATURES[:60], FEATURES[140:]])
    with pytest.warns(UserWarning, match="eraser and the attacker share 60 of their rows"):
        assert len(audit(reused).warnings) == 1


def test_a_fitted_erasers_rows_are_recognised():
    eraser = tcr.erasers.leace(FEATURES[:80], CONCEPT[:80])
    attack = fresh_attacker(eraser, FEATURES, CONCEPT, key=KEY, fitted_on=FEATURES[:80])
    assert (attack.roles[0].tolist(), attack.warnings) == (list(range(80)), ())
    with pytest.warns(UserWarning, match="share 20 of their rows"):
        fresh_attacker(eraser, FEATURES, CONCEPT, key=KEY, fitted_on=FEATURES[20:100], roles=ROLES)
    with pytest.warns(UserWarning, match="rows that fitted the eraser are unknown"):
        roles = np.repeat(["attacker", "evaluation"], 100)
        assert fresh_attacker(eraser, FEATURES, CONCEPT, key=KEY, roles=roles).verdict == "unknown"


def test_masked_and_unlabelled_rows_get_no_role_and_tokens_stay_with_their_sequence():
    features, weights, concept = FEATURES.copy(), np.ones(200), CONCEPT.copy()
    features[3], weights[3], concept[8] = np.nan, 0, -100
    labels, how = tcr.labels(concept, ignore=-100), {"key": KEY, "draws": 0}
    attack = fresh_attacker(tcr.erasers.leace, features, labels, weights=weights, **how)
    assert {*range(200)} - {*np.concatenate(attack.roles)} == {3, 8} and attack.status == 0
    tokens = FEATURES.reshape(50, 4, 4), CONCEPT.reshape(50, 4)
    sequences = [{*np.asarray(own) // 4} for own in fresh_attacker(idle, *tokens, **how).roles]
    assert sum(map(len, sequences)) == 50


def test_a_high_auroc_from_estimation_error_alone_is_inside_the_envelope():
    features = np.random.default_rng(0).normal(size=(1000, 48))
    concept, roles = features[:, 0] > 0, np.repeat([0, 1, 2], [200, 400, 400])
    attack = fresh_attacker(tcr.erasers.leace, features, concept, key=KEY, roles=roles)
    assert attack.interval[0] > 0.55
    assert attack.verdict == "inside"
    closed_form = float(expected_residual_auroc(48, 200, 400))
    assert attack.envelope.expected == pytest.approx(closed_form, abs=0.03)
    assert attack.envelope.verdict(attack.intact_auroc) == "above"
    assert attack.envelope.verdict(0.5) == "below"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key": None}, "needs a `key`"),
        ({"eraser": "leace"}, "must be a function"),
        ({"eraser": lambda features, concept: features}, "must return the fitted edit"),
        ({"eraser": lambda f, c: lambda rows: rows * np.nan}, "NaN"),
        ({"groups": SOURCES // 10}, "does not vary"),
        ({"groups": [None, *SOURCES[1:]]}, "`groups` is missing in row 0"),
        ({"roles": ROLES[:100]}, "`roles` has shape"),
        ({"roles": {"eraser": [0], "attacker": [1], "evaluation": [2]}}, "role of each row"),
        ({"weights": np.ones(200)}, "takes none"),
    ],
)
def test_bad_audits_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        fresh_attacker(
            **{"eraser": idle, "features": FEATURES, "concept": CONCEPT, "key": KEY} | change
        )
