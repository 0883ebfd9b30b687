import re
import tracemalloc
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tcrjax as tcr
from tcrjax.datasets import as_dataset
from tcrjax.search._compare import _usual
from tests.oracles import leace_map
from tests.rows import correlated

FEATURES, CONCEPT, TASK, SPLIT = correlated()
TRAIN = SPLIT == "train"


def test_only_train_rows_fit_and_the_scorecard_is_that_of_the_result():
    found = tcr.fit("leace", FEATURES, CONCEPT, task=TASK, split=SPLIT, max_leakage=0.2)
    edited = found.eraser(FEATURES)
    assert_allclose(edited, leace_map(FEATURES[TRAIN], CONCEPT[TRAIN])(FEATURES), atol=1e-4)
    card = tcr.scorecard(
        FEATURES, edited, CONCEPT, task=TASK, split=SPLIT, limit=0.2, score_val=True
    )
    assert str(found.scorecard) == str(card) and not found.met and found.plot().axes


def test_test_rows_choose_nothing():
    spoiled = np.where((SPLIT == "test")[:, None], FEATURES[::-1], FEATURES + 0.0)
    first, second = (
        tcr.fit("inlp", x, CONCEPT, task=TASK, split=SPLIT) for x in (FEATURES, spoiled)
    )
    assert first.candidates == second.candidates and len(first.candidates) > 1
    assert_array_equal(first.eraser.matrix, second.eraser.matrix)
    assert first.scorecard.findings["concept"].rows == 50


def test_a_drawn_split_keeps_sequences_whole_and_skips_padding():
    tokens, weights = FEATURES.reshape(50, 4, 4).copy(), np.ones((50, 4))
    tokens[:, 3], weights[:, 3] = np.nan, 0
    found = tcr.fit("leace", tokens, CONCEPT.reshape(50, 4), weights=weights, key=jax.random.key(5))
    split = found.split.reshape(50, 3)
    assert (split == split[:, :1]).all() and "seed 5" in found.notes[0]
    rows, labels = (a[:, :3][split == 0] for a in (tokens, CONCEPT.reshape(50, 4)))
    assert_allclose(found.eraser(rows), leace_map(rows, labels)(rows), atol=1e-4)


@pytest.mark.slow
def test_a_comparison_and_an_examination_print_and_plot():
    found = tcr.compare(["leace"], FEATURES, CONCEPT, task=TASK, given=1 - TASK, split=SPLIT)
    assert str(found).startswith("Method ") and "its conditional form" in str(found)
    assert len(found.plot().axes) == 2
    eraser = tcr.erasers.leace(FEATURES[TRAIN], CONCEPT[TRAIN])
    how = {"given": TASK, "procedure": "covariance", "maps": 1}
    with pytest.raises(ValueError, match="Pass the `split`"):
        tcr.audit.examine(eraser, FEATURES, CONCEPT, **how)
    found = tcr.audit.examine(eraser, FEATURES, CONCEPT, split=SPLIT, **how)
    assert "beyond the given label" in str(found)
    assert found.plot().axes


@pytest.mark.slow
def test_a_clean_erasure_meets_the_limit():
    features, concept, task, split = correlated(count=8000)
    assert tcr.fit("leace", features, concept, task=task, given=task, split=split).met


@pytest.mark.parametrize(
    ("method", "change", "message"),
    [
        ("magic", {}, "no method 'magic'. Use one of .*inlp, kram"),
        (FEATURES, {}, "name comes first"),
        ("leace+tcr-dis", {}, "no method"),
        ("splince", {"task": None}, "`task=`"),
        ("leace", {"options": {"steps": 1}}, "'steps': no chosen method has it"),
        ("leace", {"max_leakage": 10}, "`max_leakage` is 10"),
        ("leace", {"split": np.where(CONCEPT, 0, 2)}, "only one value in the train rows"),
        ("tcr-guard", {"given": 1 - TASK}, "erases given the task"),
    ],
)
def test_mistakes_are_named(method, change, message):
    with pytest.raises(ValueError, match=message):
        tcr.fit(method, FEATURES, CONCEPT, **{"task": TASK, "split": SPLIT} | change)


def test_no_code_outside_the_erasers_tests_a_methods_name():
    names = "|".join(map(re.escape, tcr.erasers.CATALOGUE))
    compared = re.compile(
        rf"""(==|!=|\bin) [(\[{{]?["']({names})["']|["']({names})["'] (==|!=|(not )?in\b)"""
    )
    assert compared.search('if "tcr-guard" in parts') and compared.search("method == 'inlp'")
    for path in Path(tcr.__file__).parent.rglob("*.py"):
        # `auto` and `align` name their candidates, and the loader migrates an option of LEOPARD.
        ours = path.parent.name == "erasers" or path.name in (
            "_auto.py",
            "_family.py",
            "_align.py",
            "_saved.py",
        )
        assert ours or not compared.search(path.read_text("utf-8")), path


def test_compare_without_a_task_leaves_out_the_conditional_methods():
    features, concept, task, _ = correlated()
    alone, both = (_usual(as_dataset(features, concept, task=own)) for own in (None, task))
    assert "tcr-guard" in both and "leace" in alone and "tcr-guard" not in alone


@pytest.mark.slow
def test_memory_does_not_grow_as_rows_times_classes():
    def peak(count):
        random = np.random.default_rng(0)
        concept = tcr.labels(np.arange(count) % 2000, kind="classes")
        data = as_dataset(random.normal(size=(count, 4)).astype("f4"), concept)
        with pytest.warns(UserWarning, match="2000 classes"):
            tracemalloc.start()
            found = tcr.fit("auto", data)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert not found.met
        return most

    # One matrix of indicators for the further rows would take 160 MB.
    assert peak(30_000) < peak(10_000) + 100e6
