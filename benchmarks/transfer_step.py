"""What the TCR term adds to a ResNet8×4 step: batch 64, a bank of 2,048 and 20 concepts."""

import jax
import numpy as np
from common import machine, race

import tcrjax as tcr
from tcrjax import distill, transfer
from tcrjax.distill._methods import Extras, Objective
from tcrjax.distill._networks import forward
from tcrjax.distill._training import initial_state, train_step

BATCH, BANK, WIDTH, CONCEPTS = 64, 2048, 256, 20


def main():
    random, key = np.random.default_rng(0), jax.random.key(0)
    images = random.integers(0, 256, (BATCH, 32, 32, 3), np.uint8)
    labels = random.integers(0, 100, BATCH)
    student = distill.network("resnet8x4", key=key)
    # Time does not depend on the values, as long as the bank's covariance has full rank.
    rows = np.maximum(random.normal(size=(BANK, WIDTH)), 0).astype(np.float32)
    codes = rows[:, :CONCEPTS] + random.normal(size=(BANK, CONCEPTS)).astype(np.float32)
    teacher = tcr.describe(rows, codes)
    _, bank = transfer.loss(transfer.init_bank(BANK, WIDTH, CONCEPTS), rows, codes, teacher)

    batch = jax.device_put(images)
    # The teacher's pass is left out of both steps, which makes the term's share larger.
    inputs = batch, labels, forward(student, batch), 0.05, 5e-4
    plain, banked = initial_state(student), initial_state(student, Extras(bank=bank))
    with_term = Objective("tcr", 0.8, teacher, codes[:BATCH])
    term = jax.jit(jax.value_and_grad(transfer.loss, 1, has_aux=True))

    def lap():  # which includes the one call in 32 that computes the statistics afresh
        moved = bank
        for batch_rows in np.split(np.arange(BANK), BANK // BATCH):
            (_, moved), slope = term(moved, rows[batch_rows], codes[batch_rows], teacher)
        return slope

    times = race(
        {
            "KD step": lambda: train_step(plain, Objective("kd"), *inputs),
            "TCR step": lambda: train_step(banked, with_term, *inputs),
            "a lap of the term": lap,
        },
        rounds=15,
    )
    print(machine())
    for name, (compiling, warm) in times.items():
        print(f"{name:18} {warm * 1e3:7.1f} ms, {compiling:4.1f} s to compile")
    kd, whole, alone = (warm for _, warm in times.values())
    print(f"TCR step / KD step: {whole / kd:.3f}")
    print(f"the term and its gradient alone: {alone / (BANK // BATCH) / kd:.2%} of a KD step")


if __name__ == "__main__":
    main()
