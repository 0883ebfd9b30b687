"""Local offsets, judged by brute-force neighbours on rows that did not fit them."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tcrjax as tcr
from tests.erasers.methods import KEY
from tests.erasers.sources import NAMES, clustered, kept, mixing, purity

ROWS, SOURCE, _ = clustered()
FIT, NEW = slice(900), slice(900, None)


@pytest.fixture(scope="module")
def eraser():
    return tcr.erasers.align(ROWS[FIT], SOURCE[FIT], key=KEY)


def test_new_rows_mix_and_keep_their_neighbours_where_one_shift_does_not_mix_them(eraser):
    edited = eraser(ROWS[NEW], SOURCE[NEW])
    assert mixing(edited, SOURCE[NEW]) > 0.95 and kept(ROWS[NEW], edited, SOURCE[NEW]) > 0.9
    shifted = tcr.erasers.oracle_leace(ROWS[FIT], SOURCE[FIT])(ROWS[NEW], SOURCE[NEW])
    assert mixing(shifted, SOURCE[NEW]) < 0.6


def test_a_private_cluster_stays_apart_while_the_rest_mix():
    rows, source, cluster = clustered(private=True)
    edited = np.asarray(tcr.erasers.align(rows[FIT], source[FIT], key=KEY)(rows[NEW], source[NEW]))
    own = cluster[NEW] == 4
    assert purity(edited, own) > 0.99 and mixing(edited[~own], source[NEW][~own]) > 0.95


@pytest.mark.parametrize("share", [0.2, 0.7])
def test_sources_that_differ_only_by_a_private_cluster_stay_put(share):
    random = np.random.default_rng(0)
    source, rows = np.arange(1500) % 2, random.normal(size=(1500, 8)).astype(np.float32)
    rows[(source == 0) & (random.random(1500) < share), 0] += 12

    def moved(eraser):
        return np.linalg.norm(eraser(rows, source) - rows, axis=1).mean()

    assert moved(tcr.erasers.align(rows, source, key=KEY)) < 0.3
    assert moved(tcr.erasers.oracle_leace(rows, source)) > 1


def test_sources_that_lie_far_apart_are_brought_together():
    far = ROWS + 100 * (SOURCE[:, None] == np.resize(NAMES, 8))
    edited = tcr.erasers.align(far[FIT], SOURCE[FIT], key=KEY)(far[NEW], SOURCE[NEW])
    assert mixing(edited, SOURCE[NEW]) > 0.95


def test_weights_decide_where_the_sources_meet():
    weights = np.where(SOURCE == "de", 1000.0, 1.0)
    edited = tcr.erasers.align(ROWS, SOURCE, weights=weights, key=KEY)(ROWS, SOURCE)
    moved = np.linalg.norm(edited - ROWS, axis=1)
    assert moved[SOURCE == "de"].mean() < 0.1 and moved[SOURCE == "en"].mean() > 2


def test_a_row_is_edited_alone_as_in_a_batch_however_its_class_is_given(eraser):
    whole, english = eraser(ROWS, SOURCE), SOURCE == "en"
    assert_allclose(eraser(ROWS[7], str(SOURCE[7])), whole[7], atol=1e-4)
    assert_allclose(eraser(ROWS[english], "en"), whole[english], atol=1e-4)
    assert_allclose(eraser(ROWS[english], tcr.labels(SOURCE[english])), whole[english], atol=1e-4)
    assert_allclose(jax.jit(lambda *own: eraser(*own))(ROWS, tcr.labels(SOURCE)), whole, atol=1e-4)


def test_a_lone_outlier_cannot_be_read_from_the_centres():
    rows = np.r_[ROWS[:899], np.full((1, 8), 40, np.float32)]
    (stage,) = tcr.erasers.align(rows, SOURCE[FIT], key=KEY).stages
    assert 5 < np.abs(stage.centres * stage.scale).max() < 15


def test_what_cannot_be_aligned_is_refused(eraser):
    with pytest.raises(ValueError, match="'fr' in row 1"):
        eraser(ROWS[:2], ["en", "fr"])
    with pytest.raises(ValueError, match="needs each row's concept"):
        eraser(ROWS)
    for concept, options, message in [
        (tcr.labels(SOURCE, classes=["de", "en", "ru", "fr"]), {}, "no row of class 'fr'"),
        (np.full(1500, "de"), {}, "only one class"),
        ({"a": SOURCE, "b": SOURCE}, {}, "one label with classes"),
        (SOURCE, {"softness": 0}, "above 0"),
        (SOURCE, {"weights": np.full(1500, 1 / 1500)}, "mean of 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            tcr.erasers.align(ROWS, concept, key=KEY, **options)


@pytest.mark.pytorch
@pytest.mark.parametrize("classes", [NAMES, np.array([3, 1, 3])])
def test_exports_take_each_rows_class(classes, tmp_path):
    torch, onnxruntime = pytest.importorskip("torch"), pytest.importorskip("onnxruntime")
    labels = classes[np.searchsorted(NAMES, SOURCE)]
    found = tcr.fit("align", ROWS, labels, options={"rounds": 2})
    whitened = tcr.erasers.qleace(ROWS, labels)
    for eraser in (found.eraser, whitened):
        expected = np.asarray(eraser(ROWS, labels))
        ids = np.array([eraser.class_ids[own] for own in labels.tolist()])
        tokens = torch.tensor(ROWS).reshape(15, 100, 8), torch.tensor(ids).reshape(15, 100)
        assert_allclose(eraser.to_torch()(*tokens).reshape(-1, 8), expected, atol=1e-3)
    assert classes.dtype.kind == "U" or (ids == labels).all()

    expected, ids[0] = np.array(found.eraser(ROWS, labels)), 7
    expected[0] = np.nan
    to = "onnx" if classes.dtype.kind == "U" else "torch"
    tcr.models.export(found.eraser, path := tmp_path / "aligned.pt2", to)
    if to == "onnx":
        inputs = {"features": ROWS, "classes": ids}
        (edited,) = onnxruntime.InferenceSession(path.read_bytes()).run(None, inputs)
    else:
        edited = torch.export.load(path).module()(torch.tensor(ROWS), torch.tensor(ids))
    assert_allclose(edited, expected, atol=1e-3)
    card = (tmp_path / "aligned.pt2.md").read_text("utf-8")
    assert "aligned**" in card and "removed" not in card.lower()
    assert ("1 for 'en'" if to == "onnx" else "3 for 3") in card
