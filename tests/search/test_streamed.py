"""Features that stay in their file, with limits so small that 2,000 rows are many."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tcrjax as tcr
from tcrjax.datasets import TEST, TRAIN, _scan, as_dataset
from tcrjax.judging import _sample, sampled
from tcrjax.numerics import _streaming
from tcrjax.search._auto import _BudgetSearch
from tests.rows import correlated

FEATURES, CONCEPT, TASK, SPLIT = correlated(count=2000)
FITS = SPLIT == "train"


@pytest.fixture
def mapped(tmp_path, monkeypatch):
    monkeypatch.setattr(_scan, "MOST_HELD", 100)
    monkeypatch.setattr(_streaming, "CHUNK_ENTRIES", 4 * 300)
    monkeypatch.setattr(_sample, "sample_sizes", lambda width: (100, 50, 50))

    def mapped(rows=FEATURES):
        np.save(path := tmp_path / f"{len(list(tmp_path.iterdir()))}.npy", rows)
        return np.load(path, mmap_mode="r")

    return mapped


def linear_part(eraser):
    return eraser.stages[0](FEATURES)


@pytest.mark.parametrize("method", ["leace", "leace-given", "splince", "trim", "blur"])
def test_the_linear_stage_is_that_of_all_train_rows(mapped, method):
    weights = np.float32(1 + np.arange(2000) % 3)
    found = tcr.fit(method, mapped(), CONCEPT, task=TASK, split=SPLIT, weights=weights)
    assert len(found.split) == 2000 and "1,000" in " ".join(found.notes)

    def fitted(rows):
        fit = tcr.erasers.CATALOGUE[method].fit
        own = fit(FEATURES[rows], CONCEPT[rows], task=TASK[rows], weights=weights[rows])
        return linear_part(own)

    assert_allclose(linear_part(found.eraser), fitted(FITS), atol=1e-4)
    assert np.abs(linear_part(found.eraser) - fitted(slice(100))).max() > 0.05


def test_auto_starts_from_all_fitting_rows_and_test_rows_fit_nothing(mapped):
    def fitted(rows):
        how = {"task": TASK, "split": SPLIT, "secret": np.arange(4, dtype=np.uint32)}
        return tcr.fit("auto", mapped(rows), CONCEPT, **how).eraser

    seen, eraser = SPLIT != "test", fitted(FEATURES)
    whole = tcr.erasers.leace(FEATURES[seen], CONCEPT[seen], given=TASK[seen], task=TASK[seen])
    assert_allclose(linear_part(eraser), whole(FEATURES), atol=1e-4)
    other = fitted(np.where(seen[:, None], FEATURES, 5 - FEATURES))
    assert_allclose(other(FEATURES), eraser(FEATURES), atol=1e-6)


def test_a_rare_class_is_kept_and_weighted_and_not_overcounted(mapped):
    rare = np.arange(2000) % 50 == 0
    every = as_dataset(mapped(), rare, split=SPLIT, streams=True)
    sample = sampled(every, 0)
    assert list(sample.counts().values()) == [100, 50, 50]
    assert (sample.features == FEATURES[sample.places]).all() and rare[sample.places].sum() == 40
    train = sample.part(TRAIN)
    assert_allclose([train.weights.mean(), train.weights @ rare[train.places]], [1, 2], rtol=1e-5)
    held = as_dataset(FEATURES, rare, split=SPLIT)
    counts = [
        _BudgetSearch(rows, 0.1, 0, print, streamed).fitting_rows["concept"]
        for rows, streamed in ((sample, every), (held, None))
    ]
    assert_allclose(*counts)


@pytest.mark.slow
def test_after_pca_leace_still_sees_all_rows_and_other_methods_say_that_they_do_not(mapped):
    edited = tcr.fit("leace", mapped(), CONCEPT, split=SPLIT, pca=3).eraser(FEATURES[FITS])
    assert np.abs((CONCEPT[FITS] - CONCEPT[FITS].mean()) @ edited).max() < 1e-2
    found = tcr.fit("sal", mapped(), CONCEPT, split=SPLIT)
    assert "was fitted on that sample" in " ".join(found.notes)


def test_a_drawn_split_is_that_of_memory_and_keeps_copies_together(mapped):
    twice = np.r_[:1500, :500]
    splits = [
        as_dataset(rows, CONCEPT[twice], streams=True).for_fitting(3).split
        for rows in (mapped(FEATURES[twice]), FEATURES[twice])
    ]
    assert (splits[0] == splits[1]).all() and (splits[0][:500] == splits[0][1500:]).all()
    for rows, coarse in ((FEATURES.round(), True), (FEATURES[twice], False)):
        assert as_dataset(mapped(rows), CONCEPT[twice], streams=True).is_coarse == coarse


def test_sources_are_sampled_whole_and_those_that_the_eraser_saw_are_noticed(mapped):
    source = np.arange(2000) // 5
    data = as_dataset(mapped(), source % 2, split=SPLIT, source=source, streams=True)
    assert set(np.unique(sampled(data, 0).part(TEST).source, return_counts=True)[1]) == {5}
    again = np.r_[:1500, :500]
    for rows, own in ((FEATURES, again), (FEATURES[again], None), (FEATURES, None)):
        data = as_dataset(mapped(rows), CONCEPT[again], split=SPLIT, source=own, streams=True)
        judge = tcr.judging.Judge(sampled(data, 0), key=jax.random.key(0))
        assert judge.rows.seen.sum() == (0 if rows is FEATURES and own is None else 50)


def test_every_used_row_is_checked(mapped):
    rows = FEATURES.reshape(500, 4, 4).astype(np.float16)
    rows[499, 2, 1] = np.nan
    with pytest.raises(ValueError, match=r"NaN or infinity in row \(499, 2\)"):
        tcr.fit("leace", mapped(rows), CONCEPT[:500])
    used = ~np.isnan(rows).any(axis=2)
    data = as_dataset(mapped(rows), CONCEPT[:500], weights=used, streams=True)
    assert (np.asarray(data.stream) == rows[used]).all()


@pytest.mark.slow
def test_a_large_offset_and_a_continuous_concept_with_gaps(mapped):
    rows = FEATURES + np.array([[1.7e9, 0, 0, 0]])
    ages = tcr.labels(np.where(TASK, FEATURES[:, 0] + FEATURES[:, 2], np.nan), ignore=np.nan)
    found = tcr.fit("leace", mapped(rows), ages, split=SPLIT).eraser(rows)
    assert_allclose(found, tcr.erasers.leace(rows[FITS], ages[FITS])(rows), rtol=0, atol=1e-3)


def test_a_first_stage_must_be_leace_of_the_same_width():
    for wrong in (tcr.erasers.leace(FEATURES[:, :3], CONCEPT), tcr.erasers.pca(FEATURES, 4)):
        with pytest.raises(ValueError, match="`first` must be the result of `leace`"):
            tcr.erasers.trim(FEATURES, CONCEPT, first=wrong)
