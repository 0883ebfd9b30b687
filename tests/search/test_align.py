"""`fit("align")`: its choice, its verdict, and the commands around it."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tcrjax as tcr
from tcrjax.datasets import as_dataset
from tcrjax.erasers import ClassMoments
from tcrjax.search import _align
from tests.erasers.sources import NAMES, clustered, kept, mixing, purity

ROWS, SOURCE, _ = clustered()
SPLIT = np.array([0, 0, 1, 2, 2])[np.arange(1500) % 5]
TEST = SPLIT == 2
NOISE = np.random.default_rng(1).normal(size=ROWS.shape).astype(np.float32)


@pytest.fixture(scope="module")
def found():
    return tcr.fit("align", ROWS, pd.Series(SOURCE, name="language", dtype="category"), split=SPLIT)


def test_it_is_judged_as_an_alignment_on_the_test_rows(found):
    card, edited = found.scorecard, np.asarray(found.eraser(ROWS[TEST], SOURCE[TEST]))
    assert card.mixing["language"] == pytest.approx(mixing(edited, SOURCE[TEST]), abs=1e-3)
    assert card.neighbours == pytest.approx(kept(ROWS[TEST], edited, SOURCE[TEST]), abs=1e-3)
    assert found.met and card.verdicts == {"concept": "aligned"} and not card.findings
    assert "language is ALIGNED" in str(found) and "removed" not in f"{found}{card}".lower()
    assert "offsets" in found.settings["edit"] and not found.eraser.has_secret
    assert found.eraser.miss is None and len(found.plot().axes) == 2


def test_test_rows_neither_choose_nor_fit(found):
    other = tcr.fit("align", np.where(TEST[:, None], NOISE, ROWS), SOURCE, split=SPLIT)
    assert other.candidates == found.candidates
    assert_array_equal(other.eraser(ROWS, SOURCE), found.eraser(ROWS, SOURCE))


def test_the_choice_follows_the_stated_rule(found):
    apart = next(own["val_apart"] or 0 for own in found.candidates if own["method"] == "offsets")
    allowed = [own for own in found.candidates if own["val_neighbours"] >= 0.85]
    allowed = [own for own in allowed if (own["val_apart"] or 0) >= apart - 0.01]
    assert 1 < len(allowed) < len(found.candidates)
    assert max(allowed, key=lambda c: min(c["val_mixing"], 1) + c["val_neighbours"] / 10)["chosen"]
    strict = tcr.fit("align", ROWS, SOURCE, split=SPLIT, options={"min_neighbours": 1})
    assert strict.scorecard.neighbours > 0.999 > found.scorecard.neighbours and not strict.met


@pytest.mark.parametrize("edit", _align.EDITS[:4] + _align.EDITS[-4:-2], ids=lambda own: own.name)
def test_every_edit_takes_the_class_refuses_a_new_one_and_is_saved(edit, tmp_path):
    def local(*rows, weights):
        return tcr.erasers.align(*rows, key=np.zeros(2, np.uint32), rounds=2)

    eraser = _align.Edits(as_dataset(ROWS, SOURCE), local).fit(edit)
    tcr.save(tmp_path / "eraser.safetensors", eraser)
    loaded = tcr.load(tmp_path / "eraser.safetensors")
    assert_array_equal(edited := loaded(ROWS, SOURCE), eraser(ROWS, SOURCE))
    unedited = edit.name == "unedited"
    assert_allclose(edited if unedited else edited.mean(0), ROWS if unedited else 0, atol=0.02)
    with pytest.raises(ValueError, match="'fr'"):
        loaded(ROWS[:1], ["fr"])


def test_whitening_gives_each_class_the_pooled_covariance():
    rows = NOISE * np.where(SOURCE[:, None] == "de", np.linspace(0.5, 3, 8), 1)
    edited = ClassMoments(as_dataset(rows, SOURCE)).whitening(1e-4)(rows, SOURCE)
    gaps = [np.cov(x[SOURCE == "de"].T) - np.cov(x[SOURCE == "en"].T) for x in (rows, edited)]
    assert np.abs(gaps[1]).max() < 0.15 * np.abs(gaps[0]).max()  # shrinkage leaves a tenth
    found = tcr.fit("align", rows, SOURCE, split=SPLIT, options={"min_neighbours": 0.6})
    assert "whiten" in found.settings["edit"] and found.scorecard.mixing["concept"] > 0.9


def test_more_mixing_does_not_buy_the_folding_of_a_private_cluster(monkeypatch):
    source = np.arange(1500) % 2
    private = (source == 0) & (np.arange(1500) % 7 < 2)
    rows = NOISE + 8 * private[:, None] * np.eye(8)[0]

    def apart():
        eraser = tcr.fit("align", rows, source, split=SPLIT, options={"min_neighbours": 0.6}).eraser
        return purity(eraser(rows[TEST], source[TEST]), private[TEST])

    assert apart() > 0.98
    monkeypatch.setattr(_align, "MOST_INTRUDING", 1)
    assert apart() < 0.8


def test_a_sentinel_row_does_not_spoil_the_edit():
    spoiled = np.where(np.arange(1500)[:, None] == 5, np.float32(1e4), ROWS)
    found = tcr.fit("align", spoiled, SOURCE, split=SPLIT)
    assert found.met and "did not fit the edit: 1." in found.notes[-1]


def test_pairs_stay_together_in_a_drawn_split_and_decide_the_choice():
    pairs, language = np.arange(1500) // 3, np.resize(NAMES, 1500)
    rows = NOISE[pairs] + 0.1 * NOISE[::-1] + 5 * np.resize(np.eye(3, 8), (1500, 8))
    found = tcr.fit("align", rows, language, pairs=pairs)
    assert not np.ptp(found.split.reshape(-1, 3), axis=1).any()
    assert found.scorecard.recall > 0.95 and found.scorecard.recall_before < 0.05
    recalls = {own["chosen"]: own["val_recall"] for own in found.candidates[::-1]}
    assert recalls[True] > 0.95 > recalls[False]


def test_wrong_labels_are_refused_with_the_mend():
    for concept, message in [
        (np.where(TEST & (SOURCE == "ru"), "fr", SOURCE), "class 'fr'.*no train rows"),
        (ROWS[:, 0], "continuous. Bin"),
        ({"a": SOURCE, "b": ROWS[:, 0] > 2}, "intersect"),
        (tcr.labels(SOURCE, ignore="ru"), "rows have no 'concept'"),
    ]:
        with pytest.raises(ValueError, match=message):
            tcr.fit("align", ROWS, concept, split=SPLIT)
