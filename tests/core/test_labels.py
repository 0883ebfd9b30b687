import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import tcrjax as tcr
from tests.rows import C, X

GAPPED = ["u", "u", "u", "v", np.nan, "v"]


@pytest.mark.parametrize(
    "values",
    [
        GAPPED,
        np.array(GAPPED),
        np.array(GAPPED, object),
        pd.Series(GAPPED),
        pd.Series(GAPPED, dtype="category"),
        pd.Series([0, 0, 0, 1, None, 1], dtype="Int64"),
        [0, 0, 0, 1, None, 1],
        [0, 0, 0, 1, -100, 1],
        np.array([0, 0, 0, 1, np.inf, 1]),
    ],
)
def test_a_missing_label_names_its_argument_and_row(values):
    with pytest.raises(ValueError, match=r"`concepts`.*row 4"):
        tcr.describe(X, values)
    with pytest.raises(ValueError, match=r"`concept`.*row 4"):
        tcr.erasers.leace(X, values)


@pytest.mark.parametrize(
    "values",
    [
        C == 1,
        C * 7 - 2,
        C.astype(float),
        C.tolist(),
        np.array([b"u", b"v"])[C],
        pd.Series(C),
        C[:, None],
    ],
)
def test_every_spelling_of_two_classes_scores_alike(values):
    assert_allclose(tcr.describe(pd.DataFrame(X), values).scores, [17 / 24], rtol=1e-5)


def test_kinds():
    assert tcr.labels([3, 1, 3]).classes == (1, 3)
    assert tcr.labels([3.0, 1.0]).classes is None
    assert tcr.labels([3.0, 1.0], kind="classes").values.tolist() == [1, 0]
    assert tcr.labels([3, 1], kind="continuous").values.tolist() == [3, 1]
    assert tcr.labels(["b"], classes=["c", "b", "a"]).values.tolist() == [1]
    assert tcr.labels([0, -100, 9], ignore=[-100, 9]).known.tolist() == [True, False, False]


def test_refusals():
    with pytest.raises(ValueError, match="label 2 in row 1"):
        tcr.labels([0, 2], num_classes=2)
    with pytest.raises(ValueError, match="identifier"):
        tcr.labels(np.arange(5000))
    with pytest.raises(ValueError, match="no labelled rows"):
        tcr.labels([-100, -100], ignore=-100)
    with pytest.raises(ValueError, match="num_classes"):
        jax.jit(tcr.describe)(X, C)


def test_traced_labels_out_of_range_give_nan_unless_masked():
    @jax.jit
    def score(codes, weights):
        return tcr.describe(X, tcr.labels(codes, num_classes=2), weights=weights)

    assert_allclose(score(C, np.ones(6)).scores, [17 / 24], rtol=1e-5)
    stray = np.array([0, 0, -100, 1, 1, 1])
    assert np.isnan(score(stray, np.ones(6)).scores).all()
    assert score(stray, np.ones(6)).status == tcr.Status.NON_FINITE
    assert_allclose(score(stray, np.array([2.0, 1, 0, 1, 3, 1])).scores, [0.700882], rtol=1e-5)
    assert np.isnan(score(C, np.array([1.0, 1, -1, 1, 1, 1])).scores).all()
