"""Inputs as models really get them: chats, left padding, and an encoder with its decoder."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tcrjax as tcr

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.pytorch

from benchmarks import architectures as sweep  # noqa: E402

TURNS = "{% for m in messages %}<{{ m.role }}>\n{{ m.content }}\n{% endfor %}"


@pytest.fixture
def tokenizer():
    """It adds a BOS, as Llama's does."""
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained("distilbert/distilgpt2", add_bos_token=True)


@pytest.mark.parametrize("template", ["{{ bos_token }}" + TURNS, TURNS])
def test_a_chat_gets_the_tokens_that_its_template_gives(tokenizer, template):
    tokenizer.chat_template = template
    chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good day"}]
    expected = tokenizer.apply_chat_template(chat)["input_ids"]
    rendered, plain = tokenizer.apply_chat_template(chat, tokenize=False), tokenizer("Hi").input_ids
    assert plain[0] == tokenizer.bos_token_id
    for text, ids in [(chat, expected), (rendered, expected), ("Hi", plain)]:
        batches = tcr.models.TextBatches(tokenizer, [text, text], ["a", "b"])
        ((inputs, _, source),) = batches
        assert inputs["input_ids"].tolist() == [ids] * 2 and source[0] == source[1]
        assert batches.token_counts().tolist() == [len(ids)] * 2


def test_chats_need_a_template_and_roles(tokenizer):
    with pytest.raises(ValueError, match="no chat template"):
        list(tcr.models.TextBatches(tokenizer, [[{"role": "user", "content": "Hi"}]] * 2, [0, 1]))
    with pytest.raises(ValueError, match="no text in row 1"):
        tcr.models.TextBatches(tokenizer, ["Hi", [{"from": "human"}]], [0, 1])


def padded_on_the_left(inputs, labels):
    def rolled(name, values):
        mask = inputs[("decoder_" if name.startswith("decoder_") else "") + "attention_mask"]
        return np.stack([np.roll(row, -int(n)) for row, n in zip(values, mask.sum(1), strict=True)])

    left = {name: torch.tensor(rolled(name, own.numpy())) for name, own in inputs.items()}
    return left, {name: rolled(name, own) for name, own in labels.items()}


@pytest.mark.parametrize("name", ["gpt2", "roberta", "bart"])
def test_padding_on_the_left_gives_what_padding_on_the_right_gives(name):
    model = sweep.build(name)
    right = sweep.batches_of(model)
    left = [padded_on_the_left(*own) for own in right]
    found = []
    for batches in (right, left):
        scrubber = tcr.models.scrub(model, batches)
        kl = tcr.models.effects(scrubber, model, batches, attacked=0).scrubbed.kl
        scores = tcr.models.trace(model, batches).scores
        found.append([kl, *scores.ravel(), *np.ravel(scrubber.erasers[-1].matrix)])
    assert_allclose(*found, atol=1e-5)
    assert not left[0][0]["attention_mask"][:, 0].all()  # the user's own are as they were


@pytest.mark.parametrize("name", ["t5", "bart"])
def test_an_encoder_alone_is_guarded_with_its_output(name):
    whole = sweep.build(name)
    model, batches = whole.get_encoder(), sweep.batches_of(None)
    scrubber = tcr.models.scrub(model, batches)
    paths = [path for path, _ in model.named_modules() if path.endswith((".v", ".v_proj"))]
    with scrubber.applied(model):
        left = sweep.leaks(model, paths, batches)
    assert len(left) == 3 and max(left.values()) < 1e-6
    assert tcr.models.effects(scrubber, model, batches, attacked=0).scrubbed.change > 0
    with pytest.raises(ValueError, match="decoder has no tokens"):
        tcr.models.scrub(whole, batches)
    with pytest.raises(ValueError, match="as the concept 'decoder_class'"):
        tcr.models.scrub(whole, [(a, {"class": b["class"]}) for a, b in sweep.batches_of(whole)])


@pytest.mark.parametrize("name", ["t5", "bart", "m2m_100"])
@torch.no_grad()
def test_an_encoder_decoders_loss_is_its_own(name):
    model = sweep.build(name)
    ((inputs, _),) = sweep.batches_of(model, count=1, size=40)
    ids, mask = inputs.pop("decoder_input_ids"), inputs.pop("decoder_attention_mask")
    inputs["labels"] = ids.masked_fill(mask == 0, -100)
    batches = [(inputs, np.arange(40) % 2)]
    scrubber = tcr.models.scrub(model, batches)
    found = tcr.models.effects(scrubber, model, batches, train=batches, attacked=0)
    with scrubber.applied(model):
        edited = model(**inputs).loss
        tokens = model.generate(inputs["input_ids"][:1], max_new_tokens=4)
    assert_allclose(
        [found.unedited.loss, found.scrubbed.loss], [model(**inputs).loss, edited], 1e-5
    )
    assert found.predictions == mask.sum() and len(found.layers) == 6
    assert tokens.equal(scrubber.fold(model).generate(inputs["input_ids"][:1], max_new_tokens=4))


def test_targets_become_the_labels_of_a_decoder(tokenizer):
    targets = ["Yes", "Not at all"]
    ((inputs, *_),) = tcr.models.TextBatches(tokenizer, ["A", "A b"], [0, 1], targets=targets)
    yes, no = tokenizer(text_target=targets).input_ids
    assert inputs["labels"].tolist() == [[*yes, -100, -100], no]
