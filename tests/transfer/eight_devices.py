"""Run by `test_loss.py`: the loss and penalty of a batch split over eight devices, in two ways."""

import functools
import sys
from pathlib import Path

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import tcrjax as tcr


def step(bank, features, concepts, teacher, axis_name=None):
    (value, bank), slope = jax.value_and_grad(tcr.transfer.loss, 1, has_aux=True)(
        bank, features, concepts, teacher, axis_name
    )
    term, pull = jax.value_and_grad(tcr.penalty)(features, concepts[:, 0], axis_name=axis_name)
    return {"value": value + term, "rows": bank.features, **bank.statistics}, slope + pull


def main(folder):
    jax.config.update("jax_num_cpu_devices", 8)
    saved = tcr.load(folder / "inputs.safetensors")
    teacher = tcr.TCR(*saved["teacher"], tcr.MSE(), tcr.Overlap())
    inputs = tcr.transfer.Bank(*saved["bank"]), saved["features"], saved["concepts"], teacher
    mesh, specs = jax.make_mesh((8,), ("data",)), (P(), P("data"), P("data"), P())
    placed = jax.device_put(inputs, tuple(NamedSharding(mesh, spec) for spec in specs))
    mapped = jax.shard_map(
        functools.partial(step, axis_name="data"), mesh=mesh, in_specs=specs, out_specs=specs[:2]
    )
    with jax.set_mesh(mesh):
        for name, function in [("jit", step), ("axis_name", mapped)]:
            outputs, slope = jax.jit(function)(*placed)
            np.savez(folder / name, **outputs, slope=slope, devices=len(slope.devices()))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
