"""Scrubbing inside Equinox, NNX and Linen models that scan over their blocks."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from numpy.testing import assert_allclose

import tcrjax as tcr
from tests.models.tokens import VOCABULARY, WIDTH, correlation, token_batches

KEY, LAYERS = jax.random.key(0), 2
BATCHES = [(own["input_ids"], labels) for own, labels in token_batches(count=1, size=48)]
((IDS, LABELS),) = BATCHES


# Each model returns its stream and what its blocks' norms gave, as (sequences, layers, ...).
class EquinoxBlock(eqx.Module):
    norm: eqx.nn.LayerNorm
    linear: eqx.nn.Linear

    def __init__(self, key):
        self.norm, self.linear = eqx.nn.LayerNorm(WIDTH), eqx.nn.Linear(WIDTH, WIDTH, key=key)


class EquinoxModel(eqx.Module):
    table: jax.Array
    blocks: EquinoxBlock

    def __init__(self):
        self.table = jax.random.normal(KEY, (VOCABULARY, WIDTH))
        self.blocks = eqx.filter_vmap(EquinoxBlock)(jax.random.split(KEY, LAYERS))

    def __call__(self, ids):
        def layer(stream, block):
            read = jax.vmap(block.norm)(stream)
            return stream + jnp.tanh(jax.vmap(block.linear)(read)), read

        return jax.lax.scan(jax.checkpoint(layer), self.table[ids], self.blocks)


class NnxBlock(nnx.Module):
    def __init__(self, rngs):
        self.norm, self.linear = (
            nnx.LayerNorm(WIDTH, rngs=rngs),
            nnx.Linear(WIDTH, WIDTH, rngs=rngs),
        )


class NnxModel(nnx.Module):
    def __init__(self):
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=nnx.Rngs(0))
        self.blocks = nnx.vmap(lambda key: NnxBlock(nnx.Rngs(key)))(jax.random.split(KEY, LAYERS))

    def __call__(self, ids):
        @nnx.scan(out_axes=(nnx.Carry, 1))
        def layer(stream, block):
            read = block.norm(stream)
            return stream + jnp.tanh(block.linear(read)), read

        return layer(self.embed(ids), self.blocks)


class LinenBlock(linen.Module):
    @linen.compact
    def __call__(self, stream, _):
        read = linen.LayerNorm(name="norm")(stream)
        return stream + jnp.tanh(linen.Dense(WIDTH)(read)), read


class LinenModel(linen.Module):
    @linen.compact
    def __call__(self, ids):
        axes = {"variable_axes": {"params": 1}, "split_rngs": {"params": True}, "out_axes": 1}
        blocks = linen.scan(linen.remat(LinenBlock), length=LAYERS, **axes)(name="blocks")
        return blocks(linen.Embed(VOCABULARY, WIDTH)(ids), None)


def family(name):
    """Parameters, how to make a model of them, and how to call one on a batch."""
    if name == "equinox":
        return EquinoxModel(), lambda own: own, lambda model: jax.vmap(model)(IDS)
    if name == "nnx":
        graph, state = nnx.split(NnxModel())
        return state, lambda own: nnx.merge(graph, own), lambda model: model(IDS)
    return jax.jit(LinenModel().init)(KEY, IDS), LinenModel().bind, lambda model: model(IDS)


def leaks(reads):
    every = np.ones(IDS.shape, bool)
    return [correlation(reads[:, layer], LABELS.values, every) for layer in range(LAYERS)]


SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in ("nnx", "linen")]


@pytest.mark.parametrize("name", ["equinox", *SLOW])
def test_each_layer_of_a_scan_is_guarded(name):
    parameters, make, call = family(name)
    scrubber = tcr.models.scrub(make(parameters), BATCHES)
    assert scrubber.sites == ("blocks.norm[0/2]", "blocks.norm[1/2]")
    reads = jax.jit(lambda own, scrubber: call(scrubber.wrap(make(own)))[1])
    stock = call(make(parameters))[1]
    assert min(leaks(stock)) > 0.1 and max(leaks(reads(parameters, scrubber))) < 1e-5
    second = reads(parameters, scrubber.only(scrubber.sites[1:]))
    assert_allclose(second[:, 0], stock[:, 0], atol=1e-5)
    assert leaks(second)[1] > 1e-3  # it was fitted after the first


@pytest.mark.slow
@pytest.mark.parametrize("name", ["equinox", "nnx", "linen"])
def test_training_goes_on_around_a_fixed_or_a_refitted_eraser(name):
    parameters, make, call = family(name)
    scrubber, optimizer = tcr.models.scrub(make(parameters), BATCHES), optax.adam(0.02)

    def loss(parameters, scrubber):
        return (call(scrubber.wrap(make(parameters)))[0] ** 2).mean()

    @jax.jit
    def step(parameters, state, scrubber, labels):
        value, (gradient, through) = jax.value_and_grad(loss, (0, 1), allow_int=True)(
            parameters, scrubber
        )
        updates, state = optimizer.update(gradient, state)
        parameters = optax.apply_updates(parameters, updates)
        refitted = scrubber.refit(make(parameters), IDS, labels)
        return parameters, state, refitted, value, through.erasers[0].stages[0].read

    state, refitted, values = optimizer.init(parameters), scrubber, []
    for _ in range(10):
        parameters, state, refitted, value, through = step(parameters, state, refitted, LABELS)
        values.append(value)
    assert values[-1] < 0.7 * values[0] and not through.any() and step._cache_size() == 1
    stale, fresh = (leaks(call(own.wrap(make(parameters)))[1]) for own in (scrubber, refitted))
    assert max(fresh) < 1e-4 and min(stale) > 1e-2
    control = call(scrubber.control(KEY, same_size=True).wrap(make(parameters)))
    assert min(leaks(control[1])) > 0.05


@pytest.mark.slow
def test_an_nnx_model_trains_through_its_wrapped_copy_and_keeps_its_state():
    rngs = nnx.Rngs(0)
    layers = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    model = nnx.Sequential(*layers, nnx.Linear(WIDTH, WIDTH, rngs=rngs))
    scrubber = tcr.models.scrub(model, BATCHES, ["layers.2"])
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, scrubber):
        gradient = nnx.grad(lambda own: (scrubber.wrap(own)(IDS) ** 2).mean())(model)
        optimizer.update(model, gradient)

    edited, kernel = scrubber.wrap(model), np.array(model.layers[2].kernel[...])
    edited.eval()
    assert correlation(edited(IDS), LABELS.values, IDS > 0) < 1e-5
    step(model, optimizer, scrubber)
    assert (edited.layers[2].kernel[...] != kernel).any() and layers[1].rngs.count[...] == 1


class NormAfter(EquinoxBlock):
    def __call__(self, rows):
        return rows + jax.vmap(self.norm)(jax.vmap(self.linear)(rows))


def test_a_branch_that_no_norm_feeds_is_not_passed_over():
    with pytest.raises(ValueError, match=r"1 of the model's weight matrices .* `sites=`"):
        tcr.models.scrub(NormAfter(KEY), [(ROWS, LABELS)])


class Noisy(linen.Module):
    @linen.compact
    def __call__(self, rows):
        return linen.LayerNorm()(linen.Dropout(0.1, deterministic=False)(rows))


class Lifted(linen.Module):
    inner: type

    @linen.compact
    def __call__(self, rows):
        return self.inner(name="inner")(rows)


ROWS = np.random.default_rng(0).normal(size=(VOCABULARY, WIDTH)).astype(np.float32)[IDS]


@pytest.mark.slow
@pytest.mark.parametrize("lift", ["jit", "remat", "jit at the top"])
def test_a_lifted_linen_module_is_edited_only_when_wrapped_and_keeps_its_keys(lift):
    module = linen.jit(Noisy)() if "top" in lift else Lifted(getattr(linen, lift)(Noisy))
    variables, rngs = module.init(KEY, ROWS), {"dropout": jax.random.key(1)}
    stock = module.apply(variables, ROWS, rngs=rngs)
    model = module.bind(variables, rngs=rngs)
    scrubber = tcr.models.scrub(model, [(ROWS, LABELS)])
    for own in (scrubber, scrubber.control(KEY), scrubber):
        assert_allclose(own.wrap(model)(ROWS), own.erasers[0](stock), atol=1e-5)
        assert_allclose(module.apply(variables, ROWS, rngs=rngs), stock, atol=1e-6)
    assert correlation(stock, LABELS.values, IDS > 0) > 0.1


@pytest.mark.slow
@pytest.mark.parametrize("lift", [nnx.jit, nnx.remat])
def test_a_lifted_nnx_module_is_edited_only_when_wrapped(lift):
    class Model(NnxBlock):
        @lift
        def __call__(self, rows):
            return self.norm(rows)

    model = Model(nnx.Rngs(0))
    stock, scrubber = model(ROWS), tcr.models.scrub(model, [(ROWS, LABELS)])
    for own in (scrubber, scrubber.control(KEY)):
        assert_allclose(own.wrap(model)(ROWS), own.erasers[0](stock), atol=1e-5)
        assert_allclose(model(ROWS), stock, atol=1e-6)


def test_controls_have_the_rank_or_the_size_of_the_edit():
    model = eqx.nn.Sequential([eqx.nn.Identity()])
    rows = np.asarray(EquinoxModel().table)[IDS] + 3
    scrubber = tcr.models.scrub(model, [(rows, LABELS)], ["layers.0"])
    random, turned = scrubber.control(KEY), scrubber.control(KEY, same_size=True)
    moves = [np.asarray(own["layers.0"](rows)) - rows for own in (scrubber, random, turned)]
    assert [np.linalg.matrix_rank(own.reshape(-1, WIDTH), 1e-2) for own in moves] == [2, 2, 2]
    assert scrubber.ranks == random.ranks == turned.ranks == (2,)
    assert_allclose(*(np.linalg.norm(moves[index], axis=-1) for index in (0, 2)), atol=1e-4)
    matrix = np.asarray(random["layers.0"].matrix)
    assert_allclose(matrix, matrix.T @ matrix, atol=1e-5)
    assert correlation(rows + moves[2], LABELS.values, IDS > 0) > 0.1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["equinox", "nnx", "linen"])
def test_effects_agree_with_a_loss_of_ones_own(name):
    parameters, make, _ = family(name)
    model, targets = make(parameters), np.where(IDS > 9, IDS % WIDTH, -100)
    batches = [({"ids": IDS, "labels": targets}, LABELS)]

    def call(model, inputs):
        return (jax.vmap(model) if name == "equinox" else model)(inputs["ids"])[0]

    scrubber = tcr.models.scrub(model, batches, call=call)
    options = {"attacked": 6000 * (name == "equinox"), "output": "blocks.norm[1/2]"}
    found = tcr.models.effects(scrubber, model, batches, train=batches, call=call, **options)
    stock, edited = (call(own, batches[0][0])[IDS > 9] for own in (model, scrubber.wrap(model)))
    loss = optax.softmax_cross_entropy_with_integer_labels(edited, targets[IDS > 9]).mean()
    kl = optax.kl_divergence(jax.nn.log_softmax(edited), jax.nn.softmax(stock)).mean()
    assert_allclose(found.scrubbed[:2], [loss, kl], 1e-4)
    assert tuple(found.layers) == scrubber.sites and min(e.kl for e in found.layers.values()) > 0
    if name == "equinox":  # a token's class is still a function of what is left of its row
        assert found.scorecard.verdicts["concept"] != "removed"
        with pytest.raises(ValueError, match="one array of logits"):
            tcr.models.effects(scrubber, model, BATCHES)
        with pytest.raises(ValueError, match="`labels` holds"):
            tcr.models.effects(scrubber, model, [({"ids": IDS, "labels": IDS}, LABELS)], call=call)


def test_by_default_an_edit_is_restrained_and_still_guards():
    random, model = np.random.default_rng(0), eqx.nn.Sequential([eqx.nn.Identity()])
    rotation = np.linalg.qr(random.normal(size=(WIDTH, WIDTH)))[0]
    rows = np.float32(
        random.normal(size=(*IDS.shape, WIDTH)) * np.logspace(0, -3, WIDTH) @ rotation
    )

    def norm(**options):
        scrubber = tcr.models.scrub(model, [(rows, LABELS)], ["layers.0"], **options)
        assert correlation(scrubber["layers.0"](rows), LABELS.values, IDS > 0) < 1e-4
        return np.linalg.norm(np.eye(WIDTH) - scrubber["layers.0"].matrix, 2)

    assert norm() == pytest.approx(norm(max_norm=None), rel=1e-3)
    assert norm() < 15 < norm(shrinkage=None) < 16.01 < 100 < norm(shrinkage=None, max_norm=None)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tcr.models.scrub(EquinoxModel(), BATCHES, ["blocks.nrm"]), "no module"),
        (lambda: tcr.models.scrub(EquinoxModel(), BATCHES, ["blocks"]), "must run once"),
        (lambda: tcr.models.scrub(LinenModel(), BATCHES), "bind"),
        (lambda: tcr.models.scrub(jnp.tanh, BATCHES), "must be a PyTorch"),
        (lambda: tcr.models.scrub(EquinoxModel(), []), "is empty"),
        (lambda: tcr.models.scrub(EquinoxModel(), BATCHES, method="kram"), "'leace' or 'sal'"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
