"""The eraser for coarse tables."""

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from sklearn.metrics import adjusted_rand_score

import tcrjax as tcr
from tcrjax.erasers._clusters import merged


def test_with_nothing_to_hide_the_merges_are_wards():
    points = np.random.default_rng(0).normal(size=(40, 3))
    # SciPy's height is the root of twice the sum of squares that a merge loses.
    expected = fcluster(linkage(points, "ward"), np.sqrt(2 * 3.0), "distance")
    found = merged(points, np.zeros((40, 1)), np.ones(40), 3.0)
    assert 3 < found.max() < 20 and adjusted_rand_score(found, expected) == 1


def test_a_proxy_is_merged_away_and_the_other_columns_stay():
    random = np.random.default_rng(0)
    female, married, old = random.integers(0, 2, (3, 8000))
    table = np.c_[married * female, married * (1 - female), old].astype(np.float32)

    def bound(edited):
        return tcr.evaluation.certify(np.asarray(edited)[4000:], female[4000:])

    edited = np.asarray(tcr.erasers.clusters(table[:4000], female[:4000], strength=2)(table))
    assert bound(edited) < 0.08 < 0.4 < bound(tcr.erasers.leace(table, female)(table))
    assert np.corrcoef(edited[:, 2], old)[0, 1] > 0.95 and len(np.unique(edited, axis=0)) == 4


def test_no_cell_is_one_rows_own():
    random = np.random.default_rng(0)
    features, (concept, task) = random.normal(size=(400, 4)), random.integers(0, 2, (2, 400))
    features[0], task[0] = 30, 2
    for method in (tcr.erasers.cells, tcr.erasers.clusters):
        last = method(features, concept, task=task).stages[-1]
        assert np.abs(np.asarray(last.centres)).max() < 10


def test_without_leace_many_classes_do_not_take_every_column():
    random = np.random.default_rng(0)
    table, concept = random.integers(0, 2, (4000, 2)).astype("f4"), random.integers(0, 6, 4000)
    first, second = (
        tcr.erasers.clusters(table, concept, after_leace=own)(table) for own in (True, False)
    )
    assert np.ptp(np.asarray(first), axis=0).max() < 1e-3 and np.abs(second - table).max() < 1e-3
