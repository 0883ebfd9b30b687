"""Steering a tiny language model, in each of JAX's frameworks."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from numpy.testing import assert_allclose
from scipy.special import log_softmax

import tcrjax as tcr
from tests.models import language
from tests.models.language import EVEN, ODD, divergence, mixing, odds, ordinary, texts

MODEL, BATCHES, PLAIN = language.tiny_language_model()
TABLE, INNER, HEAD = jax.tree.map(jnp.asarray, language.weights())
OTHER = ordinary(2)


@eqx.filter_jit
def logits(model, ids=OTHER):
    return jax.vmap(model)(ids)


@eqx.filter_jit
def states(model, ids):
    """What leaves each block, by a loop of the test's own."""
    found = [model.table[ids]]
    for block in model.blocks:
        found.append(jax.vmap(block)(found[-1]))
    return jnp.stack(found[1:])


@pytest.fixture(scope="module")
def steering():
    return tcr.models.steer(MODEL, BATCHES, "high", PLAIN)


def test_it_turns_the_concept_both_ways_at_the_stated_cost(steering):
    stock = logits(MODEL)
    up, half, none, down = (logits(steering.wrap(MODEL, own)) for own in (1, 0.5, 0, -1))
    assert_allclose([divergence(stock, up), divergence(stock, down)], 0.15, rtol=0.1)
    assert 0.95 * 0.15 <= min(steering.kl) <= max(steering.kl) <= 0.15
    assert odds(up) > odds(half) > odds(stock) + 0.5 and odds(down) < odds(stock) - 1
    assert_allclose(none, stock, atol=1e-6)
    means = tcr.models.steer(MODEL, BATCHES, "high", PLAIN, method="means")
    assert divergence(stock, logits(means.wrap(MODEL))) == pytest.approx(0.15, rel=0.1)
    assert odds(up) > odds(logits(means.wrap(MODEL))) > odds(stock)


def test_the_difference_of_means_leaves_out_first_tokens_padding_and_unknown_labels():
    ids, labels = texts(0)
    mask = np.arange(12) < np.where(np.arange(64) % 3, 12, 7)[:, None]
    level = np.where(np.arange(64) < 8, None, labels["level"])
    batch = {"input_ids": ids, "attention_mask": mask}, tcr.labels(level, ignore=float("nan"))
    found = tcr.models.steer(
        MODEL,
        [batch],
        "low",
        [{"input_ids": PLAIN[0]}],
        method="means",
        call=lambda model, inputs: jax.vmap(model)(inputs["input_ids"]),
    )
    values, later = np.asarray(states(MODEL, ids))[1:], mask & (np.arange(12) > 0)
    low, high = (values[:, later & (level == own)[:, None]].mean(1) for own in ("low", "high"))
    assert_allclose(found.means, low - high, atol=1e-5)
    assert_allclose(found.vectors / found.means, found.vectors[0, 0] / found.means[0, 0], 1e-4)


def test_a_kept_concept_stays_although_it_goes_with_the_steered_one():
    ids, labels = texts(0, agree=0.875)
    free = tcr.models.steer(MODEL, [(ids, labels["level"])], "high", PLAIN)
    kept = tcr.models.steer(MODEL, [(ids, labels)], "high", PLAIN, keep=["kind"])

    def swing(steering, *words):
        return np.subtract(*(odds(logits(steering.wrap(MODEL, s)), *words) for s in (1, -1)))

    assert abs(swing(kept, ODD, EVEN)) < swing(free, ODD, EVEN) / 3
    assert swing(kept) > swing(free) > 1 and kept.drift <= 0.02
    found = tcr.models.steering_effects(kept, MODEL, [texts(3)], [OTHER], strengths=[1])
    effects = found.outcomes[1].effects
    assert abs(effects["kind: odd"]) < effects["level: high"] / 4
    assert_allclose(found.after.scores, found.before.scores, atol=0.05)
    assert found.before.scores.min() > 0.5 and "TCR at the last site" in str(found)


def test_the_report_agrees_with_a_direct_measurement(steering):
    ids, labels = texts(3)
    held_out, high = [(ids, labels["level"])], labels["level"] == "high"
    found = tcr.models.steering_effects(steering, MODEL, held_out, [OTHER], strengths=[-1, 1])
    unedited, down, up, _, means, _, random = found.outcomes

    def likelihoods(model):
        each = log_softmax(np.asarray(logits(model, ids), float), -1)[:, :-1]
        return np.take_along_axis(each, ids[:, 1:, None], -1).mean((1, 2))

    before, after = likelihoods(MODEL), likelihoods(steering.wrap(MODEL))
    gains = (after - before)[high], (after - before)[~high]
    assert_allclose([unedited.toward, up.others], [before[high].mean(), after[~high].mean()], 1e-5)
    (effect,), (error,) = up.effects.values(), up.errors.values()
    assert effect == pytest.approx(gains[0].mean() - gains[1].mean(), rel=1e-4)
    assert error == pytest.approx(np.sqrt(sum(own.var() / 32 for own in gains)), rel=1e-3)
    assert_allclose([means.kl, random.kl], up.kl, rtol=0.03)
    assert down.effects["concept: high"] < 0 < effect > 2 * abs(random.effects["concept: high"])
    assert up.samples != unedited.samples and len(up.samples) == len(found.openings) == 8
    assert len(found.plot().axes) == 2 and "does not show" not in str(found)
    backward = dataclasses.replace(steering, toward="low")
    wrong = tcr.models.steering_effects(backward, MODEL, held_out, [OTHER], strengths=[1])
    assert "does not show that it steers" in str(wrong)


def test_ordinary_text_defaults_to_the_models_own():
    found = tcr.models.steer(MODEL, iter(BATCHES), "high", method="means")
    assert divergence(logits(MODEL), logits(found.wrap(MODEL))) == pytest.approx(0.15, rel=0.3)


def test_it_saves_folds_and_stays_fixed_in_training(steering, tmp_path):
    tcr.save(tmp_path / "steering.safetensors", steering)
    loaded = tcr.load(tmp_path)
    assert eqx.tree_equal(loaded, steering)
    assert steering.biases == ("blocks.1.down.bias", "blocks.2.down.bias")
    traced = jax.jit(lambda strength: logits(loaded.wrap(MODEL, strength)))(-0.7)
    assert_allclose(logits(steering.fold(MODEL, -0.7)), traced, atol=1e-5)
    gradient = eqx.filter_grad(lambda own: logits(own).sum())(steering.wrap(MODEL)).blocks[1]
    assert not gradient.tap.stage.vector.any() and gradient.inner.up.kernel.any()


def test_a_budget_that_no_vector_reaches_gives_a_bounded_edit():
    deaf = dataclasses.replace(MODEL, head=1e-5 * MODEL.head)
    found = tcr.models.steer(deaf, BATCHES, "high", PLAIN, steps=4)
    assert max(found.kl) < 1e-3 and np.abs(found.vectors).max() < 1e3


IDS, LABELS = texts(0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"toward": "tall"}, "are 'high', 'low'"),
        ({"batches": [(IDS, ["high"] * 64)]}, "two or more classes"),
        ({"batches": [(IDS, LABELS)]}, "name each of the others in `keep`"),
        ({"keep": ["size"]}, "`keep` names"),
        ({"batches": [texts(0, agree=1)], "keep": "kind"}, "'kind' determines 'level'"),
        ({"max_kl": 0}, "above 0"),
        ({"method": "gates"}, "`method` must be"),
        ({"plain": []}, "fewer than two texts"),
        ({"plain": ["Some text."]}, "TextBatches"),
        ({"plain": [1.0 * IDS]}, "needs token ids"),
        ({"call": lambda model, ids: jax.vmap(model)(ids)[:, -1]}, "logits of each next token"),
        ({"model": dataclasses.replace(MODEL, head=HEAD * np.nan)}, "NaN or infinity"),
    ],
)
def test_mistakes_are_named(changes, message):
    given = {"model": MODEL, "batches": BATCHES, "toward": "high", "plain": PLAIN}
    with pytest.raises(ValueError, match=message):
        tcr.models.steer(**given | changes)


def _block(stream, up, down):
    return stream + down(jnp.tanh(up(mixing(stream.shape[1]) @ stream)))


class NnxBlock(nnx.Module):
    def __init__(self, up, down, bias):
        self.up = nnx.Linear(16, 16, use_bias=False, kernel_init=lambda *_: up, rngs=nnx.Rngs(0))
        starts = {"kernel_init": lambda *_: down, "bias_init": lambda *_: bias}
        self.down = nnx.Linear(16, 16, **starts, rngs=nnx.Rngs(0))

    def __call__(self, stream):
        return _block(stream, self.up, self.down)


class NnxModel(nnx.Module):
    def __init__(self, scanned):
        each = nnx.List([NnxBlock(*own) for own in zip(*INNER, strict=True)])
        self.blocks = nnx.vmap(NnxBlock)(*INNER) if scanned else each

    def __call__(self, ids):
        stream = TABLE[ids]
        if not isinstance(self.blocks, nnx.List):
            return nnx.scan(lambda x, own: own(x), out_axes=nnx.Carry)(stream, self.blocks) @ HEAD
        for block in self.blocks:
            stream = block(stream)
        return stream @ HEAD


class LinenBlock(linen.Module):
    @linen.compact
    def __call__(self, stream, _=None):
        return _block(stream, linen.Dense(16, use_bias=False), linen.Dense(16)), None


class LinenModel(linen.Module):
    scanned: bool

    @linen.compact
    def __call__(self, ids):
        stream = TABLE[ids]
        if self.scanned:
            stack = linen.scan(LinenBlock, variable_axes={"params": 0}, length=3)
            return stack(name="blocks")(stream, None)[0] @ HEAD
        for _ in range(3):
            stream, _ = LinenBlock()(stream)
        return stream @ HEAD


def linen_model(scanned):
    def block(up, down, bias):
        return {"Dense_0": {"kernel": up}, "Dense_1": {"kernel": down, "bias": bias}}

    each = {f"LinenBlock_{i}": block(*own) for i, own in enumerate(zip(*INNER, strict=True))}
    return LinenModel(scanned).bind({"params": {"blocks": block(*INNER)} if scanned else each})


@pytest.mark.slow
@pytest.mark.parametrize("scanned", [False, True])
@pytest.mark.parametrize("make", [NnxModel, linen_model])
def test_flax_twins_get_the_same_edit(steering, make, scanned):
    model = make(scanned)
    found = tcr.models.steer(model, BATCHES, "high", PLAIN)
    assert found.layers == (1, 2)
    assert_allclose([found.vectors, found.reverse], [steering.vectors, steering.reverse], atol=1e-4)
    for edited in (found.wrap(model), found.fold(model)):
        assert_allclose(edited(OTHER), logits(steering.wrap(MODEL)), atol=1e-3)
    assert_allclose(model(OTHER), logits(MODEL), atol=1e-4)


@pytest.mark.pytorch
def test_a_pytorch_twin_gets_the_same_edit():
    import torch

    def tensor(values):
        return torch.tensor(np.array(values))

    class Block(torch.nn.Module):
        def __init__(self, up, down, bias):
            super().__init__()
            self.up, self.down = torch.nn.Linear(16, 16, bias=False), torch.nn.Linear(16, 16)
            self.up.weight.data, self.down.weight.data = tensor(up.T), tensor(down.T)
            self.down.bias.data = tensor(bias)

        def forward(self, stream):
            return stream + self.down(self.up(tensor(mixing(stream.shape[1])) @ stream).tanh())

    class Twin(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = torch.nn.Embedding.from_pretrained(tensor(TABLE))
            self.blocks = torch.nn.ModuleList(Block(*own) for own in zip(*INNER, strict=True))

        def forward(self, ids):
            return torch.nn.Sequential(*self.blocks)(self.embed(ids)) @ tensor(HEAD)

    twins, batches = (Twin(), NnxModel(False)), [texts(0, agree=0.75)]
    for plain in (PLAIN, None):
        first, second = (
            tcr.models.steer(own, batches, "high", plain, keep="kind") for own in twins
        )
        assert first.sites == second.sites and first.biases == second.biases
        assert_allclose([first.vectors, first.reverse], [second.vectors, second.reverse], atol=1e-5)
    assert np.abs(first.vectors).max() > 0.1
