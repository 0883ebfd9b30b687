"""Every branch is guarded in any layout, as judged by hooks that know nothing of the sites."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tcrjax as tcr

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.pytorch

from benchmarks import architectures as sweep  # noqa: E402
from benchmarks.architectures import LENGTH, VOCABULARY, WIDTH, r_squared  # noqa: E402

nn, FOLDED = torch.nn, "guarded and folded"


@pytest.mark.parametrize(
    ("name", "verdict", "reason"),
    [
        ("olmo2", FOLDED, "10 of 10 readers"),  # norms after the branches
        ("gemma3_text", FOLDED, "10 of 10"),  # on both sides
        ("gptj", FOLDED, "8 of 8"),  # parallel branches
        ("opt", FOLDED, "8 of 8"),  # norms on the skip path, and embeddings of another width
        ("xlm", FOLDED, "8 of 8"),  # no blocks
        ("mamba", FOLDED, "2 of 2"),  # a residual sum inside the branch
        ("qwen3_next", FOLDED, "13 of 13"),  # and one that leads nowhere
        ("mixtral", FOLDED, "10 of 10"),  # stacked experts and a router
        ("gpt_oss", FOLDED, "10 of 10"),  # transposed ones
        ("t5", FOLDED, "22 of 22"),
        ("bart", FOLDED, "22 of 22"),
        ("deberta-v2", "guarded", "which has other inputs"),  # its keys also project positions
        ("camembert", "guarded", "8 of 8 readers and the output"),
        ("albert", "refused", "runs 2 times"),
        ("xlnet", "refused", "reads the skip path itself"),
        ("funnel", "refused", "reads 12 rows for 24 tokens"),
    ],
)
def test_each_layout_is_guarded_or_refused_with_its_cause(name, verdict, reason):
    found = sweep.judge(name)
    assert found[0] == verdict and reason in found[1], found


def test_the_judge_notices_a_branch_that_is_skipped():
    model = sweep.build("olmo2")
    batches, paths = sweep.batches_of(model), sweep.stream_readers(model)
    norms = [f"model.layers.{i}.self_attn.{own}_norm" for i in (0, 1) for own in "qk"]
    with tcr.models.scrub(model, batches, norms).applied(model):
        assert sweep.leaks(model, paths, batches)["model.layers.0.self_attn.v_proj"] > 0.1


def test_the_skip_path_and_the_inside_of_a_branch_are_left_alone():
    for name, sites in [
        ("olmo2", ["model.layers.0.self_attn:input", "model.layers.0.mlp:input"]),
        ("mamba", [f"backbone.layers.{i}.mixer.in_proj:input" for i in (0, 1)]),
    ]:
        model = sweep.build(name)
        assert list(tcr.models.scrub(model, sweep.batches_of(model)).sites[:2]) == sites


def test_an_expert_that_the_first_batch_misses_is_folded_too():
    model = sweep.build("switch_transformers", num_experts=8)
    batches = sweep.batches_of(model)
    short = [{name: own[:1, :2] for name, own in part.items()} for part in batches[0]]
    scrubber = tcr.models.scrub(model, [short, *batches])
    assert sweep.fold_gap(model, scrubber) < 1e-4


def test_a_multimodal_model_has_its_text_side_guarded_beside_images():
    model = sweep.build("llava", image_token_index=2)
    batches = sweep.batches_of(model)
    for inputs, labels in batches:
        inputs["input_ids"][:, :4], labels["class"][:, :4] = 2, 2
        inputs["pixel_values"] = torch.randn(16, 3, 16, 16)
    scrubber = tcr.models.scrub(model, batches)
    assert len(scrubber.sites) == 4 and all("language_model" in own for own in scrubber.sites)
    assert all("language_model" in own for own in tcr.models.trace(model, batches))
    with scrubber.applied(model):
        assert max(sweep.leaks(model, sweep.stream_readers(model), batches).values()) < 1e-6


class Bare(nn.Module):
    """No norms and no blocks, three readers of one value, and values that skip a layer."""

    def __init__(self, noise=0):
        super().__init__()
        self.embed, self.noise = nn.Embedding(VOCABULARY, WIDTH), noise
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(9))

    def forward(self, input_ids, attention_mask):
        stream, values = self.embed(input_ids), 0
        stream = stream + self.noise * torch.randn_like(stream)
        for query, key, value, out in (self.layers[:4], self.layers[4:8]):
            values = values + value(stream)
            stream = stream + out((query(stream) @ key(stream).mT).softmax(-1) @ values)
        return self.layers[8](stream)


def test_a_model_without_norms_is_guarded_at_its_readers_and_folds():
    torch.manual_seed(0)
    model = Bare()
    batches, readers = sweep.batches_of(model), [f"layers.{i}" for i in (0, 1, 2, 4, 5, 6)]
    scrubber = tcr.models.scrub(model, batches)
    assert sorted(sum(scrubber.readers, ())) == readers
    assert min(sweep.leaks(model, readers, batches)[own] for own in readers) > 0.1
    with scrubber.applied(model):
        assert max(sweep.leaks(model, readers, batches)[own] for own in readers) < 1e-6
        hooked = model(**batches[0][0])
    torch.testing.assert_close(scrubber.fold(model)(**batches[0][0]), hooked, atol=1e-4, rtol=0)
    assert tcr.models.scrub(model, batches, scrubber.sites).readers == scrubber.readers


def test_a_guard_that_does_not_hold_when_measured_raises():
    torch.manual_seed(0)
    model = Bare(noise=1)
    with pytest.raises(ValueError, match=r"can still be read .* R² of 0\.\d+.* random"):
        tcr.models.scrub(model, sweep.batches_of(model))


def test_a_kernel_that_hides_the_flow_is_refused():
    def fused(_, args, output):
        written = torch.empty_like(output)
        written.numpy()[:] = output.numpy()
        return written

    model = sweep.build("llama")
    model.model.layers[1].input_layernorm.register_forward_hook(fused)
    with pytest.raises(ValueError, match=r"kernel outside PyTorch gives model\.layers\.1"):
        tcr.models.scrub(model, sweep.batches_of(model))


def test_a_model_with_no_residual_stream_is_told_to_name_sites():
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    batches = [(torch.randn(40, 4), np.arange(40) % 2)]
    with pytest.raises(ValueError, match=r"no branch .* `sites=`"):
        tcr.models.scrub(model, batches)
    scrubber = tcr.models.scrub(model, batches, ["1"])
    assert tcr.models.effects(scrubber, model, batches, attacked=0).scrubbed.kl > 0


def encoder(**options):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 48, **options)
    nested = options.get("batch_first", False) and not options.get("norm_first")
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=nested).eval()


def embedded(size, seed=0):
    """Rows, their classes, and padding, each with its sequences first."""
    random = np.random.default_rng(seed)
    classes = random.integers(0, 3, (size, LENGTH))
    rows = random.normal(size=(size, LENGTH, WIDTH)) + 2 * np.eye(WIDTH)[classes]
    padding = np.arange(LENGTH) >= LENGTH - np.arange(size)[:, None] % 4
    return torch.tensor(rows).float(), classes, torch.tensor(padding)


@torch.no_grad()
@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
def test_pytorchs_own_encoder_is_guarded_with_a_padding_mask(batch_first, norm_first):
    model = encoder(batch_first=batch_first, norm_first=norm_first)
    rows, classes, padding = embedded(40)
    inputs = {"src": rows if batch_first else rows.transpose(0, 1), "src_key_padding_mask": padding}
    traced = tcr.models.trace(model, [(inputs, classes)], held_out=False)
    assert_allclose(traced.scores[0], r_squared(rows[~padding], classes[~padding]), atol=1e-4)
    scrubber = tcr.models.scrub(model, [(inputs, classes)])
    paths = [f"layers.{i}.{own}" for i in (0, 1) for own in ("self_attn", "linear1")]
    with scrubber.applied(model):
        seen = sweep.inputs_of(model, paths, [(inputs, classes)])
    assert len(seen) == 5 and torch.backends.mha.get_fastpath_enabled()
    for (values,) in seen.values():
        assert r_squared(sweep.by_token(values, 40, LENGTH)[~padding], classes[~padding]) < 1e-6
    branches = scrubber.only(scrubber.sites[:-1])
    inputs.pop("src_key_padding_mask")
    with branches.applied(model):
        hooked = model(**inputs)
    torch.testing.assert_close(branches.fold(model)(**inputs), hooked, atol=1e-4, rtol=0)
    assert tcr.models.effects(scrubber, model, [(inputs, classes)], attacked=0).scrubbed.change > 0


class Turning(nn.Module):
    """Takes (sequences, tokens), and runs on (tokens, sequences), once flattened."""

    def __init__(self):
        super().__init__()
        self.encoder, self.flat = encoder(), nn.Identity()

    def forward(self, rows):
        return self.flat(self.encoder(rows.transpose(0, 1)).flatten(0, 1))


@pytest.mark.parametrize("size", [LENGTH, LENGTH + 1])
def test_labels_meet_their_rows_in_either_order_of_tokens_and_sequences(size):
    parts = [embedded(size, seed)[:2] for seed in range(4)]
    whole = np.arange(size) % 2
    for rows, _ in parts:
        rows[..., 5] += 3 * torch.tensor(whole)[:, None]
    rows = torch.cat([own for own, _ in parts]).flatten(0, 1)
    by_token = r_squared(rows, np.concatenate([own for _, own in parts]).ravel())
    by_sequence = r_squared(rows, np.tile(whole, 4).repeat(LENGTH))

    def scores(model, batches, sites=None):
        return tcr.models.trace(model, batches, sites, pooling="none", held_out=False).scores[:, 0]

    found = scores(Turning(), parts, ["encoder:input", "encoder", "flat"])
    assert_allclose([found[0], found[1]], [by_token, found[2]], atol=1e-4)
    turned = [(rows.transpose(0, 1), classes) for rows, classes in parts]
    found = scores(encoder(), [(rows, whole) for rows, _ in turned])
    assert min(by_token, by_sequence) > 0.5 and found[0] == pytest.approx(by_sequence, abs=1e-4)
    if size == LENGTH:
        with pytest.raises(ValueError, match="could have either order"):
            scores(encoder(), turned)
    else:
        for batches in (turned, [(rows, classes.T) for rows, classes in turned]):
            assert scores(encoder(), batches)[0] == pytest.approx(by_token, abs=1e-4)


@torch.no_grad()
def test_an_encoders_output_is_guarded_however_it_is_pooled():
    model = sweep.build("bert", "AutoModel")
    ((inputs, _),) = sweep.batches_of(model, count=1, size=200)
    classes, mask = np.arange(200) % 2, inputs["attention_mask"]
    inputs["input_ids"] = inputs["input_ids"] // 2 + 48 * torch.tensor(classes)[:, None]

    def left():
        states, pooled = model(**inputs)[:2]
        means = (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        last = states[np.arange(200), mask.sum(1) - 1]
        return [r_squared(own, classes) for own in (means, states[:, 0], last, pooled)]

    scrubber = tcr.models.scrub(model, [(inputs, classes)])
    with scrubber.applied(model):
        assert max(left()) < 1e-4
    with scrubber.only(scrubber.sites[:4]).applied(model):
        assert min(left()) > 0.1
    with pytest.raises(ValueError, match="it is the model's output"):
        scrubber.fold(model)
