"""`discover`, its report, and its codes as the labels of other commands."""

import base64
import io
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from PIL import Image

import tcrjax as tcr
from tests.oracles import r_squared

RANDOM = np.random.default_rng(0)
KIND = RANDOM.integers(3, size=200)
ROWS = np.float32(np.eye(16)[KIND] + 0.05 * RANDOM.normal(size=(200, 16)))
PIXELS = np.broadcast_to(255 * np.eye(3, dtype=np.uint8)[KIND, None, None], (200, 8, 8, 3))


def test_the_codes_are_labels_for_other_commands(run):
    np.savez("rows.npz", features=ROWS, id=[f"{row:04}" for row in range(200)])
    texts = [f"<script>{{{{ 1 + 1 }}}} kind {own}" + " more" * 99 for own in KIND]
    table = pd.DataFrame({"id": [f"{row:04}" for row in range(200)], "text": texts})
    table[::-1].to_parquet("texts.parquet")
    line = "discover rows.npz --count 3 --labels texts.parquet --show text --top 5 --out found"
    assert "add --on id" in run(line).err
    found = run(f"{line} --on id --json").json()
    assert found == json.loads(Path("found/discovery.json").read_bytes())
    kinds = [set(KIND[rows]) for rows in found["top_rows"]]
    assert sorted(map(list, kinds)) == [[0], [1], [2]]
    page = Path("found/report.html").read_text("utf-8")
    assert "<script>" not in page and page.count("&lt;script&gt;{{ 1 + 1 }} kind") == 15
    assert re.findall(r"kind (\d)", page)[::5] == [str(*own) for own in kinds]

    codes = pd.read_csv("found/codes.csv", dtype={"id": str})
    assert_allclose(codes[found["concepts"]], tcr.discover(ROWS, 3).codes, atol=1e-6)
    chosen = np.isin(KIND, [*kinds[0]])
    assert codes.id.equals(table.id) and (chosen == (codes.has_concept_0 == "yes")).all()
    assert (chosen == (codes.strongest == "concept_0")).all()
    labelled = "rows.npz --labels found/codes.csv --on id"
    described = run(f"describe {labelled} --concepts {','.join(found['concepts'])} --json").json()
    assert_allclose(described["diagram"], found["diagram"], atol=1e-4)
    assert run("apply found/dictionary.safetensors rows.npz --out codes.npy").status == 0
    assert_allclose(np.load("codes.npy"), codes[found["concepts"]], atol=1e-6)
    again = run(f"{line} --on id --overwrite").out
    assert "Wrote discovery.json, codes.csv, dictionary.safetensors and report.html" in again


@pytest.mark.slow
def test_a_discovered_concept_is_erased(run):
    np.savez("rows.npz", features=ROWS, split=["train"] * 150 + ["val", "test"] * 25)
    run("discover rows.npz --count 3 --out found")
    codes = pd.read_csv("found/codes.csv")
    run("erase rows.npz --labels found/codes.csv --concept concept_1 --method leace --out erased")
    edited, code = np.asarray(tcr.load("erased")(ROWS))[:150], codes.concept_1[:150].to_numpy()
    assert r_squared(ROWS[:150], code) > 0.9 and abs(np.cov(edited.T, code)[-1, :-1]).max() < 0.01


def as_png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "png")
    return file.getvalue()


@pytest.mark.parametrize("held_as", ["pixels", "floats", "bytes", "paths"])
def test_pictures_are_shown_however_they_are_held(run, held_as):
    line = "discover rows.npz --count 3 --show image --top 2 --json"
    images = {"pixels": PIXELS, "floats": PIXELS.transpose(0, 3, 1, 2) / 100 - 1}
    np.savez("rows.npz", features=ROWS, **({"image": images[held_as]} if held_as in images else {}))
    if held_as not in images:
        cells = [{"bytes": as_png(own), "path": None} for own in PIXELS]
        column = cells if held_as == "bytes" else [f"{own}.PNG" for own in KIND]
        pd.DataFrame({"image": column}).to_parquet("images.parquet")
        line += " --labels images.parquet"
    if held_as == "paths":
        assert "with --folder" in run(line).err and not Path("tcrjax-discover").exists()
        Path("pictures").mkdir()
        for own in range(3):
            Path(f"pictures/{own}.PNG").write_bytes(cells[KIND.tolist().index(own)]["bytes"])
        line += " --folder pictures"
    rows = np.ravel(run(line).json()["top_rows"])
    page = Path("tcrjax-discover/report.html").read_text("utf-8")
    files = map(base64.b64decode, re.findall(r'image/jpeg;base64,([^"]+)', page))
    assert_allclose(
        [np.array(Image.open(io.BytesIO(own)), int) for own in files], PIXELS[rows], 0, 5
    )


def test_a_tables_shown_column_and_split_are_no_features(run):
    table = pd.DataFrame(ROWS).add_prefix("f_").assign(id=range(200), kind=KIND, split="train")
    table.to_csv("rows.csv")
    found = run("discover rows.csv --count 3 --show kind --json").json()
    assert "of width 16" in found["notes"][0] and "row numbers" in found["notes"][1]
    assert Path("tcrjax-discover/report.html").read_text("utf-8").count("<bdi>0</bdi>") == 8
    for flags, message in [("3 --show kin", "Did you mean 'kind'"), ("50 --drop kind", "250 rows")]:
        result = run(f"discover rows.csv --out other --count {flags}")
        assert result.status == 2 and message in result.err
