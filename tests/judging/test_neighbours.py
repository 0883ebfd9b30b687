"""Neighbours kept, mixing and recall, against brute force."""

import numpy as np
import pytest

import tcrjax as tcr
from tcrjax.judging import Judge, _neighbours
from tests.erasers.sources import clustered, kept, mixing, nearest
from tests.rows import correlated

ROWS, SOURCE, CLUSTER = clustered(count=600)
NOISE = np.random.default_rng(1).normal(size=ROWS.shape).astype(np.float32)


def card_of(edited, rows=ROWS, concept=SOURCE, **labels):
    return Judge(rows, concept, attack=False, **labels).scorecard(edited)


def test_the_figures_are_those_of_the_test_rows_alone():
    split, edited = np.arange(600) % 3, ROWS + NOISE
    card, test = card_of(edited, split=split), split == 2
    assert card.searched == 200 and 0.2 < card.neighbours < 0.9
    assert card.neighbours == pytest.approx(kept(ROWS[test], edited[test], SOURCE[test]))
    assert card.mixing["concept"] == pytest.approx(mixing(edited[test], SOURCE[test]))
    assert card.mixing_before["concept"] == pytest.approx(mixing(ROWS[test], SOURCE[test]))
    assert np.isnan(card.recall)


def test_with_a_task_neighbours_are_sought_within_its_classes():
    task = (NOISE[:, 0] > 0) ^ (SOURCE == "de") & (NOISE[:, 1] > 0)
    card, parts = card_of(ROWS + NOISE, task=task), (task, ~task)
    groups = np.char.add(SOURCE, task.astype(str))
    assert card.neighbours == pytest.approx(kept(ROWS, ROWS + NOISE, groups))
    each = [mixing((ROWS + NOISE)[own], SOURCE[own]) for own in parts]
    assert min(each) <= card.mixing["concept"] <= max(each)
    assert card_of(ROWS + NOISE + 99 * task[:, None], task=task).mixing == pytest.approx(
        card.mixing, abs=1e-3
    )


def test_recall_counts_as_many_neighbours_as_a_row_has_partners():
    pairs = np.r_[np.arange(300) // 3, 100 + np.arange(200) // 2, 200 + np.arange(100)]
    edited = NOISE[pairs] + 0.5 * NOISE[::-1]
    found, partners = nearest(edited, 2, "cosine"), np.bincount(pairs)[pairs] - 1
    each = [(pairs[found[i, :m]] == pairs[i]).mean() for i, m in enumerate(partners) if m]
    card = card_of(edited, pairs=pairs.astype(str))
    assert card.recall == pytest.approx(np.mean(each)) and card.recall > 0.2 > card.recall_before
    assert "no recall" in card_of(edited, pairs=np.arange(600)).warnings[-1]


def test_collapsed_rows_mix_but_keep_nothing_even_if_sorted_by_class():
    order = SOURCE.argsort()
    card = card_of(0 * ROWS, ROWS[order], SOURCE[order])
    assert card.mixing["concept"] == pytest.approx(1, abs=0.1) and card.neighbours < 0.1
    assert not card.met


def test_many_rows_are_sampled_with_their_partners(monkeypatch):
    monkeypatch.setattr(_neighbours, "MOST_SEARCHED", 400)
    monkeypatch.setattr(_neighbours, "MOST_PRODUCTS", 0)
    pairs = np.arange(600) % 300
    judge = Judge(ROWS, SOURCE, attack=False, pairs=pairs)
    card, rows = judge.scorecard(NOISE[pairs]), judge.neighbours.rows
    assert (card.searched, judge.neighbours.queries, card.recall) == (400, 300, 1)
    assert (np.bincount(pairs[rows])[pairs[rows]] == 2).all()
    assert card.mixing_before["concept"] == pytest.approx(
        mixing(ROWS[rows], SOURCE[rows]), abs=0.03
    )


def test_a_few_rows_give_no_verdict_and_no_free_neighbours():
    card = card_of(NOISE[:30], ROWS[:30], SOURCE[:30])
    assert card.verdicts == {"concept": "not measurable"} and card.neighbours < 0.7


def test_without_a_task_the_first_screen_gives_neighbours_and_auto_names_align():
    features, concept, _, split = correlated()
    found = tcr.fit("auto", features, concept, split=split)
    cost = str(found).splitlines()[3]
    assert f"{found.scorecard.neighbours:.0%} of a row's 10 nearest" in cost
    assert "among 50 held-out rows" in cost and "the method align" in cost
