import io

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import tcrjax as tcr
from tcrjax.judging import Judge
from tests.rows import correlated, spread_apart

FEATURES, CONCEPT, TASK, SPLIT = correlated()
HOW = {"task": TASK, "split": SPLIT}
NOISE = np.random.default_rng(0).normal(size=(3, 200, 4)).astype(np.float32)
RUNS = np.stack([FEATURES + NOISE, FEATURES * np.float32([0, 1, 1, 1]) + NOISE])
AXES = {"weight": np.float32([0, 0.3]), "seed": 3}


def test_a_stack_of_evaluations_is_its_members_and_averages_over_seeds():
    found = tcr.evaluation.evaluate(RUNS, CONCEPT, original=FEATURES, stack=AXES, **HOW)
    alone = tcr.evaluation.evaluate(RUNS[1, 2], CONCEPT, original=FEATURES, **HOW)
    assert str(found[1, 2]) == str(alone) and found.leakage[1, 2] == alone.leakage
    frame = found.to_frame()
    assert frame.iloc[-1][["weight", "seed", "wga"]].tolist() == [0.3, 2, alone.wga]

    means = found.means()["leakage"]
    for at, (_, own) in enumerate(frame.groupby("weight").leakage):
        interval = stats.ttest_1samp(own, 0).confidence_interval()
        assert_allclose([part[at] for part in means], [own.mean(), *interval], atol=1e-6)
        assert f"{own.mean():.1%} ± " in str(found).splitlines()[2 + at]
    figure = found.plot()
    points = [bars[0].get_xydata()[0] for bars in figure.axes[0].containers]
    assert_allclose(points, 100 * np.c_[means.value, found.accuracy.mean(axis=1)], rtol=1e-5)
    figure.savefig(io.BytesIO(), dpi=20)

    turned = tcr.evaluation.evaluate(RUNS.swapaxes(0, 1), CONCEPT, stack=("seed", "weight"), **HOW)
    assert_allclose(turned.means()["leakage"], means)


def test_a_stack_of_scorecards_is_its_members_and_shares_the_original(monkeypatch):
    made, build = [], Judge.__init__
    monkeypatch.setattr(Judge, "__init__", lambda *a, **k: made.append(build(*a, **k)))
    found = tcr.scorecard(FEATURES, RUNS[:, 0], CONCEPT, stack="weight", **HOW)
    assert len(made) == 1
    alone = tcr.scorecard(FEATURES, RUNS[1, 0], CONCEPT, **HOW)
    assert str(found[1]) == str(alone) != str(found[0])
    assert found.leakage["concept"][1] == alone.leakage["concept"]
    assert found.to_frame().verdict.tolist() == found.verdicts["concept"].tolist()
    assert "±" not in str(found) and "0 of 1" in str(found)


def test_each_run_may_have_its_own_original():
    found = tcr.evaluation.evaluate(RUNS, CONCEPT, original=RUNS[:1], stack=AXES, **HOW)
    assert_allclose(found.retained[0], 1, atol=1e-4)
    assert (found.retained[1] < 0.9).all()


def test_axes_are_never_guessed():
    diverged = RUNS.copy()
    diverged[1, 2, 5] = np.nan
    for original, edited, stack, message in [
        (FEATURES, RUNS, None, "name them"),
        (FEATURES, RUNS, {"seed": 3, "weight": 2}, "List the axes in order"),
        (FEATURES, RUNS[0], ("seed", "weight"), "must name the axes"),
        (FEATURES, RUNS, 2, "must name the axes"),
        (RUNS[:, :2], RUNS, AXES, "same leading axes"),
        (FEATURES, diverged, AXES, r"`edited\[1, 2\]` has NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            tcr.scorecard(original, edited, CONCEPT, stack=stack, **HOW)
    with pytest.raises(ValueError, match="'val' rows to choose on"):
        split = np.where(SPLIT == "val", "train", SPLIT)
        tcr.choose_weight(FEATURES, RUNS, CONCEPT, split=split, stack=AXES)


@pytest.mark.slow
def test_the_weight_is_chosen_on_validation_rows_and_judged_on_others():
    features, concept, task, split = spread_apart(2400)
    # Leaky, clean but noisy, clean, and clean but useless.
    noisy = features[:, 1:3] + np.random.default_rng(0).normal(size=(2400, 2))
    runs = np.stack([features[:, :2], noisy, features[:, 1:3], features[:, [2, 2]]])[None]
    how = {"task": task, "split": split, "stack": {"seed": 1, "weight": [0, 1, 2, 3]}}
    found = tcr.choose_weight(features, runs, concept, max_leakage=0.2, **how)
    assert found.setting == {"weight": 2} and found.feasible and found.met
    assert_array_equal(runs[found.index], runs[:, 2])
    assert found.validation.figures["of_use"].tolist() == [[True, True, True, False]]
    assert ("NOT MET" in str(found)) != found.met
    assert "Chose weight 2" in str(found) and found.plot().axes

    # A leak in the test rows alone cannot move the choice, and must overturn the verdict.
    runs[0, 2, split == "test"] = features[split == "test", :2]
    how["stack"] = {"seed": 1, "weight": [1, 2]}
    again = tcr.choose_weight(features, runs[:, 1:3], concept, max_leakage=0.2, **how)
    assert again.validation.members == found.validation.members[1:3]
    assert again.setting == found.setting and not again.met
