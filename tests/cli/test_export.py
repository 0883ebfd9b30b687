"""What `export` ships is what was judged, on small random encoders."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose

import tcrjax as tcr
from tcrjax.data import stored_recipe
from tcrjax.editing import Noise
from tcrjax.erasers import Judgement, make_eraser
from tests.cli.test_encoders import BOTH, T5, TEXT, VISION, pictures, sentence_model
from tests.disk import contents, files_up_to

SENTENCES = "--to sentence-transformers"
TEXTS = [
    f"{who} {verb}{' it all' * times}"
    for who in ("He", "She")
    for verb in ("ran", "Sang", "paid", "knew", "lost")
    for times in range(4)
]
SHE = np.arange(len(TEXTS)) >= len(TEXTS) // 2


@pytest.fixture
def erased(run):
    """Embed the texts and save an eraser of their rows in `e`. It returns the judged rows."""
    pd.DataFrame({"text": TEXTS}).to_csv("texts.csv", index=False)

    def erased(*flags, model="model", source="texts.csv"):
        run(f"embed {source} --model {model} --out x.npy --overwrite --json", *flags).json()
        rows, recipe = np.load("x.npy"), stored_recipe(Path("x.npy"), ["features"])
        eraser = tcr.erasers.sal(rows, SHE[:: len(SHE) // len(rows)])
        tcr.save("e/eraser.safetensors", dataclasses.replace(eraser, recipe=recipe))
        return np.asarray(eraser(rows))

    return erased


@pytest.fixture
def text_model(build):
    def text_model(*arguments):
        if not hasattr(build(*arguments), "vision_model"):
            Path("model/preprocessor_config.json").unlink()

    return text_model


def served(folder="out", **options):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(folder, **options)


def change_json(path, **settings):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | settings))


def refusal(run, line, *flags):
    before, result = contents("."), run(f"export {line}", *flags)
    assert result.status == 2 and result.err.count("\n") == 1 and contents(".") == before
    return result.err


@pytest.mark.pytorch
@pytest.mark.parametrize(
    ("kind", "settings", "template", "flags"),
    [
        ("LlamaForCausalLM", TEXT, "<s> $A", []),
        ("GPT2LMHeadModel", TEXT, "$A", ["--pooling", "last", "--normalize", "--prefix", "q. "]),
        ("BertForMaskedLM", TEXT, "<s> $A </s>", ["--pooling", "cls", "--max-tokens", "12"]),
        ("RobertaModel", TEXT, "<s> $A </s>", ["--normalize"]),
        ("T5Model", T5, "$A </s>", []),
        ("CLIPModel", BOTH, "<s> $A </s>", []),
    ],
)
def test_the_encoder_is_the_one_that_embed_ran(
    run, text_model, erased, kind, settings, template, flags
):
    text_model(kind, settings, template)
    # `embed` uses neither, and the library would use both.
    chat = "{% for message in messages %}User {{ message.content }}{% endfor %}"
    change_json("model/tokenizer_config.json", padding_side="left", chat_template=chat)
    judged = erased(*flags)
    assert run(f"export e {SENTENCES} --out out --json").json()["difference"] < 1e-4
    model = served()
    for encode in (model.encode, model.encode_query, model.encode_document):
        assert_allclose(encode(TEXTS), judged, atol=1e-4)
    if kind == "LlamaForCausalLM":  # the library's defaults, with the same eraser after them
        assert np.abs(tcr.load("e")(served("model").encode(TEXTS)) - judged).max() > 0.1


@pytest.mark.pytorch
def test_a_sentence_model_is_cut_and_scaled_before_the_eraser(run, build, erased):
    build("BertModel", TEXT)
    prompts = {"ask": "q. ", "query": "other "}
    sentence_model(prompts=prompts, default_prompt_name="ask", truncate_dim=8)
    for flags in ([], ["--normalize", "--prefix", ""], ["--no-normalize"], ["--pooling", "mean"]):
        judged = erased(*flags, model="sentences")
        run(f"export e {SENTENCES} --out out --overwrite --json").json()
        assert_allclose(served().encode_query(TEXTS), judged, atol=1e-4)


@pytest.mark.pytorch
def test_an_encoder_of_images(run, build, erased):
    from PIL import Image

    build("Dinov2Model", VISION)
    for file in Path("model").glob("tokenizer*"):
        file.unlink()
    Path("photos").mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (4, 9, 9, 3), "u1")):
        Image.fromarray(pixels).save(f"photos/{index}.png")
    judged = erased(source="photos")
    run(f"export e {SENTENCES} --out out --json").json()
    assert_allclose(served().encode(pictures()), judged, atol=1e-4)


@pytest.mark.pytorch
def test_another_encoder_is_refused(run, text_model, erased):
    text_model("BertModel", TEXT)
    judged, line = erased(), f"e {SENTENCES} --out out"
    assert "Drop --pooling" in refusal(run, f"{line} --pooling cls")
    shutil.copy("model/config.json", "model/modules.json")  # such a folder can be replaced
    assert "the encoder itself" in refusal(run, f"e {SENTENCES} --out model --overwrite")
    Path("model/modules.json").unlink()
    Path("model").rename("moved")
    assert "Give --model" in refusal(run, line)

    # A weight that no probe meets, and then a tokenizer that reads capitals otherwise.
    shutil.copytree("moved", "model")
    tensors = safetensors.numpy.load_file("model/model.safetensors")
    tensors["embeddings.word_embeddings.weight"][-1] += 1
    safetensors.numpy.save_file(tensors, "model/model.safetensors")
    assert "it runs other weights" in refusal(run, line)
    shutil.copy("moved/model.safetensors", "model")
    change_json("model/tokenizer.json", normalizer={"type": "Lowercase"})
    assert "its rows are off by" in refusal(run, line)
    text_model("BertModel", TEXT)
    assert "it runs other weights" in refusal(run, f"{line} --model model")
    with pytest.raises(ValueError, match="it runs other weights"):
        tcr.models.export(tcr.load("e"), "out", "sentence-transformers", served("model"))

    run(f"export {line} --model moved --json").json()
    assert_allclose(served().encode(TEXTS), judged, atol=1e-4)
    tcr.models.export(tcr.load("e"), "again", "sentence-transformers", served("moved"))


@pytest.mark.pytorch
def test_an_encoder_that_the_library_runs_otherwise_is_refused(run, text_model, erased):
    text_model("SiglipModel", BOTH, "$A </s>")  # which `embed` pads as in its training
    erased()
    assert "export the eraser alone" in refusal(run, f"e {SENTENCES} --out out")
    text_model("ConvBertModel", TEXT | {"embedding_size": 16, "max_position_embeddings": 64})
    erased()
    assert "it is not what was judged" in refusal(run, f"e {SENTENCES} --out out")


@pytest.mark.pytorch
def test_rows_from_elsewhere_must_come_with_their_texts(run, text_model):
    text_model("BertModel", TEXT)
    rows = served("model").encode(TEXTS, prompt="q. ", normalize_embeddings=True)
    eraser = tcr.erasers.sal(rows, SHE)
    tcr.save("e/eraser.safetensors", eraser)
    np.save("x.npy", rows.astype(np.float16))
    pd.DataFrame({"text": TEXTS, "other": TEXTS[::-1]}).to_csv("texts.csv", index=False)
    line, sample = f"e {SENTENCES} --out out", "--sample x.npy --labels texts.csv"
    for flags in ("", "--model model", sample):
        assert "Name that with --model, and give --sample" in refusal(run, f"{line} {flags}")
    line += f" {sample} --model model"
    for flags in ([], ["--normalize"], ["--normalize", "--prefix", "q. ", "--text", "other"]):
        assert "does not make these features" in refusal(run, line, *flags)
    assert "32 of the user's" in run(f"export {line} --normalize --prefix", "q. ").out
    assert_allclose(served().encode(TEXTS), eraser(rows), atol=1e-4)
    for options, message in [
        ({"features": rows, "texts": TEXTS[1:]}, "39 texts for 40 rows"),
        ({"features": rows[:, 1:], "texts": TEXTS}, "fitted on 16 columns"),
    ]:
        with pytest.raises(ValueError, match=message):
            tcr.models.export(eraser, "other", "sentence-transformers", "model", **options)


@pytest.mark.pytorch
def test_trusting_the_erasers_code_trusts_no_other(run, text_model, erased):
    text_model("BertModel", TEXT)
    change_json("model/config.json", auto_map={"AutoModel": "absent.Model"})
    erased()
    rows, recipe = np.load("x.npy"), tcr.load("e").recipe
    eraser = dataclasses.replace(tcr.erasers.blur(rows, SHE, steps=5), recipe=recipe)
    tcr.models.export(eraser, "out", "sentence-transformers", with_secret=True)
    assert_allclose(served(trust_remote_code=True).encode(TEXTS), eraser(rows), atol=1e-3)
    assert "Keep this as you would a key" in Path("out/README.md").read_text()
    assert not any(path.stat().st_mode & 0o77 for path in (Path("out"), *Path("out").rglob("*")))

    hashed = make_eraser("blur", [Noise(rows.std(axis=0), np.int32([1, 2]))])
    tcr.save("old.safetensors", dataclasses.replace(hashed, recipe=recipe))
    line = f"old.safetensors {SENTENCES} --out old --with-secret --accept-leakage"
    assert "new noise in each batch" in refusal(run, line)


def whitened_reading(rows, concept):
    """The held-out R² of a linear probe that sees every direction, however faint."""
    rows, half = rows.astype(float) - rows.mean(axis=0, dtype=float), len(rows) // 2
    weights = np.linalg.lstsq(rows[:half], concept[:half] - 0.5, rcond=1e-14)[0]
    return 1 - np.var(concept[half:] - rows[half:] @ weights) / concept[half:].var()


@pytest.mark.pytorch
@pytest.mark.parametrize("one_hot", [False, True])
def test_rounding_brings_the_concept_back_in_no_format(run, text_model, erased, one_hot):
    import onnxruntime
    import torch

    text_model("BertModel", TEXT)
    erased()
    # What one float32 matrix leaks is a matter of luck, so take rows on which it does leak.
    for seed in range(1, 20):
        random = np.random.default_rng(seed)
        concept, direction = random.integers(0, 2, 4000), random.normal(size=16)
        shift = np.outer(concept - 0.5, 18 * direction / np.linalg.norm(direction))
        rows = np.float32(random.normal(size=(4000, 16)) + shift)
        if one_hot:  # whose constant sum shows the least trace of the concept
            rows[:, :3] = np.eye(3)[random.integers(0, 2, 4000) + concept]
        eraser = tcr.erasers.leace(rows, concept)
        merged = rows @ np.float32(eraser.matrix) + np.float32(eraser.bias)
        if whitened_reading(merged, concept) > 0.05:
            break
    eraser = dataclasses.replace(eraser, recipe=tcr.load("e").recipe)
    for to in ("onnx", "torch", "sentence-transformers"):
        tcr.models.export(eraser, to, to)
    tensor, layers = torch.tensor(rows), list(served("sentence-transformers"))[2:]
    with Path("torch").open("rb") as file:
        program = torch.export.load(file).module()
    for found in [
        eraser(rows),
        onnxruntime.InferenceSession("onnx").run(None, {"features": rows})[0],
        program(tensor),
        torch.nn.Sequential(*layers)({"sentence_embedding": tensor})["sentence_embedding"],
    ]:
        assert whitened_reading(np.asarray(found), concept) < 0.01
    assert whitened_reading(merged, concept) > 0.05


@pytest.mark.pytorch
@pytest.mark.parametrize("to", ["onnx", "torch"])
def test_a_program_is_tried_and_gets_a_card(run, monkeypatch, to):
    rows = np.load("rows.npz")
    eraser = tcr.erasers.leace(rows["features"], rows["concept"])
    judgement = Judgement(
        ("<b>sex",), ("reduced",), (0.25,), "job", 0.1, 40, 160, False, True, 0.05
    )
    tcr.save("e/eraser.safetensors", dataclasses.replace(eraser, judgement=judgement))
    line = f"e --to {to} --out x --accept-leakage"
    assert "200 of the user's rows" in run(f"export {line} --sample rows.npz").out
    card = Path("x.md").read_text()
    for fact in ("\\<b\\>sex': **reduced**", "25.0%", "160 labelled", "on 40 that", "missed its"):
        assert fact in card
    assert "key" not in card and "keeps 5.0% of the variance" in card
    Path("x").unlink()
    assert "x.md already exists" in refusal(run, line)

    # A runtime that gets the eraser wrong.
    other = tcr.erasers.sal(rows["features"], rows["concept"]).to_torch()
    monkeypatch.setattr("tcrjax.exporting._export.to_torch", lambda _: other)
    assert "512 random rows, it is not what was judged" in refusal(run, f"{line} --overwrite")


@pytest.mark.pytorch
def test_a_full_disk_gives_one_message_and_replaces_nothing(run, text_model, erased):
    text_model("BertModel", TEXT)
    erased()
    for to, sizes in [("sentence-transformers", (100, 5000)), ("torch", (1000,))]:
        line = f"e --to {to} --out {to} --overwrite"
        run(f"export {line} --json").json()
        for size in sizes:  # which stop Python's own writes, and those of safetensors
            with files_up_to(size):
                message = refusal(run, line)
            assert message == f"Error: {to}: File too large. Nothing was replaced.\n"
    before = contents(".")
    with files_up_to(1000):
        result = run("embed texts.csv --model model --normalize --out x.npy --overwrite")
    assert "Nothing was replaced" in result.err and contents(".") == before
