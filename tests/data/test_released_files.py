"""Files that a release wrote must always load. Never rewrite them: a new format adds a folder.

A new kind needs a file in the newest folder, saved with `notes={"rows": x, "outputs": value(x)}`.
A scrubber's notes also name a "site", and an oracle eraser's hold the rows' "concept".
"""

import dataclasses
import json
import re
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

import tcrjax as tcr
from tcrjax.data._saved import KINDS, read_notes
from tests.rows import correlated

FILES = sorted(Path(__file__).parent.glob("format-*/*.safetensors"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_gives_the_output_that_it_gave_when_saved(path):
    recorded, loaded = read_notes(path), tcr.load(path)
    if "outputs" not in recorded:
        recorded = json.loads((path.parent / "outputs.json").read_bytes())
    loaded = loaded[recorded["site"]] if "site" in recorded else loaded
    labels = [np.array(recorded["concept"])] if "concept" in recorded else []
    rows = np.array(recorded["rows"], recorded.get("dtype", "float32"))
    found = getattr(loaded, "encode", loaded)(rows, *labels)
    expected = recorded.get("outputs", recorded.get(path.stem))
    np.testing.assert_allclose(found, expected, atol=2e-4, rtol=1e-3)
    if "table" in recorded:
        assert (loaded(pd.DataFrame(recorded["table"])) == found).all()


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_opens_whole(path, tmp_path):
    """Saved again in the newest format, it holds all that the released file did."""
    tcr.save(tmp_path / path.name, tcr.load(path), notes=read_notes(path))
    (old, old_tensors), (new, new_tensors) = contents(path), contents(tmp_path / path.name)
    if old["method"] == "leopard":
        old["settings"]["keep"] = old["settings"].pop("rank")
        old_tensors["settings/keep"] = old_tensors.pop("settings/rank")
    for part in ("method", "settings", "notes"):
        assert new[part] == old[part]
    for name, tensor in old_tensors.items():
        np.testing.assert_array_equal(new_tensors[name], tensor, strict=True)


def test_a_released_leopard_refits_with_the_rank_that_it_kept():
    path = Path(__file__).parent / "format-1/leopard.safetensors"
    features, concept, *_ = correlated()
    eraser, wider = tcr.load(path), np.hstack([features, features**2])  # whose default is 4
    assert eraser.options["leopard"]["keep"] == 2
    again = eraser.refit(wider, concept, key=jax.random.key(0))
    assert np.trace(again.matrix) == pytest.approx(2, abs=1e-3)
    assert tcr.load(path, like=eraser).options == eraser.options


def test_only_leopards_rank_is_migrated_wherever_it_stands(tmp_path):
    eraser = tcr.load(Path(__file__).parent / "format-1/leopard.safetensors")
    settings = dict.fromkeys(["rank", "leopard+leace.rank"], eraser.settings["keep"])
    old = dataclasses.replace(eraser, method="rlace+leopard+leace", settings=settings)
    tcr.save(tmp_path / "old.safetensors", old)
    assert set(tcr.load(tmp_path / "old.safetensors").settings) == {"rank", "leopard+leace.keep"}


def contents(path):
    with safetensors.safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["tcrjax"]), safetensors.numpy.load_file(path)


def test_every_kind_has_a_file():
    saved = b"".join(path.read_bytes() for path in FILES)
    assert {kind.decode() for kind in re.findall(rb'kind\\": \\"(\w+)', saved)} >= set(KINDS)
