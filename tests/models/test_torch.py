"""Scrubbing inside Hugging Face's own models, small and with random weights."""

import copy
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tcrjax as tcr
from tests.models.tokens import LENGTH, VOCABULARY, WIDTH, correlation, token_batches

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.pytorch

SIZES = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": VOCABULARY, "intermediate_size": 32}
GROUPED = TEXT | {"num_key_value_heads": 1, "head_dim": 8}
MODELS = {
    "GPT2LMHeadModel": SIZES | {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0},
    "GPTNeoXForCausalLM": TEXT,
    "LlamaForCausalLM": GROUPED,
    "Qwen2ForCausalLM": GROUPED,
    "Qwen3ForCausalLM": GROUPED,
    "Gemma2ForCausalLM": GROUPED,
    "OPTForCausalLM": SIZES | {"vocab_size": VOCABULARY, "ffn_dim": 32},
    "BertForMaskedLM": TEXT,
    "ViTForImageClassification": SIZES
    | {"intermediate_size": 32, "image_size": 8, "patch_size": 4},
}


def build(name="GPT2LMHeadModel", **changes):
    import transformers

    torch.manual_seed(0)
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**MODELS[name] | changes))
    for parameter in model.parameters():  # so that biases and gains matter
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def batches_for(name="", **options):
    if not name.startswith("ViT"):
        found = token_batches(**options)
        return [({k: torch.tensor(v) for k, v in own.items()}, labels) for own, labels in found]
    classes = np.arange(32) % 3
    pixels = torch.randn(32, 3, 8, 8) + torch.eye(3)[classes][..., None, None]
    return [({"pixel_values": pixels}, tcr.labels(classes, num_classes=3))]


@torch.no_grad()
def logits(model, batches):
    return model(**batches[0][0]).logits.float().numpy()


@torch.no_grad()
def leak(model, batches, path, output=False):
    """By a plain hook of the test's own."""
    seen = []
    with model.get_submodule(path).register_forward_hook(
        lambda _, args, out: seen.append((out if output else args[0]).float())
    ):
        for inputs, _ in batches:
            model(**inputs)
    values = torch.cat(seen).reshape(sum(len(own.values) for _, own in batches), -1, WIDTH)
    labels = np.concatenate([own.values for _, own in batches]).reshape(len(values), -1)
    masks = [own.get("attention_mask", torch.ones(values.shape[:2])) for own, _ in batches]
    mask = torch.cat(masks).numpy() != 0
    return correlation(values, np.broadcast_to(labels, mask.shape), mask)


@pytest.fixture(scope="module")
def scrubbed():
    model, batches = build(), batches_for()
    return model, batches, tcr.models.scrub(model, batches)


@pytest.mark.parametrize("name", MODELS)
def test_the_same_call_guards_every_branch_and_folds(name):
    model, batches = build(name), batches_for(name)
    stock = logits(model, batches)
    scrubber = tcr.models.scrub(model, batches)
    assert scrubber.ranks == (2, 2, 2, 2)
    readers = [path for own in scrubber.readers for path in own]
    assert min(leak(model, batches, path) for path in readers) > 0.1
    with scrubber.applied(model):
        assert max(leak(model, batches, path) for path in readers) < 1e-5
        hooked = logits(model, batches)
    with scrubber.only([]).applied(model):
        assert (logits(model, batches) == stock).all()
    assert_allclose(logits(scrubber.fold(model), batches), hooked, atol=1e-4)
    assert (logits(model, batches) == stock).all() and np.abs(hooked - stock).max() > 0.01


def test_fitting_every_site_on_the_clean_model_would_not_guard(scrubbed):
    model, batches, scrubber = scrubbed
    with tcr.models.scrub(model, batches, scrubber.sites, in_turn=False).applied(model):
        assert leak(model, batches, scrubber.readers[-1][0]) > 1e-2


def test_folded_models_load_with_transformers_alone(tmp_path):
    names = ["GPT2LMHeadModel", "LlamaForCausalLM", "BertForMaskedLM"]
    for name in names:
        model, batches = build(name, tie_word_embeddings=True), batches_for()
        last = {"G": "transformer.ln_f", "L": "model.norm", "B": None}[name[0]]
        sites = last and [*tcr.models.scrub(model, batches).sites, last]  # which unties the head
        scrubber = tcr.models.scrub(model, batches, sites)
        scrubber.fold(model).save_pretrained(tmp_path / name)
        with scrubber.applied(model):
            torch.save(
                (batches[0][0], torch.tensor(logits(model, batches))), tmp_path / f"{name}.pt"
            )
    program = f"""
import sys
sys.modules.update(jax=None, tcrjax=None)
import torch, transformers
for name in {names}:
    inputs, hooked = torch.load(name + ".pt")
    found = getattr(transformers, name).from_pretrained(name)(**inputs).logits
    torch.testing.assert_close(found, hooked, atol=1e-4, rtol=0)
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=tmp_path)


@pytest.mark.parametrize(
    ("name", "site", "options", "reason"),
    [
        ("GPT2LMHeadModel", "transformer.h.0", {}, "also go to `layer_norm` in transformer.h.1"),
        ("BertForMaskedLM", "bert.embeddings.LayerNorm", {}, "also go to `add`"),
        ("LlamaForCausalLM", "model.layers.0.input_layernorm", {"offset": True}, "has no bias"),
    ],
)
def test_an_inexact_fold_is_refused(name, site, options, reason):
    model, batches = build(name), batches_for()
    scrubber = tcr.models.scrub(model, batches, [site], **options)
    with scrubber.applied(model):
        assert leak(model, batches, site, output=True) < 1e-5
    with pytest.raises(ValueError, match=reason):
        scrubber.fold(model)


def test_named_sites_of_every_kind_fold_in_running_order():
    model, batches = build(), batches_for()
    block = "transformer.h.1"
    sites = [f"{block}.mlp.c_proj", f"{block}.mlp:input", f"{block}.ln_2", f"{block}.attn.c_attn"]
    scrubber = tcr.models.scrub(model, batches, sites, "sal")
    assert list(scrubber.sites) == sites[::-1]
    matrix = np.asarray(scrubber[sites[0]].matrix)
    assert_allclose(matrix, matrix.T, atol=1e-5)
    with scrubber.applied(model):
        hooked = logits(model, batches)
    assert_allclose(logits(scrubber.fold(model), batches), hooked, atol=1e-4)


def test_a_site_as_its_readers_see_it_leaves_the_skip_path():
    """Scrubbers of BERT that were saved in format 2 have such sites."""
    model, batches, norm = build("BertForMaskedLM"), batches_for(), "bert.embeddings.LayerNorm"
    scrubber = tcr.models.scrub(model, batches, [f"{norm}:readers"])
    (readers,) = scrubber.readers
    assert [own.rpartition(".")[2] for own in readers] == ["query", "key", "value"]
    with scrubber.applied(model):
        assert leak(model, batches, readers[2]) < 1e-5 < 0.1 < leak(model, batches, norm, True)
        hooked = logits(model, batches)
    assert_allclose(logits(scrubber.fold(model), batches), hooked, atol=1e-4)


def test_generation_is_edited_with_and_without_the_cache(scrubbed):
    model, batches, scrubber = scrubbed

    def generate(model, use_cache):
        options = {"output_logits": True, "return_dict_in_generate": True, "min_new_tokens": 6}
        prompt = batches[0][0]["input_ids"][:2, :4]
        found = model.generate(prompt, max_new_tokens=6, use_cache=use_cache, **options)
        return torch.stack(found.logits).numpy()

    folded = generate(scrubber.fold(model), True)
    with scrubber.applied(model):
        for use_cache in (True, False):
            assert_allclose(generate(model, use_cache), folded, atol=1e-4)
    assert np.abs(generate(model, True) - folded).max() > 0.01


def test_bfloat16_is_guarded_to_its_rounding_and_folds_into_float32():
    model, batches = build("LlamaForCausalLM").bfloat16(), batches_for()
    scrubber = tcr.models.scrub(model, batches)
    with scrubber.applied(model):
        assert max(leak(model, batches, own[0]) for own in scrubber.readers) < 2e-3
        assert model(**batches[0][0]).logits.dtype == torch.bfloat16
    with pytest.warns(UserWarning, match="float32"):
        assert scrubber.fold(model).dtype == torch.float32


def test_a_hooked_model_is_not_folded(scrubbed):
    model, _, scrubber = scrubbed
    with scrubber.applied(model), pytest.raises(ValueError, match="Fold outside"):
        scrubber.fold(model)


def test_a_scrubber_saves_and_loads(scrubbed, tmp_path):
    model, batches, scrubber = scrubbed
    tcr.save(tmp_path / "scrubber.safetensors", scrubber)
    loaded = tcr.load(tmp_path / "scrubber.safetensors")
    assert str(loaded) == str(scrubber) and "transformer.h.1.ln_2" in str(loaded)
    assert (logits(loaded.fold(model), batches) == logits(scrubber.fold(model), batches)).all()


def test_blocks_run_about_three_times_however_deep_and_the_disk_changes_nothing():
    model, batches = build(num_hidden_layers=8).train(), batches_for(count=10)
    runs = []
    for block in model.transformer.h:
        block.attn.register_forward_hook(lambda *_: runs.append(1))
    scrubber = tcr.models.scrub(model, batches)
    # Attention runs twice for the fit, and once for the check.
    assert len(runs) < 3.2 * 8 * len(batches) and model.transformer.drop.training
    again = tcr.models.scrub(model, iter(batches[::-1]), cache=0)
    assert_allclose(again.erasers[-1].matrix, scrubber.erasers[-1].matrix, atol=1e-4)


def test_memory_does_not_grow_with_the_corpus(scrubbed):
    def peak(count, cache):
        batches = (batches_for(count=1, size=128, seed=seed)[0] for seed in range(count))
        tracemalloc.start()
        tcr.models.scrub(scrubbed[0], batches, scrubbed[2].sites[1:3], cache=cache)
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    peak(2, 0)
    added = 32 * 128 * LENGTH * WIDTH * 4
    assert peak(40, 0) - peak(8, 0) < added / 4 < (peak(40, 2**30) - peak(8, 2**30)) / 2


class Dense(torch.nn.Module):
    """Each block takes the sum of all earlier outputs, so its own is not enough to resume from."""

    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(VOCABULARY, WIDTH)
        layers = (torch.nn.LayerNorm(WIDTH), torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh())
        self.blocks = torch.nn.ModuleList(
            copy.deepcopy(torch.nn.Sequential(*layers)) for _ in range(3)
        )

    def forward(self, input_ids, attention_mask):
        total = self.embed(input_ids)
        for block in self.blocks:
            total = total + block(total)
        return total


def test_a_model_that_cannot_be_resumed_is_still_guarded():
    model, batches = Dense(), batches_for()
    scrubber = tcr.models.scrub(model, batches)
    with scrubber.applied(model):
        assert leak(model, batches, "blocks.2.1") < 1e-5


def test_a_trace_equals_describing_the_hidden_states(scrubbed):
    model, batches, _ = scrubbed
    traced = tcr.models.trace(model, batches, held_out=False)
    assert list(traced) == ["transformer.h.0:input", "transformer.h.0", "transformer.h.1"]
    with torch.no_grad():
        states = [model(**own, output_hidden_states=True).hidden_states for own, _ in batches]
    labels = np.concatenate([own.values for _, own in batches])
    mask = torch.cat([own["attention_mask"] for own, _ in batches])
    for index in (0, 1):
        described = tcr.describe(torch.cat([own[index] for own in states]), labels, weights=mask)
        assert_allclose(traced.scores[index], described.scores, atol=1e-4)


def test_effects_agree_with_the_models_own_loss(scrubbed):
    model, batches, scrubber = scrubbed
    held_out = batches_for(count=1, size=64, seed=1)
    held_out[0][0]["input_ids"][:, 0] = 2  # a shared first token must not make them one document
    found = tcr.models.effects(scrubber, model, held_out, train=batches)
    inputs = held_out[0][0]
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    with torch.no_grad():
        stock = model(**inputs, labels=labels)
        with scrubber.applied(model):
            edited = model(**inputs, labels=labels)
    assert_allclose([found.unedited.loss, found.scrubbed.loss], [stock.loss, edited.loss], 1e-5)
    pair = [own.logits[:, :-1][labels[:, 1:] >= 0].log_softmax(-1) for own in (edited, stock)]
    kl = torch.nn.functional.kl_div(*pair, reduction="batchmean", log_target=True)
    assert_allclose([found.unedited.kl, found.scrubbed.kl], [0, kl], 1e-4)
    assert len(found.layers) == 3 and min(own.kl for own in found.layers.values()) > 0
    assert found.scorecard.verdicts["concept"] == "not removed"  # the skip path is not edited
    assert "Random, of the same size" in str(found)


@pytest.mark.parametrize("name", ["BertForMaskedLM", "ViTForImageClassification", "encoder"])
def test_effects_give_what_each_kind_of_model_has(name):
    model = build("BertForMaskedLM").bert if name == "encoder" else build(name)
    batches, options = batches_for(name), {"mask_token": 1} if name.startswith("Bert") else {}
    found = tcr.models.effects(tcr.models.scrub(model, batches), model, batches, **options)
    expected = {"B": [True, True, False], "V": [False, True, False], "e": [False, False, True]}
    assert (np.array(found.scrubbed) > 0).tolist() == expected[name[0]]
    assert "Scrubbing changes" in str(found)


@pytest.mark.parametrize(
    ("sites", "change", "message"),
    [
        (["transformer.h.0.ln1"], None, "such as 'transformer.h.0.ln_1'"),
        (["transformer.h"], None, "runs 0 times"),
        (["transformer.wpe"], None, "padding is unknown"),
        (None, lambda inputs, _: (inputs, np.zeros(16, int)), "has one value"),
        (None, lambda inputs, _: (inputs, np.arange(5)), "At the site .* has shape"),
        (None, lambda inputs, _: inputs, "must yield"),
    ],
)
def test_mistakes_are_named_and_leave_no_hook(scrubbed, sites, change, message):
    model, batches, _ = scrubbed
    stock = logits(model, batches)
    with pytest.raises(ValueError, match=message):
        tcr.models.scrub(model, [change(*own) for own in batches] if change else batches, sites)
    assert (logits(model, batches) == stock).all()
