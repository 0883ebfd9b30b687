import numpy as np
import pandas as pd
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
from tests.rows import census, correlated

FEATURES, CONCEPT, TASK, _ = correlated()


@parametrize_with_checks([ConceptEraser("leace", erase_y=True)])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


def test_a_pipeline_erases_the_concept_and_predicts_the_task():
    model = Pipeline([("erase", ConceptEraser("leace")), ("predict", LogisticRegression())])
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
    with pytest.raises(ValueError, match=r"one of .*inlp"):
        ConceptEraser("magic").fit(FEATURES, CONCEPT)
    with pytest.raises(ValueError, match="'round': no chosen method has it"):
        ConceptEraser("inlp", {"round": 2}).fit(FEATURES, concept=CONCEPT)
    step = ConceptEraser("inlp", {"inlp.rounds": 2}).fit(FEATURES, concept=CONCEPT)
    assert step.eraser_.settings["rounds"] == 2


@pytest.mark.parametrize("method", ["auto", "leace"])
def test_a_pipeline_does_not_erase_its_target(method):
    model = Pipeline([("erase", ConceptEraser(method)), ("predict", LogisticRegression())])
    with pytest.raises(ValueError, match=r"no concept.*erase_y=True"):
        model.fit(FEATURES, CONCEPT)


def test_y_is_erased_if_that_was_asked_for():
    erased = ConceptEraser("leace", erase_y=True).fit_transform(FEATURES, CONCEPT)
    assert_allclose(erased, leace_map(FEATURES, CONCEPT)(FEATURES), atol=1e-4)


def test_a_secret_goes_to_fit_and_not_among_the_printed_options():
    def output(**secret):
        return ConceptEraser("blur").fit_transform(FEATURES, concept=CONCEPT, **secret)

    assert_allclose(output(secret=[1, 2, 3, 4]), output(secret=[1, 2, 3, 4]))
    assert not np.allclose(output(), output())
    with pytest.raises(ValueError, match="Pass `secret=` to `fit`"):
        ConceptEraser("blur", {"secret": [1, 2, 3, 4]}).fit(FEATURES, concept=CONCEPT)


def test_names_and_index_are_kept_and_checked():
    frame = pd.DataFrame(FEATURES, columns=list("abcd"), index=np.arange(200)[::-1])
    step = ConceptEraser("leace").set_output(transform="pandas")
    erased = step.fit_transform(frame, concept=CONCEPT)
    assert list(erased) == list("abcd") and erased.index.equals(frame.index)
    assert erased.dtypes.eq(np.float32).all()
    assert_allclose(step.eraser_(frame[list("dcba")]), erased, atol=1e-5)
    with pytest.raises(ValueError, match="same order"):
        step.transform(frame[list("dcba")])
    with pytest.raises(ValueError, match="different indexes"):
        step.fit(frame, concept=pd.Series(CONCEPT))


def test_float64_leaves_nothing_in_the_sums_of_a_tables_categories():
    people = census(3000)
    table, male = people.drop(columns="sex"), (people.sex == "Male").to_numpy(float)

    def read(rows):
        rows = np.asarray(rows, np.float32).astype(float)
        axes = np.linalg.svd((rows - rows.mean(0)) / rows.std(0), full_matrices=False)[0]
        return ((axes.T @ (male - male.mean())) ** 2).sum() / male.var() / len(male)

    edited = ConceptEraser("leace", erase_y=True).fit_transform(table, people.sex)
    assert read(edited) < 0.01 < 0.5 < read(edited + 3e-7 * male[:, None])


def test_a_raw_table_goes_through_a_routed_pipeline():
    people = census()
    table = people.drop(columns=["sex", "rich"])
    model = Pipeline(
        [("erase", ConceptEraser("leace")), ("predict", LogisticRegression(max_iter=999))]
    )
    with sklearn.config_context(enable_metadata_routing=True, transform_output="pandas"):
        scores = cross_val_score(model, table, people.rich, cv=2, params={"concept": people.sex})
        erased = model.fit(table, people.rich, concept=people.sex)[:-1].transform(table)
    assert scores.min() > 0.7 and list(erased)[:2] == ["age", "role=Husband"]
    assert_allclose(*erased.groupby(people.sex).mean().to_numpy(), atol=1e-9)


def test_numbered_columns_in_another_order_are_matched():
    rows, concept = correlated()[:2]
    step = ConceptEraser("leace", erase_y=True).fit(frame := pd.DataFrame(rows), concept)
    assert_allclose(step.transform(frame[[3, 1, 2, 0]]), leace_map(rows, concept)(rows), atol=1e-4)
