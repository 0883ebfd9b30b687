"""`embed` against each family's own library, on small random models."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose

pytestmark = pytest.mark.pytorch

TEXTS = ["The Cat sat", "the cat", "the dog", "a dog ran", "red.png", "a very long tail " * 9]
SIZES = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TEXT = SIZES | {"vocab_size": 64, "max_position_embeddings": 24, "initializer_range": 0.3}
VISION = SIZES | {"image_size": 16, "patch_size": 8}
CLIP_TEXT = TEXT | {"bos_token_id": 0, "eos_token_id": 3, "pad_token_id": 1}
T5 = {"vocab_size": 64, "d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 1, "num_heads": 2}
BART = {"vocab_size": 64, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
BOTH = {"text_config": CLIP_TEXT, "vision_config": VISION}


@pytest.fixture
def embed(run):
    """The rows and the notes, which must be the same one row at a time."""
    from PIL import Image

    pd.DataFrame({"text": TEXTS}).to_csv("texts.csv", index=False)
    Path("photos").mkdir()
    for index in range(3):
        pixels = np.random.default_rng(index).integers(0, 256, (20, 24 + 8 * index, 3), np.uint8)
        Image.fromarray(pixels).save(f"photos/{index}.png")
    shutil.copy("photos/0.png", "red.png")  # which the text of that name must not become

    def embed(source, *flags, model="model"):
        line = f"embed {source} --model {model} --json --overwrite --out"
        run(f"{line} alone.npy --batch-size 1", *flags).json()
        notes = " ".join(run(f"{line} x.npy", *flags).json()["notes"])
        assert_allclose(np.load("x.npy"), np.load("alone.npy"), atol=2e-5)
        return np.load("x.npy"), notes

    return embed


def each_text(library, answer, limit=24, prefix="", **how):
    tokenizer = library.AutoTokenizer.from_pretrained("model")
    how |= {"truncation": True, "max_length": limit, "return_tensors": "pt"}
    return np.concatenate([answer(tokenizer(prefix + text, **how)) for text in TEXTS])


def pictures():
    from PIL import Image

    return [Image.open(path).convert("RGB") for path in sorted(Path("photos").iterdir())]


def mean(model, inputs):
    return model(**inputs).last_hidden_state.mean(1)


def encoder_mean(model, inputs):
    return mean(model.get_encoder(), inputs)


def projected(model, inputs):
    return model.get_text_features(**inputs).pooler_output


@pytest.mark.parametrize(
    ("kind", "settings", "template", "limit", "answer"),
    [
        ("BertModel", TEXT, "<s> $A </s>", 24, mean),
        ("RobertaModel", TEXT, "<s> $A </s>", 22, mean),
        ("ConvBertModel", TEXT | {"embedding_size": 16}, "<s> $A </s>", 24, mean),  # sees padding
        ("GPT2Model", TEXT, "$A", 24, mean),
        ("LlamaForCausalLM", TEXT, "<s> $A", 24, lambda model, x: mean(model.model, x)),
        ("T5Model", T5, "$A </s>", 512, encoder_mean),
        ("T5EncoderModel", T5, "$A </s>", 512, mean),
        ("BartModel", BART | {"max_position_embeddings": 24}, "<s> $A </s>", 24, encoder_mean),
        ("CLIPModel", BOTH | {"projection_dim": 8}, "<s> $A </s>", 24, projected),
        ("CLIPTextModelWithProjection", CLIP_TEXT, "<s> $A </s>", 24, lambda m, x: m(**x)[0]),
        ("DPRContextEncoder", TEXT, "<s> $A </s>", 24, lambda m, x: m(**x).pooler_output),
    ],
)
def test_text_rows_are_the_models_own(
    library, build, embed, kind, settings, template, limit, answer
):
    model = build(kind, settings, template)
    rows, notes = embed("texts.csv", "--prefix", "q. ")
    assert_allclose(rows, each_text(library, lambda x: answer(model, x), limit, "q. "), atol=2e-5)
    assert (f"1 texts were cut to {limit} tokens" in notes) == (limit < 512)
    assert len(np.unique(rows.round(4), axis=0)) == len(TEXTS)


def test_siglip_texts_are_padded_as_in_training(library, build, embed):
    model = build("SiglipModel", BOTH, "$A </s>")
    wanted = each_text(library, lambda x: projected(model, x), padding="max_length")
    assert_allclose(embed("texts.csv")[0], wanted, atol=2e-5)


@pytest.mark.parametrize(
    ("kind", "settings", "template", "message"),
    [
        ("GPT2Model", TEXT, "$A", "left to right"),
        ("LlamaModel", TEXT, "<s> $A", "left to right"),
        ("CLIPModel", BOTH, "<s> $A </s>", "left to right"),
        ("T5EncoderModel", T5, "$A </s>", "no class token"),
    ],
)
def test_a_first_token_that_cannot_stand_for_the_text_is_refused(
    library, run, build, embed, kind, settings, template, message
):
    model = build(kind, settings, template)
    assert message in run("embed texts.csv --model model --pooling cls --out x.npy").err
    tokens = getattr(model, "text_model", model)
    wanted = each_text(library, lambda x: tokens(**x).last_hidden_state[:, -1], 20)
    assert_allclose(embed("texts.csv --pooling last --max-tokens 20")[0], wanted, atol=2e-5)


def first(model, pixels):
    return model(pixels).last_hidden_state[:, 0]


def pooler(model, pixels):
    return model(pixels).pooler_output.flatten(1)


def unmasked(model, pixels):
    model.config.mask_ratio = 0.0
    return first(model, pixels)


RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
SWIN = {"image_size": 16, "embed_dim": 8, "depths": [1], "num_heads": [1], "window_size": 2}


@pytest.mark.parametrize(
    ("kind", "settings", "has_class_token", "answer"),
    [
        ("ViTModel", VISION, True, pooler),
        ("ViTForImageClassification", VISION, True, lambda model, x: first(model.vit, x)),
        ("ViTMAEModel", VISION, True, unmasked),
        ("Dinov2Model", VISION, True, pooler),
        ("ResNetModel", RESNET, False, pooler),
        ("SwinModel", SWIN, False, pooler),
        ("IJepaModel", VISION, False, lambda model, x: model(x).last_hidden_state.mean(1)),
        ("CLIPModel", BOTH, True, lambda model, x: model.get_image_features(x).pooler_output),
        ("CLIPVisionModelWithProjection", VISION, True, lambda model, x: model(x).image_embeds),
        ("SiglipModel", BOTH, False, lambda model, x: model.get_image_features(x).pooler_output),
    ],
)
def test_image_rows_are_the_models_own(
    library, run, build, embed, kind, settings, has_class_token, answer
):
    model = build(kind, settings)
    pixels = library.AutoImageProcessor.from_pretrained("model")(pictures(), return_tensors="pt")
    assert_allclose(embed("photos")[0], answer(model, pixels["pixel_values"]), atol=2e-5)
    found = run("embed photos --model model --pooling cls --out cls.npy")
    assert found.status == 0 if has_class_token else "has no class token" in found.err
    assert run("embed photos --model model --pooling mean --out mean.npy").status == 0


def test_pictures_of_unequal_sizes_are_not_padded(library, build, embed):
    model = build("ResNetModel", RESNET)
    processor = library.ViTImageProcessor(do_resize=False)
    processor.save_pretrained("model")
    alone = [processor(one, return_tensors="pt")["pixel_values"] for one in pictures()]
    assert_allclose(
        embed("photos")[0], np.concatenate([pooler(model, x) for x in alone]), atol=2e-5
    )


def test_a_picture_is_read_as_a_viewer_shows_it(tmp_path):
    from PIL import Image

    from tcrjax.data import open_picture

    grey = np.random.default_rng(0).integers(0, 256, (6, 8), np.uint8)
    ink = np.stack([0 * grey, 255 - grey], axis=-1)
    deep = grey.astype(np.uint16) * 257
    files = {"8.png": grey, "16.png": deep, "16.pgm": deep, "big.tif": deep.astype(">u2")}
    for name, values in (files | {"float.tif": np.float32(grey / 255), "ink.png": ink}).items():
        Image.fromarray(values).save(tmp_path / name)
        assert (np.asarray(open_picture(tmp_path / name)) == grey[..., None]).all(), name
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.fromarray(np.rot90(deep)).save(tmp_path / "turned.png", exif=turned)
    assert (np.asarray(open_picture(tmp_path / "turned.png")) == grey[..., None]).all()
    Image.fromarray(deep // 16).save(tmp_path / "12.png")
    with pytest.warns(UserWarning, match="nearly black"):
        open_picture(tmp_path / "12.png")
    Image.fromarray(np.float32(grey)).save(tmp_path / "far.tif")
    with pytest.raises(ValueError, match="outside the 0 to 1 "):
        open_picture(tmp_path / "far.tif")


def sentence_model(**settings):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    Path("model/preprocessor_config.json").unlink()
    network = modules.Transformer("model", max_seq_length=20)
    pooling = modules.Pooling(16, ("max", "mean"), include_prompt=False)
    parts = [network, pooling, modules.Dense(32, 12), modules.Normalize()]
    SentenceTransformer(modules=parts, **settings).save("sentences", create_model_card=False)
    file = Path("sentences/sentence_bert_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"do_lower_case": True}))
    return SentenceTransformer("sentences")


@pytest.mark.parametrize(("kind", "settings"), [("BertModel", TEXT), ("T5EncoderModel", T5)])
def test_a_sentence_model_keeps_all_of_its_settings(build, embed, kind, settings):
    build(kind, settings)
    model = sentence_model(prompts={"ask": "q. "}, default_prompt_name="ask", truncate_dim=8)
    rows, notes = embed("texts.csv", model="sentences")
    assert rows.shape == (len(TEXTS), 8) and "'q. '" in notes and "1 texts were cut to 20" in notes
    assert_allclose(rows, model.encode([text.lower() for text in TEXTS]), atol=2e-5)
    for prefix in ("", "d. "):
        other, _ = embed("texts.csv", "--prefix", prefix, model="sentences")
        assert_allclose(other, model.encode(TEXTS, prompt=prefix), atol=2e-5)
        assert np.abs(other - rows).max() > 1e-3
    unit, _ = embed("texts.csv --normalize", model="sentences")
    assert_allclose(unit, model.encode(TEXTS, normalize_embeddings=True), atol=2e-5)
    last, _ = embed("texts.csv --pooling last --max-tokens 22", model="sentences")
    model.max_seq_length = 22
    states = model.encode(TEXTS, output_value="token_embeddings")
    assert_allclose(last, np.stack([own[-1] for own in states]), atol=2e-5)
    del model[-1]
    raw, _ = embed("texts.csv --no-normalize --max-tokens 22", model="sentences")
    assert_allclose(raw, model.encode(TEXTS), atol=2e-5)


def test_a_sentence_model_of_images_and_texts(library, build, embed):
    from sentence_transformers import SentenceTransformer

    model = build("CLIPModel", BOTH)
    SentenceTransformer("model").save("sentences", create_model_card=False)
    wanted = SentenceTransformer("sentences").encode(pictures())
    assert_allclose(embed("photos", model="sentences")[0], wanted, atol=2e-5)
    wanted = each_text(library, lambda x: projected(model, x))
    assert_allclose(embed("texts.csv", model="sentences")[0], wanted, atol=2e-5)


def test_a_model_that_would_give_useless_rows_is_refused(library, run, build, embed, monkeypatch):
    def refusal(name="model", flags=""):
        found = run(f"embed texts.csv --model {name} --out x.npy {flags}")
        assert found.status == 2 and not Path("x.npy").exists()
        return found.err

    build("BertModel", TEXT)
    sentence_model()
    weight = "encoder.layer.0.output.dense.weight"
    for name in ("model", "sentences"):
        assert "at most 24 tokens" in refusal(name, "--max-tokens 25")
        assert "leaves none of 5 tokens" in refusal(name, "--max-tokens 5 --prefix query")
        file = Path(name, "model.safetensors")
        whole, tensors = file.read_bytes(), safetensors.numpy.load_file(file)
        safetensors.numpy.save_file(tensors | {weight: tensors.pop(weight) * np.nan}, file)
        assert "gives NaN" in refusal(name)
        safetensors.numpy.save_file(tensors, file)
        assert f"no weights for {weight}" in refusal(name)
        file.write_bytes(whole[:-9])
        assert "cannot be loaded" in refusal(name)
        file.write_bytes(whole)
    with monkeypatch.context() as patch:
        patch.setattr(library.BertModel, "eval", library.BertModel.train)  # leaves dropout on
        assert "another row each time" in refusal()
    pd.DataFrame({"text": ["猫が座った", "the cat"]}).to_csv("mixed.csv", index=False)
    assert "1 texts are mostly outside" in run("embed mixed.csv --model model --out y.npy").out
    pd.DataFrame({"text": ["猫が座った", "犬", "the cat"]}).to_csv("other.csv", index=False)
    assert "Most texts are" in run("embed other.csv --model model --out x.npy").err
    for file in Path("model").glob("tokenizer*"):
        file.unlink()
    assert "has no vocabulary" in refusal()
