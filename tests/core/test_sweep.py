import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tcrjax as tcr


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
