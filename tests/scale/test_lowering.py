"""Every compiled entry point lowers for accelerators, with no host callback, at full precision.

CPUs ignore the precision setting, so no numerical test would notice an omission.
"""

import functools
import re

import jax
import numpy as np
import pytest

import tcrjax as tcr
from tests.rows import correlated

pytestmark = pytest.mark.slow

_, CONCEPT, TASK, SPLIT = correlated()
PAIR, KEY = {"concept": CONCEPT, "task": TASK}, jax.random.key(0)
WIDE = jax.ShapeDtypeStruct((200, 260), "float32")  # above 256, a TPU decomposes in another way
SCORES = tcr.MSE, tcr.BCE, tcr.Covariance, tcr.MMD, tcr.HSIC, tcr.RateDistortion, tcr.Dependence
ERASERS = [name for name, method in tcr.erasers.CATALOGUE.items() if method.traceable]


def described(score, x):
    return jax.grad(lambda x: tcr.describe(x, PAIR, score()).diagram.sum())(x)


def erased(name, x):
    method = tcr.erasers.CATALOGUE[name]
    secret = {"secret": np.arange(4, dtype=np.uint32)} if "secret" in method.defaults else {}
    eraser = method.fit(x, CONCEPT, task=TASK, key=KEY, **secret)
    return eraser(x, CONCEPT) if method.needs_label else eraser(x)


def streamed(x):
    summary = tcr.moments(x[:100], CONCEPT[:100]).merge(tcr.moments(x[100:], CONCEPT[100:]))
    return tcr.describe(summary), tcr.erasers.leace(summary).matrix, tcr.erasers.pca(summary, 2)(x)


def distances(x):
    a, b = (tcr.describe(part, PAIR).diagram for part in (x, x**2))
    smooth = tcr.topology.wasserstein(a, b, epsilon=0.1)
    return smooth, tcr.topology.wasserstein(a, b), tcr.topology.bottleneck(a, b)


def judged(x):
    how, judge = {"task": TASK, "split": SPLIT}, tcr.evaluation
    return (
        judge.evaluate(x, CONCEPT, original=x**2, **how),
        judge.conditional_leakage(x, CONCEPT, **how),
        judge.mlp_leakage(x, CONCEPT, split=SPLIT, key=KEY),
        judge.linear_cka(x, x**2),
    )


def transferred(x):
    codes = tcr.transfer.discover(x, 3, key=KEY).encode(x)
    bank, teacher = tcr.transfer.init_bank(2048, 260, 3), tcr.describe(x, codes)
    slope = jax.grad(tcr.transfer.loss, 1, has_aux=True)(bank, x[:64], codes[:64], teacher)
    return slope, tcr.transfer.recoverability(x, codes, x**2, codes)


def penalised(x):
    remembered, memory = tcr.init_memory(256, 260).penalty(x, CONCEPT == 1, given=TASK == 1)
    return tcr.penalty(x, CONCEPT == 1) + remembered, memory


ENTRY_POINTS = {
    **{score.__name__: functools.partial(described, score) for score in SCORES},
    **{name: functools.partial(erased, name) for name in ERASERS},
    "leace's gradient": jax.grad(
        lambda x: (tcr.erasers.leace(x, CONCEPT, given=TASK)(x) ** 2).sum()
    ),
    "edit": lambda x: tcr.edit(x, PAIR, tcr.erase(0), key=KEY, batch_size=50).transform(x),
    "penalty": jax.grad(penalised, has_aux=True),
    "bootstrap": lambda x: tcr.bootstrap(x, PAIR, key=KEY),
    "moments": streamed,
    "distances": distances,
    "evaluation": judged,
    "transfer": transferred,
    "count": lambda x: tcr.audit.erasure_count(x, CONCEPT, "covariance", key=KEY),
    "population": lambda x: tcr.audit.population_erasure(np.eye(260), x[0]),
    "dimensions": lambda x: tcr.audit.dimensions(x, CONCEPT, key=KEY),
    "sweep": lambda x: tcr.audit.shear_sweep([1.0], KEY[None], features=x, concept=CONCEPT),
}


def products(function, rows=WIDE, platforms=("cuda", "tpu")):
    traced = jax.jit(function).trace(rows)
    text = "".join(traced.lower(lowering_platforms=(name,)).as_text() for name in platforms)
    return re.findall(r"stablehlo\.dot_general.*", text)


def precisions(function):
    return {"HIGHEST" in line for line in products(function)}


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_lowers_for_cuda_and_tpu_at_full_precision(name):
    assert precisions(ENTRY_POINTS[name]) == {True}


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a card lowers its own callbacks")
def test_a_host_callback_does_not_lower():
    with pytest.raises(ValueError, match=r"lowering platform|allback"):
        products(lambda x: jax.pure_callback(np.sin, WIDE, x))


def test_a_product_at_default_precision_is_noticed():
    assert precisions(lambda x: x.T @ x) == {False}


@pytest.mark.parametrize("name", ["moments", "leace's gradient", "tcr-dis", "count"])
def test_tensor_cores_are_used_on_request_but_never_for_float64(name):
    with jax.default_matmul_precision("BF16_BF16_F32_X6"):
        lines = products(ENTRY_POINTS[name], platforms=["cuda"])
    in_pieces = {"num_primitive_operations = 6" in line for line in lines}
    assert in_pieces == {name != "count"}
    with jax.default_matmul_precision("bfloat16"):
        assert precisions(ENTRY_POINTS[name]) == {True}


def test_bfloat16_rows_are_summed_in_float32_a_run_at_a_time():
    concept = np.arange(10_000) % 2
    rows = jax.ShapeDtypeStruct((10_000, 260), "bfloat16")
    lines = products(lambda x: tcr.moments(x, concept), rows, ["cuda"])
    assert any("-> tensor<260x260xf32>" in line for line in lines)
    assert not any("bf16" in line or "10000x260" in line for line in lines)
