"""Refuse work that cannot fit in memory before it starts."""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

OWN_GROUPS, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For control groups of versions 2 and 1: the controller's folder, and the file of its limit.
LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


def require_memory(needed: float, what: str) -> None:
    # Against all of the memory: what is free at this moment would refuse work that fits.
    machine = psutil.virtual_memory().total
    total = min([machine, *_group_limits()])
    if needed > total:
        holder = "this machine has" if total == machine else "this container or job is allowed"
        raise ValueError(
            f"{what} would need about {needed / 1e9:,.1f} GB of memory, and {holder} "
            f"{total / 1e9:,.1f} GB. Use fewer rows or columns. The commands `erase`, `check`, "
            "`apply` and `describe` (with R²) read numbers from .npy, .npz, Parquet and CSV files "
            "in chunks, as does `tcr.fit` from `numpy.load(path, mmap_mode='r')`."
        )


def _group_limits() -> Iterator[int]:
    """What Docker, Kubernetes or Slurm allow this process's control group and those above it."""
    for line in OWN_GROUPS.read_text().splitlines() if OWN_GROUPS.exists() else []:
        _, controllers, path = line.split(":", 2)
        own = PurePosixPath(path.lstrip("/"))
        for controller in LIMIT_FILES.keys() & controllers.split(","):
            for group in (own, *own.parents):
                with contextlib.suppress(OSError, ValueError):  # not mounted here, or "max"
                    yield int((GROUPS / controller / group / LIMIT_FILES[controller]).read_text())
