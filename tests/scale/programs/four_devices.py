"""Run by `test_devices.py` on four simulated devices."""

import re

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

import tcrjax as tcr
from tests.rows import correlated

values, devices = tcr.sweep(
    lambda x: (2 * x, jax.lax.axis_index("sweep") + 0 * x), np.arange(7), chunk=1
)
assert values.tolist() == list(range(0, 14, 2)) and devices.tolist() == [0, 1, 2, 3, 0, 1, 2]

features, concept, task, _ = correlated()
concepts = np.stack([concept, task], axis=1).astype(np.float32)


def sharded(rows, kind):
    mesh = jax.make_mesh((4,), ("rows",), axis_types=(kind,))
    return jax.device_put(rows, NamedSharding(mesh, PartitionSpec("rows")))


def results(x, c):
    fit = tcr.edit(x, c, tcr.erase(0), key=jax.random.key(0), steps=3)
    return tcr.describe(x, c).diagram, tcr.erasers.leace(x, c)(x), fit.history


def gathered(program):
    """The shapes of all that a compiled program gathers or shuffles between devices."""
    return re.findall(r"(\S+) (?:all-gather|all-to-all)(?:-start)?\(", program.as_text())


expected = jax.jit(results)(features, concepts)
arguments = [sharded(rows, AxisType.Auto) for rows in (features, concepts)]
program = jax.jit(results).lower(*arguments).compile()
assert not gathered(program), gathered(program)
assert gathered(jax.jit(lambda x: x.sort(axis=0)).lower(arguments[0]).compile())
found = program(*arguments)
for own, wanted in zip(found, expected, strict=True):
    assert_allclose(own, wanted, rtol=1e-3, atol=1e-5)
assert found[1].addressable_shards[0].data.shape == (len(features) // 4, features.shape[1])

# An eager call also takes the kind of mesh that `jax.make_mesh` makes by default.
explicit = sharded(features, AxisType.Explicit)
assert_allclose(tcr.erasers.leace(explicit, concepts)(explicit), expected[1], atol=1e-4)
