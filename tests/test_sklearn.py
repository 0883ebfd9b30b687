import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import Pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import tcrjax as tcr
from tcrjax.sklearn import ConceptEraser
from tests.oracles import leace_map
from tests.rows import correlated

FEATURES, CONCEPT, TASK, _ = correlated()


@parametrize_with_checks([ConceptEraser()])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


def test_a_pipeline_erases_the_concept_and_predicts_the_task():
    model = Pipeline([("erase", ConceptEraser()), ("predict", LogisticRegression())])
    model.fit(FEATURES, TASK, erase__concept=np.array(["no", "yes"])[CONCEPT])
    erased = model[:-1].transform(FEATURES)
    assert_allclose(erased, leace_map(FEATURES, CONCEPT)(FEATURES), atol=1e-4)
    assert model.score(FEATURES, TASK) > 0.7
    with sklearn.config_context(enable_metadata_routing=True):
        assert (
            cross_val_score(model, FEATURES, TASK, cv=2, params={"concept": CONCEPT}).min() > 0.65
        )


def test_a_method_gets_the_task_its_options_and_a_seed():
    def method(features, concept, **given):
        calls.append(given)
        return tcr.erasers.leace(features, concept)

    calls = []
    for seed in (1, 1, 2):
        ConceptEraser(method, {"steps": 3}, seed).fit(FEATURES, TASK, concept=CONCEPT)
    assert calls[0]["task"] is TASK and calls[0]["steps"] == 3
    assert calls[0]["key"] == calls[1]["key"] != calls[2]["key"]
    with pytest.raises(ValueError, match="one of inlp"):
        ConceptEraser("magic").fit(FEATURES, CONCEPT)
    with pytest.raises(ValueError, match="'round': no chosen method has it"):
        ConceptEraser("inlp", {"round": 2}).fit(FEATURES, CONCEPT)
    step = ConceptEraser("inlp", {"inlp.rounds": 2}).fit(FEATURES, CONCEPT)
    assert step.eraser_.settings["rounds"] == 2
