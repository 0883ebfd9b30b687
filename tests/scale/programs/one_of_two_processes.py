"""Run twice by `test_devices.py`, with a port on loopback and the process's number."""

import sys

import jax
import numpy as np
from numpy.testing import assert_allclose

import tcrjax as tcr

address, number = f"127.0.0.1:{sys.argv[1]}", int(sys.argv[2])
jax.distributed.initialize(
    address, 2, number, coordinator_bind_address=address, cluster_detection_method="deactivate"
)


def run(key):
    return jax.random.normal(key, (3,)), jax.random.fold_in(key, 1), np.int32(number)


for count, owners in [(7, [0, 0, 0, 0, 1, 1, 1]), (1, [0])]:
    keys = jax.random.split(jax.random.key(0), count)
    (draws, children, made_by), alone = tcr.sweep(run, keys, chunk=1), jax.vmap(run)(keys)
    assert made_by.tolist() == owners and (children == alone[1]).all()
    assert_allclose(draws, alone[0], rtol=1e-6)
