"""An edit is on or it raises, it ends with its block, and a fold survives saving."""

import copy

import pytest

import tcrjax as tcr

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.pytorch

from benchmarks.architectures import batches_of, build  # noqa: E402


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def fitted():
    model = build("llama")
    batches = batches_of(model)
    scrubber, inputs = tcr.models.scrub(model, batches), batches[0][0]
    stock, edited = (own(**inputs).logits for own in (model, scrubber.fold(model)))
    assert (stock - edited).abs().max() > 0.05
    return scrubber, inputs, stock, edited


@pytest.mark.parametrize("way", ["wrapped", "in place", "each block", "compiled inside"])
@torch.no_grad()
def test_a_compiled_model_is_edited_inside_the_block_alone(fitted, way):
    scrubber, inputs, stock, edited = fitted
    torch.compiler.reset()
    model = build("llama")
    if way == "in place":
        model.compile(backend="eager")
    elif way == "each block":
        for index, block in enumerate(model.model.layers):
            model.model.layers[index] = torch.compile(block, backend="eager")
    else:
        model = torch.compile(model, backend="eager")
    if way != "compiled inside":
        close(model(**inputs).logits, stock)
    with scrubber.applied(model):
        close(model(**inputs).logits, edited)
    close(model(**inputs).logits, stock)
    folded = scrubber.fold(model)
    close(folded(**inputs).logits, edited)
    assert list(folded.state_dict()) == list(build("llama").state_dict())
    close(tcr.models.scrub(model, batches_of(model)).fold(model)(**inputs).logits, edited)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_gradients_are_right_or_refused(fitted, reentrant):
    scrubber, inputs, *_ = fitted
    model = build("llama").train()

    def loss():
        model.zero_grad()
        return model(**inputs, labels=inputs["input_ids"], use_cache=False).loss

    with scrubber.applied(model):
        later = loss()
    later.backward()  # without checkpointing, the graph holds the edits
    expected = [own.grad.clone() for own in model.parameters()]
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with scrubber.applied(model):
        loss().backward()
        close([own.grad for own in model.parameters()], expected)
        later = loss()
    with pytest.raises(ValueError, match="gradient checkpointing"):
        later.backward()
    assert all(own.grad is None for own in model.parameters())
    earlier = loss()
    with scrubber.applied(model), pytest.raises(ValueError, match="gradient checkpointing"):
        earlier.backward()
    loss().backward()


def test_nothing_outlives_the_block_even_in_a_copy_or_after_an_error(fitted):
    scrubber, inputs, stock, _ = fitted
    model = build("llama")
    with pytest.raises(KeyError), scrubber.applied(model):
        twin = copy.deepcopy(model)
        raise KeyError
    for own in (model, twin):
        close(own(**inputs).logits, stock)
    assert not any(own._forward_hooks or own._forward_pre_hooks for own in model.modules())


def test_a_module_that_is_bypassed_raises(fitted):
    scrubber, inputs, *_ = fitted
    model = build("llama")
    norm = model.model.layers[1].input_layernorm
    norm.__class__ = type("Fused", (type(norm),), {"__call__": type(norm).forward})
    with pytest.raises(ValueError, match="edit was not made"), scrubber.applied(model):
        model(**inputs)


def test_a_trace_inside_the_block_sees_the_edits(fitted):
    scrubber, model = fitted[0], build("llama")
    arguments = model, batches_of(model), scrubber.sites
    with scrubber.applied(model):
        assert tcr.models.trace(*arguments, held_out=False).scores.max() < 1e-4
    assert tcr.models.trace(*arguments, held_out=False).scores.min() > 0.1


@pytest.mark.parametrize(("name", "dora"), [("llama", False), ("bert", True)])
@pytest.mark.parametrize("adapted_first", [False, True])
@torch.no_grad()
def test_a_model_with_adapters_is_edited_and_saved_whole(name, dora, adapted_first, tmp_path):
    import peft

    plain = build(name)
    batches, targets = batches_of(plain), ["q_proj", "up_proj", "query", "value"]
    options = peft.LoraConfig(target_modules=targets, init_lora_weights=False, use_dora=dora)
    model, inputs = peft.get_peft_model(copy.deepcopy(plain), options).eval(), batches[0][0]
    scrubber = tcr.models.scrub(model if adapted_first else plain, batches)
    with scrubber.applied(model):
        hooked = model(**inputs).logits
    scrubber.fold(model).save_pretrained(tmp_path)
    close(type(plain).from_pretrained(tmp_path)(**inputs).logits, hooked)
    for other in (model, scrubber.fold(plain)):
        assert (other(**inputs).logits - hooked).abs().max() > 0.01


def test_adapters_that_cannot_be_merged_are_refused(fitted):
    import peft

    inside = build("llama")
    inside.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    for model in (inside, peft.get_peft_model(build("llama"), prompt)):
        with pytest.raises(ValueError, match="cannot be merged"):
            fitted[0].fold(model)
