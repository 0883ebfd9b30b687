"""The experiment on arrays. tests/cli/test_distill.py covers its files and resuming."""

from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tcrjax as tcr
from tcrjax.distill._experiment import _variants, best_of
from tcrjax.distill._methods import Extras
from tcrjax.distill._networks import ARCHITECTURES
from tcrjax.distill._settings import Settings, settings_of
from tcrjax.distill._training import initial_state
from tcrjax.workflows._distill import Folder
from tests.distill.tiny import DATA, SETTINGS, TINY


@pytest.fixture(scope="module", autouse=True)
def tiny_network():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(ARCHITECTURES, "tiny", TINY)
        yield


@pytest.mark.slow
def test_seeds_are_summarised_and_a_teacher_is_reused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = tcr.distill.run(*DATA[1:], settings=SETTINGS, methods=["kd"], seeds=[0, 1])
    (row,), recovered = found["table"], [run["recoverability"]["3"] for run in found["runs"]]
    assert_allclose(row["recoverability"]["3"], sum(recovered) / 2)
    assert_allclose(row["recoverability_sd"]["3"], abs(recovered[0] - recovered[1]) / 2**0.5)
    logits, _ = tcr.distill.predict(found["networks"][found["runs"][1]["file"]], DATA.test_images)
    assert (logits.argmax(axis=1) == DATA.test_labels).mean() == found["runs"][1]["top1"]

    teacher, steps = found["networks"][found["teacher"]["file"]], []
    again = tcr.distill.run(
        *DATA[1:],
        settings=SETTINGS,
        methods=["kd"],
        seeds=[1],
        teacher=teacher,
        progress=lambda doing, *_: steps.append(doing),
    )
    assert again["runs"] == found["runs"][1:]
    assert steps and not any(doing.startswith("teacher: epoch") for doing in steps)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seeds": []}, "at least one"),
        ({"seeds": 3}, "in a list"),
        ({"seeds": [0.5]}, "`seeds` must be a plain integer"),
        ({"train_images": DATA.train_images / 255}, "train_images is float64"),
        ({"test_labels": [0, 1]}, "each of the 100 images"),
        ({"teacher": Path("teacher.pth")}, "no tiny network"),
    ],
)
def test_mistakes_are_named(change, message):
    arrays = {name: getattr(DATA, name) for name in DATA._fields[1:]}
    with pytest.raises(ValueError, match=message):
        tcr.distill.run(**arrays | change, settings=SETTINGS)


def test_a_teacher_for_other_classes_is_refused():
    teacher = tcr.distill.network("tiny", 4, key=jax.random.key(0))
    with pytest.raises(ValueError, match="no tiny network for these classes"):
        tcr.distill.run(*DATA[1:], settings=SETTINGS, teacher=teacher)


def test_the_fields_that_name_a_checkpoints_arrays_are_fixed():
    assert initial_state(None)._fields == ("network", "extras", "momentum")
    assert Extras._fields == ("adapter", "bank")


def test_a_checkpoint_comes_back(tmp_path):
    folder, state = Folder(tmp_path, "images"), {"weights": np.float32([1, 2]), "step": np.array(7)}
    folder.save_checkpoint(tmp_path / "run", 3, jax.device_put(state))
    fresh = jax.device_put(jax.tree.map(np.zeros_like, state))
    epochs_done, found = folder.restore_checkpoint(tmp_path / "run", fresh)
    assert epochs_done == 3 and jax.tree.all(jax.tree.map(np.array_equal, found, state))


def test_the_choice_is_the_most_recoverable_that_keeps_accuracy():
    scores = [
        {"top1": top1, "recoverability": {"3": recovered}}
        for top1, recovered in [(0.52, 0.6), (0.49, 0.7), (0.48, 0.9)]
    ]
    assert best_of(scores, {"top1": 0.5}, 3) == 1
    assert best_of(scores, {"top1": 0.6}, 3) == 0


def test_the_papers_rate_drops_after_epochs_150_180_and_210():
    factors = [Settings(learning_rate=1).rate_at(epoch, 0.5) for epoch in range(240)]
    assert_allclose(factors, np.repeat([1, 0.1, 0.01, 0.001], [150, 30, 30, 30]))


@pytest.mark.parametrize(
    ("preset", "changes", "expected"),
    [
        ("paper", {}, {20: [0.8], 10: [1]}),
        ("paper-shufflenet", {"grid": 1, "concepts": [2, 5]}, {2: [30], 5: [20]}),
        ("paper", {"grid": 7, "concepts": [1, 100]}, {1: [0.9], 100: [2]}),
        ("paper", {"tcr_beta": [3, 4]}, {20: [3, 4], 10: [3, 4]}),
        ("small", {"concepts": 10, "grid": 2}, {10: [1]}),
        ("small", {"concepts": 10, "grid": 2, "tcr_beta": "paper"}, {10: [0.2]}),
    ],
)
def test_the_papers_beta_goes_by_concepts_and_grid(preset, changes, expected):
    groups = _variants(["tcr"], settings_of(preset, changes))
    assert {group[0].concepts: [one.beta for one in group] for group in groups} == expected
