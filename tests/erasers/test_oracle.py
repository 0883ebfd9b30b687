"""The erasers that take each row's label when they are applied."""

import numpy as np
import pytest
import scipy
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression

import tcrjax as tcr
from tcrjax.sklearn import ConceptEraser
from tests.erasers.methods import CONCEPT, FEATURES, PARTLY, TASK, THREE
from tests.rows import correlated

SHAPED = (FEATURES * (1 + THREE[:, None] * [0, 1, 0.5, -0.3])).astype(np.float32)


def test_oracle_leace_leaves_the_residual_of_a_regression_on_the_labels():
    amount = FEATURES[:, 2] + CONCEPT
    concepts, columns = {"a": THREE, "b": amount}, np.c_[np.eye(3)[THREE], amount]
    expected = FEATURES - LinearRegression().fit(columns, FEATURES).predict(columns)
    edited = tcr.erasers.oracle_leace(FEATURES, concepts)(FEATURES, concepts)
    assert_allclose(edited, expected + FEATURES.mean(0), atol=1e-4)
    blind = tcr.erasers.leace(FEATURES, concepts)(FEATURES)
    assert ((edited - FEATURES) ** 2).mean() < 0.9 * ((blind - FEATURES) ** 2).mean()


def test_qleace_carries_each_class_to_the_barycentre_by_optimal_transport():
    eraser = tcr.erasers.qleace(SHAPED, THREE)
    edited = np.asarray(eraser(SHAPED, THREE), float)
    before, after = ([np.cov(x[k == THREE].T, ddof=0) for k in range(3)] for x in (SHAPED, edited))
    assert np.abs(before[0] - before[2]).max() > 1
    for k in range(3):
        assert_allclose(after[k], after[0], atol=1e-4)
        assert_allclose(edited[k == THREE].mean(0), SHAPED.mean(0), atol=1e-4)
        assert_allclose(eraser.stages[0].maps[k], eraser.stages[0].maps[k].T, atol=1e-5)
    root = scipy.linalg.sqrtm(after[0])
    fixed = sum((k == THREE).mean() * scipy.linalg.sqrtm(root @ before[k] @ root) for k in range(3))
    assert_allclose(fixed, after[0], atol=1e-4)


def test_qleace_takes_repeated_columns_and_says_when_it_needs_shrinkage():
    repeated = np.c_[SHAPED[:, :3], SHAPED[:, 0]]
    edited = np.asarray(tcr.erasers.qleace(repeated, THREE)(repeated, THREE))
    assert_allclose(np.cov(edited[THREE == 0].T, ddof=0), np.cov(edited.T, ddof=0), atol=1e-4)
    one_sided = np.c_[SHAPED[:, :3], SHAPED[:, 3] * CONCEPT].astype(np.float32)
    with pytest.raises(ValueError, match=r"Class 0 does not vary.*shrinkage=0\.1"):
        tcr.erasers.qleace(one_sided, CONCEPT)
    assert tcr.erasers.qleace(one_sided, CONCEPT, shrinkage=0.1).status == tcr.Status.OK


@pytest.mark.parametrize("fit", [tcr.erasers.oracle_leace, tcr.erasers.qleace])
def test_labels_are_read_as_in_the_fit_or_refused(fit):
    names = np.array(["no", "yes"])[CONCEPT]
    eraser, alike = fit(FEATURES, names), CONCEPT == 1
    assert_allclose(
        eraser(FEATURES[alike], names[alike]), eraser(FEATURES, names)[alike], atol=1e-5
    )
    with pytest.raises(ValueError, match="needs each row's concept"):
        eraser(FEATURES)
    with pytest.raises(ValueError, match="'maybe' in row 0"):
        eraser(FEATURES[:1], ["maybe"])
    with pytest.raises(ValueError, match="no label for row 0"):
        fit(FEATURES, CONCEPT)(FEATURES, tcr.labels(PARTLY, ignore=-100))
    with pytest.raises(ValueError, match="takes no labels"):
        tcr.erasers.leace(FEATURES, CONCEPT)(FEATURES, CONCEPT)


def test_nothing_scores_them_as_if_they_took_no_label():
    split = correlated().split
    found = tcr.fit("oracle-leace", FEATURES, CONCEPT, split=split)
    assert "given each row's true concept" in str(found).splitlines()[0]
    with pytest.raises(ValueError, match="cannot be ranked"):
        tcr.compare(["leace", "qleace"], FEATURES, CONCEPT, split=split)
    with pytest.raises(ValueError, match="needs each row's concept"):
        tcr.audit.examine(found.eraser, FEATURES, CONCEPT, split=split)
    with pytest.raises(ValueError, match="needs each row's concept"):
        ConceptEraser("qleace").fit(FEATURES, TASK, concept=CONCEPT)
