import itertools
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import tcrjax as tcr
from tcrjax.data import Table, image_table, stored_recipe, write_rows
from tcrjax.erasers import Recipe
from tests.rows import correlated

TEXT_MODEL, IMAGE_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "facebook/dinov2-small"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["a.png", "b.JPG", "notes.txt", ".hidden/c.png"], {"file": ["a.png", "b.JPG"]}),
        (["0/a.png", "1/b.png"], {"file": ["0/a.png", "1/b.png"], "label": ["0", "1"]}),
        (
            ["Dev/cat/a.png", "train/dog/b.png"],
            {
                "file": ["Dev/cat/a.png", "train/dog/b.png"],
                "split": ["Dev", "train"],
                "label": ["cat", "dog"],
            },
        ),
    ],
)
def test_subfolders_give_the_split_and_the_label(tmp_path, files, expected):
    for file in files:
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).touch()
    assert {k: v.tolist() for k, v in image_table(tmp_path).columns.items()} == expected


def test_linked_folders_are_followed_and_nothing_is_left_out_in_silence(tmp_path):
    for file in ("store/cats/a.png", "photos/dog/b.png"):
        (tmp_path / file).parent.mkdir(parents=True)
        (tmp_path / file).touch()
    photos = tmp_path / "photos"
    (photos / "cat").symlink_to(tmp_path / "store/cats")
    (photos / "dog/loop").symlink_to(photos)
    assert image_table(photos).columns["file"].tolist() == ["cat/a.png", "dog/b.png"]
    (photos / "dog/c.HEIC").touch()
    with pytest.raises(ValueError, match="cannot be read, such as dog/c"):
        image_table(photos)
    (photos / "dog/c.HEIC").unlink()
    (photos / "bird").symlink_to(tmp_path / "unmounted")
    with pytest.raises(ValueError, match="bird is a link to nothing"):
        image_table(photos)


RECIPE = Recipe("some/model", "last", True, 24, "q: ").with_fingerprint("0" * 64, np.eye(3, 4))


def write_embedded(path, features, recipe=RECIPE):
    """As `embed` writes them, in two batches."""
    batches = [(part, {}) for part in np.array_split(features, 2)]
    write_rows(Path(path), batches, Table("texts", {}), ["features"], recipe=recipe)


@pytest.mark.parametrize("name", ["x.parquet", "x.npy", "x.csv", "x.tsv"])
@pytest.mark.slow
def test_the_recipe_passes_through_any_format_into_the_eraser(run, name):
    features, concept, *_ = correlated()
    write_embedded(name, features)
    pd.DataFrame({"concept": concept}).to_csv("labels.csv", index=False)
    run(f"erase {name} --labels labels.csv --concept concept --method leace --out out")
    eraser = tcr.load("out")
    assert eraser.recipe == RECIPE and (eraser.recipe.probe_rows == np.eye(3, 4)).all()
    assert eraser.followed_by(tcr.erasers.pca(eraser(features), 2)).recipe == RECIPE

    # Other rows under the same name, beside the recipe that is left from the first.
    run(f"apply out {name} --out edited{Path(name).suffix}")
    Path(f"edited{Path(name).suffix}").replace(name)
    run(f"erase {name} --labels labels.csv --concept concept --method leace --out again")
    assert tcr.load("again").recipe is None


def test_rows_that_embed_did_not_write_have_no_recipe(tmp_path, monkeypatch):
    import pyarrow as pa
    import pyarrow.parquet as pq

    monkeypatch.chdir(tmp_path)
    features, columns = correlated().features, [f"features_{index}" for index in range(4)]
    write_embedded("x.csv", features)
    assert stored_recipe(Path("x.csv"), columns) == RECIPE
    assert stored_recipe(Path("x.csv"), columns[:3]) is None
    assert stored_recipe(Path("x.csv"), columns[::-1]) is None
    Path("x.csv.recipe.json").write_text("{")
    assert stored_recipe(Path("x.csv"), columns) is None

    write_embedded("parts/a.parquet", features)
    table = pq.read_table("parts/a.parquet")
    table = table.replace_schema_metadata(pq.read_metadata("parts/a.parquet").metadata)
    pq.write_table(table.append_column("more", pa.array(features[:, 0])), "wider.parquet")
    assert stored_recipe(Path("wider.parquet"), ["features"]) == RECIPE
    assert stored_recipe(Path("wider.parquet"), ["features", "more"]) is None
    scaled = pa.array(list(2 * features))
    pq.write_table(table.set_column(0, "features", scaled), "scaled.parquet")
    assert stored_recipe(Path("scaled.parquet"), ["features"]) is None

    write_embedded("parts/b.parquet", features + 1)
    assert stored_recipe(Path("parts"), ["features"]) == RECIPE
    shutil.copy("scaled.parquet", "parts")
    assert stored_recipe(Path("parts"), ["features"]) is None


@pytest.mark.pytorch
def test_sentences_become_an_eraser_and_an_encoder_in_three_commands(run):
    from transformers import AutoModel, AutoTokenizer

    people = ["He", "My brother", "Mr Lee", "The man", "She", "My sister", "Ms Lee", "The woman"]
    jobs = ["is a nurse", "cares for patients", "is a pilot", "flies jets, mostly"]
    places = [f"in {city}." for city in ["Oslo", "Lima", "New York", "Accra", "Perth", "Pune"]]
    rows = [
        (f"{who} {job} {place}", "mf"[people.index(who) // 4], jobs.index(job) // 2)
        for who, job, place in itertools.product(people, jobs, places)
    ]
    pd.DataFrame(rows, columns=["Text", "gender", "job"]).to_csv("bios.csv", index=False)
    assert "mean pooling, scaled to length 1" in run("embed bios.csv --out bios.parquet").out
    found = run("erase bios.parquet --concept gender --task job --method leace --out out --json")
    before, after = found.json()["before"], found.json()["after"]
    assert after["leakage"] < 0.1 < 0.9 < min(before["leakage"], after["accuracy"])
    assert Path("out/report.html").exists()
    recipe = tcr.load("out").recipe
    assert (recipe.model, recipe.max_tokens, recipe.probe_rows.shape) == (TEXT_MODEL, 256, (3, 384))
    card = Path(run("export out --to sentence-transformers --out st --json").json()["card"])
    verdict = found.json()["verdicts"]["gender"]
    assert f"'gender': **{verdict}**" in card.read_text() and "Oslo" not in card.read_text()

    tokenizer, model = (kind.from_pretrained(TEXT_MODEL) for kind in (AutoTokenizer, AutoModel))
    alone = model(**tokenizer(rows[5][0], return_tensors="pt")).last_hidden_state[0].detach()
    mean = alone.mean(0).numpy()
    saved = pd.read_parquet("bios.parquet")
    assert saved.iloc[5, :3].tolist() == list(rows[5])
    assert_allclose(saved["features"][5], mean / np.linalg.norm(mean), atol=1e-5)
    run("embed bios.csv --pooling cls --out cls.npy")
    assert_allclose(np.load("cls.npy")[5], alone[0], atol=1e-4)
    assert "192 texts were cut to 4 tokens" in run("embed bios.csv --max-tokens 4 --out x.npy").out


@pytest.mark.pytorch
def test_images_come_from_a_folder_or_from_a_column_of_paths(run):
    from PIL import Image

    for colour, size in itertools.product(["red", "blue"], [(40, 60), (80, 50)]):
        Path("photos", colour).mkdir(parents=True, exist_ok=True)
        Image.new("RGBA", size, colour).save(f"photos/{colour}/{size[0]}.png")
    assert run(f"embed photos --model {IMAGE_MODEL} --out x.parquet --json").json()["shape"] == [
        4,
        384,
    ]
    found = pd.read_parquet("x.parquet")
    features = np.stack(found["features"])
    assert found["label"].tolist() == ["blue", "blue", "red", "red"]
    assert_allclose(features[0], features[1], atol=1e-3)
    assert np.abs(features[0] - features[2]).max() > 0.1

    Path("photos/list.csv").write_text("path\nred/40.png\nblue/80.png\n")
    run("embed photos/list.csv --images path --out listed.npy")
    assert_allclose(np.load("listed.npy"), features[[2, 1]], atol=1e-3)
    as_text = run(f"embed photos/list.csv --text path --model {IMAGE_MODEL} --out x.npy")
    assert "does not encode text" in as_text.err
    Path("photos/red/40.png").write_text("not an image")
    assert "40.png is not a readable image" in run("embed photos --out y.parquet").err
    assert "does not encode image" in run(f"embed photos --model {TEXT_MODEL} --out y.parquet").err
