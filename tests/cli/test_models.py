"""`trace`, `scrub` and `export`, from tables of texts."""

import itertools
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import tcrjax as tcr
from tests.disk import contents, files_up_to
from tests.rows import census

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def sentences():
    people = ["He", "She", "Bob", "Anne", "Father", "Mother"]
    parts = people, ["sees", "paints", "sells", "misplaces"], ["<b>cats", "boats", "tea", "maps"]
    return pd.DataFrame(
        {
            "text": " ".join(words),
            "words": list(words),
            "tags": ["noun", "verb", None if words[2] == "tea" else "noun"],
            "<i>gender": "mf"[people.index(words[0]) % 2],
            "document": words[1] + words[2],
        }
        for words in itertools.product(*parts)
    )


@pytest.fixture(scope="module")
def language_model(tmp_path_factory):
    """GPT-2's tokenizer, and a small model with random weights."""
    import torch
    import transformers

    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_embd=16, n_layer=2, n_head=2, n_positions=32)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained(folder)
    return folder


@pytest.mark.pytorch
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", ENCODER])
def test_each_piece_takes_its_words_label(name):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    texts = [["Unmistakably", ",", "naïve", "xylophonists"], ["Go"]]
    batches = tcr.models.TextBatches(tokenizer, texts, [["a", "b", None, "c"], ["b"]], ["p", "q"])
    ((inputs, labels, source),) = batches
    found = labels["concept"].decoded()
    assert source.tolist() == ["q", "p"] and inputs["attention_mask"][:, 0].all()
    for row, label, word in [(1, "a", "unmistakably"), (1, "c", "xylophonists"), (0, "b", "go")]:
        pieces = inputs["input_ids"][row].numpy()[found[row] == label]
        assert tokenizer.decode(pieces).strip().lower() == word
    assert len(pieces) == 1 < (found[1] == "c").sum() and set(found[0]) == {"b", None}


@pytest.mark.pytorch
def test_trace_reads_lists_of_words_from_any_table(run, language_model):
    sentences().to_parquet("rows.parquet")
    sentences().to_csv("rows.csv")
    line = f"--model {language_model} --concepts tags,<i>gender --source document"
    found = run(f"trace rows.parquet --text words {line} --out traced --json").json()
    assert (found["documents"], np.shape(found["scores"])) == (16, (3, 2))
    assert found["scores"][0][1] > 0.5 and found["born"]["tags"] == "transformer.h.0:input"
    assert "'tags' has 2 classes: 'noun', 'verb'." in found["notes"]
    assert "<i>" not in Path("traced/report.html").read_text()
    assert "tags is born at" in run(f"trace rows.csv {line} --out again").out
    assert_allclose(json.loads(Path("again/trace.json").read_text())["scores"], found["scores"])


@pytest.mark.pytorch
def test_trace_pools_a_text_whose_label_is_in_another_file(run, language_model):
    sentences()[["text"]].to_csv("texts.csv", index=False)
    sentences()[["text", "<i>gender"]][::-1].to_csv("labels.csv", index=False)
    line = f"trace texts.csv --labels labels.csv --model {language_model} --concepts <i>gender"
    assert "sort both files alike" in run(line).err
    mean, last = (
        run(f"{line} --on text {flags} --json").json() for flags in ("", "--pooling last --out l")
    )
    assert (mean["pooling"], last["pooling"]) == ("mean", "last")
    assert mean["scores"][0][0] > 0.5 > last["scores"][0][0]  # only the first word tells


@pytest.mark.pytorch
def test_scrub_writes_a_model_that_transformers_loads(run, language_model):
    import torch
    from transformers import AutoModelForCausalLM

    sentences().to_json("rows.jsonl", orient="records", lines=True)
    line = f"scrub rows.jsonl --model {language_model} --text words --concept tags --out out"
    found = run(f"{line} --json").json()
    assert found["scrubbed"]["kl"] > 0 and len(found["layers"]) == 3 and "tags" in found["verdicts"]
    stock, folded = map(AutoModelForCausalLM.from_pretrained, (language_model, "out/model"))
    ids = torch.arange(300, 310)[None]
    with tcr.load("out").applied(stock):
        hooked = stock(ids).logits
    assert (folded(ids).logits - hooked).abs().max() < 1e-4 < (stock(ids).logits - hooked).max()
    assert "ships inside its model" in run("export out --to onnx --out eraser.onnx").err
    tracing = line.replace("scrub", "trace").replace("--concept", "--concepts")
    assert "holds the output of `tcrjax scrub`" in run(tracing).err

    before = {path: path.read_bytes() for path in Path("out").rglob("*.*")}
    unfoldable = f"{line} --sites transformer.h.0 --no-layers"
    assert "add --overwrite" in run(unfoldable).err
    assert "no model to replace out/model with" in run(f"{unfoldable} --overwrite").err
    assert "replace the input out/model" in run(f"{line} --model out/model --overwrite").err
    assert {path: path.read_bytes() for path in Path("out").rglob("*.*")} == before
    again = run(f"{unfoldable} --out other")
    assert "No model was written" in again.out and not Path("other/model").exists()


@pytest.mark.pytorch
def test_a_model_that_cannot_be_saved_as_judged_replaces_nothing(run, language_model, monkeypatch):
    from tcrjax.models import TextModel

    sentences().to_json("rows.jsonl", orient="records", lines=True)
    line = f"scrub rows.jsonl --model {language_model} --text words --concept tags --no-layers"
    found = run(f"{line} --out out --json").json()
    assert "Loaded again with transformers" in Path("out/model/README.md").read_text()
    before, save, fold = contents("out"), TextModel.save, tcr.models.Scrubber.fold

    def on_a_full_disk(*arguments):
        with files_up_to(10_000):
            return save(*arguments)

    def without_the_last(scrubber, model):
        return fold(scrubber.only(found["sites"][:-1]), model)

    for kind, name, fault, message in [
        (TextModel, "save", on_a_full_disk, "out: File too large. Nothing was replaced."),
        (tcr.models.Scrubber, "fold", without_the_last, "it is not what was judged"),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(kind, name, fault)
            failed = run(f"{line} --out out --overwrite --method sal")
        assert failed.status == 2 and message in failed.err and contents("out") == before


@pytest.mark.pytorch
def test_a_scrubbed_sentence_encoder_keeps_its_pooling(run):
    from sentence_transformers import SentenceTransformer

    rows = sentences().assign(split=["test", "train", "train", "train"] * 24)
    rows.to_csv("rows.csv")
    found = run(f"scrub rows.csv --model {ENCODER} --concept <i>gender --no-layers --out out")
    assert "of its squared length" in found.out, found.err
    stock, texts = SentenceTransformer(ENCODER), ["She is a pilot.", "Bob"]
    with tcr.load("out").applied(stock.transformers_model):
        hooked = stock.encode(texts)
    assert_allclose(SentenceTransformer("out/model").encode(texts), hooked, atol=1e-4)
    assert np.abs(stock.encode(texts) - hooked).max() > 0.01
    train = rows[rows.split == "train"]

    def gap(model):
        means = (
            pd.DataFrame(model.encode(list(train.text))).groupby(train["<i>gender"].values).mean()
        )
        return np.linalg.norm(means.diff().iloc[1])

    assert SentenceTransformer("out/model").max_seq_length == stock.max_seq_length == 256
    card = Path("out/model/README.md").read_text()
    assert "\\<i\\>gender" in card and "<i>" not in card and "misplaces" not in card
    shipped = SentenceTransformer("out/model")
    assert gap(shipped) < 0.05 * gap(stock)  # normalising is not linear
    del shipped[-1], stock[-1]
    assert gap(shipped) < 1e-4 * gap(stock)


@pytest.mark.pytorch
def test_scrub_reads_chats_and_the_answers_of_an_encoder_decoder(run, language_model):
    from transformers import AutoTokenizer

    from benchmarks.architectures import build

    tokenizer = AutoTokenizer.from_pretrained(language_model)
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %}"
    tokenizer.save_pretrained("t5")
    build("t5", vocab_size=len(tokenizer)).save_pretrained("t5")
    rows = sentences()
    rows["chat"] = [[{"role": "user", "content": text}] for text in rows.text]
    rows.to_json("rows.jsonl", orient="records", lines=True)
    line = "scrub rows.jsonl --model t5 --text chat --no-layers --out out --concept"
    assert "with --target" in run(f"{line} <i>gender").err
    assert "one label for each" in run(f"{line} tags").err
    found = run(f"{line} <i>gender --target text --json").json()
    assert len(found["sites"]) == 11 and found["folded"] and found["scrubbed"]["loss"] > 0


@pytest.mark.pytorch
def test_export_takes_the_folder_of_an_eraser(run):
    import onnxruntime

    table = census()
    eraser = tcr.erasers.leace(table[["hours", "role"]], table.sex)
    tcr.save("erased/eraser.safetensors", eraser)
    columns = run("export erased --to onnx --out eraser.onnx --json").json()["columns"]
    rows = pd.get_dummies(table, prefix_sep="=")[columns].to_numpy(np.float32)
    (found,) = onnxruntime.InferenceSession("eraser.onnx").run(None, {"features": rows})
    assert_allclose(found, eraser(table), atol=1e-4)
    assert "Name that with --model" in run("export erased --to sentence-transformers --out st").err


@pytest.mark.parametrize(
    ("line", "change", "message"),
    [
        ("trace --concepts tags", {"text": "Two words"}, "has 2 words in 'text', but 3 labels"),
        ("trace --concepts tags --text body", {}, "no column 'body'"),
        ("trace --concepts document", {"text": " "}, "no text"),
        ("scrub --concept tags", {"split": "train"}, "has no test rows"),
        ("scrub --concept tags --set steps=3", {}, "no chosen method has it"),
    ],
)
def test_a_mistake_is_named_before_any_model_loads(run, line, change, message):
    sentences().assign(**change).to_parquet("rows.parquet")
    found = run(f"{line} rows.parquet --model ./absent")
    assert found.status == 2 and message in found.err
