"""What `distill` refuses or warns of before it starts on the work."""

import functools
import warnings
from collections.abc import Collection
from typing import Any

import jax

from tcrjax import transfer
from tcrjax.data import Images

from ._distill_protocol import Protocol

CPU_FLOPS = 1e11  # what convolutions reach on a few cores
LONG_HOURS = 3


def _shapes(architecture: str, data: Images) -> transfer.Network:
    build = functools.partial(transfer.network, architecture, data.num_classes)
    return jax.eval_shape(build, key=jax.random.key(0))


def check_fit(data: Images, protocol: Protocol, methods: Collection[str]) -> None:
    """Refuse now what would otherwise fail once the teacher has been trained."""
    count, side = len(data.train_labels), min(data.train_images.shape[1:3])
    if count < protocol.batch:
        raise ValueError(f"{data.origin} has only {count} train images. Lower batch with --set.")
    if side <= protocol.grid:
        raise ValueError(f"{data.origin} has images of side {side}. Lower grid with --set.")
    later_rows = count // protocol.batch * protocol.batch * protocol.epochs
    if "tcr" in methods and (protocol.epochs == 1 or later_rows < protocol.bank):
        raise ValueError(
            "TCR's term would never start: the first epoch only fills the bank, which must be "
            "full. Raise epochs or lower bank with --set."
        )
    if "fitnet" in methods:
        networks = (_shapes(name, data) for name in (protocol.student, protocol.teacher))
        start = functools.partial(transfer.start_learner, "fitnet")
        jax.eval_shape(start, *networks, data.train_images[:1], None, jax.random.key(0))


def warn_if_long(data: Images, protocol: Protocol, students: int, trains_teacher: bool) -> None:
    if jax.default_backend() != "cpu":
        return
    costs: Any = (
        transfer.teach.lower(_shapes(name, data), data.train_images[:1]).cost_analysis()
        for name in (protocol.student, protocol.teacher)
    )
    student, teacher = (cost["flops"] for cost in costs)
    # A training step costs about three forward passes.
    per_image = protocol.epochs * (3 * student * students + teacher)
    per_image += trains_teacher * protocol.teacher_epochs * 3 * teacher
    hours = per_image * len(data.train_labels) / CPU_FLOPS / 3600
    if hours > LONG_HOURS:
        span = f"{hours / 24:.0f} days" if hours > 48 else f"{hours:.0f} hours"
        warnings.warn(
            f"JAX sees no accelerator, and on a CPU this is roughly {span} of work from the start. "
            "Press Ctrl-C and use an accelerator, fewer epochs or --preset small.",
            stacklevel=2,
        )
