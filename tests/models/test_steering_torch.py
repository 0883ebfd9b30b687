"""Steering Hugging Face's own models, small and with random weights, and shipping the edit."""

import shutil
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tcrjax as tcr
from tests.models.language import LENGTH, WORDS, divergence, odds, ordinary, texts

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.pytorch

TOKENS = {"vocab_size": WORDS, "bos_token_id": 0, "eos_token_id": None, "pad_token_id": 0}
SIZES = TOKENS | {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
BART = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 3, "forced_eos_token_id": None}
BART |= {f"{side}coder_attention_heads": 2 for side in ("en", "de")}
T5 = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 3, "num_heads": 2}
MODELS = {
    "GPT2LMHeadModel": SIZES,
    "LlamaForCausalLM": SIZES | {"intermediate_size": 32},
    "T5ForConditionalGeneration": TOKENS | T5 | {"decoder_start_token_id": 0},
    "BartForConditionalGeneration": TOKENS | BART | {"decoder_ffn_dim": 32, "encoder_ffn_dim": 32},
    "BertForMaskedLM": SIZES | {"intermediate_size": 32},
}
IDS, LABELS = texts(0)


def build(name="GPT2LMHeadModel"):
    import transformers

    torch.manual_seed(0)
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**MODELS[name]))
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def inputs(model, ids):
    ids = torch.tensor(ids)
    if model.config.is_encoder_decoder:
        return {"input_ids": ids[:, :5] % 11 + 1, "labels": ids}
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def fit(model, **options):
    batches, plain = [(inputs(model, IDS), LABELS["level"])], [inputs(model, ordinary(1))]
    return tcr.models.steer(model, batches, "high", plain, 0.05, **{"steps": 8} | options)


@torch.no_grad()
def logits(model):
    return model(**inputs(model, ordinary(2))).logits.float().numpy()


@pytest.mark.parametrize("name", list(MODELS)[:4])
def test_the_same_call_steers_each_model_also_with_its_cache(name):
    model = build(name)
    stock, steering = logits(model), fit(model.train())
    assert model.training and all(own.grad is None for own in model.parameters())
    model.eval()
    prompt = torch.tensor(IDS[:4, :4])
    kept = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    with steering.applied(model):
        steered = logits(model)
        cached, whole = (model.generate(prompt, use_cache=own, **kept) for own in (True, False))
    assert_allclose(torch.stack(cached.logits), torch.stack(whole.logits), atol=1e-4)
    assert not torch.allclose(cached.logits[0], model.generate(prompt, **kept).logits[0], atol=0.01)
    assert divergence(stock, steered) == pytest.approx(0.05, rel=0.2)
    assert odds(steered) > odds(stock) + 0.3
    if name.startswith(("GPT2", "Bart")):  # Bart's blocks end in a norm, whose bias takes the edit
        assert_allclose(logits(steering.fold(model)), steered, atol=1e-4)
    else:
        with pytest.raises(ValueError, match="does not end by adding a bias"):
            steering.fold(model)
    assert_allclose(logits(model), stock)
    held_out = [(inputs(model, texts(3)[0]), LABELS["level"])]
    found = tcr.models.steering_effects(steering, model, held_out, strengths=[1])
    assert found.outcomes[1].effects["concept: high"] > 0


def test_padding_on_either_side_changes_nothing():
    model, plain = build(), [{"input_ids": torch.tensor(ordinary(1))}]
    found = []
    for sides in [(0, 0), (3, 0), (0, 3)]:
        ids = np.pad(IDS, ((0, 0), sides), constant_values=16)
        mask = np.pad(np.ones((64, LENGTH), int), ((0, 0), sides))
        batches = [({"input_ids": ids, "attention_mask": mask}, LABELS["level"])]
        found.append(tcr.models.steer(model, batches, "high", plain, 0.05, steps=2).vectors)
    assert_allclose(found[1:], found[:1] * 2, atol=1e-4)


def test_bfloat16_and_inference_mode():
    model = build().bfloat16()
    with torch.inference_mode():
        stock, steering = logits(model), fit(model)
    assert divergence(stock, logits(steering.fold(model))) == pytest.approx(0.05, rel=0.25)


def test_the_edit_is_on_or_raises():
    model = build()
    steering = fit(model, method="means")
    block = model.transformer.h[2]
    block._call_impl = block.forward  # as a fused kernel would, it skips its hooks
    with pytest.raises(ValueError, match="edit was not made"), steering.applied(model):
        logits(model)
    with pytest.raises(ValueError, match="no module"), steering.applied(build("LlamaForCausalLM")):
        pass
    with pytest.raises(ValueError, match="must be finite"), steering.applied(model, np.nan):
        pass
    with pytest.raises(ValueError, match="writes no text"):
        fit(build("BertForMaskedLM"))


def test_a_control_vector_holds_each_blocks_vector_or_is_refused(tmp_path):
    import gguf

    model, path = build("LlamaForCausalLM"), tmp_path / "vector.gguf"
    steering = fit(model, method="means")
    assert tcr.models.export(steering, path, "gguf").difference == 0
    read = gguf.GGUFReader(path)
    assert [own.name for own in read.tensors] == ["direction.1", "direction.2"]
    assert_allclose([own.data for own in read.tensors], steering.vectors)
    assert read.fields["controlvector.model_hint"].contents() == "llama"
    others = [fit(model, method="means", sites=[f"model.layers.{own}"]) for own in ("0", "1.mlp")]
    for refused in (*others, fit(build("T5ForConditionalGeneration"), method="means")):
        with pytest.raises(ValueError, match="cannot steer at"):
            refused.to_gguf(tmp_path / "other.gguf")
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.skipif(not shutil.which("llama-completion"), reason="needs llama.cpp")
def test_llama_cpp_writes_what_the_steered_model_does(tmp_path):
    import gguf

    model, letters = build("LlamaForCausalLM"), "▁abcdefghijklmnopqrs"
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    sizes = {"context_length": 64, "embedding_length": 32, "feed_forward_length": 32}
    for name, value in (sizes | {"block_count": 3, "head_count": 2}).items():
        getattr(writer, f"add_{name}")(value)
    writer.add_layer_norm_rms_eps(model.config.rms_norm_eps)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(letters))
    writer.add_add_bos_token(False)
    writer.add_add_space_prefix(False)
    writer.add_eos_token_id(0)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 3)
    model.lm_head.weight.data[0] = 0  # so that no text ends
    for name, own in model.state_dict().items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbouring columns
            own = own.reshape(2, 2, 8, 32).swapaxes(1, 2).reshape(32, 32)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), own.numpy())
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    steering, written = fit(model), []
    for strength in (0, 2, -2):
        steering.to_gguf(tmp_path / "vector.gguf", strength)
        line = "llama-completion -m model.gguf --control-vector vector.gguf -p cde -n 16 --temp 0"
        flags = ["-t", "1", "-no-cnv", "-ctk", "f32", "-ctv", "f32", "--no-warmup"]
        for _ in range(5):  # on a busy machine, its output is sometimes cut short
            ran = subprocess.run(
                [*line.split(), *flags], cwd=tmp_path, capture_output=True, text=True, timeout=60
            )
            assert ran.returncode == 0, ran.stderr[-2000:]
            if len(ran.stdout.strip()) >= 3 + 16:
                break
        with steering.applied(model, strength):
            ids = model.generate(torch.tensor([[3, 4, 5]]), max_new_tokens=16)[0]
        written.append("".join(letters[own] for own in ids))
        assert ran.stdout.strip() == written[-1], ran.stderr[-2000:]
    assert len(set(written)) == 3
