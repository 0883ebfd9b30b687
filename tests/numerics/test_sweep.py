import os
import subprocess
import sys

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


def test_unequal_lengths_are_refused():
    with pytest.raises(ValueError, match="leading length"):
        tcr.sweep(jnp.add, np.ones(2), np.ones(3))


def test_work_is_spread_over_devices():
    program = """
import jax, numpy as np, tcrjax as tcr
double = lambda x: (2 * x, jax.lax.axis_index("sweep") + 0 * x)
values, devices = tcr.sweep(double, np.arange(7), chunk=1)
assert values.tolist() == list(range(0, 14, 2)) and devices.tolist() == [0, 1, 2, 3, 0, 1, 2]
"""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    assert result.returncode == 0, result.stderr
