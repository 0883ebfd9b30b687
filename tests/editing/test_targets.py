import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gudhi.wasserstein import wasserstein_distance
from numpy.testing import assert_allclose

import tcrjax as tcr


def record(scores=(0.9, 0.8, 0.7, 0.6), names="abcd", score=tcr.MSE(), scale=1.0):
    """a joins b at 0.5 and c joins d at 0.4; the two pairs meet at 0.2, between b and c."""
    saddles = np.zeros((4, 4))
    saddles[[0, 2, 1, 0], [1, 3, 2, 3]] = 0.5, 0.4, 0.2, 0.1
    saddles = jnp.asarray(saddles + saddles.T) * scale
    status = jnp.array(0)
    return tcr.TCR(
        jnp.array(scores), saddles, saddles, None, status, tuple(names), score, tcr.Overlap()
    )


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        (tcr.erase("b"), 0.8**2),
        (tcr.erase(0, -1), 0.9**2 + 0.6**2),
        (tcr.set_score("c", 1), 0.3**2),
        (tcr.preserve("a", 1), 0.1**2),
        (tcr.disentangle("a", "d"), 0.2**2),
        (tcr.disentangle(["a", "c"], ["b", "d"]), 0.5**2 + 0.4**2 + 0.2**2),
        (tcr.disentangle(["a", "b"], ["c"]), 0.2**2),
        (tcr.entangle("a", "d"), (0.7 - 0.2) ** 2),
        (sum([3 * tcr.erase("b"), tcr.erase("d") * np.float32(0.5)]), 3 * 0.8**2 + 0.5 * 0.6**2),
    ],
)
def test_costs(target, expected):
    assert_allclose(tcr.loss(record(), target, record((1, 0.8, 0.7, 0.6))), expected, rtol=1e-5)


def test_matching_by_identity_in_part_and_by_assignment():
    own, other = record(), record((0.6, 0.7, 0.8, 0.9), scale=0.9)
    a, b = np.asarray(own.diagram, float), np.asarray(other.diagram, float)

    def assigned(rows):
        return wasserstein_distance(a[rows], b[rows], order=2, internal_p=2) ** 2

    costs = [tcr.loss(own, tcr.match(other, known)) for known in (None, "a", ())]
    partly = ((a[0] - b[0]) ** 2).sum() + assigned(slice(1, None))
    assert_allclose(costs, [((a - b) ** 2).sum(), partly, assigned(slice(None))], rtol=1e-4)
    assert costs[0] > costs[1] > costs[2]


def test_a_met_target_does_not_push_at_q_one_and_the_reference_is_fixed():
    def objective(own, reference, weight):
        own, reference = (dataclasses.replace(record(), scores=s) for s in (own, reference))
        return tcr.loss(own, tcr.preserve("a", "b") * weight, reference, q=1)

    slopes = jax.jit(jax.grad(objective, (0, 1)))
    own, reference = slopes(record().scores, jnp.array([0.9, 1, 0, 0]), 2.0)
    assert own.tolist() == [0, -2, 0, 0] and not reference.any()


@pytest.mark.parametrize(
    ("target", "reference", "message"),
    [
        (tcr.erase("z"), None, "no concept 'z'"),
        (tcr.erase(4), None, "no concept 4"),
        (tcr.preserve(0), None, "reference="),
        (tcr.preserve(0), record(score=tcr.BCE()), "score=BCE"),
        (tcr.preserve(0), record(score=tcr.MSE(normalize=False)), "normalize=False"),
        (tcr.match(record(names="abcz")), None, "same concepts"),
        (tcr.disentangle("a", ["a", "b"]), None, "both sides"),
        (tcr.erase(0, signature_weight=1), None, "no signatures"),
    ],
)
def test_mismatches_are_refused(target, reference, message):
    with pytest.raises(ValueError, match=message):
        tcr.loss(record(), target, reference)


def test_a_negative_weight_is_refused():
    with pytest.raises(ValueError, match="`weight`"):
        -1 * tcr.erase(0)
