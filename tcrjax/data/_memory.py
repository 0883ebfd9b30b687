"""Refuse work that cannot fit in memory before it starts."""

import psutil


def require_memory(needed: float, what: str) -> None:
    # Against all of the memory: what is free at this moment would refuse work that fits.
    total = psutil.virtual_memory().total
    if needed > total:
        raise ValueError(
            f"{what} would need about {needed / 1e9:,.1f} GB of memory, and this machine has "
            f"{total / 1e9:,.1f} GB. Fit on a sample of the rows, or stream: `tcrjax apply` and "
            "`tcrjax describe` (with R²) read .npy, Parquet and CSV files in chunks, and so does "
            "`tcr.erasers.leace(numpy.load(path, mmap_mode='r'), concept)`."
        )
