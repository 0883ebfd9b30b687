import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tcrjax as tcr
from tcrjax.core import _sweep


def test_chunks_equal_vmap_and_trace_once():
    traces = []

    def draw(key, settings):
        traces.append(1)
        return {"value": jax.random.randint(key, (3,), 0, 100) * settings["scale"]}

    arguments = jax.random.split(jax.random.key(0), 7), {"scale": np.arange(7)}
    swept = tcr.sweep(draw, *arguments, chunk=3)["value"]
    assert len(traces) == 1
    assert (swept == jax.vmap(draw)(*arguments)["value"]).all()
    assert (swept == jax.jit(lambda *a: tcr.sweep(draw, *a, chunk=3))(*arguments)["value"]).all()


def test_a_range_is_swept_as_an_array():
    assert tcr.sweep(jnp.negative, range(3)).tolist() == [0, -1, -2]


def test_unequal_lengths_are_refused():
    with pytest.raises(ValueError, match="leading length"):
        tcr.sweep(jnp.add, np.ones(2), np.ones(3))


def test_without_a_chunk_it_runs_as_many_as_the_memory_holds(monkeypatch):
    run, sizes = _sweep._run, []

    def small_device(fn, devices, args):
        sizes.append(len(args[0]))
        if sizes[-1] > 5:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return run(fn, devices, args)

    monkeypatch.setattr(_sweep, "_run", small_device)
    assert tcr.sweep(lambda x: 2 * x, range(40)).tolist() == list(range(0, 80, 2))
    assert sizes == [40, 10, *[3] * 14]
    with pytest.raises(jax.errors.JaxRuntimeError):
        tcr.sweep(lambda x: 2 * x, range(40), chunk=8)
