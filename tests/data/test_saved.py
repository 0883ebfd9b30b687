import json
import os

import jax
import numpy as np
import pytest
import safetensors.numpy

import tcrjax as tcr
from tests.rows import correlated

FEATURES, CONCEPT, TASK, _ = correlated()


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "eraser.safetensors"
    tcr.save(path, tcr.erasers.leace(FEATURES, CONCEPT))
    return path


def header(path):
    with safetensors.safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["tcrjax"])


def test_a_trained_eraser_comes_back_whole(saved):
    eraser = tcr.erasers.tcr_dis(FEATURES, CONCEPT, task=TASK, key=jax.random.key(0), steps=20)
    tcr.save(saved, eraser)
    loaded = tcr.load(saved)
    assert jax.tree.all(jax.tree.map(np.array_equal, loaded, eraser))
    assert (loaded(FEATURES) == eraser(FEATURES)).all()
    written = header(saved)
    assert (written["format"], written["method"], written["settings"]["steps"]) == (
        1,
        "tcr-dis+leace",
        20,
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "Upgrade"),
        ({"structure": {"kind": "os.system", "fields": {}}}, "lacks"),
        ({"structure": {"kind": "eraser", "fields": {}}}, "damaged"),
    ],
)
def test_newer_and_altered_headers_are_refused(saved, change, message):
    text = json.dumps(header(saved) | change)
    safetensors.numpy.save_file(safetensors.numpy.load(saved.read_bytes()), saved, {"tcrjax": text})
    with pytest.raises(ValueError, match=message):
        tcr.load(saved)


def test_cut_and_foreign_files_are_refused(saved):
    whole = saved.read_bytes()
    for content in (b"", whole[:50], whole[:-1], safetensors.numpy.save({"weight": np.ones(2)})):
        saved.write_bytes(content)
        with pytest.raises(ValueError, match="cut short, damaged or not saved by tcrjax"):
            tcr.load(saved)


def test_a_failed_write_leaves_the_old_file_whole(saved, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    whole = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        tcr.save(saved, tcr.erasers.leace(FEATURES, TASK))
    assert saved.read_bytes() == whole and list(saved.parent.iterdir()) == [saved]


def test_a_folder_stands_for_its_eraser(saved):
    assert tcr.load(saved.parent).method == "leace"


def test_any_damage_to_the_header_is_refused_or_changes_no_output(saved):
    whole, expected = saved.read_bytes(), tcr.load(saved)(FEATURES)
    header_end = 8 + int.from_bytes(whole[:8], "little")
    random, refused = np.random.default_rng(0), 0
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[random.integers(header_end)] = random.choice(list(b'0129"{}[],:ax \xff'))
        saved.write_bytes(
            damaged if random.random() < 0.8 else whole[: random.integers(len(whole))]
        )
        try:
            loaded = tcr.load(saved)
        except ValueError as error:
            refused += 1
            assert str(saved) in str(error)
        else:
            assert (loaded(FEATURES) == expected).all()
    assert refused > 200
