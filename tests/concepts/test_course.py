import io
import json

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tcrjax as tcr
from tests.oracles import r_squared
from tests.rows import correlated

FEATURES, CONCEPT, TASK, _ = correlated()
PAIR = {"concept": CONCEPT, "task": TASK}
SUMMED = FEATURES[:, :2].sum(axis=1, keepdims=True)  # from which both are read alike
LAYERS = [SUMMED, FEATURES, SUMMED, SUMMED]


def test_a_course_follows_scores_and_lasting_merges():
    found = tcr.course([tcr.describe(own, PAIR) for own in LAYERS], steps=range(0, 40, 10))
    assert found.merges == {("concept", "task"): 20} and "merged from 20 on" in str(found)
    figure = found.plot()
    scores, pairs = figure.axes
    assert_allclose(scores.lines[1].get_ydata(), [r_squared(own, TASK) for own in LAYERS], 1e-4)
    assert (pairs.lines[0].get_ydata() > 0.99).tolist() == [True, False, True, True]
    figure.savefig(io.BytesIO(), dpi=20)
    assert str(tcr.course(found.tcrs, found.steps)) == str(found)


def test_a_concept_that_is_nearly_gone_is_not_said_to_merge():
    described = tcr.describe(FEATURES[:, 1:2], {"task": TASK, "noise": np.arange(200) % 2})
    assert described.interactions[0, 1] > 0.99 and not tcr.course([described]).merges


def test_what_is_no_course_is_refused():
    one = tcr.describe(FEATURES, PAIR)
    for arguments, message in [
        ((one,), "one leading axis"),
        (([],), "list of TCRs"),
        (([one, tcr.describe(FEATURES, CONCEPT)],), "same concepts"),
        (([one, one], [1]), "Name each once"),
    ]:
        with pytest.raises(ValueError, match=message):
            tcr.course(*arguments)


def test_scalars_are_flat_and_plain_and_can_be_traced():
    described = tcr.describe(FEATURES, PAIR)
    scalars = json.loads(json.dumps(described.scalars()))
    assert_allclose(scalars["score/task"], r_squared(FEATURES, TASK), rtol=1e-4)
    assert scalars["saddle/concept/task"] == described.saddles[0, 1]
    assert jax.jit(tcr.TCR.scalars)(described) == scalars
