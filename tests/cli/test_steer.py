"""`steer`, from a table of texts to a model and a control vector."""

import itertools
import json
from pathlib import Path

import pandas as pd
import pytest

import tcrjax as tcr

pytestmark = pytest.mark.pytorch
GPT2 = {"n_embd": 16, "n_layer": 2, "n_head": 2, "vocab_size": 58, "initializer_range": 0.3}
GPT2 |= {"bos_token_id": 0, "eos_token_id": 3}
QUICK = "--model model --steps 4 --max-kl 0.05 --held-out 16"


def table():
    moods, voices = {"<b>glad": "joy joy", "sad": "ugh ugh"}, {"loud": "ZZZ", "soft": "mmm"}
    parts = itertools.product(moods, voices, ["It", "We", "A", "To"], ["ran", "is", "set", "lies"])
    return pd.DataFrame(
        {"text": f"{a} {b} {moods[mood]} {voices[voice]}.", "mood": mood, "voice": voice}
        for mood, voice, a, b in parts
    )


def test_steer_writes_a_model_a_report_and_a_control_vector(run, build, library):
    import gguf
    import torch

    stock = build("GPT2LMHeadModel", GPT2, "$A")
    table()[["text"]].to_csv("texts.csv", index=False)
    table()[["mood", "voice"]].to_csv("labels.csv", index=False)
    line = f"steer texts.csv --labels labels.csv --concept mood {QUICK} --out out"
    for flags, message in [
        ("--toward cross", "'<b>glad', 'sad'"),
        ("--toward sad --keep mood", "--keep only others"),
        ("--toward sad --max-kl 0", "--max-kl"),
    ]:
        assert message in run(f"{line} {flags}").err and not Path("out").exists()
    with torch.enable_grad():
        printed = run(f"{line} --toward <b>glad --keep voice").out
    assert "TCR at the last site" in printed and "The edited model is" in printed
    found, page = json.loads(Path("out/metrics.json").read_text()), Path("out/report.html")
    assert max(found["kl"]) <= 0.05 and found["keep"] == ["voice"] and len(found["outcomes"]) == 13
    assert found["outcomes"][3]["effects"]["mood: <b>glad"] > 0
    assert "<b>" not in page.read_text() and "Difference of means at 1" in page.read_text()
    assert "A steered model" in Path("out/model/README.md").read_text()
    ids, steering = torch.arange(4, 14)[None], tcr.load("out")
    with steering.applied(stock):
        hooked = stock(ids).logits
    folded = library.AutoModelForCausalLM.from_pretrained("out/model")(ids).logits
    assert (folded - hooked).abs().max() < 1e-4 < (stock(ids).logits - hooked).max()

    assert "--to gguf" in run("export out --to onnx --out a.onnx").err
    assert run("export out --to gguf --strength -2 --out a.gguf --json").json()["difference"] == 0
    assert (gguf.GGUFReader("a.gguf").tensors[0].data == 2 * steering.reverse[0]).all()
    assert "add --overwrite" in run("export out --to gguf --out a.gguf").err


def test_chats_are_continued_from_their_prompts(run, build, library):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    build("LlamaForCausalLM", sizes | {"vocab_size": 58, "intermediate_size": 16}, "$A")
    tokenizer = library.AutoTokenizer.from_pretrained("model")
    tokenizer.chat_template = (
        "{% for m in messages %}<s>{{ m.role[0] }} {{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}<s>a {% endif %}"
    )
    tokenizer.save_pretrained("model")
    rows = table()
    rows["text"] = [
        [{"role": "user", "content": "Well"}, {"role": "assistant", "content": own}]
        for own in rows.text
    ]
    rows.to_json("chats.jsonl", orient="records", lines=True)
    found = run(f"steer chats.jsonl --concept mood --toward sad {QUICK} --json").json()
    assert found["openings"][0].replace(" ", "") == "uWella" and found["folded"] is None
    assert found["outcomes"][3]["effects"]["mood: sad"] > 0
    assert "No model was written" in found["headlines"][-1]


def test_an_encoder_decoder_is_steered_on_a_file_of_ordinary_text(run, build):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 2}
    tokens = {"vocab_size": 58, "decoder_start_token_id": 1, "pad_token_id": 1, "eos_token_id": 3}
    build("T5ForConditionalGeneration", sizes | tokens)
    rows = table().assign(asked="Say it")
    rows.to_csv("rows.csv")
    rows.assign(text=rows.text.str[::-1])[["asked", "text"]].to_csv("plain.csv")
    line = f"steer rows.csv --text asked --target text --concept mood --toward sad {QUICK}"
    found = run(f"{line} --plain plain.csv --json").json()
    assert found["sites"] == ["decoder.block.1"] and "Ordinary text is plain.csv." in found["notes"]
    assert found["outcomes"][3]["effects"]["mood: sad"] > 0
    assert "cannot steer at" in run("export tcrjax-steer --to gguf --out a.gguf").err
