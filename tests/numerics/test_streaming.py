import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.decomposition import PCA

import tcrjax as tcr
from tcrjax.numerics import _streaming
from tests.oracles import leace_map, r_squared
from tests.rows import correlated

FEATURES, CONCEPT, TASK, _ = correlated()


@pytest.fixture
def mapped(tmp_path, monkeypatch):
    """Saves rows and maps them, to be read 64 at a time."""
    monkeypatch.setattr(_streaming, "CHUNK_ENTRIES", 64 * 4)

    def save(rows):
        np.save(tmp_path / "rows.npy", rows)
        return np.load(tmp_path / "rows.npy", mmap_mode="r")

    return save


def test_a_file_gives_the_answers_of_its_rows(mapped):
    rows = mapped(FEATURES + 1000)
    assert_allclose(tcr.describe(rows, CONCEPT).scores, r_squared(rows, CONCEPT), 1e-4)
    assert_allclose(tcr.erasers.leace(rows, CONCEPT)(rows), leace_map(rows, CONCEPT)(rows), 1e-6)
    for method, options in [
        (tcr.erasers.splince, {"task": TASK}),
        (tcr.erasers.leace, {"given": TASK}),
    ]:
        streamed, whole = (method(x, CONCEPT, **options)(rows) for x in (rows, np.array(rows)))
        assert_allclose(streamed, whole, 1e-6)
        assert np.abs(streamed - rows).max() > 1
    expected = PCA(2).fit_transform(np.array(rows, float))
    assert_allclose(tcr.erasers.pca(rows, 2)(rows), expected, atol=1e-3)


def test_a_bad_row_is_named_by_its_place_in_the_file_unless_it_is_masked(mapped):
    broken = np.arange(200) == 150
    rows = mapped(np.where(broken[:, None], np.nan, FEATURES))
    with pytest.raises(ValueError, match="row 150"):
        tcr.moments(rows, CONCEPT)
    scores = tcr.describe(rows, CONCEPT, weights=~broken).scores
    assert_allclose(scores, r_squared(FEATURES[~broken], CONCEPT[~broken]), 1e-4)


def test_erasers_take_their_concepts_from_moments_by_name():
    summary = tcr.moments(FEATURES, {"concept": CONCEPT, "task": TASK})
    erased = tcr.erasers.leace(summary, "task")(FEATURES)
    assert_allclose(erased, leace_map(FEATURES, TASK)(FEATURES), atol=1e-4)
    expected = tcr.erasers.splince(FEATURES, CONCEPT, task=TASK)(FEATURES)
    assert_allclose(tcr.erasers.splince(summary, task="task")(FEATURES), expected, atol=1e-4)
    for wrong in ({"task": TASK}, {}, {"task": "job"}):
        with pytest.raises(ValueError, match="`task` must name concepts"):
            tcr.erasers.splince(summary, **wrong)
