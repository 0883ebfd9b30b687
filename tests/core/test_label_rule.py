"""Labels are read by one rule: in Python, in files and in the scorecard."""

import functools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tcrjax as tcr
from tcrjax.data import read_table
from tcrjax.datasets import as_dataset
from tests.oracles import r_squared
from tests.rows import correlated

FEATURES, CONCEPT, TASK, SPLIT = correlated()
THREE = np.arange(200) % 3


def cycled(*values):
    return np.resize(np.array(values), 200)


def in_file(values, path, kind=None):
    frame = pd.DataFrame({"c": values, "x": FEATURES[:, 0]})
    (frame.to_csv if path.suffix == ".csv" else frame.to_parquet)(path, index=False)
    return read_table(path).labels("c", 200, kind)


@pytest.mark.parametrize(
    ("values", "classes"),
    [
        (cycled(3, 1, 2), (1, 2, 3)),
        (cycled(*range(60)), tuple(range(60))),
        (cycled(1.0, 0.0), (0, 1)),
        (cycled(-1.0, 2.5), (-1, 2.5)),
        (cycled("b", "C", "a"), ("C", "a", "b")),
        (cycled("Y", "N"), ("N", "Y")),
        (cycled("007", "7"), ("007", "7")),
        (cycled(0.5, 1.0, 2.0), None),
        (np.arange(200.0), None),
    ],
)
def test_every_way_in_reads_clear_labels_alike(values, classes, tmp_path):
    for found in (
        tcr.labels(values),
        as_dataset(FEATURES, values).concepts["concept"],
        in_file(values, tmp_path / "x.csv"),
        in_file(values, tmp_path / "x.parquet"),
    ):
        assert found.classes == classes
        assert_array_equal(found.decoded(), values)


@pytest.mark.parametrize(
    "values",
    [
        cycled(1.0, 2.0, 3.0),
        cycled(*np.arange(80.0)),
        cycled(*range(18, 78)),
        cycled("AA", "Aa", "aa"),
        cycled(">50K", ">50K.", "<=50K"),
        cycled("yes", "y", "no"),
        cycled("EU", "NA"),
    ],
)
def test_every_way_in_refuses_ambiguous_labels_until_told(values, tmp_path):
    for call in (
        tcr.describe,
        tcr.moments,
        tcr.erasers.leace,
        functools.partial(tcr.fit, "leace"),
        functools.partial(tcr.scorecard, FEATURES),
        lambda rows, own: tcr.erasers.leace(rows, CONCEPT, given=own),
        lambda rows, own: tcr.describe(rows, np.stack([own, own], axis=1)),
    ):
        with pytest.raises(ValueError, match="kind='classes'"):
            call(FEATURES, values)
    assert_array_equal(tcr.labels(values, "classes").decoded(), values)
    for path in (tmp_path / "x.csv", tmp_path / "x.parquet"):
        with pytest.raises(ValueError, match="c:classes"):
            in_file(values, path)
        assert_array_equal(in_file(values, path, "classes").decoded(), values)


def test_each_declared_reading_of_three_floats_is_erased():
    values, middle = THREE + 1.0, THREE == 1
    features = FEATURES + 4 * np.c_[THREE, middle, np.zeros((200, 2))]
    classes, quantity = (
        tcr.erasers.leace(features, tcr.labels(values, kind))(features)
        for kind in ("classes", "continuous")
    )
    assert r_squared(classes, middle) < 1e-6 and r_squared(quantity, values) < 1e-6
    assert r_squared(quantity, middle) > 0.3
    with pytest.raises(ValueError, match=r"`concepts\[..., 1\]` has 3 whole values"):
        tcr.describe(features, np.c_[FEATURES[:, 0], values])


def test_two_floats_are_two_classes_in_every_part():
    given = [tcr.erasers.leace(FEATURES, CONCEPT, given=own) for own in (TASK, 1.0 * TASK)]
    assert_array_equal(*(own(FEATURES) for own in given))
    found, expected = (
        tcr.evaluation.evaluate(FEATURES, one * CONCEPT, task=one * TASK, split=SPLIT).wga
        for one in (1.0, 1)
    )
    assert found == expected


def test_a_batch_with_two_values_of_a_quantity_still_merges():
    values = np.r_[FEATURES[:190, 0], [0.5, 7] * 5]
    first, last = (tcr.moments(FEATURES[s], values[s]) for s in (slice(190), slice(190, None)))
    assert_allclose(tcr.describe(first.merge(last)).scores, r_squared(FEATURES, values), 1e-4)
