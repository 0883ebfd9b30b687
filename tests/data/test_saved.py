import json
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import tcrjax as tcr
from tcrjax.data import read_notes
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
        3,
        "tcr-dis+leace",
        20,
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 4}, "Upgrade"),
        ({"structure": {"kind": "os.system", "fields": {}}}, "lacks"),
        ({"structure": {"kind": "eraser", "fields": {}}}, "cut short, damaged"),
    ],
)
def test_newer_and_altered_headers_are_refused(saved, change, message):
    text = json.dumps(header(saved) | {"format": 1, "checksum": None} | change)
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


def test_a_flipped_bit_in_any_byte_is_refused_and_so_is_a_cut(saved):
    whole = saved.read_bytes()
    for bit in range(0, 8 * len(whole), 3):
        damaged = bytearray(whole)
        damaged[bit // 8] ^= 1 << bit % 8
        saved.write_bytes(damaged)
        with pytest.raises(ValueError, match=saved.name):
            tcr.load(saved)
    for length in range(0, len(whole), 7):
        saved.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=saved.name):
            read_notes(saved)


def test_the_checksum_holds_for_any_type_and_notes_and_survives_repacking(saved):
    value = {"half": jnp.ones(3, jnp.bfloat16), "wide": np.float64([0.1]), "flag": np.array(True)}
    tcr.save(saved, value, notes={1: float("nan"), "é": np.arange(2)})
    with safetensors.safe_open(saved, "numpy") as file:
        tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
        metadata = file.metadata() | {"added by": "another tool"}
    safetensors.numpy.save_file(tensors, saved, metadata)
    assert tcr.load(saved)["half"].dtype == jnp.bfloat16 and read_notes(saved)["é"] == [0, 1]
    safetensors.numpy.save_file(tensors | {"wide": np.float64([0.1 + 1e-16])}, saved, metadata)
    with pytest.raises(ValueError, match="fails its checksum"):
        tcr.load(saved)
