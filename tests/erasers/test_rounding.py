"""Rounding must not put the concept back."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tcrjax as tcr

RANDOM = np.random.default_rng(0)
CONCEPT, TASK = RANDOM.integers(0, 2, (2, 4000))
DENSE = np.float32(RANDOM.normal(size=(4000, 8)) + 5 * np.outer(CONCEPT, RANDOM.normal(size=8)))


def read(rows):
    """The R², on other rows, of least squares that keeps every direction down to 1e-13."""
    rows = np.asarray(rows, float)
    rows = rows - rows[:2000].mean(axis=0)
    slopes = np.linalg.lstsq(rows[:2000], CONCEPT[:2000] - 0.5, rcond=1e-13)[0]
    return 1 - np.var(CONCEPT[2000:] - rows[2000:] @ slopes) / np.var(CONCEPT[2000:])


def table(seed, standardised):
    random = np.random.default_rng(seed)
    role = np.where(random.random(4000) < 0.8, CONCEPT, random.integers(2, 5, 4000))
    job = (random.integers(0, 3, 4000) + TASK + CONCEPT) % 7
    rows = np.c_[np.eye(5)[role], np.eye(7)[job][:, :5], random.normal(size=(4000, 2))]
    rows[:, -1] += 3 * CONCEPT
    return np.float32((rows - rows.mean(0)) / rows.std(0) if standardised else rows)


@pytest.mark.parametrize("standardised", [False, True])
@pytest.mark.parametrize(
    "method",
    [
        tcr.erasers.leace,
        tcr.erasers.sal,
        lambda rows, concept: tcr.erasers.splince(rows, concept, task=TASK),
        lambda rows, concept: tcr.erasers.leace(rows, concept, given=TASK),
        lambda rows, concept: tcr.erasers.leace(tcr.moments(rows, concept)),
    ],
)
def test_the_constant_sum_of_one_hot_columns_holds_no_trace(method, standardised, tmp_path):
    rounded = []
    for seed in range(3):
        rows = table(seed, standardised)
        tcr.save(tmp_path / f"{seed}.safetensors", method(rows, CONCEPT))
        eraser = tcr.load(tmp_path / f"{seed}.safetensors")
        assert read(eraser(rows)) < 0.015 and read(jax.jit(eraser.apply)(rows)) < 0.015
        assert read(rows @ eraser.matrix + eraser.bias) < 0.005
        rounded.append(read(dataclasses.replace(eraser.stages[0], rest=None)(rows)))
    assert standardised or max(rounded) > 0.03


@pytest.mark.parametrize("seed", range(8))
def test_nor_does_a_constant_sum_that_float32_does_not_show_as_one(seed):
    random = np.random.default_rng(seed)
    rows = np.float32(random.normal(size=(4000, 16)) + np.outer(CONCEPT, random.normal(size=16)))
    rows[:, :3] = np.eye(3)[random.integers(0, 2, 4000) + CONCEPT]
    eraser = tcr.erasers.leace(rows, CONCEPT)
    assert eraser.stages[0].rest is not None and read(eraser(rows)) < 0.015


@pytest.mark.parametrize("method", [tcr.erasers.leace, tcr.erasers.sal])
def test_the_matrix_leaves_no_trace_in_float32_rows(method):
    eraser = method(DENSE, CONCEPT)
    edited = DENSE @ eraser.matrix + eraser.bias
    assert type(edited) is np.ndarray
    assert read(edited) < 0.005 and read(np.float32(edited)) < 0.005
    assert read(DENSE @ np.float32(eraser.matrix) + np.float32(eraser.bias)) > 0.02


@pytest.mark.pytorch
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_nor_in_pytorch_rows(dtype):
    import torch

    rows = torch.tensor(DENSE).to(getattr(torch, dtype))
    eraser = tcr.erasers.leace(rows, CONCEPT)
    for edited in (
        rows @ eraser.matrix + eraser.bias,
        torch.nn.functional.linear(rows, eraser.matrix.T, eraser.bias),
    ):
        assert edited.dtype == torch.float32 and read(edited) < 0.005
    assert torch.tensor(eraser.matrix).shape == torch.from_numpy(eraser.matrix).shape


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_sixteen_bit_rows_come_back_as_float32(dtype):
    step = 1024 * float(jnp.finfo(dtype).eps)  # of that type near 1,500
    coarse = 1500 // step * step + step * (RANDOM.random(4000) < 0.2 + 0.4 * CONCEPT)
    rows = np.c_[coarse, DENSE[:, :3]].astype(dtype)
    eraser = tcr.erasers.leace(rows, CONCEPT)
    for edited in (eraser(rows), eraser(jnp.asarray(rows)), jax.jit(lambda x: eraser(x))(rows)):
        assert edited.dtype == np.float32 and read(edited) < 0.005
    assert read(edited.astype(dtype)) > 0.1
