"""Time the paper's shear sweep against a plain PyTorch loop, or measure a large sweep's memory."""

import argparse

import jax
import numpy as np
from common import machine, peak_gigabytes, seconds

import tcrjax as tcr

SHEARS, SEEDS, ROWS = (0, 0.25, 0.5, 0.75, 1, 1.25, 2), 20, 4000


def torch_count(torch, shear):
    """One run of the paper's procedure, with sliced batches and fused Adam."""
    angle = torch.pi * (2 * torch.rand(ROWS) - 1)
    signal, nuisance = torch.stack([angle.sin(), angle.cos()], 1), 0.5**0.5 * torch.randn(ROWS, 2)
    features, cut = torch.cat([signal + shear * nuisance, nuisance], 1), ROWS * 4 // 5
    for count in range(9):
        probe = torch.nn.Linear(4, 2)
        optimizer = torch.optim.Adam(probe.parameters(), 1e-3, weight_decay=1e-4, fused=True)
        for _ in range(100):
            order = torch.randperm(cut)
            for rows, wanted in zip(
                features[order].split(128), signal[order].split(128), strict=True
            ):
                optimizer.zero_grad()
                torch.nn.functional.mse_loss(probe(rows), wanted).backward()
                optimizer.step()
        with torch.no_grad():
            guesses, truth = probe(features[cut:]), signal[cut:]
            r2 = 1 - (((guesses - truth) ** 2).mean(0) / truth.var(0, correction=0)).mean()
            gap = torch.atan2(*guesses.T) - angle[cut:]
            error = torch.atan2(gap.sin(), gap.cos()).abs().mean().rad2deg()
            if r2 < 0.1 or error > 80:
                return count
            basis = torch.linalg.qr(probe.weight.T).Q
            features = features - features @ basis @ basis.T
    return 8


def speed():
    keys = jax.random.split(jax.random.key(0), SEEDS)
    cold, *warm = (seconds(lambda: tcr.audit.shear_sweep(SHEARS, keys, ROWS)) for _ in range(4))
    runs, warm = len(SHEARS) * SEEDS, np.median(warm)
    print(f"{runs} runs: {cold:.1f} s with compiling, {warm:.2f} s without")
    print("mean counts:", np.mean(tcr.audit.shear_sweep(SHEARS, keys, ROWS).counts, axis=1))

    import torch

    torch.set_num_threads(1)  # more threads only slow products this small
    torch.manual_seed(0)
    torch_count(torch, 0)
    counts = []
    loop = seconds(lambda: counts.extend(torch_count(torch, shear) for shear in SHEARS))
    each = loop / len(SHEARS)
    print(f"PyTorch {torch.__version__}: {each:.2f} s a run, one seed's counts {counts}")
    print(
        f"per run: {each * runs / warm:.0f} times faster, {each * runs / cold:.0f} with compiling"
    )


def memory():
    keys = jax.random.split(jax.random.key(0), 1250)
    for title in ("with compiling", "compiled"):
        taken = seconds(lambda: tcr.audit.shear_sweep(np.linspace(0, 2, 8), keys, ROWS))
        print(
            f"8 shears × 1,250 seeds, {title}: {taken:.2f} s, {600_000 / taken:,.0f} runs a "
            f"minute, peak memory {peak_gigabytes():.2f} GB on the host"
        )


if __name__ == "__main__":
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--memory", action="store_true", help="sweep 10,000 runs instead")
    jax.config.update("jax_enable_compilation_cache", False)
    print(machine())
    (memory if arguments.parse_args().memory else speed)()
